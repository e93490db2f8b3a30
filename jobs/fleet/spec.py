"""Job specs: the options of `build` in a YAML or JSON file, for one job or several."""

import json
import re
from collections.abc import Mapping, ValuesView
from functools import cache
from itertools import product
from math import prod
from typing import Any

import yaml
from pydantic import ConfigDict

from shardwright.errors import InputError
from shardwright.jobs.fleet.globs import is_pattern, matching_folders
from shardwright.jobs.fleet.placeholders import filled
from shardwright.options import Options, Url, checked
from shardwright.sources.documents import read_document
from shardwright.sources.folder import find_file
from shardwright.storage import Location
from shardwright.storage.locations import place_of

Choices = dict[str, list[Any]]
"""For each setting, the values that jobs take."""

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
    rb"(?m)dest: +(\{|\S*\{\w+\}.*\} *\r?$)": "Put a dest that has placeholders in quotes",
}
"""What people do to a spec, where the parser's message does not name it."""


class Job(Options):
    """One source, one destination, and the options."""

    model_config = ConfigDict(title="Shardwright job")

    source: Url
    """A folder or URL of the checkpoint, or of an artifact. With *, a job for each match."""
    dest: Url
    """A folder or s3:// URL for the artifact. It may have {name}, and options such as {gpu}."""

    @property
    def options(self) -> Options:
        return Options(**self.model_dump(exclude_unset=True, exclude={"source", "dest"}))


def read_spec(location: Location) -> bytes:
    if (found := find_file(location)) is None:
        raise InputError(f"--spec: there is no file at {location.url}")
    return read_document(*found, MAX_BYTES)


def parse_spec(document: bytes, overrides: dict[str, Any]) -> list[Job]:
    return jobs_in(_load(document), overrides)


def jobs_in(spec: Any, overrides: dict[str, Any]) -> list[Job]:
    """Settings beside `jobs` are shared by them. `overrides` come from the command line."""
    shared = _settings(spec, "the spec")
    entries = shared.pop("jobs", [{}])
    if not isinstance(entries, list | tuple) or not 1 <= len(entries) <= MAX_JOBS:
        raise InputError(f"the spec's `jobs` should be a list of 1 to {MAX_JOBS} jobs")
    common, job_list = _choices(shared, "the spec"), JobList()
    for number, entry in enumerate(entries, start=1):
        subject = f"job {number} of the spec" if len(entries) > 1 else "the spec"
        own = _choices(_settings(entry, subject), subject)
        choices = common | own | {name: [value] for name, value in overrides.items()}
        try:
            job_list.add(choices)
        except InputError as error:
            raise InputError(f"{subject}: {error}") from None
    return job_list.jobs


class JobList:
    """Jobs with their sources found and their placeholders filled, each with a DEST of its own."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._dests: dict[str, Location] = {}

    def add(self, choices: Choices) -> None:
        """A job for each combination. The last setting changes fastest."""
        self._check_room(prod(map(len, choices.values())))
        sources_of, found = cache(self._sources), {}
        for picks in product(*map(enumerate, choices.values())):
            job = checked(Job, {n: value for n, (_, value) in zip(choices, picks, strict=True)})
            location = job.locate_input(job.source)
            matches = sources_of(location)
            for number, source in enumerate(matches or [location.url]):
                urls = {"dest": filled(job.dest, source, job.options)}
                urls |= {"source": source} if matches else {}
                # The matches stand where their pattern does.
                named = zip(choices, picks, strict=True)
                order = tuple((at, number * (name == "source")) for name, (at, _) in named)
                found[order] = job.model_copy(update=urls), bool(matches)
            self._check_room(len(found))
        writers = {place_of(job.locate_dest(job.dest)): job for job, _ in found.values()}
        for job, is_match in map(found.__getitem__, sorted(found)):
            # Otherwise a DEST beside its source would be the next run's source too.
            if not is_match or writers.get(place_of(job.locate_input(job.source)), job) is job:
                self._admit(job)

    def _sources(self, location: Location) -> list[str]:
        if is_pattern(location) and place_of(location) not in self._dests:
            return matching_folders(location, self._dests.values())
        return []

    def _check_room(self, count: int) -> None:
        if len(self.jobs) + count > MAX_JOBS:
            raise InputError(f"that makes more than the limit of {MAX_JOBS:,} jobs")

    def _admit(self, job: Job) -> None:
        dest = job.locate_dest(job.dest)
        if place_of(dest) in self._dests:
            raise InputError(
                f"it would replace an earlier job's artifact at {dest.url}; give each job its own "
                "dest, with placeholders such as {name} and {gpu} for whatever differs"
            )
        self._dests[place_of(dest)] = dest
        self.jobs.append(job)


def spec_schema() -> dict[str, Any]:
    job = Job.model_json_schema()
    del job["required"]
    axes = {
        name: {"type": "array", "items": {"$ref": f"#/properties/{name}"}, "minItems": 1}
        for name in job["properties"]
    }
    matrix = {
        "description": "A job for each combination of these settings' values.",
        "type": "object",
        "properties": axes,
        "additionalProperties": False,
    }
    job["properties"]["matrix"] = {"$ref": "#/$defs/Matrix"}
    jobs = {"type": "array", "items": {"$ref": "#/$defs/Job"}, "minItems": 1, "maxItems": MAX_JOBS}
    return job | {
        "title": "Shardwright job spec",
        "description": "One job, or `jobs` and the settings that they share.",
        "properties": job["properties"] | {"jobs": jobs},
        "$defs": job.pop("$defs", {}) | {"Job": job, "Matrix": matrix},
    }


def _settings(value: Any, subject: str, example: str = "source: …") -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{subject} should be a mapping, such as `{example}`")
    settings = {str(key).lower().replace("-", "_"): item for key, item in value.items()}
    if len(settings) < len(value):
        raise InputError(f"{subject} gives one option in two spellings; keep one")
    return settings


def _choices(settings: dict[str, Any], subject: str) -> Choices:
    """A plain setting is an axis with one value."""
    matrix = _settings(settings.pop("matrix", {}), f"the matrix of {subject}", "gpu: [L40S, H100]")
    choices = {name: [value] for name, value in settings.items()}
    for name, values in matrix.items():
        if name in settings:
            raise InputError(f"{subject} gives {name!r:.80} in its matrix and beside it; keep one")
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"the matrix's {name!r:.80} should be a list of one value or more")
        if name in ("include", "exclude") and any(isinstance(value, Mapping) for value in values):
            raise InputError(
                f"a matrix cannot {name} combinations; give `jobs`, each with a matrix of its own"
            )
        choices[name] = list(values)
    return choices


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
