"""The commands that make and describe artifacts. Their docstrings are their help."""

import json
from typing import Annotated, Literal

from cyclopts import Parameter

from shardwright.artifact import Manifest, open_artifact
from shardwright.errors import InputError, JobError, ShardwrightError
from shardwright.jobs.display import LogFormat, show_log
from shardwright.jobs.flags import Flags
from shardwright.jobs.fleet import run_alone, run_together
from shardwright.jobs.globs import is_pattern
from shardwright.jobs.notifying import Notifier
from shardwright.jobs.outlook import outlooks, plan_at
from shardwright.jobs.outlook_text import outlook_text, prospects_text, total_text
from shardwright.jobs.reach import Reach, options_of
from shardwright.jobs.results import Result, print_result, urls_of
from shardwright.jobs.spec import Job, Roster, parse_spec, read_spec, spec_schema
from shardwright.jobs.summaries import manifest_text, plan_text
from shardwright.options import Options

Json = Annotated[bool, Parameter(name="--json")]


def plan(
    source: str | None = None,
    dest: str | None = None,
    *,
    spec: str | None = None,
    options: Flags = None,
    as_json: Json = False,
) -> None:
    """Show what build would write, its time, and the memory that it and the GPUs would need.

    It reads headers only, and writes nothing.

    Parameters
    ----------
    source
        A folder or URL (s3://, hf://, ...) of the checkpoint, or of an artifact.
    dest
        If given, also show what would be rebuilt there, and why.
    spec
        A YAML file or URL with these options, for one job or several. Flags override it.
    as_json
        Print JSON: with --spec or a wildcard, one line for each job.
    """
    options = options or Options()
    if spec is None and source is None:
        raise InputError("give SOURCE, or --spec FILE")
    if source is not None and spec is None and not is_pattern(options.locate_input(source)):
        dest = None if dest is None else jobs_of(source, dest, None, options)[0].dest
        planned = plan_at(source, dest, options)
        if as_json:
            print(planned.model_dump_json(indent=2))
        else:
            print(f"{plan_text(planned)}\n\n{prospects_text(planned)}")
        return
    found = []
    for number, outlook in enumerate(outlooks(jobs_of(source, dest, spec, options)), start=1):
        print(outlook.model_dump_json() if as_json else outlook_text(number, outlook), flush=True)
        found.append(outlook)
    if not as_json:
        print(total_text(found))
    _raise_failures([outlook.status for outlook in found], "would fail")


def build(
    source: str | None = None,
    dest: str | None = None,
    *,
    spec: str | None = None,
    options: Flags = None,
    log_format: LogFormat = "text",
    as_json: Json = False,
) -> None:
    """Convert a checkpoint, build an engine for each rank, and publish both.

    Work that is already stored at DEST is not done again, so the same command resumes a job.

    Parameters
    ----------
    source
        A folder or URL (s3://, hf://, ...) of the checkpoint, or of an artifact. With *, a job
        for each folder that matches.
    dest
        A folder or s3:// URL for the artifact. {name} is the last part of the source.
    spec
        A YAML file or URL with these options, for one job or several. Flags override it.
    log_format
        How to write the log on stderr.
    as_json
        Print a line of JSON for each job, as it ends.
    """
    show_log(log_format)
    options, report = options or Options(), print_result if as_json else _print_manifest
    try:
        jobs = jobs_of(source, dest, spec, options)
    except ShardwrightError as error:
        if spec is None and source and dest:
            job = Job.model_construct(source=source, dest=dest, notify=options.notify)
            with Notifier() as notifier:
                notifier.post(job.notify, result := Result.of_failure(job, error))
                report(result)
        raise
    if len(jobs) == 1:
        show_log(log_format, only_job=urls_of(jobs[0])[1])
        run_alone(jobs[0], report)
    else:
        _raise_failures([result.status for result in run_together(jobs, report)], "failed")


def jobs_of(source: str | None, dest: str | None, spec: str | None, options: Options) -> list[Job]:
    given = options.model_dump(exclude_unset=True)
    given |= {name: url for name, url in (("source", source), ("dest", dest)) if url is not None}
    if spec is not None:
        return parse_spec(read_spec(options.locate_input(spec)), given)
    if source is None or dest is None:
        raise InputError("give SOURCE and DEST, or --spec FILE")
    roster = Roster()
    roster.add({name: [value] for name, value in given.items()})
    return roster.jobs


def _print_manifest(result: Result) -> None:
    if result.manifest:
        print(manifest_text(result.manifest, result.dest), flush=True)


def _raise_failures(statuses: list[str], verb: str) -> None:
    if numbers := [str(n) for n, s in enumerate(statuses, start=1) if s in ("refused", "failed")]:
        kind = JobError if "failed" in statuses else InputError
        raise kind(f"{len(numbers)} of {len(statuses)} jobs {verb}: job {', '.join(numbers)}")


def inspect(dest: str, *, as_json: Json = False, reach: Reach = None) -> None:
    """Describe a published artifact.

    Parameters
    ----------
    dest
        The artifact's folder or URL, one of its earlier manifests, or a folder made by pull.
    as_json
        Print the whole manifest.
    """
    artifact = open_artifact(options_of(reach).locate_dest(dest))
    manifest, url = artifact.manifest, artifact.location.url
    print(manifest.model_dump_json(indent=2) if as_json else manifest_text(manifest, url))


def schema(of: Literal["manifest", "spec"], /) -> None:
    """Print the JSON Schema of manifest.json, or of a job spec.

    Parameters
    ----------
    of
        Which schema.
    """
    found = spec_schema() if of == "spec" else Manifest.model_json_schema(mode="serialization")
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | found, indent=1))
