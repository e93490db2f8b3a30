"""Sources that other people's tools wrote, held against those tools' own floats."""

import copy
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

from shardwright.blocks import Rank, Split
from shardwright.quantization import projections
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally
from tests.verification.support import verification_of

SOURCES = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.fc": ("mlp.gate_proj",),
    "mlp.gate": ("mlp.up_proj",),
    "mlp.proj": ("mlp.down_proj",),
}


def assert_stands_for(artifact, floats, fuses_scales, tolerance=1e-3):
    """`floats` are by the source's module. The tolerance is for products rounded to 16 bits."""
    stack = artifact.manifest.blocks.decoder
    weights = artifact.rank_weights(stack, Rank(Split(), 0))
    assert not weights.recipe.excluded
    for linear in projections(stack):
        _, _, layer, name = linear.path.split(".", 3)
        parts = [floats[f"model.layers.{layer}.{source}"] for source in SOURCES[name]]
        expected = torch.cat(parts).float().numpy()
        allowed = (
            1 / 16 if fuses_scales and name not in ("attention.dense", "mlp.proj") else tolerance
        )
        error = np.abs(weights.matrix(linear).floats() - expected).max()
        assert error <= allowed * np.abs(expected).max()
    assert verification_of(artifact).passed


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("W4A16", "int4-gptq"), ("W4A16_ASYM", "int4-gptq")],
)
def test_compressed_tensors(tmp_path, preset, scheme):
    model, floats = copy.deepcopy(tiny_source("llama").model).half(), {}
    settings = preset_name_to_scheme(preset, ["Linear"])
    arguments = settings.weights
    if arguments.group_size:
        arguments.group_size = 64
    config = QuantizationConfig(config_groups={"all": settings}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.data.copy_(scale)
            module.weight_zero_point.data.copy_(zero)
            floats[name] = fake_quantize(module.weight.data, scale, zero, arguments)
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "source")
    compressor.update_config(tmp_path / "source")
    artifact = convert_locally(tmp_path / "source", tmp_path / "out")
    assert artifact.manifest.checkpoint.recipe.scheme.name == scheme
    assert_stands_for(artifact, floats, fuses_scales=preset == "FP8")

    yarn = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5}
    (tmp_path / "yarn.json").write_text(json.dumps({"rope_parameters": yarn}))
    folded = convert_locally(tmp_path / "source", tmp_path / "yarn", config=tmp_path / "yarn.json")
    assert folded.manifest.checkpoint.recipe.scheme == artifact.manifest.checkpoint.recipe.scheme
    floats = {name: x.float() * (2.25 if "q_proj" in name else 1) for name, x in floats.items()}
    assert_stands_for(folded, floats, fuses_scales=preset == "FP8", tolerance=2e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tool", ["auto_gptq", "auto_awq", "modelopt"])
def test_tools_that_need_an_environment_of_their_own(tmp_path, tool):
    python = os.environ.get("SHARDWRIGHT_TOOLS_PYTHON")
    if not python:
        pytest.skip("set SHARDWRIGHT_TOOLS_PYTHON to one that has auto-round and nvidia-modelopt")
    source = write_source("llama", tmp_path / "floats", intermediate_size=384)
    script = Path(__file__).with_name("export_with_tool.py")
    subprocess.run([python, script, tool, source.folder, tmp_path], check=True, cwd=tmp_path)
    [config] = (tmp_path / "source").rglob("config.json")
    artifact = convert_locally(config.parent, tmp_path / "out")
    floats = load_file(tmp_path / "floats.safetensors")
    assert_stands_for(artifact, floats, fuses_scales=tool == "modelopt", tolerance=2e-3)
