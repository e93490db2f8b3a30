"""The settings of a folder that keeps its source's codes, beside matrices that are now floats."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from shardwright.formats.hf.ignore import globs, ignore_list, module_names
from shardwright.weights.weight import Weight


def widened_settings(
    stated: Mapping[str, Any], dialect: str, table: Sequence[Weight]
) -> dict[str, Any]:
    """`stated`, with whatever was stored in codes, and no longer is, among its exclusions."""
    settings = deepcopy(dict(stated))
    if not any(weight.stored and not weight.quant for weight in table):
        return settings
    changed = [weight for weight in table if weight.stored]
    names = module_names(changed, with_head=False)

    def extend(section: dict[str, Any], keys: tuple[str, ...], more: list[str]) -> None:
        for key in [key for key in keys if section.get(key)] or keys[:1]:
            section[key] = list(dict.fromkeys([*(section.get(key) or ()), *more]))

    if dialect == "compressed-tensors":
        extend(settings, ("ignore",), ignore_list(changed, with_head=False))
    elif dialect == "modelopt":
        section = settings.get("quantization", settings)
        keys = ("ignore", "exclude_modules")
        extend(section, keys if section is settings else keys[1:], globs(changed, with_head=False))
        for name in names:
            (section.get("quantized_layers") or {}).pop(name, None)
    elif dialect == "gptq":
        skipped: dict[str, Any] = {rf"-:{re.escape(name)}(\..*)?$": {} for name in _fused(names)}
        settings["dynamic"] = skipped | (settings.get("dynamic") or {})
    else:
        keys = ("modules_to_not_convert", "ignored_layers")
        is_stated = any(settings.get(key) for key in keys)
        # Without a list, loaders leave out the head by themselves.
        extend(settings, keys, names if is_stated else module_names(table))
    return settings


def _fused(names: list[str]) -> list[str]:
    """vLLM matches GPTQ's patterns against its own names for the matrices that it fuses."""
    fused = (n.replace(".q_proj", ".qkv_proj").replace(".up_proj", ".gate_up_proj") for n in names)
    return list(dict.fromkeys([*names, *fused]))
