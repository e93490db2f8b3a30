"""Starts actors for pools, and passes them from one pool to the next.

An actor takes seconds to start, which is most of a small job. No pool waits for an actor while it
has one to work with, and a spare actor makes way for any pool that waits, so jobs cannot deadlock.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray

from shardwright.actors.worker import Worker
from shardwright.jobs.workers.demand import Demand

Actor = Any

SPARE_SECONDS = 3
"""How long a shared cache keeps an actor that no pool wants."""
MEMORY_STEP_BYTES = 256 << 20
"""A shared cache rounds reservations up to this, so that similar jobs ask for the same actors."""


class ActorSpec(NamedTuple):
    """Actors of one spec can stand in for each other."""

    kind: type[Worker]
    demand: Demand
    calls_in_flight: int


@dataclass
class _Reserve:
    """The actors of a spec that no pool has. Those that are starting are in order of age."""

    starting: dict[ray.ObjectRef, Actor] = field(default_factory=dict)
    idle: list[Actor] = field(default_factory=list)
    last_wanted: float = 0.0

    def __len__(self) -> int:
        return len(self.starting) + len(self.idle)

    def shrink_to(self, size: int) -> None:
        """The youngest go first, since Ray is least likely to have placed them."""
        while len(self) > size:
            ray.kill(self.starting.popitem()[1] if self.starting else self.idle.pop())


class ActorCache:
    """Safe to share between threads."""

    def __init__(self, *, is_shared: bool) -> None:
        self._is_shared, self._is_closed = is_shared, False
        self._lock = threading.Lock()
        self._reserves: defaultdict[ActorSpec, _Reserve] = defaultdict(_Reserve)
        self._lacking: dict[object, tuple[ActorSpec, int]] = {}
        self._at_work: set[object] = set()

    def spec_of(self, kind: type[Worker], demand: Demand, calls_in_flight: int) -> ActorSpec:
        memory_bytes = -(-demand.memory_bytes // MEMORY_STEP_BYTES) * MEMORY_STEP_BYTES
        if (
            self._is_shared
            and (rounded := replace(demand, memory_bytes=memory_bytes)).fits_a_node()
        ):
            demand = rounded
        return ActorSpec(kind, demand, calls_in_flight)

    def acquire(
        self, pool: object, spec: ActorSpec, count: int, arguments: tuple[Any, ...]
    ) -> list[Actor]:
        """Up to `count` actors that have started, or failed to. The rest are asked of Ray."""
        with self._lock:
            if self._is_closed:
                raise KeyboardInterrupt
            reserve = self._reserves[spec]
            if count and (starting := list(reserve.starting)):
                started, _ = ray.wait(starting, num_returns=len(starting), timeout=0)
                reserve.idle += map(reserve.starting.pop, started)
            acquired, reserve.idle = reserve.idle[:count], reserve.idle[count:]
            if acquired:
                self._at_work.add(pool)
            self._lacking[pool] = spec, count - len(acquired)
            self._kill_spares()
            if (missing := self._wanted()[spec] - len(reserve)) > 0:
                options = spec.demand.ray_options() | {"max_concurrency": spec.calls_in_flight}
                kind = ray.remote(spec.kind).options(**options)
                for actor in (kind.remote(*arguments) for _ in range(missing)):
                    reserve.starting[actor.ping.remote()] = actor
            return acquired

    def release(
        self, pool: object, spec: ActorSpec, sound: Iterable[Actor], unsound: Iterable[Actor]
    ) -> None:
        """The pool has ended. Its sound actors have no call under way."""
        with self._lock:
            # Ray has been shut down, and would take a call as a request to start again.
            if self._is_closed:
                return
            for actor in unsound:
                ray.kill(actor)
            self._reserves[spec].idle += sound
            self._reserves[spec].last_wanted = time.monotonic()
            self._lacking.pop(pool, None)
            self._at_work.discard(pool)
            self._kill_spares()

    def is_busy_for_others(self, pool: object) -> bool:
        with self._lock:
            return bool(self._at_work - {pool})

    def tidy(self) -> None:
        with self._lock:
            self._kill_spares()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for reserve in self._reserves.values():
                reserve.shrink_to(0)

    def _wanted(self) -> Counter[ActorSpec]:
        wanted = Counter[ActorSpec]()
        for spec, count in self._lacking.values():
            wanted[spec] += count
        return wanted

    def _kill_spares(self) -> None:
        wanted, now = self._wanted(), time.monotonic()
        short = {spec for spec, count in wanted.items() if count > len(self._reserves[spec].idle)}
        for spec, reserve in self._reserves.items():
            if len(reserve) <= wanted[spec]:
                reserve.last_wanted = now
            elif not self._is_shared or short - {spec} or now > reserve.last_wanted + SPARE_SECONDS:
                reserve.shrink_to(wanted[spec])


shared_cache: ContextVar[ActorCache | None] = ContextVar("shared_cache", default=None)
"""Set in the threads of jobs that run together. Elsewhere each pool has a cache of its own."""
