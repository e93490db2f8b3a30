"""Job specs: the options of `build` in a YAML or JSON file, for one job or several."""

import json
import re
from collections.abc import ValuesView
from typing import Any

import yaml
from pydantic import ConfigDict

from shardwright.errors import InputError
from shardwright.options import Options, Url, checked
from shardwright.sources.documents import read_document
from shardwright.sources.folder import find_file
from shardwright.storage import Location
from shardwright.storage.locations import place_of

MAX_BYTES = 1 << 20
MAX_JOBS = 1000
MAX_VALUES = 100_000
"""With aliases expanded."""
MAX_DEPTH = 16
URL_OPTIONS = tuple(name for name, f in Options.model_fields.items() if f.annotation == Url | None)
_SLIPS = {
    rb"(?m)^ *\t": "YAML is indented with spaces, not tabs",
    rb":\xc2\xa0": "A colon is followed by a no-break space; type a plain one",
    rb"(?m)^[ \t]*//": "Neither YAML nor JSON has // comments",
    rb"(?m)^```": "Remove the lines of backticks",
}
"""What people do to a spec, where the parser's message does not name it."""


class Job(Options):
    """One source, one destination, and the options."""

    model_config = ConfigDict(title="Shardwright job")

    source: Url
    """A folder or URL of the checkpoint, or of an artifact."""
    dest: Url
    """A folder or s3:// URL for the artifact."""

    @property
    def options(self) -> Options:
        return Options(**self.model_dump(exclude_unset=True, exclude={"source", "dest"}))


def read_spec(location: Location) -> bytes:
    if (found := find_file(location)) is None:
        raise InputError(f"--spec: there is no file at {location.url}")
    return read_document(*found, MAX_BYTES)


def parse_spec(document: bytes, overrides: dict[str, Any]) -> list[Job]:
    """Settings beside `jobs` are shared by them. `overrides` come from the command line."""
    shared = _settings(_load(document), "the spec")
    entries = shared.pop("jobs", [{}])
    if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_JOBS:
        raise InputError(f"the spec's `jobs` should be a list of 1 to {MAX_JOBS} jobs")
    jobs, destinations = [], set()
    for number, entry in enumerate(entries, start=1):
        subject = f"job {number} of the spec" if len(entries) > 1 else "the spec"
        settings = shared | _settings(entry, subject) | overrides
        try:
            job = checked(Job, settings)
            job.locate_input(job.source)
            dest = job.locate_dest(job.dest)
        except InputError as error:
            raise InputError(f"{subject}: {error}") from None
        if place_of(dest) in destinations:
            raise InputError(
                f"{subject} would replace an earlier job's artifact at {dest.url}; "
                "give each job its own dest"
            )
        destinations.add(place_of(dest))
        jobs.append(job)
    return jobs


def spec_schema() -> dict[str, Any]:
    job = Job.model_json_schema()
    del job["required"]
    jobs = {"type": "array", "items": {"$ref": "#/$defs/Job"}, "minItems": 1, "maxItems": MAX_JOBS}
    return job | {
        "title": "Shardwright job spec",
        "description": "One job, or `jobs` and the settings that they share.",
        "properties": job["properties"] | {"jobs": jobs},
        "$defs": job.pop("$defs", {}) | {"Job": job},
    }


def _settings(value: Any, subject: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{subject} should be a mapping, such as `source: …` and `dest: …`")
    settings = {str(key).lower().replace("-", "_"): item for key, item in value.items()}
    if len(settings) < len(value):
        raise InputError(f"{subject} gives one option in two spellings; keep one")
    return settings


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Scalars stay as typed, for the options to read: YAML alone takes release 0.20 for 0.2."""


for _tag in ("float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", yaml.SafeLoader.construct_scalar)


def _load(document: bytes) -> Any:
    """JSON is tried first, since YAML reads most of it but not all: tabs, for one."""
    try:
        parsed = json.loads(document, parse_float=str, parse_int=str, object_pairs_hook=_members)
    except (ValueError, RecursionError) as error:
        try:
            return _load_yaml(document)
        except _NotYamlError:
            if isinstance(error, json.JSONDecodeError) and error.doc.lstrip().startswith("{"):
                raise InputError(f"the spec is not valid JSON: {error}") from None
            raise
    _check_size(parsed)
    return parsed


def _check_size(parsed: Any) -> None:
    level, count = [parsed], 0
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for item in members if isinstance(item, ValuesView | list) for child in item]
        count += len(level)
    if level:
        raise InputError(f"the spec is nested deeper than the limit of {MAX_DEPTH}")
    if count > MAX_VALUES:
        raise InputError(f"the spec has more than the limit of {MAX_VALUES:,} values")


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"the spec gives {key!r:.80} again; keep one")
        members[key] = value
    return members


class _NotYamlError(InputError):
    """The spec's syntax is wrong, as opposed to what it says."""


def _load_yaml(document: bytes) -> Any:
    try:
        loader = _Loader(document)
        if (root := loader.get_single_node()) is None:
            raise InputError("the spec is empty; it needs at least `source` and `dest`")
        _check_nodes(root)
        return loader.construct_document(root)
    except RecursionError:
        raise InputError(f"the spec is nested deeper than the limit of {MAX_DEPTH}") from None
    except yaml.MarkedYAMLError as error:
        # The parser's own text quotes the line, which may hold a secret.
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        slips = (f". {cure}" for slip, cure in _SLIPS.items() if re.search(slip, document))
        cause = f"{error.problem}{''.join(slips)}"
        raise _NotYamlError(f"the spec is not valid YAML{line}: {cause}") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise InputError(f"the spec is not valid YAML: {error}") from None


def _check_nodes(root: yaml.Node) -> None:
    """Before aliases can multiply it, and before a repeated key can silently win."""
    waiting, count = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children, seen = [child for pair in node.value for child in pair], set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise InputError(f"the spec gives {key.value!r:.80} again at line {line}")
                seen.add(key.value)
        if (count := count + len(children)) > MAX_VALUES:
            raise InputError(f"the spec has more than the limit of {MAX_VALUES:,} values")
        waiting += [(child, depth + 1) for child in children]
