"""TensorRT-LLM runs a checkpoint as its source, or the checkpoint never reaches it."""

import json

import numpy as np
import pytest

from shardwright import InputError
from shardwright.formats.trtllm import config
from shardwright.planning import ranks
from shardwright.runtime import load
from tests.families.checks import EXACT, TOLERANCE, assert_parity, config_of, edited, label
from tests.formats import as_trtllm
from tests.quantization.packed_sources import write_packed
from tests.quantization.support import options_of, rank_tensors, relative_error, write_ids
from tests.support.families import longrope, tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.verification.support import verification_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 24}
OWN_YARN = {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.3, "attention_factor": 1.4}}
OWN_LONGROPE = longrope(12) | {"partial_rotary_factor": 0.75, "attention_factor": 1.5}
DENSE_SMALL = {"dense_attention_every_n_layers": 1, "dummy_token_indices": []}
NO_WINDOW = {"sliding_window": None}


def folder_of(artifact, dest):
    return dest / artifact.manifest.checkpoint.folder


def source_of(name, changes, tmp_path):
    return write_source(name, tmp_path / "in", **changes) if changes else tiny_source(name)


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("gpt2-layer-scaled", {}, {"pp": 2}),
        ("gpt2", {"scale_attn_weights": False}, {}),
        ("llama-biases", OWN_YARN, {}),
        ("qwen2", {"rope_parameters": YARN}, {}),
        ("qwen3", OWN_YARN | {"rms_norm_eps": 0.05}, {}),
        ("starcoder2", OWN_YARN | NO_WINDOW, {}),
        ("phi3-longrope", {"rope_parameters": longrope(16) | {"factor": 16.0}}, {}),
        ("phi4-mini", {"rope_parameters": OWN_LONGROPE}, {}),
        ("phi3", NO_WINDOW, {"pp": 2}),
        ("phi3", NO_WINDOW | {"head_dim": 64}, {}),
        ("phi3", NO_WINDOW | {"hidden_act": "relu"}, {}),
        ("phi3-small", DENSE_SMALL | {"mup_attn_multiplier": 7.0}, {}),
        ("phi3-small", DENSE_SMALL | {"mup_use_scaling": False, "rope_position_scale": 0.5}, {}),
        ("grok1", {"embedding_multiplier_scale": 3.0, "attn_output_multiplier": 0.5}, {}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_its_class_and_our_graph_both_give_the_sources_logits(name, changes, options, tmp_path):
    source, dest = source_of(name, changes, tmp_path), tmp_path / "out"
    artifact = convert_locally(source.folder, dest, builder="none", **EXACT, **options)
    ids = source.inputs(length=40)["input_ids"].clip(min=1)
    expected = source.logits(ids)
    found = as_trtllm.logits(folder_of(artifact, dest), ids)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2 * TOLERANCE)
    assert_parity(artifact, {"input_ids": ids}, expected, 2 * TOLERANCE)


def test_a_gptq_source_keeps_its_integers_and_takes_the_factor_in_its_scales(tmp_path):
    def convert(name, **changes):
        floats = write_source("llama", tmp_path / f"{name}-floats", **changes)
        source = write_packed(floats, tmp_path / name, "gptq")
        return rank_tensors(convert_locally(source.folder, tmp_path / f"{name}-out"))

    plain, folded = convert("plain"), convert("yarn", **OWN_YARN)
    qkv, factors = "transformer.layers.1.attention.qkv", np.repeat([1.4**2, 1], [512, 256])
    assert folded[f"{qkv}.weight"].tobytes() == plain[f"{qkv}.weight"].tobytes()
    for name in (f"{qkv}.weights_scaling_factor", f"{qkv}.zero"):
        np.testing.assert_allclose(folded[name], plain[name] * factors, rtol=2e-3)


def test_grok1_keeps_its_integers_and_takes_the_factor_in_its_scales(tmp_path):
    def convert(multiplier):
        source = write_source(
            "grok1", tmp_path / f"{multiplier}", attn_output_multiplier=multiplier
        )
        return rank_tensors(convert_locally(source.folder, tmp_path / f"{multiplier}-out"))

    once, twice, qkv = convert(0.25), convert(0.5), "transformer.layers.0.attention.qkv"
    np.testing.assert_array_equal(once[f"{qkv}.weight"], twice[f"{qkv}.weight"])
    ratios = twice[f"{qkv}.per_channel_scale"] / once[f"{qkv}.per_channel_scale"]
    assert (ratios[:256] == 2).all()
    assert (ratios[256:] == 1).all()


@pytest.mark.parametrize("scheme", ["smoothquant-static", "fp8", "fp8-per-token", "int4-awq"])
def test_calibration_and_verification_follow_the_fold(scheme, tmp_path):
    options = options_of(scheme, write_ids(tmp_path / "ids.jsonl"))
    source = tiny_source("gpt2-layer-scaled")
    artifact = convert_locally(source.folder, tmp_path / "out", tp=2, builder="none", **options)
    assert verification_of(artifact).passed


def test_quantised_attentions_that_drop_q_scaling_get_it_in_the_weights(tmp_path):
    source = write_source("gpt2", tmp_path, scale_attn_weights=False).folder
    assert config_of(plan_of_checkpoint(source))["q_scaling"] < 1
    options = options_of("fp8-per-token", None)
    assert config_of(plan_of_checkpoint(source, builder="none", **options))["q_scaling"] == 1


