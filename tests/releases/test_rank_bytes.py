"""Uncalibrated rank files keep the bytes that the last release wrote."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import FAMILIES, write_source
from tests.support.local import convert_locally

DIGESTS = Path(__file__).with_name("rank_bytes.json")
OPTIONS = {
    "none": {"quant": "none", "dtype": "bfloat16", "tp": 4, "parallel_embedding": True},
    "int8": {"quant": "int8", "tp": 2},
    "int4": {"quant": "int4", "tp": 2, "gpu": "H100", "trtllm_version": "0.17"},
    "int4-groups": {"quant": "int4", "group_size": 64},
    "fp8": {"quant": "fp8", "activation_scales": "per-token", "tp": 2},
    "stages": {"quant": "int8", "pp": 3},
    "experts": {"quant": "int8", "tp": 2, "moe_ep": 2},
}
CASES = [
    *((name, "int8") for name in FAMILIES),
    *(("llama", options) for options in ("none", "int4", "int4-groups", "fp8", "stages")),
    *(("mixtral", options) for options in ("none", "int4", "experts")),
    *(("gpt2", options) for options in ("none", "int4", "fp8")),
    ("grok1", "experts"),
    ("bart", "none"),
]
NO_FOLDS = {"qwen3": {"rms_norm_eps": 1e-5}, "qwen3-moe": {"rms_norm_eps": 1e-5}}
"""Settings that TensorRT-LLM reads as they are, so that nothing is folded into the weights."""


def digest(name, options, folder):
    # torch draws other floats on other processors, and NumPy's integers are the same everywhere.
    source = write_source(name, folder / "source", **NO_FOLDS.get(name, {})).folder
    for file in source.glob("*.safetensors"):
        drawn = {
            key: np.random.default_rng(zlib.crc32(key.encode())).integers(-9999, 9999, tensor.shape)
            for key, tensor in load_file(file).items()
        }
        save_file({key: torch.tensor(array / 2**16).float() for key, array in drawn.items()}, file)
    options = {"dtype": "float16", "builder": "rtx"} | OPTIONS[options]
    if options.get("gpu") == "H100":
        options["builder"] = "tensorrt"
    checkpoint = convert_locally(source, folder / "dest", **options).manifest.checkpoint
    files = sorted((folder / "dest" / checkpoint.folder).rglob("rank*.safetensors"))
    assert files
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_bytes_are_those_of_the_release(name, options, tmp_path):
    assert digest(name, options, tmp_path) == json.loads(DIGESTS.read_text())[f"{name} {options}"]
