"""Stored values against each scheme's formulas, on peaks that hooks in transformers record."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tests.quantization.support import CALIBRATION_IDS, rank_tensors
from tests.support.families import tiny_source
from tests.support.local import convert_locally

FP8 = ml_dtypes.float8_e4m3fn
LAYER = "transformer.layers.1"
MODULES = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.fc": ("mlp.gate_proj",),
    "mlp.gate": ("mlp.up_proj",),
    "mlp.proj": ("mlp.down_proj",),
}
BY_INPUT = ("attention.dense", "mlp.proj")


@cache
def observed():
    """Of the Llama's layer 1: each module's weight, input and output, and the cache's peak."""
    model, seen = tiny_source("llama").model, {}

    def record(module, inputs, output):
        seen[module] = [t.detach().flatten(0, -2).numpy() for t in (module.weight, *inputs, output)]

    layer = model.model.layers[1]
    modules = {name: layer.get_submodule(name) for names in MODULES.values() for name in names}
    hooks = [module.register_forward_hook(record) for module in modules.values()]
    with torch.no_grad():
        cached = model(CALIBRATION_IDS, use_cache=True).past_key_values.layers[1]
    for hook in hooks:
        hook.remove()
    peak = max(cached.keys.abs().max(), cached.values.abs().max()).item()
    return {name: seen[module] for name, module in modules.items()}, peak


def parts_of(name):
    return [observed()[0][source] for source in MODULES[name]]


def share(name, parts):
    """Rank 1 of 2's, of a matrix given in parts."""
    return np.concatenate([np.split(part, 2, int(name in BY_INPUT))[1] for part in parts])


def fused_with(name):
    return ("mlp.fc", "mlp.gate") if name in ("mlp.fc", "mlp.gate") else (name,)


def converted(tmp_path, **options):
    source = tiny_source("llama").folder
    return rank_tensors(convert_locally(source, tmp_path, tp=2, dtype="float32", **options), 1)


def assert_nearly_equal_codes(found, expected):
    """The peaks differ in their last bits, which tips a few near ties."""
    assert found.dtype == expected.dtype
    assert (found != expected).mean() < 1e-3


@pytest.mark.parametrize(("kv_cache", "largest"), [("fp8", 448), ("int8", 127)])
def test_fp8_and_the_cache(tmp_path, calibration, kv_cache, largest):
    stored = converted(tmp_path, quant="fp8", kv_cache=kv_cache, calibration=calibration)
    for name in MODULES:
        weights, inputs, _ = zip(*parts_of(name), strict=True)
        fused = (weight for other in fused_with(name) for weight, *_ in parts_of(other))
        scale = max(np.abs(weight).max() for weight in fused) / np.float32(448)
        assert_allclose(stored[f"{LAYER}.{name}.weights_scaling_factor"], [scale], 1e-6)
        expected = [np.abs(inputs[0]).max() / 448]
        assert_allclose(stored[f"{LAYER}.{name}.activation_scaling_factor"], expected, 1e-4)
        codes = (share(name, weights) / scale).astype(FP8)
        assert_array_equal(stored[f"{LAYER}.{name}.weight"].view(np.uint8), codes.view(np.uint8))
    expected = [observed()[1] / largest]
    assert_allclose(stored[f"{LAYER}.attention.kv_cache_scaling_factor"], expected, 1e-4)


def test_fp8_scales_from_a_file(tmp_path):
    names = [name.partition(".")[2] for name in MODULES]
    scales = {f"{name}_weights": [0.1, 0.002 + n / 1e4, 0.3] for n, name in enumerate(names)}
    scales |= {f"{name}_act": [1, 0.05 + n / 100, 3] for n, name in enumerate(names)}
    (tmp_path / "scales.json").write_text(json.dumps(scales | {"qkv_output": [1, 4, 1]}))
    options = {"quant": "fp8", "kv_cache": "fp8", "fp8_scales": tmp_path / "scales.json"}
    stored = converted(tmp_path / "out", **options)
    assert not (tmp_path / "out" / "calibration").exists()
    assert stored[f"{LAYER}.attention.kv_cache_scaling_factor"] == 0.25
    for name in MODULES:
        short = max(fused_with(name), key=list(MODULES).index).partition(".")[2]
        scale = np.float32(scales[f"{short}_weights"][1])
        assert stored[f"{LAYER}.{name}.weights_scaling_factor"] == scale
        assert stored[f"{LAYER}.{name}.activation_scaling_factor"] == scales[f"{short}_act"][1]
        codes = (share(name, [weight for weight, *_ in parts_of(name)]) / scale).astype(FP8)
        assert_array_equal(stored[f"{LAYER}.{name}.weight"].view(np.uint8), codes.view(np.uint8))


