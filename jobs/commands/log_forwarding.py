"""Sorts a submitted job's output, in which Ray has mixed stdout, stderr and lines of its own."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress

from shardwright.jobs.display import LogFormat
from shardwright.jobs.fleet.results import Result, print_result, urls_of
from shardwright.jobs.fleet.spec import Job
from shardwright.jobs.progress import log
from shardwright.jobs.wording import printable


class LogForwarder:
    def __init__(
        self, jobs: Sequence[Job], log_format: LogFormat, as_json: bool, subject: str | None
    ) -> None:
        """`subject` is as for `show_log`. The cluster knows only its own copy of the spec."""
        self._log_format, self._as_json = log_format, as_json
        self._awaited = {urls_of(job)[1]: job for job in jobs}
        self._dests, self._subject = set(self._awaited), subject
        self._unfinished = ""

    @property
    def flags(self) -> str:
        """For the cluster's `build`."""
        wants_results = self._as_json or self._log_format == "json"
        return f"--log-format {self._log_format}{' --json' if wants_results else ''}"

    def feed(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._sort(line)

    def flush(self) -> None:
        if self._unfinished:
            self.feed("\n")

    def give_up(self, error: Exception) -> None:
        """Each job gets a result, even if the cluster gave none."""
        if self._as_json:
            for job in self._awaited.values():
                print_result(Result.of_failure(job, error))
        self._awaited.clear()

    def _sort(self, line: str) -> None:
        with suppress(ValueError):
            result = Result.model_validate_json(line)
            if self._awaited.pop(result.dest, None) and self._as_json:
                print_result(result)
            return
        if self._log_format == "text":
            print(printable(line), file=sys.stderr, flush=True)
        elif event := _event(line):
            if str(event["job"]) not in self._dests:
                event["job"] = self._subject
            print(json.dumps(event), file=sys.stderr, flush=True)
        elif line.strip():
            log.info(line)


def _event(line: str) -> dict[str, object] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(line), dict) and {"event", "job"} <= parsed.keys():
            return parsed
    return None
