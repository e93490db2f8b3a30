"""The jobs that a command's arguments stand for, and their failures."""

from shardwright.errors import InputError, JobError
from shardwright.jobs.fleet.spec import Job, JobList, parse_spec, read_spec
from shardwright.options import Options


def jobs_of(source: str | None, dest: str | None, spec: str | None, options: Options) -> list[Job]:
    given = options.model_dump(exclude_unset=True)
    given |= {name: url for name, url in (("source", source), ("dest", dest)) if url is not None}
    if spec is not None:
        return parse_spec(read_spec(options.locate_input(spec)), given)
    if source is None or dest is None:
        raise InputError("give SOURCE and DEST, or --spec FILE")
    job_list = JobList()
    job_list.add({name: [value] for name, value in given.items()})
    return job_list.jobs


def raise_failures(statuses: list[str], verb: str) -> None:
    if numbers := [str(n) for n, s in enumerate(statuses, start=1) if s in ("refused", "failed")]:
        kind = JobError if "failed" in statuses else InputError
        raise kind(f"{len(numbers)} of {len(statuses)} jobs {verb}: job {', '.join(numbers)}")
