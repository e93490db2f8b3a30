"""Holds one rank's engines on one GPU."""

import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.actors.worker import Worker
from shardwright.artifact import Artifact, EngineSpec
from shardwright.blocks import Rank
from shardwright.engines import engine_file
from shardwright.errors import InputError
from shardwright.runtime.backend import Tensors
from shardwright.storage.transfers import download
from shardwright.weights import Array


class Runner(Worker):
    """Of an encoder-decoder model it has the rank of both stacks. Each batch has its own cache."""

    def __init__(self, artifact: Artifact, rank: Rank) -> None:
        self._artifact, self._rank = artifact, rank
        self._engines: dict[str, Any] = {}
        self._caches: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._communicators: list[Any] = []

    def prepare(self) -> None:
        artifact, model = self._artifact, self._artifact.model
        engines = artifact.manifest.engines
        assert engines
        self._check_machine(engines.spec)
        checksums = {file.name: file.crc32 for file in engines.files}
        for stack in model.stacks:
            name = engine_file(model, stack, self._rank.index)
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "engine")
                download(artifact.store, artifact.file(engines.folder, name), path, checksums[name])
                self._engines[stack.role] = self._load(path, engines.spec)

    def new_group(self) -> bytes:
        import nccl.core

        return bytes(nccl.core.get_unique_id())

    def join(self, role: str, group: bytes) -> None:
        """Returns when all of the stage's ranks have called it."""
        import nccl.core

        tp, tp_rank = self._rank.split.tp, self._rank.tp_rank
        communicator = nccl.core.Communicator.init(
            tp, tp_rank, nccl.core.UniqueId.from_bytes(group)
        )
        self._communicators.append(communicator)
        self._engines[role].join(communicator.ptr)

    def run(self, role: str, batch: int | None, inputs: Tensors) -> Array | None:
        """Every rank of a stage has the same result, so only the first sends it."""
        result = self._engines[role].run(inputs, {} if batch is None else self._caches[batch])
        return result if self._rank.tp_rank == 0 else None

    def forget(self, batch: int) -> None:
        self._caches.pop(batch, None)

    def _check_machine(self, spec: EngineSpec) -> None:
        needed = {"torch": "torch", "tensorrt": "tensorrt>=11,<12"}
        if spec.builder == "rtx":
            needed = {"torch": "torch", "tensorrt_rtx": "tensorrt-rtx"}
        if self._rank.split.tp > 1:
            needed["nccl"] = "nccl4py[cu13]"
        if missing := [f"'{package}'" for name, package in needed.items() if not find_spec(name)]:
            raise InputError(
                f"to run the engines, each GPU node needs: pip install {' '.join(missing)}"
            )
        import torch

        if not torch.cuda.is_available():
            raise InputError(
                f"torch {torch.__version__} sees no GPU on the node that should run the engines. "
                "Install its CUDA build and a driver, or use --backend cpu"
            )

    def _load(self, path: Path, spec: EngineSpec) -> Any:
        from shardwright.runtime.engine import RankEngine

        return RankEngine(path, spec)
