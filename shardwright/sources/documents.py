"""JSON objects from a checkpoint or a user, within limits of size and nesting."""

import json
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.folder import find_file
from shardwright.sources.reading import refuse_lfs_pointer, shown
from shardwright.storage.store import File, Location, Store


def read_settings(location: Location, option: str = "--config") -> dict[str, Any]:
    """The JSON object in the file that the option names."""
    found = find_file(location)
    if found is None:
        raise InputError(f"{option}: there is no file at {shown(location.url)}")
    return read_object(*found)


def read_document(store: Store, file: File, limit_bytes: int = limits.CONFIG_BYTES) -> bytes:
    if file.size > limit_bytes:
        raise InputError(
            f"{shown(file.name)} has {file.size:,} bytes; the limit is {limit_bytes:,}"
        )
    document = store.read(file)
    refuse_lfs_pointer(file, document)
    return document


def read_object(store: Store, file: File, limit_bytes: int = limits.CONFIG_BYTES) -> dict[str, Any]:
    return parse_object(read_document(store, file, limit_bytes), shown(file.name))


def parse_object(document: bytes, subject: str) -> dict[str, Any]:
    """`subject` is what messages call the document."""
    # Parsed, "[]," takes twenty times its size, so the size alone does not bound memory.
    if sum(map(document.count, b"[{,")) > limits.JSON_ITEMS:
        raise InputError(f"{subject} has more than the limit of {limits.JSON_ITEMS:,} items")
    too_deep = InputError(f"{subject} is nested deeper than the limit of {limits.NESTING}")
    try:
        parsed = json.loads(document, object_pairs_hook=_without_contradictions)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{subject} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{subject} must hold a JSON object, not {shown(parsed)}")
    level: list[Any] = [parsed]
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return parsed


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value is not members[key] and value != members[key]:
                raise ValueError(f"{shown(key)} is given twice, with different values")
    return members
