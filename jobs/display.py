"""The log on stderr: live bars on a terminal, plain lines elsewhere, or JSON lines."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any, Literal

from shardwright.jobs.fleet.running import Running, running
from shardwright.jobs.progress import log
from shardwright.jobs.wording import printable
from shardwright.redaction import redacted

LogFormat = Literal["text", "json"]


def show_log(log_format: LogFormat = "text", subject: str | None = None) -> None:
    """`subject` is the `job` of lines about the whole command: its one DEST, or else its spec."""
    is_live = log_format == "text" and sys.stderr.isatty()
    handler = _Bars() if is_live else logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines(subject) if log_format == "json" else _Lines())
    log.handlers, log.propagate = [handler], False
    # Libraries' warnings too: they may quote a secret, or break a collector that parses each line.
    logging.captureWarnings(True)
    logging.getLogger().handlers = [handler]
    log.setLevel(logging.DEBUG if is_live else logging.INFO)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


def _job(record: logging.LogRecord) -> Running | None:
    return getattr(record, "job", None) or running.get()


def _prefix(record: logging.LogRecord) -> str:
    return f"job {job.number}: " if (job := _job(record)) else ""


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return printable(level + _prefix(record) + redacted(super().format(record)))


class _JsonLines(logging.Formatter):
    def __init__(self, subject: str | None) -> None:
        super().__init__()
        self._subject = subject

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "job": job.dest if (job := _job(record)) else self._subject,
            "event": "message",
            "message": redacted(super().format(record)),
        }
        return json.dumps(line | _fields(record))


class _Bars(logging.Handler):
    """A bar for each running step, under the lines so far."""

    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bars: dict[str, Any] = {}
        self._live: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        fields = _fields(record)
        event, name = fields.get("event"), f"{_prefix(record)}{fields.get('step')}"
        if event == "step_started":
            self._bars[name] = self._bar(name, fields)
            self._show()
        elif event == "progress":
            if bar := self._bars.get(name):
                bar.update(bar.task_ids[0], completed=fields["done_bytes"])
        else:
            if event in ("step_finished", "step_failed"):
                self._bars.pop(name, None)
                self._show()
            if record.levelno >= logging.INFO:
                style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
                self._console.print(self.format(record), style=style, soft_wrap=True)

    def _show(self) -> None:
        from rich.console import Group
        from rich.live import Live

        bars = Group(*self._bars.values())
        if self._live:
            self._live.update(bars)
        else:
            # Results may be printed while bars are up, and must stay on a stdout that is piped.
            self._live = Live(
                bars, console=self._console, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start(refresh=True)
        if not self._bars:
            self._live.stop()
            self._live = None

    def _bar(self, name: str, fields: dict[str, Any]) -> Any:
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
        bar = progress.Progress(*columns, console=self._console)
        bar.add_task(name, total=fields["total_bytes"] or None, completed=fields["done_bytes"])
        return bar
