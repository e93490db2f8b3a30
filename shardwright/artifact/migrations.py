"""Manifests of earlier formats, as today's. This works on JSON alone, and knows no class."""

from typing import Any

Document = dict[str, Any]

_BRANCHES = ("attention", "cross_attention", "mlp")
_DERIVED = ("path", "axis", "first_row", "first_head", "first_expert", "first_layer")


def migrated(document: Any) -> Any:
    """Raises ValueError for a damaged one. What is only carried over is left to the schema."""
    if not (isinstance(document, dict) and document.get("format_version") == 1):
        return document
    try:
        return _from_format_1(document)
    except KeyError as error:
        raise ValueError(f"model: the key {error} is missing") from None
    except (TypeError, IndexError, AttributeError, RecursionError):
        raise ValueError("model: it is not laid out as format 1 has it") from None


def _from_format_1(document: Document) -> Document:
    """Its `model` held the blocks, with fixed slots in each layer."""
    old = _without_derived(document["model"])
    stacks = {"encoder": _stack(old["encoder"])} if old.get("encoder") else {}
    decoder = stacks["decoder"] = _stack(old["decoder"])
    shared = {"family": old["family"], "tokens": old.get("tokens", {})}
    outline = {
        **shared,
        **{key: decoder[key] for key in ("vocab_size", "hidden_size", "max_positions")},
        "layers": {role: len(stack["layers"]) for role, stack in stacks.items()},
        "has_cross_attention": bool(old["decoder"]["layers"][0].get("cross_attention")),
    }
    blocks = {"version": 1, **shared, **stacks}
    return document | {"format_version": 2, "model": outline, "blocks": blocks}


def _without_derived(value: Any) -> Any:
    """Paths, a rank's offsets and a matrix's role now follow from where a thing stands."""
    if isinstance(value, list):
        return list(map(_without_derived, value))
    if not isinstance(value, dict):
        return value
    dropped = (*_DERIVED, "role") if "weight" in value else _DERIVED
    return {key: _without_derived(item) for key, item in value.items() if key not in dropped}


def _stack(old: Document) -> Document:
    hidden_size = old["layers"][0]["attention"]["dense"]["weight"][0]
    return old | {"hidden_size": hidden_size, "layers": list(map(_layer, old["layers"]))}


def _layer(old: Document) -> Document:
    branches = [
        {
            "name": name,
            "norm": old[f"{name}_norm"],
            "block": _feed_forward(old[name]) if name == "mlp" else _attention(old[name]),
            "output_norm": old.get(f"{name}_output_norm"),
            "post_norm": old.get("post_norm", False),
        }
        for name in _BRANCHES
        if name != "cross_attention" or old.get(name)
    ]
    return {"branches": branches}


def _attention(old: Document) -> Document:
    return {"type": "attention"} | _renamed(old, qkv="qkv_proj", dense="o_proj")


def _feed_forward(old: Document) -> Document:
    """`fc` was the activated matrix, and `gate` the one that is not."""
    rest = {key: item for key, item in old.items() if key not in ("kind", "gate")}
    if old["kind"] == "experts":
        return {"type": "experts"} | _renamed(rest, fc="up_gate_proj", proj="down_proj")
    if old.get("gate"):
        gated = _renamed(rest, fc="gate_proj", proj="down_proj")
        return {"type": "mlp", "up_proj": old["gate"]} | gated
    return {"type": "mlp"} | _renamed(rest, fc="up_proj", proj="down_proj")


def _renamed(old: Document, **names: str) -> Document:
    return {names.get(key, key): item for key, item in old.items()}
