"""Each rank's tensors against slices that the test cuts from the source itself.

Logits cannot show a swap that the writer and the graph share, such as gate for up.
"""

import numpy as np
import pytest

from shardwright.kernels import reference
from tests.families.checks import EXACT
from tests.formats.by_hand import HEADS, whole_stacks
from tests.formats.stored import rank_tensors
from tests.support.families import FAMILIES, tiny_source
from tests.support.local import convert_locally

STORED_DIFFERENTLY = ("llama-biases", "mixtral-fused", "starcoder-multi-head", "santacoder")
NAMES = (*FAMILIES, *STORED_DIFFERENTLY, "ft-rotary-gated", "bart-untied")
PROJECTIONS = ("qkv", "dense", "fc", "gate", "proj")


def share(array, index, count, axis, multiple=1):
    """One of `count` equal runs, after zeros have made each a multiple of `multiple`."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % (count * multiple))
    return np.split(np.pad(array, padding), count, axis)[index]


def layer_share(name, module, part, tp, tp_rank, moe_ep, multiple):
    kind = name.rpartition(".")[2]
    arrays = [each[part] for each in module] if isinstance(module, list) else [module[part]]
    if kind == "qkv":
        # A rank's K and V are those of the KV heads that its query heads use.
        ways = min(HEADS * len(arrays[1]) // len(arrays[0]), tp)
        keys_values = (share(array, tp_rank * ways // tp, ways, 0) for array in arrays[1:])
        return np.concatenate([share(arrays[0], tp_rank, tp, 0), *keys_values])
    if arrays[0].ndim == 3:
        own = (share(array, tp_rank % moe_ep, moe_ep, 0) for array in arrays)
        place, axis = (tp_rank // moe_ep, tp // moe_ep), 1 if kind == "fc" else 2
        return np.concatenate([share(array, *place, axis, multiple) for array in own], axis)
    if kind in ("fc", "gate"):
        return np.concatenate([share(array, tp_rank, tp, 0, multiple) for array in arrays])
    if kind in ("dense", "proj") and part == "weight":
        return share(arrays[0], tp_rank, tp, 1, multiple if kind == "proj" else 1)
    return arrays[0]


def rank_share(outer, layers, rank, tp, pp, moe_ep, multiple=1):
    stage, tp_rank = divmod(rank, tp)
    tensors = {}
    for name, module in outer.items():
        if stage == (pp - 1 if name in ("lm_head", "transformer.ln_f") else 0):
            for part, array in (module or {}).items():
                tensors[f"{name}.{part}"] = (
                    share(array, tp_rank, tp, 0) if name == "lm_head" else array
                )
    for local, index in enumerate(np.array_split(range(len(layers)), pp)[stage]):
        for name, module in layers[index].items():
            for part in module[0] if isinstance(module, list) else module or ():
                array = layer_share(name, module, part, tp, tp_rank, moe_ep, multiple)
                tensors[f"transformer.layers.{local}.{name}.{part}"] = array
    return tensors


def assert_same(stored, expected):
    assert sorted(stored) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(stored[name], array, name, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_float_tensors_are_the_sources_slices(name, tmp_path):
    source = tiny_source(name)
    split = {"tp": 4, "pp": 2, "moe_ep": 2 if source.has_experts else 1}
    if name == "phi3":
        # With stages it is written as a Llama.
        split["pp"] = 1
    artifact = convert_locally(source.folder, tmp_path, **split, **EXACT)
    for folder, (outer, layers) in whole_stacks(source).items():
        for rank in range(4 * split["pp"]):
            assert_same(
                rank_tensors(artifact, rank, folder), rank_share(outer, layers, rank, **split)
            )


@pytest.mark.parametrize(
    ("name", "bits", "gpu", "layout"),
    [
        *((name, 8, "L40S", "sm80") for name in FAMILIES if name not in ("grok1", "phi3-small")),
        ("gpt2", 4, "A100", "sm80"),
        ("mixtral", 8, "B200", "plain"),
    ],
)
def test_integer_bytes_are_the_numpy_reference_of_the_slice(name, bits, gpu, layout, tmp_path):
    source = tiny_source(name)
    artifact = convert_locally(
        source.folder, tmp_path, tp=2, quant=f"int{bits}", gpu=gpu, dtype="float16"
    )
    for folder, (outer, layers) in whole_stacks(source).items():
        for rank in range(2):
            expected = {}
            for key, array in rank_share(outer, layers, rank, 2, 1, 1, multiple=64).items():
                module, _, part = key.rpartition(".")
                expected[key] = array if module.endswith("router") else array.astype(np.float16)
                if part == "weight" and module.rpartition(".")[2] in PROJECTIONS:
                    own_layout = "sm80" if array.ndim == 3 else layout
                    found = reference.quantize(expected[key].swapaxes(-1, -2), bits, own_layout)
                    expected[key], expected[f"{module}.per_channel_scale"] = found
            assert_same(rank_tensors(artifact, rank, folder), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_parallel_embeddings_are_padded_and_split(axis, tmp_path):
    source = tiny_source("gpt2")
    options = {"parallel_embedding": True, "embedding_sharding_dim": axis}
    artifact = convert_locally(source.folder, tmp_path, tp=2, **options, **EXACT)
    outer, _ = whole_stacks(source)[""]
    for rank in range(2):
        for table in ("transformer.vocab_embedding", "transformer.position_embedding"):
            expected = share(outer[table]["weight"], rank, 2, axis)
            np.testing.assert_array_equal(rank_tensors(artifact, rank)[f"{table}.weight"], expected)
