"""Published dimensions, and sizes that do not divide."""

import math

import numpy as np
import pytest

from shardwright import InputError
from shardwright.runtime import load
from tests.families.checks import EXACT, assert_converts_like, config_of
from tests.families.published import PUBLISHED, llama_kin
from tests.support.families import write_source
from tests.support.local import convert_locally, plan_of_checkpoint


def tensors_of(checkpoint_plan, rank):
    file = checkpoint_plan.output.tensor_files[rank]
    return {tensor.name: tensor.shape for product in file.products for tensor in product.tensors}


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Grok-1", 316.5),
        ("DBRX", 131.6),
        ("Phi-3-medium", 14.0),
        ("StarCoder", 15.8),
        ("mBART-50", 1.1),
    ],
)
def test_a_published_model_is_planned_whole(name, billions, tmp_path):
    """Its parameters, with a tied table counted for each of its users."""
    files = plan_of_checkpoint(PUBLISHED[name](tmp_path), quant="none").output.tensor_files
    shapes = (product.value.shape for file in files for product in file.products)
    assert round(sum(map(math.prod, shapes)) / 1e9, 1) == billions


def test_phi3_medium_is_refused_at_tp_4_with_the_sizes_that_work(tmp_path):
    with pytest.raises(InputError, match=r"10 KV heads.*--tp can be 1, 2, 5, 10, 20, 40$"):
        plan_of_checkpoint(PUBLISHED["Phi-3-medium"](tmp_path), tp=4)


@pytest.mark.parametrize(
    ("hidden", "inner", "quant", "tp", "padded"),
    [(4096, 11008, "int4", 8, 11264), (8192, 29568, "int8", 4, 29696)],
)
def test_a_feed_forward_is_padded_for_the_kernels(hidden, inner, quant, tp, padded, tmp_path):
    folder = llama_kin(tmp_path, "llama", 2, hidden, hidden // 128, 8, inner, 32000)
    checkpoint_plan = plan_of_checkpoint(folder, quant=quant, tp=tp)
    assert config_of(checkpoint_plan)["intermediate_size"] == padded
    assert (
        tensors_of(checkpoint_plan, tp - 1)["transformer.layers.1.mlp.proj.weight"][0]
        == padded // tp
    )


@pytest.mark.parametrize("name", ["llama", "phi3", "mixtral"])
def test_padding_a_feed_forward_changes_no_logit(name, tmp_path):
    source = write_source(name, tmp_path / "in", intermediate_size=100)
    assert_converts_like(source, source.folder, tmp_path / "out", tp=8)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("gpt2", {"vocab_size": 50257, "n_embd": 32}), ("bart", {"vocab_size": 50265, "d_model": 32})],
)
def test_a_padded_token_has_no_logit(name, sizes, tmp_path):
    source = write_source(name, tmp_path / "in", **sizes)
    inputs = source.inputs()
    found = load(convert_locally(source.folder, tmp_path / "out", tp=4, **EXACT)).logits(**inputs)
    assert found.shape[-1] == sizes["vocab_size"]
    np.testing.assert_allclose(found, source.logits(**inputs), rtol=0, atol=1e-4)


def test_five_tied_layers_over_two_stages_are_each_there_once(tmp_path):
    source = write_source("qwen2", tmp_path / "in", num_hidden_layers=5)
    checkpoint_plan = plan_of_checkpoint(source.folder, tp=2, pp=2)
    stages = [tensors_of(checkpoint_plan, rank) for rank in (0, 2)]
    assert [sum(name.endswith("qkv.weight") for name in stage) for stage in stages] == [3, 2]
    assert ["lm_head.weight" in stage for stage in stages] == [False, True]
    assert_converts_like(source, source.folder, tmp_path / "out", tp=2, pp=2)


@pytest.mark.parametrize(("moe_tp", "moe_ep"), [(2, 1), (1, 2), (2, 2)])
def test_a_narrow_dbrx_whose_activations_pass_the_clip(moe_tp, moe_ep, tmp_path):
    source = write_source("dbrx", tmp_path / "in", d_model=128)
    split = {"tp": moe_tp * moe_ep, "moe_tp": moe_tp, "moe_ep": moe_ep}
    assert_converts_like(source, source.folder, tmp_path / "out", **split)
    inputs = source.inputs()
    clipped = source.logits(**inputs)
    for block in source.model.transformer.blocks:
        block.norm_attn_norm.attn.clip_qkv = 100
    assert abs(source.logits(**inputs) - clipped).max() > 0.1
