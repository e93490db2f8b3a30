"""A destination's manifests, and which of them are current, pinned and rejected."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import ValidationError

from shardwright.artifact.artifact import (
    HISTORY,
    KEPT_MANIFEST,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    find_manifest,
)
from shardwright.artifact.manifest import Manifest, Origin
from shardwright.artifact.schema import Record
from shardwright.errors import InputError
from shardwright.storage import File, Store

PINS = "pins"
REJECTED = "rejected"
"""Each holds a file for each such manifest, under the manifest's own name."""
READS_IN_FLIGHT = 8


class Inputs(Record):
    """A manifest's fields of the same names."""

    created: datetime
    source: Origin
    adapter: Origin | None
    config_overrides: dict[str, Any]
    options: dict[str, Any]


class Rejection(Record):
    """Enough to know the artifact again after gc has removed its manifest."""

    checkpoint: str
    engines: str | None
    builder_version: str | None
    contents: str
    inputs: Inputs | None = None
    """Only of an artifact from before `rollback`, whose inputs give other ids today."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Rejection":
        built, inputs = manifest.engines, Inputs.model_validate(manifest, from_attributes=True)
        return cls(
            checkpoint=manifest.checkpoint.id,
            engines=built.id if built else None,
            builder_version=built.spec.builder_version if built else None,
            contents=contents_of(manifest),
            inputs=inputs if manifest.predecessors is None else None,
        )

    def covers(self, manifest: Manifest) -> bool:
        return (self.checkpoint, self.engines) == ids_of(manifest)


@dataclass(frozen=True)
class History:
    store: Store
    current: Manifest | None
    current_file: File | None
    manifests: dict[str, Manifest]
    """By name, the latest first."""
    files: dict[str, File]
    pins: set[str]
    rejections: dict[str, Rejection]

    @classmethod
    def read(cls, store: Store) -> "History":
        """A manifest that cannot be read stops everything."""
        names = sorted(names_in(store, HISTORY), reverse=True)
        file, current = find_manifest(store, MANIFEST) or (None, None)
        with ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
            found = pool.map(partial(find_manifest, store), map(kept_name, names))
            kept = {name: pair for name, pair in zip(names, found, strict=True) if pair}
        manifests = {name: manifest for name, (_, manifest) in kept.items()}
        files = {name: file for name, (file, _) in kept.items()}
        pins = set(names_in(store, PINS))
        return cls(store, current, file, manifests, files, pins, read_rejections(store))

    def is_rejected(self, manifest: Manifest) -> bool:
        return any(rejection.covers(manifest) for rejection in self.rejections.values())

    def previous_good(self) -> str | None:
        """The last other artifact that was current, is still stored, and was not rejected."""
        for name in predecessors_of(self.store, self.current) if self.current else ():
            manifest = self.manifests.get(name)
            is_other = manifest and self.current and ids_of(manifest) != ids_of(self.current)
            if manifest and is_other and not self.is_rejected(manifest):
                return name
        return None

    def resolve(self, given: str) -> str:
        """The name for a manifest's name, path or URL, or for a checkpoint's or engines' id."""
        text = given.strip().removeprefix(self.store.url_of(HISTORY) + "/")
        text = text.rpartition(f"{HISTORY}/")[2] if "://" not in text else text
        name = f"{text.removesuffix('.json')}.json"
        if name in self.manifests or name in self.pins or name in self.rejections:
            return name
        by_id = {ids_of(m): n for n, m in reversed(self.manifests.items()) if text in ids_of(m)}
        if len(by_id) == 1:
            return by_id.popitem()[1]
        url = self.store.location.url
        fault = "several artifacts have the id" if by_id else "there is no manifest"
        raise InputError(
            f"{fault} {given!r:.200} at {url}; `shardwright history {url}` names its manifests"
        )


def name_of(manifest: Manifest) -> str:
    return f"{manifest.created:%Y%m%dT%H%M%S.%fZ}-{manifest.checkpoint.id}.json"


def kept_name(name: str) -> str:
    return f"{HISTORY}/{name}"


def ids_of(manifest: Manifest) -> tuple[str, str | None]:
    return manifest.checkpoint.id, manifest.engines.id if manifest.engines else None


def contents_of(manifest: Manifest) -> str:
    """Stands for the artifact's bytes, under whichever ids they are stored."""
    files = [sorted((f.name, f.size, f.crc32) for f in record.files) for record in manifest.folders]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def predecessors_of(store: Store, manifest: Manifest) -> tuple[str, ...]:
    if manifest.predecessors is not None:
        return manifest.predecessors
    earlier = (name for name in names_in(store, HISTORY) if name < name_of(manifest))
    return tuple(sorted(earlier, reverse=True))


def names_in(store: Store, folder: str) -> list[str]:
    names = (name.removeprefix(f"{folder}/") for name in store.list_files(folder, recursive=False))
    return [name for name in names if KEPT_MANIFEST.fullmatch(kept_name(name))]


def read_rejections(store: Store) -> dict[str, Rejection]:
    rejections = {}
    for name in names_in(store, REJECTED):
        if found := store.read_latest(f"{REJECTED}/{name}", MAX_MANIFEST_BYTES):
            try:
                rejections[name] = Rejection.model_validate_json(found[1])
            except ValidationError:
                url = store.url_of(found[0].name)
                raise InputError(f"{url} is not as rollback wrote it; remove it") from None
    return rejections


def check_not_pulled(store: Store, manifest: Manifest | None) -> None:
    if manifest and not re.fullmatch("checkpoints/[0-9a-f]{16}", manifest.checkpoint.folder):
        raise InputError(f"{store.location.url} was made by pull; name a job's destination")
