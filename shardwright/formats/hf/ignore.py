"""The `ignore` list. A loader takes each linear layer that it does not match to be quantised."""

import re
from collections.abc import Sequence

from shardwright.formats.hf.choices import unit
from shardwright.tensors.weight import Weight

ROOTS = re.compile(r"^((model|language_model|transformer|backbone)\.)*")
PLAIN_ROOTS = ("model.layers.", "model.encoder.", "model.decoder.", "transformer.")
"""Every loader keeps these as they are."""
DRAFT_LAYER = re.compile(r"(layers|blocks)\.\d+")


def ignore_list(table: Sequence[Weight]) -> list[str]:
    """Each matrix by its own name, and by a pattern where loaders give its module another."""
    quantized = [weight for weight in table if weight.quant]
    quantized_ends = {_end(weight) for weight in quantized}
    quantized_steps = {step for weight in quantized for step in weight.name.split(".")}
    names, patterns = ["lm_head"], []
    for weight in table:
        is_matrix = len(weight.value.shape) == 2 and weight.name.endswith(".weight")
        if weight.quant or weight.role == "table" or not (is_matrix or weight.role == "experts"):
            continue
        inside = ROOTS.sub("", weight.module)
        if weight.role == "experts":
            patterns.append(_below(ROOTS.sub("", unit(weight))))
            continue
        if "experts" not in inside.split("."):
            names.append(weight.module)
        if weight.layer is None:
            draft, tower = DRAFT_LAYER.match(inside), inside.partition(".")[0]
            patterns.append(
                _below(draft[0] if draft else inside if tower in quantized_steps else tower)
            )
        elif not weight.name.startswith(PLAIN_ROOTS):
            is_never_quantized = _end(weight) not in quantized_ends
            patterns.append(_below(_end(weight) if is_never_quantized else inside))
    return list(dict.fromkeys([*names, *patterns]))


def _end(weight: Weight) -> str:
    return weight.module.rpartition(".")[2]


def _below(module: str) -> str:
    escaped = re.escape(module).replace("blocks\\.", "(blocks|layers)\\.")
    return rf"re:(.*\.)?{escaped}(\..*)?$"
