"""The folders that a source with wildcards stands for."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice

from shardwright.errors import InputError
from shardwright.storage import Location, open_store
from shardwright.storage.locations import scheme_of

MAX_FILES = 200_000
"""Under the part of a URL that comes before its first wildcard."""
_WILDCARD = re.compile(r"[*?\[]")


def is_pattern(location: Location) -> bool:
    """A folder that really has such a name is no pattern."""
    is_wild = any(map(_WILDCARD.search, _split(location.url)[1]))
    return is_wild and next(open_store(location).walk(), None) is None


def matching_folders(pattern: Location, to_come: Iterable[Location]) -> list[str]:
    """In order of name. `to_come` are folders that count even if they do not exist yet."""
    root, wild = _split(pattern.url)
    if any("**" in part for part in wild):
        raise InputError(f"{pattern.url} has **; write a * for each level of folders")
    if scheme_of(pattern.url) == "file":
        found = glob.glob("/".join(wild) + "/", root_dir=root or "/")
        folders = {os.path.normpath(name) for name in found}
    else:
        names = list(islice(open_store(replace(pattern, url=root)).walk(), MAX_FILES + 1))
        if len(names) > MAX_FILES:
            raise InputError(
                f"{root} has more than the limit of {MAX_FILES:,} files to search; put the "
                "wildcard deeper, or list the sources"
            )
        paths = (name.split("/") for name in names)
        folders = {"/".join(path[: len(wild)]) for path in paths if len(path) > len(wild)}
    inside = (place.url for place in to_come if place.url.startswith(f"{root}/"))
    folders |= {url.removeprefix(f"{root}/") for url in inside}
    if urls := [f"{root}/{name}" for name in sorted(folders) if _matches(name.split("/"), wild)]:
        return urls
    raise InputError(f"the source {pattern.url} matches no folder")


def _split(url: str) -> tuple[str, list[str]]:
    """The URL before the first part of its path that has a wildcard, and the parts from there."""
    parts, first = url.split("/"), 1 if scheme_of(url) == "file" else 3
    at = next((n for n in range(first, len(parts)) if _WILDCARD.search(parts[n])), len(parts))
    return "/".join(parts[:at]), parts[at:]


def _matches(parts: list[str], wild: list[str]) -> bool:
    """As in a shell, a wildcard does not match a leading dot."""
    return len(parts) == len(wild) and all(
        fnmatchcase(part, pattern) and (pattern.startswith(".") or not part.startswith("."))
        for part, pattern in zip(parts, wild, strict=True)
    )
