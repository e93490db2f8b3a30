"""Actors that share a queue of idempotent calls. A lost one is replaced, and its calls redone."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from shardwright.actors.worker import DriverContext, Worker
from shardwright.errors import JobError, ShardwrightError
from shardwright.jobs.fleet.running import check_not_stopped
from shardwright.jobs.progress import log
from shardwright.jobs.workers import cluster, metrics
from shardwright.jobs.workers.actor_cache import Actor, ActorCache, shared_cache
from shardwright.jobs.workers.demand import Demand
from shardwright.storage import Location

Item = TypeVar("Item")

MOST_TRIES = 5
"""Of one call, or to start an actor while none has started."""
WAIT_NOTICE_SECONDS = 15
LOOK_SECONDS = 0.05
"""Between looks for a free actor, and for a signal."""
LOCAL_START_SECONDS = 300
"""On a job's own Ray nothing is waited for but a process's start, which is no lack of resources."""


class Pool:
    """Work starts with the first actor that is ready. The rest are demand for an autoscaler.

    `locations` are the folders that the actors use. `timeout` bounds a wait with no actor at all,
    but for the time in which other jobs of the spec hold the resources.
    """

    def __init__(
        self,
        kind: type[Worker],
        arguments: tuple[Any, ...],
        demand: Demand,
        *,
        timeout: float,
        size: int = 1,
        calls_in_flight: int = 1,
        locations: tuple[Location, ...] = (),
    ) -> None:
        check_not_stopped()
        demand.check_possible()
        self._cache = shared_cache.get() or ActorCache(is_shared=False)
        self._spec = self._cache.spec_of(kind, demand, calls_in_flight)
        self._arguments, self._context = arguments, DriverContext.of_driver(locations)
        self._demand, self._fits_a_node = demand, demand.fits_a_node()
        self._timeout = timeout if cluster.can_grow() else max(timeout, LOCAL_START_SECONDS)
        self._size, self._calls_in_flight = size, calls_in_flight
        self._starting: dict[ray.ObjectRef, Actor] = {}
        self._ready: list[Actor] = []
        self._free_slots: deque[Actor] = deque()
        self._calls: dict[ray.ObjectRef, tuple[Actor, int | None]] = {}
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        busy = [*self._starting.values(), *(actor for actor, _ in self._calls.values())]
        unsound = {id(actor): actor for actor in busy}
        sound = [actor for actor in self._ready if id(actor) not in unsound]
        self._cache.release(self, self._spec, sound, unsound.values())

    def call(self, method: str, item: Any = None) -> Any:
        [(_, result)] = self.map(method, [item])
        return result

    def map(self, method: str, items: Sequence[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with the result of the actors' `method` for it, as they finish."""
        queue, tries = deque(range(len(items))), Counter[int]()
        while queue or self._calls:
            while queue and self._free_slots:
                actor, due = self._free_slots.popleft(), queue.popleft()
                tries[due] += 1
                self._calls[actor.call.remote(method, items[due])] = actor, due
            in_flight = sum(index is not None for _, index in self._calls.values())
            reference = self._next_finished(len(queue) + in_flight)
            if reference in self._starting:
                self._admit(reference)
                continue
            actor, index = self._calls[reference]
            try:
                answer = _result(reference)
            except _LostError as lost:
                unfinished = self._write_off(actor, lost)
                if any(tries[held] == MOST_TRIES for held in unfinished):
                    raise self._kept_dying(lost) from None
                queue.extendleft(unfinished)
                self._ping_idle()
                continue
            del self._calls[reference]
            self._free_slots.append(actor)
            if index is not None:
                result, retries = answer
                metrics.count("retries", retries)
                yield items[index], result

    def _resize(self, calls_left: int) -> None:
        """No more actors are asked for than there is work, so no node is started for nothing."""
        missing = max(min(self._size, calls_left) - len(self._ready) - len(self._starting), 0)
        for actor in self._cache.acquire(self, self._spec, missing, self._arguments):
            self._starting[actor.start_over.remote(self._arguments, self._context)] = actor

    def _next_finished(self, calls_left: int) -> ray.ObjectRef:
        since = noticed = time.monotonic()
        while True:
            check_not_stopped()
            self._resize(calls_left)
            if not (pending := [*self._calls, *self._starting]):
                time.sleep(LOOK_SECONDS)
            elif finished := ray.wait(pending, timeout=LOOK_SECONDS)[0]:
                return finished[0]
            if self._calls:
                continue
            now = time.monotonic()
            if self._cache.is_busy_for_others(self) and self._fits_a_node:
                since = now
            if now - since >= self._timeout:
                raise self._demand.never_came(self._timeout)
            if now - noticed >= WAIT_NOTICE_SECONDS:
                noticed, self._fits_a_node = now, self._demand.fits_a_node()
                log.info(f"waiting for a worker to {self._demand.purpose}, with {self._demand}")

    def _admit(self, reference: ray.ObjectRef) -> None:
        actor = self._starting[reference]
        try:
            _result(reference)
        except _LostError as lost:
            ray.kill(actor)
            self._failed_starts += 1
            if self._failed_starts >= MOST_TRIES * self._size:
                raise self._kept_dying(lost) from None
        else:
            self._failed_starts = 0
            self._ready.append(actor)
            self._free_slots += [actor] * self._calls_in_flight
        del self._starting[reference]

    def _write_off(self, actor: Actor, lost: "_LostError") -> list[int]:
        """Returns the items that the actor held."""
        ray.kill(actor)
        self._ready.remove(actor)
        self._free_slots = deque(other for other in self._free_slots if other is not actor)
        held = [reference for reference, call in self._calls.items() if call[0] is actor]
        log.warning(f"lost a worker ({lost}); its unfinished work goes to another")
        metrics.count("workers_lost", 1)
        return [index for _, index in map(self._calls.pop, held) if index is not None]

    def _ping_idle(self) -> None:
        """A node takes many actors with it, and an item must not use up its tries on the dead."""
        while self._free_slots:
            actor = self._free_slots.popleft()
            self._calls[actor.ping.remote()] = actor, None

    def _kept_dying(self, lost: "_LostError") -> JobError:
        return JobError(
            f"the workers that {self._demand.purpose} keep dying ({lost}). If their nodes are "
            "short of memory, use larger ones or fewer --workers"
        )


class _LostError(Exception):
    """The actor or its node is gone, through no fault of the call."""


def _result(reference: ray.ObjectRef) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, ShardwrightError):
            raise error.cause from None
        if isinstance(error.cause, MemoryError):
            raise JobError(
                "a worker ran out of memory; use larger nodes or fewer --workers"
            ) from None
        if isinstance(error.cause, ImportError):
            raise JobError(f"a worker lacks a package: {error.cause}") from None
        raise
    except RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
            raise JobError(
                f"a worker cannot start: {last_line}. Install this Shardwright on every node"
            ) from None
        raise _LostError(type(error).__name__) from None
