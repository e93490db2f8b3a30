"""The block formats' bytes, held against compressed-tensors' and ModelOpt's own code."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardwright import kernels
from tests.kernels.bands import FLOATS

MODELOPT, TENSORS = "modelopt", "compressed-tensors"


def sample(dtype):
    """Short last blocks both ways, blocks of zeros, and rows too small for an e4m3 scale."""
    rng = np.random.default_rng(0)
    weight = rng.standard_t(5, (200, 608)) * 2.0 ** rng.integers(-7, 0, (200, 1))
    weight[rng.random(weight.shape) < 0.01] *= 0
    weight[5, 64:160] = 0
    weight[7] = rng.normal(size=608) * (1e-4 if dtype == np.float16 else 1e-7)
    return weight.astype(dtype)


def tensor(array):
    return torch.from_numpy(array.view(np.uint8).copy()).view(getattr(torch, array.dtype.name))


def assert_same_bytes(ours, theirs):
    theirs = theirs.contiguous().view(torch.uint8).numpy()
    np.testing.assert_array_equal(ours.view(np.uint8).ravel(), theirs.ravel())


def compressed(weight, preset, name):
    scheme, state = preset_name_to_scheme(preset, ["Linear"]), {"weight": tensor(weight)}
    height, width = scheme.weights.block_structure or (1, scheme.weights.group_size)
    padding = (0, -weight.shape[1] % width, 0, -weight.shape[0] % height)
    blocks = torch.nn.functional.pad(state["weight"], padding).unfold(0, height, height)
    blocks = blocks.unfold(1, width, width)
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = generate_gparam(blocks.min(), blocks.max())
    state["weight_scale"], _ = calculate_qparams(
        blocks.amin((2, 3)), blocks.amax((2, 3)), scheme.weights, state.get("weight_global_scale")
    )
    return BaseCompressor.get_value_from_registry(name).compress(state, scheme)


@pytest.mark.parametrize("dtype", FLOATS)
def test_compressed_tensors(dtype):
    weight = sample(dtype)
    overall = kernels.nvfp4_global_scale(kernels.peak(weight), TENSORS, dtype)
    theirs = compressed(weight, "NVFP4A16", "nvfp4-pack-quantized")
    assert overall == theirs["weight_global_scale"].item()
    codes, scales, _ = kernels.quantize_nvfp4(weight, overall, TENSORS)
    assert_same_bytes(scales, theirs["weight_scale"])
    assert_same_bytes(codes, theirs["weight_packed"])

    theirs = compressed(weight, "MXFP4A16", "mxfp4-pack-quantized")
    codes, scales, _ = kernels.quantize_mxfp4(weight, TENSORS)
    assert_same_bytes(scales, theirs["weight_scale"])
    assert_same_bytes(codes, theirs["weight_packed"])

    weight[128:, :128] = 0
    theirs = compressed(weight, "FP8_BLOCK", "float-quantized")
    codes, scales, _ = kernels.quantize_fp8_blocks(weight, scales="source")
    assert_same_bytes(scales, theirs["weight_scale"])
    assert_same_bytes(codes, theirs["weight"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_compressed_tensors_global_scale(dtype):
    for peak in np.random.default_rng(0).uniform(0.05, 30, (300, 1)).astype(dtype):
        theirs = generate_gparam(tensor(peak), tensor(peak)).item()
        assert kernels.nvfp4_global_scale(float(peak[0]), TENSORS, dtype) == theirs


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_reads_the_words(bits):
    weight = sample(np.float32)[:, :512]
    words, scales, error = kernels.quantize_words(weight, bits, 128)
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.num_bits = bits
    state = {
        "weight_packed": tensor(words),
        "weight_scale": tensor(scales),
        "weight_shape": torch.tensor(weight.shape),
    }
    read = BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)
    missed = read["weight"].numpy() - weight
    assert (np.abs(missed) <= scales.repeat(128, axis=1) * 0.5001).all()
    assert np.square(missed).sum() == pytest.approx(error.squared_error, rel=1e-3)


@pytest.mark.slow
def test_modelopt(tmp_path):
    python = os.environ.get("SHARDWRIGHT_TOOLS_PYTHON")
    if not python:
        pytest.skip("set SHARDWRIGHT_TOOLS_PYTHON to one that has nvidia-modelopt")
    weights = {np.dtype(dtype).name: sample(dtype) for dtype in FLOATS}
    save_file({name: tensor(weight) for name, weight in weights.items()}, tmp_path / "in")
    script = Path(__file__).with_name("modelopt_bytes.py")
    subprocess.run([python, script, "in", "out"], check=True, cwd=tmp_path)
    theirs = load_file(tmp_path / "out")
    for name, weight in weights.items():
        overall = kernels.nvfp4_global_scale(kernels.peak(weight), MODELOPT)
        assert overall == theirs[f"{name}.global_scale"].item()
        for scheme, (codes, scales, _) in {
            "nvfp4": kernels.quantize_nvfp4(weight, overall, MODELOPT),
            "mxfp4": kernels.quantize_mxfp4(weight, MODELOPT),
            "fp8": kernels.quantize_fp8_blocks(weight),
        }.items():
            assert_same_bytes(scales, theirs[f"{name}.{scheme}_scales"])
            assert_same_bytes(codes, theirs[f"{name}.{scheme}"])


def test_the_search_on_smollm2():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    sums = np.zeros((2, 2))
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            if name.endswith("_proj.weight"):
                weight = file.get_tensor(name)
                overall = kernels.nvfp4_global_scale(kernels.peak(weight), MODELOPT)
                sums += [
                    kernels.quantize_nvfp4(weight, overall, MODELOPT, search=search)[2]
                    for search in (False, True)
                ]
    plain, searched = np.sqrt(sums[:, 0] / sums[:, 1])
    assert 0.094 < plain < 0.096
    assert searched < 0.082
