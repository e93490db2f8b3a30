"""What a job says as it runs. It all goes to the `shardwright` logger, with fields attached."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwright.jobs.fleet.running import check_not_stopped, running
from shardwright.jobs.wording import duration_text, size_text
from shardwright.jobs.workers import metrics
from shardwright.redaction import redacted

LINE_EVERY_SECONDS = 10


def _hide_secrets(record: logging.LogRecord) -> bool:
    """On the logger, so that it also covers the handlers of a program that calls the API."""
    record.msg, record.args = redacted(record.getMessage()), ()
    if record.exc_info:
        text = "".join(traceback.format_exception(record.exc_info[1]))
        record.exc_info, record.exc_text = None, redacted(text).rstrip()
    return True


def _name_the_job(record: logging.LogRecord) -> bool:
    record.job = getattr(record, "job", None) or running.get()
    return True


log = logging.getLogger("shardwright")
log.addFilter(_hide_secrets)
log.addFilter(_name_the_job)


@contextmanager
def step(name: str, total_bytes: int = 0, done_bytes: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call, from any thread, with each further count of finished bytes.

    Every advance is logged at DEBUG, for a live display, and one every few seconds at INFO.
    """
    check_not_stopped()
    job, started = running.get(), time.monotonic()
    last_line = started
    done, counting = done_bytes, threading.Lock()

    def report(level: int, event: str, text: str) -> None:
        seconds = round(time.monotonic() - started, 3)
        fields = {"step": name, "done_bytes": done, "total_bytes": total_bytes, "seconds": seconds}
        log.log(level, f"{name}: {text}", extra={"fields": {"event": event} | fields, "job": job})

    def advance(size: int) -> None:
        nonlocal done, last_line
        if job and job.stopping.is_set():
            raise KeyboardInterrupt
        with counting:
            done, now = done + size, time.monotonic()
            rate = (done - done_bytes) / (now - started)
            is_due = now - last_line >= LINE_EVERY_SECONDS and done < total_bytes
            last_line = now if is_due else last_line
            left = duration_text((total_bytes - done) / rate) if rate else "unknown"
            text = (
                f"{size_text(done)} of {size_text(total_bytes)}, {size_text(rate)}/s, {left} left"
            )
            report(logging.INFO if is_due else logging.DEBUG, "progress", text)

    report(logging.INFO, "step_started", "started")
    try:
        yield advance
    except BaseException:
        report(logging.DEBUG, "step_failed", "failed")
        raise
    seconds = time.monotonic() - started
    metrics.count("step_seconds", seconds, name)
    moved = done - done_bytes
    speed = f", {size_text(moved)} at {size_text(moved / seconds)}/s" if moved else ""
    report(logging.INFO, "step_finished", f"done in {duration_text(seconds)}{speed}")
