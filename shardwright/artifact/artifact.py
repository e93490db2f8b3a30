"""Opens a published artifact, or a folder that `pull` made of one."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from pydantic import ValidationError
from pydantic_core import from_json

from shardwright import models
from shardwright.artifact.manifest import FORMAT_VERSION, Manifest
from shardwright.artifact.migrations import migrated
from shardwright.blocks import Model, Rank, Stack
from shardwright.errors import InputError, JobError
from shardwright.formats import hf
from shardwright.formats.trtllm import RankWeights, rank_file
from shardwright.sources import Source, read_array
from shardwright.sources.documents import read_object
from shardwright.sources.safetensors_files import index_safetensors
from shardwright.storage import File, Location, Store, locate, open_store
from shardwright.weights.weight import Weight

MANIFEST = "manifest.json"
HISTORY = "manifests"
MANIFEST_URL = re.compile(rf"(.+)/({re.escape(MANIFEST)}|{HISTORY}/[^/]+\.json)")
KEPT_MANIFEST = re.compile(rf"{HISTORY}/\d{{8}}T[\d.]+Z-[0-9a-f]{{16}}\.json")
MAX_MANIFEST_BYTES = 64 << 20
MOST_NAMES_SEARCHED = 20_000
MOST_ARTIFACTS_NAMED = 10


@dataclass(frozen=True)
class Artifact:
    """A manifest, which need not be published yet, and the folder that its files are in."""

    location: Location
    manifest: Manifest

    @property
    def store(self) -> Store:
        return open_store(self.location)

    def file(self, folder: str, name: str) -> File:
        if file := self.store.stat(f"{folder}/{name}"):
            return file
        raise InputError(
            f"{self.location.url} lacks {folder}/{name}. If it was pulled with --rank, "
            "pull it again without"
        )

    @cached_property
    def model(self) -> Model:
        """The blocks that its graphs are made from. A folder's come from its own files."""
        if self.manifest.checkpoint.recipe.format == "hf":
            hf.require_graphs(self.manifest.checkpoint.recipe)
            return replace(models.describe(self.folder)[0], tokens=self.manifest.model.tokens)
        assert self.manifest.blocks
        return self.manifest.blocks

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Those of a Hugging Face folder, by their names as floating-point tensors."""
        return models.weights_of(self.folder)

    @cached_property
    def folder(self) -> Source:
        """A Hugging Face folder, as the source that it could be."""
        checkpoint, store = self.manifest.checkpoint, self.store
        names = (entry.name for entry in checkpoint.files if entry.name.endswith(".safetensors"))
        shards = [self.file(checkpoint.folder, name) for name in names]
        tensors = {tensor.name: tensor for tensor in index_safetensors(store, shards)}
        config = read_object(store, self.file(checkpoint.folder, "config.json"))
        return Source(self.location, "safetensors", config, {}, tensors, (), ())

    def rank_weights(self, stack: Stack, rank: Rank) -> RankWeights:
        checkpoint = self.manifest.checkpoint
        if checkpoint.recipe.format == "hf":
            return hf.FolderWeights(stack, checkpoint.recipe, read_array)
        file = self.file(checkpoint.folder, rank_file(self.model, stack, rank.index))
        tensors = {tensor.name: tensor for tensor in index_safetensors(self.store, [file])}
        return RankWeights(stack.shard(rank), checkpoint.recipe, tensors, read_array)


def open_artifact(dest: str | os.PathLike[str] | Location) -> Artifact:
    """`dest` is the folder, for its current artifact, or one of its manifests, to pin that one."""
    location = dest if isinstance(dest, Location) else locate(os.fspath(dest))
    name = MANIFEST
    if pinned := MANIFEST_URL.fullmatch(location.url):
        location, name = replace(location, url=pinned[1]), pinned[2]
    found = find_manifest(open_store(location), name)
    if found is None:
        raise no_manifest(open_store(location), name)
    return Artifact(location, found[1])


def no_manifest(store: Store, name: str = MANIFEST) -> InputError:
    if name != MANIFEST:
        cause = "gc may have removed it"
    elif below := artifacts_below(store):
        cause = f"`shardwright list` describes the artifacts below it: {below}"
    else:
        cause = "no job has finished there"
    return InputError(f"there is no {name} at {store.location.url}: {cause}")


def artifacts_below(store: Store) -> str:
    """The first few, for a message; empty if the search found none."""
    below: dict[str, None] = {}
    with suppress(InputError, JobError):  # A folder that cannot be listed ends the search.
        for name in islice(store.walk(), MOST_NAMES_SEARCHED):
            if match := re.fullmatch(rf"(.+)/{KEPT_MANIFEST.pattern}", name):
                below[store.url_of(match[1])] = None
    more = ", and more" if len(below) > MOST_ARTIFACTS_NAMED else ""
    return ", ".join(islice(below, MOST_ARTIFACTS_NAMED)) + more


def find_manifest(store: Store, name: str) -> tuple[File, Manifest] | None:
    if (found := store.read_latest(name, MAX_MANIFEST_BYTES)) is None:
        return None
    (file, text), where = found, store.url_of(name)
    if file.size > MAX_MANIFEST_BYTES:
        raise InputError(f"{where} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        return file, Manifest.model_validate(migrated(from_json(text)))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format_version",):
            raise InputError(
                f"{where} has format {first['input']!r:.20}, and this Shardwright reads format "
                f"{FORMAT_VERSION}. Upgrade Shardwright"
            ) from None
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{where} is no Shardwright manifest ({field}: {first['msg']})") from None
    except ValueError as error:
        raise InputError(f"{where} is no Shardwright manifest ({error})") from None
