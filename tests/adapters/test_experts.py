import json

import pytest
import torch
from safetensors.torch import save_file

from shardwright.errors import InputError
from tests.adapters.support import adapted, assert_equals, change_settings, change_tensors, merged
from tests.support.families import tiny_source, write_source
from tests.support.local import plan_of_checkpoint

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERTS = 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-moe", {"target_modules": SEVEN}),
        ("qwen3-moe-mixed", {"target_modules": "all-linear", "use_rslora": True}),
        ("mixtral", {"target_modules": "all-linear", "alpha_pattern": {"gate.weight": 5}}),
        ("mixtral-fused", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
        ("mixtral", {"target_modules": [], "target_parameters": FUSED[:1]}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
    ],
    ids=str,
)
def test_adapted_experts_equal_pefts(name, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **options)
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


def test_experts_that_share_a_matrix_equal_pefts_merge(tmp_path):
    options = {"target_modules": ["Wqkv"], "target_parameters": ["w1", "w2", "v1"]}
    source = merged(adapted("dbrx", tmp_path / "lora", **options))
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


def as_before_0_19(tensors):
    """The same products, with A along the outputs: PEFT 0.18's `o r e, e r i -> e i o`."""
    for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name].unflatten(0, (EXPERTS, -1)), tensors[other].unflatten(1, (-1, EXPERTS))
        tensors[name], tensors[other] = (
            b.permute(2, 1, 0).flatten(0, 1),
            a.permute(2, 1, 0).flatten(1),
        )
    return tensors


def test_the_older_layout_is_told_by_the_shapes(tmp_path):
    source = adapted("qwen3-moe", tmp_path / "lora", target_modules=[], target_parameters=FUSED)
    change_tensors(tmp_path / "lora", as_before_0_19)
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


def test_square_experts_are_told_by_the_release(tmp_path):
    base, lora = (
        write_source("mixtral", tmp_path / "base", intermediate_size=256),
        tmp_path / "lora",
    )
    source = adapted(base, lora, target_modules=[], target_parameters=FUSED[1:])
    assert_equals(source, lora, tmp_path / "new")
    change_tensors(lora, as_before_0_19)
    change_settings(lora, peft_version="0.19.0")
    assert_equals(source, lora, tmp_path / "old")
    change_settings(lora, peft_version=None)
    with pytest.raises(InputError, match="peft_version"):
        plan_of_checkpoint(base.folder, lora=lora)


@pytest.mark.parametrize("name", ["mixtral", "mixtral-fused"])
def test_an_adapter_of_transformers_4_on_single_experts(name, tmp_path):
    expected = adapted(name, tmp_path / "none", target_modules=["q_proj"], lora_alpha=0)
    a, b = torch.randn(8, 256) * 0.1, torch.randn(192, 8) * 0.1
    expected.model.model.model.layers[1].mlp.experts.gate_up_proj.data[2, 192:] += 2 * b @ a
    module, lora = (
        "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3",
        tmp_path / "lora",
    )
    lora.mkdir()
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, lora / "adapter_model.safetensors")
    (lora / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 16}))
    assert_equals(expected, lora, tmp_path / "out", folder=tiny_source(name).folder)
