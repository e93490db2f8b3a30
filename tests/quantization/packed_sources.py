"""Quantised sources with random codes, packed here from each tool's published layout."""

import json
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

FP8 = ml_dtypes.float8_e4m3fn
AWQ_PACK_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
"""The value that each nibble holds, from the lowest."""


def words(codes, order=range(8)):
    """Packed along the last axis."""
    runs = codes.reshape(*codes.shape[:-1], -1, 8).astype(np.uint32)
    return sum(runs[..., value] << 4 * nibble for nibble, value in enumerate(order)).view(np.int32)


def _rewritten(source, folder, settings, encode, skip):
    """The new folder and, by module, what `encode` said of each `[outputs, inputs]` matrix."""
    config = json.loads(Path(source.folder, "config.json").read_text())
    tensors, modules = {}, {}
    for name, tensor in load_file(Path(source.folder, "model.safetensors")).items():
        module = name.removesuffix(".weight")
        is_projection = tensor.ndim == 2 and (".layers." in name or ".h." in name)
        if not is_projection or module.endswith(("moe.gate", *skip)):
            tensors[name] = tensor.half()
            continue
        weight = tensor.numpy().T if config["model_type"] == "gpt2" else tensor.numpy()
        stored, modules[module] = encode(weight)
        for suffix, array in stored.items():
            array = np.array(array, order="C")
            is_fp8 = array.dtype == FP8
            value = torch.from_numpy(array.view(np.uint8) if is_fp8 else array)
            tensors[f"{module}.{suffix}"] = value.view(torch.float8_e4m3fn) if is_fp8 else value
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return SimpleNamespace(folder=folder, modules=modules)


def write_packed(source, folder, method, group_size=64, skip=(), zero_range=(6, 11), **settings):
    random = np.random.default_rng(0)

    def encode(weight):
        outputs, inputs = weight.shape
        scales = random.uniform(0.01, 0.02, (inputs // group_size, outputs)).astype(np.float16)
        zeros = random.integers(*zero_range, scales.shape)
        wide_scales, wide_zeros = (x.repeat(group_size, 0) for x in (scales, zeros))
        codes = (np.rint(weight.T / wide_scales).astype(int) + wide_zeros).clip(0, 15)
        if method == "awq":
            stored = {
                "qweight": words(codes, AWQ_PACK_ORDER),
                "qzeros": words(zeros, AWQ_PACK_ORDER),
            }
        else:
            less = 0 if settings.get("checkpoint_format") == "gptq_v2" else 0x11111111
            stored = {"qweight": words(codes.T).T, "qzeros": words(zeros) - np.int32(less)}
            stored["g_idx"] = np.arange(inputs, dtype=np.int32) // group_size
        floats = (codes - wide_zeros) * wide_scales.astype(np.float32)
        known = SimpleNamespace(codes=codes.T, scales=scales, zeros=zeros, floats=floats.T)
        return stored | {"scales": scales}, known

    stated = {"quant_method": method, "bits": 4, "group_size": group_size} | settings
    return _rewritten(source, folder, stated, encode, skip)


def write_fp8(source, folder, skip=(), **settings):
    """As ModelOpt exports it: scalars for each of the source's matrices."""
    random = np.random.default_rng(0)

    def encode(weight):
        scale = np.float32(np.abs(weight).max() / 448)
        stored = {"weight": (weight / scale).astype(FP8), "weight_scale": scale}
        stored["input_scale"] = np.float32(random.uniform(20, 40) / 448)
        return stored, SimpleNamespace(**stored)

    stated = {"quant_method": "modelopt", "quant_algo": "FP8"} | settings
    return _rewritten(source, folder, stated, encode, skip)
