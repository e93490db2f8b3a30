"""The names and settings of NVIDIA's ModelOpt."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.formats.hf.ignore import globs
from shardwright.formats.packed import codes_and_scales, input_scale, matrix_scale, scalar
from shardwright.quantization import Product
from shardwright.weights.quant import Quant, name_of
from shardwright.weights.weight import Weight

SETTINGS_FILE = "hf_quant_config.json"
PRODUCER = {"name": "modelopt", "version": "0.49.0"}
"""Loaders tell the dialect by it. The version is the one whose files these follow."""
ALGORITHMS = {
    "nvfp4": "W4A16_NVFP4",
    "nvfp4-static": "NVFP4",
    "fp8-static": "FP8",
    "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN",
    "fp8-block": "FP8_PB_WO",
}


def products(weight: Weight, quant: Quant, dtype: str, search: bool = False) -> list[Product]:
    grid = quant.weights
    rows, columns = grid.scale_shape(weight.value.shape)
    shapes = {"fp8-dynamic": (rows,), "fp8-block": (rows, 1, columns, 1)}
    made = [codes_and_scales(weight, dtype, search, scale_shape=shapes.get(name_of(quant)))]
    if grid.has_global_scale or quant.is_static:
        suffix = "weight_scale_2" if grid.has_global_scale else "weight_scale"
        made.append(scalar(weight, suffix, matrix_scale(weight), ()))
    if quant.is_static:
        made.append(scalar(weight, "input_scale", input_scale(weight), ()))
    return made


def settings(table: Sequence[Weight]) -> dict[str, Any]:
    """`quantization_config`."""
    layers = {
        weight.unit if weight.role == "experts" else weight.module: _algorithm(weight.quant)
        for weight in table
        if weight.quant
    }
    first, *others = layers.values()
    if any(other != first for other in others):
        first = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return {"quant_method": "modelopt", **first, "ignore": globs(table), "producer": PRODUCER}


def settings_file(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings as `SETTINGS_FILE` has them, which is where TensorRT-LLM looks."""
    if "quantization" in stated:
        return {key: value for key, value in stated.items() if key != "quant_method"}
    keys = ("quant_algo", "kv_cache_quant_algo", "group_size", "quantized_layers")
    quantization = {
        "kv_cache_quant_algo": "FP8" if stated.get("kv_cache_scheme") else None,
        **{key: stated[key] for key in keys if key in stated},
        "exclude_modules": stated.get("ignore", stated.get("exclude_modules", [])),
    }
    return {"producer": stated.get("producer", PRODUCER), "quantization": quantization}


def _algorithm(quant: Quant) -> dict[str, Any]:
    grid = quant.weights
    size = {"group_size": grid.block[1]} if grid.has_global_scale else {}
    return {"quant_algo": ALGORITHMS[name_of(quant)], **size}
