"""A source's settings with the user's overrides."""

from typing import Any


def merged(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Objects merge key by key; anything else is replaced."""
    result = dict(settings)
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_objects else value
    return result
