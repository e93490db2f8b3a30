"""The actor that builds a rank's engine and stores it."""

import socket
from typing import NamedTuple

from shardwright import engines
from shardwright.actors.scratch import scratch_folder
from shardwright.actors.worker import Worker
from shardwright.artifact import Artifact, EngineSpec, FileEntry
from shardwright.artifact.claims import store_once
from shardwright.blocks import Rank
from shardwright.errors import JobError


class EngineOrder(NamedTuple):
    """`stack` counts in the model's stacks."""

    stack: int
    rank: int


class BuilderProbe(Worker):
    """Tells, before any work, whether a node can build."""

    def version(self, spec: EngineSpec) -> str:
        return engines.check_builder(spec)


class BuilderActor(Worker):
    def __init__(self, artifact: Artifact, spec: EngineSpec, folder: str) -> None:
        self._artifact, self._spec, self._folder = artifact, spec, folder
        self._timings = f"timing-caches/{spec.builder}-{spec.builder_version}-{spec.gpu.name}.bin"

    def prepare(self) -> None:
        spec = self._spec
        if (found := engines.check_builder(spec)) != spec.builder_version:
            raise JobError(
                f"the worker on {socket.gethostname()} has version {found} of the {spec.builder} "
                f"builder, and the job uses {spec.builder_version}. Install one version everywhere"
            )

    def build(self, order: EngineOrder) -> tuple[FileEntry, tuple[str, ...]]:
        """Returns the stored engine, and the builder's log."""
        store, manifest = self._artifact.store, self._artifact.manifest
        model, stack = self._artifact.model, self._artifact.model.stacks[order.stack]
        rank = Rank(manifest.checkpoint.recipe.split, order.rank)
        name = engines.engine_file(model, stack, order.rank)
        with scratch_folder() as scratch:
            path = scratch / "engine"
            built = engines.build_rank(self._artifact, self._spec, stack, rank, path, self._cache())
            # Before the engine, so that a resumed job that finds the engine finds this too.
            if order.rank == 0:
                config = engines.config_file(model, stack)
                store.write(f"{self._folder}/{config}", built.config.encode())
            claim = store_once(store, f"{self._folder}/{name}", path)
        if built.timing_cache:
            store.write(self._timings, built.timing_cache)
        return FileEntry(name=name, size=claim.size, crc32=claim.crc32, rank=order.rank), built.log

    def _cache(self) -> bytes | None:
        found = self._artifact.store.read_latest(self._timings)
        return found[1] if found else None
