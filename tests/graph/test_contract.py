"""The graphs as a runtime or TensorRT sees them. Their values are tested through the runtime."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from shardwright.blocks.attention import alibi_slopes
from shardwright.graph import Emitter, rank_graph, rank_model
from tests.support.families import tiny_source
from tests.support.local import convert_locally

PAGE = Path(__file__).parents[2] / "docs" / "engines.md"


def graphs_of(name, dest, **options):
    artifact = convert_locally(tiny_source(name).folder, dest, **options)
    return [
        rank_graph(Emitter(artifact.rank_weights(stack, rank), rank, "float16", None, True))
        for stack in artifact.manifest.blocks.stacks
        for rank in artifact.manifest.checkpoint.recipe.split.ranks()
    ]


def test_the_page_lists_exactly_the_inputs_and_outputs(tmp_path):
    names = set()
    for graph in graphs_of("bart", tmp_path, pp=2):
        names |= {re.sub(r"\.\d+\.", ".L.", name) for name in graph.inputs | graph.outputs}
    section = PAGE.read_text().split("## Inputs and outputs")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(cells))) == names


@pytest.mark.parametrize("name", ["phi3-small", "grok1", "bart"])
def test_onnx_finds_the_types_and_shapes_consistent(tmp_path, name):
    for graph in graphs_of(name, tmp_path, quant="int8"):
        model = onnx.load_from_string(rank_model(graph, {}))
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def test_a_rank_holds_its_own_experts_as_integers_each_in_a_branch(tmp_path):
    for tp_rank, graph in enumerate(graphs_of("mixtral", tmp_path, tp=2, moe_ep=2, quant="int4")):
        found = (re.search(r"mlp\.(fc|proj)\.(\d)\.weight", name) for name in graph.weights)
        experts = {(int(m[2]), graph.weights[m.string].dtype) for m in found if m}
        assert experts == {(2 * tp_rank, "int4"), (2 * tp_rank + 1, "int4")}
        operators = Counter(node.operator for node in graph.nodes)
        layers = 3
        assert operators["If"] == 2 * layers
        assert operators["DequantizeLinear"] == 2 * layers, "only attention's are outside a branch"
        assert operators["DistCollective"] == 2 * layers + 1


@pytest.mark.parametrize("heads", [1, 8, 12, 20])
def test_alibi_has_blooms_slopes(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(alibi_slopes(heads), expected, rtol=1e-5)
