"""Tiny sources with calibration ids, and their artifacts' tensors."""

import json

import numpy as np

from shardwright.formats.trtllm import rank_file
from shardwright.sources import read_array
from shardwright.sources.safetensors_files import index_safetensors
from tests.support.tiny import token_ids

CALIBRATION_IDS = token_ids(batch=8, length=64, seed=5)
SCHEMES = {
    "fp8": {"quant": "fp8"},
    "fp8-per-token": {"quant": "fp8", "activation_scales": "per-token"},
    "smoothquant": {"quant": "smoothquant"},
    "smoothquant-static": {
        "quant": "smoothquant",
        "activation_scales": "static",
        "weight_scales": "per-tensor",
    },
    "int4-awq": {"quant": "int4-awq", "group_size": 64},
    "int4-rtn": {"quant": "int4", "group_size": 64},
    "kv-int8": {"quant": "int8", "kv_cache": "int8"},
    "kv-fp8": {"kv_cache": "fp8"},
}
UNCALIBRATED = ("fp8-per-token", "int4-rtn")


def write_ids(path, rows=CALIBRATION_IDS):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return path


def options_of(scheme, calibration):
    return SCHEMES[scheme] | ({} if scheme in UNCALIBRATED else {"calibration": calibration})


def rank_tensors(artifact, rank=0):
    manifest = artifact.manifest
    name = rank_file(manifest.blocks, manifest.blocks.decoder, rank)
    file = artifact.file(manifest.checkpoint.folder, name)
    return {t.name: read_array(t.view()) for t in index_safetensors(artifact.store, [file])}


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
