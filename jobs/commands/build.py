"""The `build` command. Its docstring is its help."""

from shardwright.errors import ShardwrightError
from shardwright.jobs.commands.flags import Flags, Json
from shardwright.jobs.commands.job_lists import jobs_of, raise_failures
from shardwright.jobs.display import LogFormat, show_log
from shardwright.jobs.fleet.notifying import Notifier
from shardwright.jobs.fleet.results import Result, print_result, shown_url, urls_of
from shardwright.jobs.fleet.runner import run_alone, run_together
from shardwright.jobs.fleet.spec import Job
from shardwright.jobs.summaries import manifest_text
from shardwright.options import Options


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
    named = spec or dest
    show_log(log_format, named and shown_url(named))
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
        show_log(log_format, urls_of(jobs[0])[1])
        run_alone(jobs[0], report)
    else:
        raise_failures([result.status for result in run_together(jobs, report)], "failed")


def _print_manifest(result: Result) -> None:
    if result.manifest:
        print(manifest_text(result.manifest, result.dest), flush=True)
