"""One rank's engine on the GPU that this process sees: loading, binding and launching."""

import ctypes
import mmap
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch

from shardwright.artifact import EngineSpec
from shardwright.errors import InputError, JobError
from shardwright.runtime.backend import Tensors
from shardwright.weights import Array

MODULES = {"rtx": "tensorrt_rtx", "tensorrt": "tensorrt"}
DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "BOOL": torch.bool,
}
# The capsule keeps a pointer to its name, so the name must outlive it.
COMMUNICATOR_CAPSULE = b"ncclComm_t"
Cache = dict[str, Any]


class RankEngine:
    """torch holds the device's buffers."""

    device = "cuda"

    def __init__(self, path: Path, spec: EngineSpec) -> None:
        self._engine = self._load(path, spec)
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise JobError("the GPU has no room to run the engine. Build it with lower limits")

    def join(self, communicator: int) -> None:
        """Takes an `ncclComm_t`, and returns when all of the stage's ranks have called it."""
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        if not self._context.set_communicator(
            new_capsule(communicator, COMMUNICATOR_CAPSULE, None)
        ):
            raise JobError("TensorRT refused the NCCL communicator")

    def run(self, inputs: Tensors, cache: Cache) -> Array:
        """The logits or the hidden states, in float32. `cache` starts empty and is updated."""
        engine, context = self._engine, self._context
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        result = "logits" if "logits" in names else "output_states"
        bound = {}
        for name in (name for name in names if engine.get_tensor_mode(name).name == "INPUT"):
            bound[name] = self._input(name, inputs, cache)
            if not context.set_input_shape(name, tuple(bound[name].shape)):
                raise JobError(f"{name} of {list(bound[name].shape)} is beyond the engine's limits")
        bound |= {name.replace("past.", "present."): buffer for name, buffer in cache.items()}
        bound[result] = self._zeros(result, *context.get_tensor_shape(result))
        for name, buffer in bound.items():
            context.set_tensor_address(name, buffer.data_ptr())
        self._launch()
        return bound[result].float().cpu().numpy()

    def _input(self, name: str, inputs: Tensors, cache: Cache) -> Any:
        _, *sizes = self._engine.get_tensor_shape(name)
        if name.startswith("past."):
            if name not in cache:
                cache[name] = self._zeros(name, len(inputs["sequence_ids"]), *sizes)
            return cache[name]
        if name == "prompt_table" and name not in inputs:
            return self._zeros(name, 1, *sizes)
        return torch.tensor(inputs[name].copy(), dtype=self._dtype(name), device=self.device)

    def _zeros(self, name: str, *shape: int) -> Any:
        return torch.zeros(shape, dtype=self._dtype(name), device=self.device)

    def _dtype(self, name: str) -> Any:
        return DTYPES[self._engine.get_tensor_dtype(name).name]

    def _load(self, path: Path, spec: EngineSpec) -> Any:
        trt = import_module(MODULES[spec.builder])
        self._runtime, self._stream = trt.Runtime(trt.Logger(trt.Logger.ERROR)), torch.cuda.Stream()
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            engine = self._runtime.deserialize_cuda_engine(content)
        if engine is None:
            raise InputError(
                f"the engine is for {spec.gpu.name} and {trt.__name__} {spec.builder_version}, and "
                f"does not load on {torch.cuda.get_device_name()} with "
                f"{metadata.version(trt.__name__)}. Build again for this machine"
            )
        return engine

    def _launch(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        if not self._context.execute_async_v3(self._stream.cuda_stream):
            raise JobError("TensorRT could not launch the engine")
        self._stream.synchronize()
