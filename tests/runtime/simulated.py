"""A stand-in for a TensorRT engine, so that the back end's own code runs without a GPU.

It runs the rank's graph with onnxruntime on the addresses that were bound, and enforces the
engine's bounds. It shows that we keep our own contract, and nothing about TensorRT.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from shardwright.actors.runner import Runner
from shardwright.engines.network import emitted_graph
from shardwright.engines.sizes import size_bounds
from shardwright.graph import Graph
from shardwright.runtime.cpu import Stage
from shardwright.runtime.engine import RankEngine

TYPE_NAMES = {"float32": "FLOAT", "int32": "INT32", "bool": "BOOL"}


class Simulation:
    """Both the engine and its execution context."""

    def __init__(self, graph, bounds):
        self._session, self._bounds = Stage([graph])._session, bounds
        self._inputs, self._ports = graph.inputs, graph.inputs | graph.outputs
        self.num_io_tensors, self._shapes, self._addresses = len(self._ports), {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        return SimpleNamespace(name="INPUT" if name in self._inputs else "OUTPUT")

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=TYPE_NAMES[self._ports[name].dtype])

    def get_tensor_shape(self, name):
        known = {size: most for size, (least, _, most) in self._bounds.items() if least == most}
        for other, shape in self._shapes.items():
            known |= dict(zip(self._ports[other].shape, shape, strict=True))
        return [known.get(s, -1) if isinstance(s, str) else s for s in self._ports[name].shape]

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return all(
            self._bounds[size].least <= found <= self._bounds[size].most
            if isinstance(size, str)
            else found == size
            for size, found in zip(self._ports[name].shape, shape, strict=True)
        )

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def launch(self):
        feeds = {f"rank0.{name}": self._buffer(name, self._shapes[name]) for name in self._inputs}
        results = self._session.run(None, feeds)
        for output, result in zip(self._session.get_outputs(), results, strict=True):
            self._buffer(output.name.removeprefix("rank0."), result.shape)[...] = result
        self._addresses.clear()

    def _buffer(self, name, shape):
        element = np.ctypeslib.as_ctypes_type(np.dtype(self._ports[name].dtype))
        pointer = ctypes.cast(self._addresses[name], ctypes.POINTER(element))
        return np.ctypeslib.as_array(pointer, shape)


class SimulatedEngine(RankEngine):
    device = "cpu"

    def _load(self, simulation, spec):
        return simulation

    def _launch(self):
        self._engine.launch()


class SimulatedRunner(Runner):
    """Its "engine" files hold the role of their stack."""

    def _check_machine(self, spec):
        pass

    def _load(self, path, spec):
        stack = getattr(self._artifact.model, path.read_text())
        graph = emitted_graph(self._artifact, spec, stack, self._rank, Graph())
        return SimulatedEngine(Simulation(graph, size_bounds(spec.limits, stack)), spec)