def test_both_halves_of_an_excluded_phi3_matrix_stay_in_floats(tmp_path):
    options = {"pp": 3, "quant": "int8", "exclude": "gate_up_proj"}
    artifact = convert_locally(tiny_source("phi3").folder, tmp_path, builder="none", **options)
    tensors = rank_tensors(artifact)
    kinds = [tensors[f"transformer.layers.0.mlp.{x}.weight"].dtype for x in ("fc", "gate", "proj")]
    assert [kind == np.int8 for kind in kinds] == [False, False, True]
    assert verification_of(artifact).passed


def test_gate_and_up_share_one_static_fp8_scale(tmp_path):
    def louder(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 3

    source = edited("llama", tmp_path / "in", tensors=louder)
    supplied = {
        f"{name}_{side}": [0.002 * (n + 1)] * 3
        for n, name in enumerate(("qkv", "dense", "fc", "gate", "proj"))
        for side in ("act", "weights")
    }
    (tmp_path / "scales.json").write_text(json.dumps(supplied))
    ways = {
        "calibration": write_ids(tmp_path / "ids.jsonl"),
        "fp8_scales": tmp_path / "scales.json",
    }
    for option, path in ways.items():
        tensors = rank_tensors(
            convert_locally(source, tmp_path / option, quant="fp8", **{option: str(path)})
        )
        for scale in ("weights_scaling_factor", "activation_scaling_factor"):
            fc, gate = (tensors[f"transformer.layers.1.mlp.{x}.{scale}"] for x in ("fc", "gate"))
            assert fc == gate


@pytest.mark.parametrize(
    ("name", "changes", "options", "reason"),
    [
        ("qwen3", {"attention_bias": True}, {}, "leaves out the bias"),
        ("qwen3", {}, {"trtllm_version": "0.17"}, "--trtllm-version 1.1"),
        ("qwen2-yarn-window", {}, {"trtllm_version": "0.17"}, "not known to apply YaRN"),
        ("qwen3-moe-mixed", {}, {}, "experts in every layer or in none"),
        ("dbrx", {"norm_order": 2.0}, {}, "2-norm"),
        ("phi3-longrope", {}, {"pp": 2}, "Use --pp 1"),
        ("phi4-mini", {}, {"trtllm_version": "0.17"}, "whole heads"),
        ("phi3-small", {}, {"tp": 2}, "numbers the heads from 0 on each rank. Use --tp 1;"),
        ("ft-alibi-post-norm", {}, {}, "normalises only before"),
        ("ft-gpt", {"activation_function": "reglu"}, {}, "no gated relu"),
        ("bart", {}, {"tp": 2, "trtllm_version": "0.17"}, "no padded vocabulary"),
        ("qwen3", {}, {"quant": "fp8", "activation_scales": "per-token"}, "another --quant"),
    ],
    ids=label,
)
def test_what_cannot_be_folded_never_reaches_it(name, changes, options, reason, tmp_path):
    folder = source_of(name, changes, tmp_path).folder
    for builder in ("none", "trtllm"):
        with pytest.raises(InputError, match="--builder rtx or tensorrt") as refusal:
            plan_of_checkpoint(folder, builder=builder, **options)
        assert reason in str(refusal.value)
    for text in plan_of_checkpoint(folder, builder="auto", **options).output.documents.values():
        assert json.loads(text)["architecture"].startswith("NotLoadableAs")


@pytest.mark.parametrize(("tp", "is_right"), [(4, True), (8, False)])
def test_32_sparse_heads_with_a_stride_of_8_are_right_up_to_tp_4(tp, is_right, tmp_path):
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "blocksparse_vert_stride": 8}
    architecture = config_of(
        plan_of_checkpoint(write_source("phi3-small", tmp_path, **sizes).folder, tp=tp)
    )["architecture"]
    assert (architecture == "Phi3SmallForCausalLM") == is_right


def test_weights_that_a_run_time_adapter_is_added_to_are_not_rescaled():
    folder = tiny_source("gpt2-layer-scaled").folder
    with pytest.raises(InputError, match=r"attn_q rescaled.* --lora in place"):
        plan_of_checkpoint(folder, builder="none", lora_target_modules="attn_q,attn_v")
    assert not plan_of_checkpoint(
        folder, builder="none", lora_target_modules="attn_v"
    ).output.caveats


@pytest.mark.parametrize(("name", "options"), [("gpt2-layer-scaled", {}), ("phi3", {"pp": 2})])
def test_an_artifact_from_before_folding(name, options, tmp_path, monkeypatch):
    source, old_dest = tiny_source(name), tmp_path / "old"
    with monkeypatch.context() as earlier:
        earlier.setattr(ranks, "folded", lambda model, recipe: model)
        earlier.setattr(config, "limit", lambda model, recipe: None)
        old = convert_locally(source.folder, old_dest, **EXACT, **options)
    assert verification_of(old).passed
    with pytest.raises(InputError, match="Convert the original source again"):
        plan_of_checkpoint(old_dest, builder="none")

    new = convert_locally(old_dest, tmp_path / "new", builder="rtx")
    assert new.manifest.checkpoint.id != old.manifest.checkpoint.id
    assert "NotLoadableAs" in (folder_of(new, tmp_path / "new") / "config.json").read_text()
    assert "reject" in new.manifest.caveats[0]
    assert plan_of_checkpoint(tmp_path / "new").id == new.manifest.checkpoint.id
    inputs = source.inputs()
    assert relative_error(load(new).logits(**inputs), source.logits(**inputs)) < TOLERANCE
