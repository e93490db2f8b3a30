"""How long to wait for a server, and how often to ask it again."""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from shardwright.errors import InputError, JobError

ATTEMPTS = 10
ATTEMPTS_AT_FIRST_CONTACT = 3
ATTEMPTS_IF_NEVER_REACHED = 5
CONNECT_SECONDS = 3.0
LONGEST_WAIT_SECONDS = 600
"""That a server may ask for. The hub counts requests in windows of 300."""

Result = TypeVar("Result")


class PassingFault(Exception):
    """A request failed in a way that another try may not. The message holds no secret.

    `if_first_contact` is what to tell a user whose settings have never yet worked.
    """

    def __init__(self, cause: str, if_first_contact: str | None = None) -> None:
        super().__init__(cause)
        self.if_first_contact = if_first_contact


class Outage(PassingFault):
    """The server cannot be reached. A wrong address looks the same, so a first contact gives up
    within seconds, but with a JobError: a scheduler should run the job again.
    """


class RateLimited(PassingFault):
    """The server has said how long to wait."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds


class Retrier:
    """Repeats one request at a time, with exponential back-off: about a minute in all."""

    def __init__(self) -> None:
        self.stall_seconds = _seconds("SHARDWRIGHT_STALL_SECONDS", 30)
        self.retries = 0
        self.contacted = False
        self._backoff_seconds = _seconds("SHARDWRIGHT_BACKOFF_SECONDS", 0.2)
        self._counting = threading.Lock()

    def run(self, what: str, request: Callable[[], Result]) -> Result:
        attempt = 0
        while True:
            attempt += 1
            try:
                result = request()
            except PassingFault as fault:
                self._raise_if_hopeless(what, fault, attempt)
                pause = (
                    self._backoff_seconds * min(2 ** (attempt - 1), 128) * random.uniform(0.5, 1)
                )
                if isinstance(fault, RateLimited):
                    pause += fault.seconds
                    logging.getLogger("shardwright").info(f"waiting {pause:.0f} s: {fault}")
            else:
                self.contacted = True
                return result
            with self._counting:
                self.retries += 1
            time.sleep(pause)

    def _raise_if_hopeless(self, what: str, fault: PassingFault, attempt: int) -> None:
        advice = None if self.contacted else fault.if_first_contact
        if advice and attempt >= ATTEMPTS_AT_FIRST_CONTACT:
            raise InputError(f"cannot {what}: {advice}") from None
        if isinstance(fault, RateLimited) and fault.seconds > LONGEST_WAIT_SECONDS:
            raise JobError(f"cannot {what} for another {fault.seconds:.0f} s: {fault}") from None
        never_reached = isinstance(fault, Outage) and not self.contacted
        if attempt >= (ATTEMPTS_IF_NEVER_REACHED if never_reached else ATTEMPTS):
            raise JobError(f"cannot {what} after {attempt} attempts: {fault}") from None


def _seconds(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{variable} must be a positive number of seconds, such as {default}")
    return seconds
