"""The number format that `--quant` means for a folder, and the matrices that it applies to."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from shardwright.binding.family import Family
from shardwright.binding.table import has_known_layout
from shardwright.errors import InputError
from shardwright.formats.compressed_tensors import values_per_word
from shardwright.options import Options
from shardwright.quantization import CompressedTensors
from shardwright.sources.reading import shown
from shardwright.tensors.quant import Quant
from shardwright.tensors.weight import PROJECTIONS, Weight

GROUP_SIZES = (128, 64)
EXPERTS = re.compile(r".*\bexperts\b")


def unit(weight: Weight) -> str:
    """What a server runs as one layer, and so in one number format."""
    block = EXPERTS.match(weight.name) if weight.role == "experts" else None
    return block[0] if block else weight.group or weight.module


def excluded_units(
    table: Sequence[Weight], patterns: Sequence[str], aliases: Mapping[str, str]
) -> set[str]:
    """A pattern stands for any run of a name's dotted steps. `aliases` are names in rank files."""
    units = {unit(weight) for weight in table if weight.stacking == "interleaved"}
    for pattern in patterns:
        matched = {
            unit(weight)
            for weight in table
            for name in (weight.name, weight.role, aliases.get(weight.name, weight.name))
            if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        if not matched and not fnmatchcase("lm_head", pattern):
            example = next((w.module for w in table if w.role in PROJECTIONS), table[0].module)
            raise InputError(
                f"--exclude {shown(pattern)} matches no layer. They have names such as "
                f"{shown(example)}"
            )
        units |= matched
    return units


def choose_scheme(chosen: Sequence[Weight], family: Family, options: Options) -> CompressedTensors:
    """`chosen` are the projections that are not excluded."""
    if not chosen:
        raise InputError(
            "no matrix is left to quantise: each is excluded, or has a name that Shardwright does "
            "not know. Leave out --quant"
        )
    matrices = [matrix for weight in chosen for matrix in _checked(weight, family).matrices()]
    if options.quant == "fp8":
        return CompressedTensors("fp8-static" if _is_static(options) else "fp8-dynamic")
    # vLLM's kernel for experts on SM 90 takes no scales by channel.
    has_experts = any(weight.role == "experts" for weight in chosen)
    if options.quant == "int8" and not (has_experts or options.group_size):
        scheme = CompressedTensors("int8-channel")
    else:
        size = _group_size(matrices, options.group_size)
        scheme = CompressedTensors("int8-group" if options.quant == "int8" else "int4-group", size)
    assert scheme.quant
    for matrix in matrices:
        if (inputs := matrix.value.shape[1]) % values_per_word(scheme.quant.weights):
            raise InputError(
                f"the {inputs} inputs of {shown(matrix.module)} do not fill 32-bit words; "
                "use --quant fp8"
            )
    return scheme


def quantized(table: Iterable[Weight], quant: Quant, excluded: set[str]) -> list[Weight]:
    """The table with the format on each projection. Servers want quantised experts one by one."""
    result: list[Weight] = []
    for weight in table:
        if weight.role in PROJECTIONS and unit(weight) not in excluded:
            result += replace(weight, quant=quant).matrices()
        else:
            result.append(weight)
    return result


def left_in_floats(table: Sequence[Weight]) -> dict[str, str]:
    """What a user would expect to be quantised, and why it is not."""
    if not any(weight.quant for weight in table):
        return {}
    unknown = {w.module: "its role is unknown" for w in table if w.role == "unknown"}
    interleaved = (weight.name for weight in table if weight.stacking == "interleaved")
    return unknown | dict.fromkeys(interleaved, "servers load such experts in no other form")


def _is_static(options: Options) -> bool:
    is_static = bool(options.calibration or options.fp8_scales)
    if options.activation_scales not in (None, "static" if is_static else "per-token"):
        raise InputError(
            "with --format hf, fp8 is static with --calibration or --fp8-scales, and per-token "
            "without; leave out --activation-scales"
        )
    return is_static


def _checked(weight: Weight, family: Family) -> Weight:
    if family.is_conv1d:
        raise InputError(
            f"compressed-tensors quantises only Linear modules, and {shown(weight.name)} is a "
            "Conv1D. Use --quant none, or --format trtllm"
        )
    if not has_known_layout(weight):
        pattern = "experts" if EXPERTS.match(weight.name) else weight.name.rpartition(".")[2]
        raise InputError(
            f"{shown(weight.name)}, of shape {list(weight.value.shape)}, holds one or all of a "
            "layer's experts in a layout that Shardwright does not know for this family. Keep "
            f"them in floating point with --exclude {pattern}"
        )
    return weight


def _group_size(matrices: Sequence[Weight], asked: int | None) -> int:
    widths = {matrix.value.shape[1]: matrix for matrix in matrices}
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if chosen := next((size for size in fitting if asked in (None, size)), None):
        return chosen
    size = asked or GROUP_SIZES[-1]
    misfit = next(width for width in widths if width % size)
    remedy = f"--group-size {fitting[0]}" if fitting else "--quant fp8, or --exclude such layers"
    raise InputError(
        f"groups of {size} do not divide the {misfit} inputs of {shown(widths[misfit].module)}; "
        f"use {remedy}"
    )
