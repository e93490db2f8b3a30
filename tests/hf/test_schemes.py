"""Each scheme, against transformers with compressed-tensors."""

import json

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from safetensors.torch import save_file

from tests.adapters.support import adapted
from tests.hf.consumer import (
    convert,
    distance,
    loaded,
    logits_of,
    our_logits,
    read_json,
    stored,
    their_logits,
)
from tests.support.families import tiny_source, write_source

EXACT = 1e-5
SCHEMES = {
    "fp8-static": ("fp8", "FP8", 0.03),
    "fp8-dynamic": ("fp8", "FP8_DYNAMIC", 0.03),
    "int8-group": ("int8", "W8A16", 0.009),
    "int4-group": ("int4", "W4A16", 0.11),
}
"""`--quant`, compressed-tensors' preset, and the relative error of so rounding normal weights."""


def options_for(scheme, calibration):
    return {"quant": SCHEMES[scheme][0], "calibration": calibration if "static" in scheme else None}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_mixtral_loads_with_the_sources_weights_and_our_logits(
    scheme, tmp_path, calibration, stop_rounding_inputs
):
    source, (_, preset, error) = tiny_source("mixtral"), SCHEMES[scheme]
    options = options_for(scheme, calibration)
    artifact, folder = convert(source.folder, tmp_path / "dest", dtype="float32", **options)
    assert artifact.manifest.checkpoint.recipe.scheme.name == scheme

    config = QuantizationConfig(**read_json(folder / "config.json")["quantization_config"])
    ours, theirs = config.config_groups["group_0"], preset_name_to_scheme(preset, ["Linear"])
    chosen = {"observer", "group_size"}
    for side in ("weights", "input_activations"):
        found, expected = (getattr(group, side) for group in (ours, theirs))
        assert (found and found.model_dump(exclude=chosen)) == (
            expected and expected.model_dump(exclude=chosen)
        )

    # transformers runs experts in floating point, and has no use for their inputs' scales.
    model = loaded(folder, unexpected=("_proj_input_scale", ".input_scale"))
    stop_rounding_inputs(model)
    inputs = source.inputs()
    assert distance(our_logits(artifact, **inputs), logits_of(model, **inputs)) < EXACT
    weights = model.state_dict()
    for name, weight in source.model.state_dict().items():
        limits = (error / 2, error) if "_proj" in name else (0, 0)
        assert limits[0] <= distance(weights[name].numpy(), weight.numpy()) <= limits[1], name
    assert error / 2 < artifact.manifest.checkpoint.quantization_error.overall < error


@pytest.mark.parametrize("scheme", ["fp8-static", "fp8-dynamic"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(scheme, tmp_path, calibration):
    source = tiny_source("llama")
    artifact, folder = convert(source.folder, tmp_path / "dest", **options_for(scheme, calibration))
    # One token to a row, so that an input which falls on the other side of a step spoils only it.
    inputs = source.inputs(batch=16, length=1)
    rows = map(distance, our_logits(artifact, **inputs), their_logits(folder, **inputs))
    assert np.median(list(rows)) < EXACT


def test_static_scales_are_the_peaks_and_agree_where_servers_fuse(tmp_path, calibration):
    source, peaks = write_source("llama", tmp_path / "source"), {}
    _, folder = convert(source.folder, tmp_path / "dest", quant="fp8", calibration=calibration)
    layer, tensors = source.model.model.layers[1], stored(folder)
    for name, module in layer.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, n=name: peaks.update({n: x[0].abs().max()})
            )
    source.logits([json.loads(line)["input_ids"] for line in calibration.read_text().splitlines()])
    for fused in (["q", "k", "v"], ["o"], ["gate", "up"], ["down"]):
        names = [name for name in peaks if name.split(".")[1].removesuffix("_proj") in fused]
        largest = max(layer.get_submodule(name).weight.abs().max().item() for name in names)
        for name in names:
            scales = (tensors[f"model.layers.1.{name}.{x}_scale"] for x in ("weight", "input"))
            expected = [largest / 448, peaks[name].item() / 448]
            assert [scale.item() for scale in scales] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi3", {"quant": "int4"}),
        ("qwen2", {"quant": "int4", "group_size": 128, "exclude": "down_proj"}),
        ("starcoder2", {"quant": "int8", "dtype": "bfloat16"}),
        ("qwen3-moe-mixed", {"quant": "int8", "dtype": "float32"}),
        ("dbrx", {"quant": "int8", "exclude": "experts"}),
        ("bart", {"quant": "int8"}),
        ("nougat", {"quant": "int4"}),
    ],
)
def test_other_families_give_our_logits(name, options, tmp_path):
    source = tiny_source(name)
    artifact, folder = convert(source.folder, tmp_path, **options)
    inputs = source.inputs()
    assert distance(our_logits(artifact, **inputs), their_logits(folder, **inputs)) < EXACT
    assert not artifact.manifest.caveats


def test_starcoder_loads_as_its_caveat_says(tmp_path):
    source = tiny_source("starcoder-multi-head")
    artifact, folder = convert(source.folder, tmp_path, quant="int8", dtype="float32")
    assert "dequantize=True" in artifact.manifest.caveats[0]
    model = loaded(
        folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    )
    inputs = source.inputs()
    assert distance(our_logits(artifact, **inputs), logits_of(model, **inputs)) < EXACT


@pytest.mark.parametrize("root", ["model.", ""])
def test_excluded_layers_stay_in_floating_point(root, tmp_path):
    source = write_source("qwen2", tmp_path / "source")
    original = {root + k.removeprefix("model."): v for k, v in stored(source.folder).items()}
    original[f"{root}layers.1.self_attn.o_proj.weight"][3] = 0
    save_file(original, source.folder / "model.safetensors")
    options = {"quant": "int8", "exclude": "layers.0.*,down_proj", "dtype": "float16"}
    artifact, folder = convert(source.folder, tmp_path / "dest", **options)
    tensors, inputs = stored(folder), source.inputs()
    for name in (name for name in original if name.endswith("_proj.weight")):
        if "layers.0." in name or "down_proj" in name:
            assert torch.equal(tensors[name], original[name].half())
        else:
            assert name not in tensors
    assert distance(our_logits(artifact, **inputs), their_logits(folder, **inputs)) < EXACT


def test_an_adapter_is_merged_before_the_weights_are_rounded(tmp_path):
    source = adapted("llama", tmp_path / "adapter", target_modules="all-linear")
    _, folder = convert(source.folder, tmp_path / "dest", quant="int8", lora=tmp_path / "adapter")
    inputs = source.inputs()
    found = their_logits(folder, **inputs)
    assert distance(found, source.logits(**inputs)) < 0.05
    assert distance(found, tiny_source("llama").logits(**inputs)) > 0.25


def test_the_size_of_units_changes_no_byte(tmp_path):
    source = tiny_source("mixtral").folder
    small, _ = convert(source, tmp_path / "small", quant="int4", unit_bytes=50_000)
    large, _ = convert(source, tmp_path / "large", quant="int4")
    assert small.manifest.checkpoint.files == large.manifest.checkpoint.files
