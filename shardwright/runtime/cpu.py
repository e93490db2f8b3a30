"""Runs the ranks' graphs with onnxruntime, in float32, on the published bytes."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnxruntime

from shardwright.artifact import Artifact, Limits
from shardwright.blocks import Stack
from shardwright.graph import Emitter, Graph, joined_model, rank_graph
from shardwright.graph.export import rank_prefix
from shardwright.runtime.backend import Backend, Tensors, rope_threshold, through_stages
from shardwright.weights import DTYPES, Array

ERRORS_ONLY = 3

# The variable comes too late for a caller who imported onnxruntime before Shardwright.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()


class Stage:
    """The tensor-parallel ranks of one stage, joined at their collectives."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._inputs = {
            rank_prefix(tp_rank) + name: (name, port)
            for tp_rank, graph in enumerate(graphs)
            for name, port in graph.inputs.items()
        }
        weights = {
            rank_prefix(tp_rank) + name: weight.content
            for tp_rank, graph in enumerate(graphs)
            for name, weight in graph.weights.items()
        }
        options = onnxruntime.SessionOptions()
        # Among the optimisations is a lossy kernel for quantised weights.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = ERRORS_ONLY
        options.enable_cpu_mem_arena = False
        sizes = [content.nbytes for content in weights.values()]
        options.add_external_initializers_from_files_in_memory(
            list(weights), list(weights.values()), sizes
        )
        self._session = onnxruntime.InferenceSession(
            joined_model(graphs), options, ["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Tensors, cache: Tensors) -> Tensors:
        """Every rank's outputs, under its `rank_prefix`. `cache` starts empty and is updated."""
        feeds = {}
        for full_name, (name, port) in self._inputs.items():
            if name.startswith("past."):
                assert port.shape
                _, heads, slots, size = port.shape
                keys = inputs["sequence_ids" if slots == "slots" else "encoder_mask"]
                shape = (len(keys), int(heads), keys.shape[1], int(size))
                feeds[full_name] = _grown(cache.get(full_name), shape, port.dtype)
            else:
                feeds[full_name] = inputs[name].astype(DTYPES[port.dtype], copy=False)
        results = dict(zip(self._outputs, self._session.run(None, feeds), strict=True))
        for name in self._outputs:
            if ".present." in name:
                cache[name.replace(".present.", ".past.")] = results.pop(name)
        return results

    def forward(self, inputs: Tensors, cache: Tensors) -> Array:
        return main_result(self.run(inputs, cache))


def main_result(results: Tensors) -> Array:
    """The logits or the hidden states. Each rank has all of them."""
    logits = rank_prefix(0) + "logits"
    return results[logits if logits in results else rank_prefix(0) + "output_states"]


def _grown(past: Array | None, shape: tuple[int, ...], dtype: str) -> Array:
    """On the CPU a cache has only the slots in use."""
    grown = np.zeros(shape, DTYPES[dtype])
    if past is not None:
        grown[:, :, : past.shape[2]] = past
    return grown


class CpuBackend(Backend):
    """Bound by the model's positions alone. A stack is loaded when it is first run."""

    max_picks = sys.maxsize

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._model = artifact, artifact.model
        self.rope_threshold = rope_threshold(self._model.decoder)
        self._loaded: dict[tuple[str, bool], list[Stage]] = {}
        self.limits = Limits(
            max_batch_size=sys.maxsize,
            max_input_len=sys.maxsize,
            max_seq_len=self._model.decoder.max_positions,
            max_prompt_embedding_table_size=sys.maxsize,
        )

    def encode(self, inputs: Tensors) -> Array:
        return self._run(self._model.stacks[0], {}, inputs)

    def new_decoder(self) -> Callable[[Tensors], Array]:
        return partial(self._run, self._model.decoder, {})

    def _run(self, stack: Stack, cache: Tensors, inputs: Tensors) -> Array:
        key = stack.role, "prompt_table" in inputs
        if key not in self._loaded:
            stages = range(self._artifact.manifest.checkpoint.recipe.split.pp)
            self._loaded[key] = [self._load(stack, pp_rank, key[1]) for pp_rank in stages]
        return through_stages([partial(s.forward, cache=cache) for s in self._loaded[key]], inputs)

    def _load(self, stack: Stack, pp_rank: int, has_prompt_table: bool) -> Stage:
        emitters = stage_emitters(self._artifact, stack, pp_rank, has_prompt_table)
        return Stage([rank_graph(emit) for emit in emitters])


def stage_emitters(
    artifact: Artifact, stack: Stack, pp_rank: int, has_prompt_table: bool = False
) -> list[Emitter]:
    manifest = artifact.manifest
    pad_token = manifest.model.tokens.pad
    return [
        Emitter(artifact.rank_weights(stack, rank), rank, "float32", pad_token, has_prompt_table)
        for rank in manifest.checkpoint.recipe.split.ranks()
        if rank.pp_rank == pp_rank
    ]
