"""The job that this thread works for, when several run in one process."""

import threading
from contextvars import ContextVar
from typing import NamedTuple


class Running(NamedTuple):
    """`number` counts from 1 in the spec. `stopping` is set by Ctrl-C and SIGTERM."""

    number: int
    dest: str
    stopping: threading.Event


running: ContextVar[Running | None] = ContextVar("running", default=None)


def check_not_stopped() -> None:
    """A signal interrupts only the main thread, so a job's thread asks wherever it waits."""
    if (job := running.get()) and job.stopping.is_set():
        raise KeyboardInterrupt
