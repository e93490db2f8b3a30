"""A source as a model, with its adapter and the files that go with it."""

from dataclasses import dataclass, replace
from typing import Any

from shardwright import models
from shardwright.blocks import Model
from shardwright.options import Options
from shardwright.planning.collector import collector_paused
from shardwright.sources import Source, find_tokenizer, open_adapter, open_source, read_settings
from shardwright.sources.tokenizer import VOCABULARIES
from shardwright.storage import File, Location


@dataclass(frozen=True)
class Copies:
    """Files that go into the checkpoint unchanged."""

    location: Location
    files: tuple[File, ...]


@dataclass(frozen=True)
class Described:
    """A source as a model, before any choice about the output."""

    source: Source
    model: Model
    ignored: dict[str, str]
    tokenizer: Copies
    adapter: Source | None
    config_overrides: dict[str, Any]


@collector_paused()
def describe_source(location: Location, options: Options) -> Described:
    overrides = read_settings(options.locate_input(options.config)) if options.config else {}
    source = open_source(location, overrides)
    adapter = open_adapter(options.locate_input(options.lora)) if options.lora else None
    model, ignored = models.describe(source, adapter, overrides)
    if adapter:
        source = replace(source, adapted=models.adapted_tensors(source, adapter))
    if options.tokenizer:
        tokenizer = Copies(*find_tokenizer(options.locate_input(options.tokenizer)))
    elif adapter and any(file.name in VOCABULARIES for file in adapter.tokenizer_files):
        tokenizer = Copies(adapter.location, adapter.tokenizer_files)
    else:
        tokenizer = Copies(source.location, source.tokenizer_files)
    return Described(source, model, ignored, tokenizer, adapter, overrides)
