"""The log on stderr: live bars on a terminal, plain lines elsewhere, or JSON lines."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any, Literal

from shardwright.jobs.progress import log
from shardwright.jobs.wording import printable
from shardwright.redaction import redacted

LogFormat = Literal["text", "json"]


def show_log(log_format: LogFormat = "text") -> None:
    is_live = log_format == "text" and sys.stderr.isatty()
    handler = _Bars() if is_live else logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines() if log_format == "json" else _Lines())
    log.handlers, log.propagate = [handler], False
    # Libraries' warnings too: they may quote a secret, or break a collector that parses each line.
    logging.captureWarnings(True)
    logging.getLogger().handlers = [handler]
    log.setLevel(logging.DEBUG if is_live else logging.INFO)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return printable(level + redacted(super().format(record)))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": "message",
            "message": redacted(super().format(record)),
        }
        return json.dumps(line | _fields(record))


class _Bars(logging.Handler):
    """A bar for the running step, under the lines so far."""

    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        fields = _fields(record)
        event = fields.get("event")
        if event == "step_started":
            self._start(fields)
        elif event == "progress":
            self._bar.update(self._bar.task_ids[0], completed=fields["done_bytes"])
        else:
            if event in ("step_finished", "step_failed"):
                self._bar.stop()
            if record.levelno >= logging.INFO:
                style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
                self._console.print(self.format(record), style=style, soft_wrap=True)

    def _start(self, fields: dict[str, Any]) -> None:
        from rich import progress

        columns: list[Any] = ["{task.description}", progress.BarColumn()]
        if fields["total_bytes"]:
            columns += [
                progress.DownloadColumn(binary_units=True),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
            ]
        else:
            columns.append(progress.TimeElapsedColumn())
        self._bar = progress.Progress(*columns, console=self._console, transient=True)
        total = fields["total_bytes"] or None
        self._bar.add_task(fields["step"], total=total, completed=fields["done_bytes"])
        self._bar.start()