@pytest.mark.parametrize("weight_scales", ["per-channel", "per-tensor"])
@pytest.mark.parametrize("activation_scales", ["per-token", "static"])
def test_smoothquant(tmp_path, calibration, weight_scales, activation_scales):
    alpha, is_static = 0.7, activation_scales == "static"
    settings = {"weight_scales": weight_scales, "activation_scales": activation_scales}
    stored = converted(
        tmp_path, quant="smoothquant", smoothquant_alpha=alpha, calibration=calibration, **settings
    )
    layer = tiny_source("llama").model.model.layers[1]
    norms = {
        "attention.qkv": ("input_layernorm", layer.input_layernorm),
        "mlp.fc": ("post_layernorm", layer.post_attention_layernorm),
    }
    for name in MODULES:
        weights, inputs, outputs = zip(*parts_of(name), strict=True)
        readers = fused_with(name)
        together = np.concatenate([part[0] for reader in readers for part in parts_of(reader)])
        smoother = np.abs(inputs[0]).max(0) ** alpha / np.abs(together).max(0) ** (1 - alpha)
        smoothed = [weight * smoother for weight in weights]
        peaks = [np.abs(weight).max(1, keepdims=True) for weight in smoothed]
        if weight_scales == "per-tensor":
            peaks = [np.full_like(part, part.max()) for part in peaks]
        codes = [np.rint(w * 127 / m).astype(np.int8) for w, m in zip(smoothed, peaks, strict=True)]
        assert_nearly_equal_codes(stored[f"{LAYER}.{name}.weight"], share(name, codes))
        m = (peaks[0] if name in BY_INPUT else share(name, peaks)).T
        m = m[:, :1] if weight_scales == "per-tensor" and name != "attention.qkv" else m
        x, y = np.abs(inputs[0] / smoother).max(), max(np.abs(part).max() for part in outputs)
        expected = {f"{name}.per_channel_scale": m / 127 * (x / y if is_static else 1)}
        if is_static:
            expected[f"{name}.act_scale"] = [[y / 127]]
        if name in norms:
            norm_name, norm = norms[name]
            expected[f"{norm_name}.weight"] = norm.weight.detach().numpy() / smoother
            expected[f"{norm_name}.scale_to_int"] = [127 / x if is_static else 1]
        if name in BY_INPUT:
            expected[f"{name}.smoother"] = share(name, [smoother[None]])
            if is_static:
                expected[f"{name.partition('.')[0]}.quantization_scaling_factor"] = [127 / x]
        for suffix, values in expected.items():
            assert_allclose(stored[f"{LAYER}.{suffix}"], np.float32(values), 1e-4, strict=True)


def awq_weight(stored, name):
    """What TensorRT-LLM makes of the three tensors: `[outputs, inputs]`."""
    pairs, scales = (stored[f"{name}.{suffix}"] for suffix in ("weight", "weights_scaling_factor"))
    integers = np.stack([pairs << 4 >> 4, pairs >> 4], 1).reshape(-1, pairs.shape[1])
    return integers * scales.repeat(64, 1) * stored.get(f"{name}.prequant_scaling_factor", 1)


def test_plain_groups_are_within_half_a_step(tmp_path):
    stored = converted(tmp_path, quant="int4", group_size=64)
    for name in ("attention.qkv", "attention.dense"):
        weight = share(name, [weight for weight, *_ in parts_of(name)])
        steps = stored[f"{LAYER}.{name}.weights_scaling_factor"].repeat(64, 1)
        assert (np.abs(awq_weight(stored, f"{LAYER}.{name}") - weight) <= steps * 0.5001).all()
        peaks = np.abs(weight).reshape(len(weight), -1, 64).max(2).repeat(64, 1)
        assert (steps <= peaks / 7.4999).all()


def test_awq_protects_the_inputs_that_are_large(tmp_path, calibration):
    model = tiny_source("llama").model
    outlying = type(model)(model.config).eval()
    outlying.load_state_dict(model.state_dict())
    layer = outlying.model.layers[0]
    with torch.no_grad():
        layer.input_layernorm.weight[::50] *= 20
        unseen = layer.input_layernorm(outlying.model.embed_tokens.weight).numpy()
    outlying.save_pretrained(tmp_path / "source")
    queries = layer.self_attn.q_proj.weight.detach().numpy()

    def output_error(**options):
        artifact = convert_locally(tmp_path / "source", tmp_path / "out", group_size=64, **options)
        stored = awq_weight(rank_tensors(artifact), "transformer.layers.0.attention.qkv")
        return np.linalg.norm(unseen @ (stored[: len(queries)] - queries).T)

    assert output_error(quant="int4-awq", calibration=calibration) < 0.8 * output_error(
        quant="int4"
    )
