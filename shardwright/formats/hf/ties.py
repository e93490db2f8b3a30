"""Token tables and heads that share their values."""

from collections.abc import Sequence
from typing import Any

from shardwright.weights import Expr, View
from shardwright.weights.weight import Weight


def settle_ties(table: Sequence[Weight], stated: Any) -> tuple[list[Weight], Any]:
    """The table with a tied matrix in it once, and what `tie_word_embeddings` should say."""
    tables = [weight for weight in table if weight.role in ("table", "head")]
    if stated is False or len(tables) < 2:
        return list(table), stated
    if len({_identity(weight.value) for weight in tables}) == 1:
        # Servers look for the embedding's name.
        kept = min(tables, key=lambda weight: weight.role == "head")
        return [w for w in table if w is kept or w.role not in ("table", "head")], True
    names = [weight.name for weight in tables]
    is_shared = any(name.endswith("shared.weight") for name in names)
    lacks_own_tables = is_shared and sum("embed_tokens" in name for name in names) < 2
    return list(table), stated if lacks_own_tables else False


def _identity(value: Expr) -> object:
    """The same for two names of one torch storage."""
    if not isinstance(value, View):
        return value
    return value.tensor.location, value.tensor.file, value.extent, value.shape, value.strides
