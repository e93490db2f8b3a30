"""Refuses a folder in which the result of training lies beside the weights that would be read."""

import re
from collections.abc import Iterable

from shardwright.errors import InputError
from shardwright.sources.folder import NEVER_AN_ADAPTER
from shardwright.sources.reading import shown
from shardwright.sources.source import Source

ADAPTER_FILE = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")
NAMED_ADAPTER = re.compile(r"([^/]+)/adapter_config\.json")
TRAINED_BESIDE_ADAPTER = ("non_lora_trainables.bin", "trainable_params.bin", "mm_projector.bin")


def refuse_passed_over(source: Source, adapter: Source | None) -> None:
    url, names = source.location.url, [file.name for file in source.other_files]
    is_merged = adapter is not None and _is_in(source, adapter)
    if not is_merged and _has_adapter(names) and not _has_adapter(source.ignored_files):
        raise _unasked(url, url, "adapter_*")
    if adapter is None:
        candidates = (name for name in names if not name.startswith(NEVER_AN_ADAPTER))
        for found in filter(None, map(NAMED_ADAPTER.fullmatch, candidates)):
            raise _unasked(url, f"{url.rstrip('/')}/{found[1]}", f"{found[1]}/*")
    if ".metadata" in names and any(name.endswith(".distcp") for name in names):
        raise InputError(
            f"{url} holds two checkpoints, one of them from torch.distributed.checkpoint. Give "
            "its .metadata file as SOURCE, or leave it out with --ignore .metadata"
        )
    for file in adapter.other_files if adapter else ():
        if file.name in TRAINED_BESIDE_ADAPTER:
            raise InputError(
                f"--lora: {file.name} holds weights that were trained with the adapter, and that "
                "PEFT does not load. Merge them with the trainer's own tool, or leave them out "
                f"with --ignore {file.name}"
            )


def _is_in(source: Source, adapter: Source) -> bool:
    """By their versions, since one folder can have several URLs."""
    beside = {(file.name, file.version) for file in (*source.files, *source.other_files)}
    return all((file.name, file.version) in beside for file in adapter.files)


def _has_adapter(names: Iterable[str]) -> bool:
    return any(map(ADAPTER_FILE.fullmatch, names))


def _unasked(url: str, adapter_url: str, pattern: str) -> InputError:
    return InputError(
        f"{url} holds a PEFT adapter as well as a model's weights. Merge it with --lora "
        f"{shown(adapter_url)}; or, if the weights include it already or it is not wanted, leave "
        f"it out with --ignore {shown(pattern)}"
    )
