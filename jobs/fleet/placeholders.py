"""Fills `{name}` and the options' placeholders in a `dest`."""

import re
from typing import Any

from shardwright.artifact.artifact import MANIFEST_URL
from shardwright.errors import InputError
from shardwright.options import HOW_TO_RUN, Options

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}/]*)\}|[{}]")
_KNOWN = Options.model_fields.keys() - HOW_TO_RUN


def filled(dest: str, source: str, options: Options) -> str:
    """`source` is in its one spelling."""
    values = options.model_dump(mode="json", include=_KNOWN)

    def fill(match: re.Match[str]) -> str:
        if match[0] in ("{{", "}}"):
            return match[0][0]
        name = (match[1] or "").strip().lower().replace("-", "_")
        if name == "name":
            manifest = MANIFEST_URL.fullmatch(source)
            return _text(manifest[1] if manifest else source)
        if name not in values:
            raise InputError(
                f"dest has {match[0]!r:.80}, which is no placeholder. Use {{name}} for the last "
                "part of the source, an option such as {gpu}, or {{ and }} for braces themselves"
            )
        if values[name] is None and name not in options.model_fields_set:
            raise InputError(f"dest has {{{name}}}, but the job is given no {name}")
        return _text(values[name])

    return _PLACEHOLDER.sub(fill, dest)


def escaped(dest: str) -> str:
    return dest.replace("{", "{{").replace("}", "}}")


def _text(value: Any) -> str:
    """One part of a path. Of a URL, that is its last."""
    if value is None or value in ([], {}):
        return "default"
    if isinstance(value, dict):
        return ",".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).rstrip("/").rpartition("/")[2]
