"""How a job ended, for `--json`, for a webhook and for Python."""

import json
import sys
from typing import Literal

from pydantic import Field

from shardwright.artifact import Manifest
from shardwright.artifact.schema import Record
from shardwright.errors import InputError, ShardwrightError
from shardwright.jobs.fleet.spec import Job
from shardwright.redaction import HIDDEN, redacted
from shardwright.storage import locate


class Built(Manifest):
    """The manifest that is current after a job. It compares and is dumped as a plain one."""

    changed: bool = Field(exclude=True)
    """False if the job left the current artifact as it was."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and all(
            getattr(self, name) == getattr(other, name) for name in Manifest.model_fields
        )


class Result(Record):
    source: str
    dest: str
    status: Literal["built", "unchanged", "refused", "failed"]
    checkpoint: str | None = None
    """The URL of its folder."""
    engines: str | None = None
    error: str | None = None
    manifest: Manifest | None = Field(default=None, exclude=True, repr=False)

    @property
    def changed(self) -> bool:
        return self.status == "built"

    @classmethod
    def of_success(cls, job: Job, built: Built) -> "Result":
        source, dest = urls_of(job)
        return cls(
            source=source,
            dest=dest,
            status="built" if built.changed else "unchanged",
            checkpoint=f"{dest}/{built.checkpoint.folder}",
            engines=f"{dest}/{built.engines.folder}" if built.engines else None,
            manifest=built,
        )

    @classmethod
    def of_failure(cls, job: Job, error: BaseException) -> "Result":
        source, dest = urls_of(job)
        return cls(source=source, dest=dest, status=status_of(error), error=error_text(error))


def print_result(result: Result) -> None:
    """In one write, since a cluster puts stdout and stderr in one file."""
    sys.stdout.write(json.dumps(result.model_dump()) + "\n")
    sys.stdout.flush()


def status_of(error: BaseException) -> Literal["refused", "failed"]:
    return "refused" if isinstance(error, InputError) else "failed"


def error_text(error: BaseException) -> str:
    if isinstance(error, ShardwrightError):
        return str(error)
    return redacted(f"unexpected {type(error).__name__}: {error}")


def urls_of(job: Job) -> tuple[str, str]:
    return shown_url(job.source), shown_url(job.dest)


def shown_url(url: str) -> str:
    """In its one spelling. One that is refused may hold a secret."""
    try:
        return locate(url).url
    except InputError:
        return HIDDEN
