"""An FP8 KV cache in a folder: its settings, and the tensors that hold its scales."""

from collections.abc import Sequence

from shardwright.errors import InputError
from shardwright.formats.hf.servers import MODELOPT
from shardwright.sources.reading import shown
from shardwright.weights.expressions import Unbound
from shardwright.weights.weight import Weight

SETTINGS = {
    "kv_cache_scheme": {
        "num_bits": 8,
        "type": "float",
        "strategy": "tensor",
        "symmetric": True,
        "dynamic": False,
    }
}
"""Both dialects state it so."""


def cache_scales(table: Sequence[Weight], dialect: str) -> list[Weight]:
    """For each layer with attention, the scale of its keys and of its values, as yet unmeasured."""
    names, scales = {weight.name for weight in table}, list[Weight]()
    attentions = {
        weight.module.rpartition(".")[0]: weight.layer
        for weight in table
        if weight.role == "attention"
    }
    for block, layer in attentions.items():
        # A recurrent block has a rate of decay, and no cache.
        if f"{block}.A_log" in names:
            continue
        is_fused = f"{block}.qkv_proj.weight" in names
        has_own = is_fused or {f"{block}.{side}_proj.weight" for side in "kv"} <= names
        if not has_own or any(f"{block}.{n}" in names for n in ("sinks", "attention_sink_bias")):
            raise InputError(
                "--kv-cache measures attention that has keys and values of its own and no sinks, "
                f"and {shown(block)} is of another kind. Leave it out, and use the server's option"
            )
        for side in "kv":
            module = f"{block}.{side}_proj" if dialect == MODELOPT and not is_fused else block
            shape = () if dialect == MODELOPT else (1,)
            scales.append(Weight(f"{module}.{side}_scale", Unbound(shape), layer=layer))
    if not scales:
        raise InputError("no layer has attention that --kv-cache could measure; leave it out")
    return scales
