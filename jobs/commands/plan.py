"""The `plan` command. Its docstring is its help."""

from shardwright.errors import InputError
from shardwright.jobs.commands.flags import Flags, Json
from shardwright.jobs.commands.job_lists import jobs_of, raise_failures
from shardwright.jobs.fleet.globs import is_pattern
from shardwright.jobs.forecast.plan_results import plan_at, plan_results
from shardwright.jobs.forecast.text import forecast_text, result_text, total_text
from shardwright.jobs.summaries import plan_text
from shardwright.options import Options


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
            print(f"{plan_text(planned)}\n\n{forecast_text(planned)}")
        return
    found = []
    for number, result in enumerate(plan_results(jobs_of(source, dest, spec, options)), start=1):
        print(result.model_dump_json() if as_json else result_text(number, result), flush=True)
        found.append(result)
    if not as_json:
        print(total_text(found))
    raise_failures([result.status for result in found], "would fail")
