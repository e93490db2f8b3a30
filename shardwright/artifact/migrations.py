"""Manifests of earlier formats, as today's."""

from typing import Any

from pydantic import TypeAdapter

from shardwright.blocks import Model


def migrated(document: Any) -> Any:
    if isinstance(document, dict) and document.get("format_version") == 1:
        return _from_format_1(document)
    return document


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Its `model` held the blocks."""
    blocks = document.get("model")
    outline = TypeAdapter(Model).validate_python(blocks).outline
    return document | {"format_version": 2, "model": outline, "blocks": blocks}
