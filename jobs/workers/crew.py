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
"""How long a shared crew keeps an actor that no pool wants."""
MEMORY_STEP_BYTES = 256 << 20
"""A shared crew rounds reservations up to this, so that similar jobs ask for the same actors."""


class Post(NamedTuple):
    """Actors of one post can stand in for each other."""

    kind: type[Worker]
    demand: Demand
    calls_in_flight: int


@dataclass
class _Reserve:
    """The actors of a post that no pool has. Those that are starting are in order of age."""

    starting: dict[ray.ObjectRef, Actor] = field(default_factory=dict)
    idle: list[Actor] = field(default_factory=list)
    last_wanted: float = 0.0

    def __len__(self) -> int:
        return len(self.starting) + len(self.idle)

    def shrink_to(self, size: int) -> None:
        """The youngest go first, since Ray is least likely to have placed them."""
        while len(self) > size:
            ray.kill(self.starting.popitem()[1] if self.starting else self.idle.pop())


class Crew:
    """Safe to share between threads."""

    def __init__(self, *, is_shared: bool) -> None:
        self._is_shared, self._is_disbanded = is_shared, False
        self._lock = threading.Lock()
        self._reserves: defaultdict[Post, _Reserve] = defaultdict(_Reserve)
        self._lacking: dict[object, tuple[Post, int]] = {}
        self._at_work: set[object] = set()

    def post(self, kind: type[Worker], demand: Demand, calls_in_flight: int) -> Post:
        memory_bytes = -(-demand.memory_bytes // MEMORY_STEP_BYTES) * MEMORY_STEP_BYTES
        if (
            self._is_shared
            and (rounded := replace(demand, memory_bytes=memory_bytes)).fits_a_node()
        ):
            demand = rounded
        return Post(kind, demand, calls_in_flight)

    def hire(self, pool: object, post: Post, count: int, arguments: tuple[Any, ...]) -> list[Actor]:
        """Up to `count` actors that have started, or failed to. The rest are asked of Ray."""
        with self._lock:
            if self._is_disbanded:
                raise KeyboardInterrupt
            reserve = self._reserves[post]
            if count and (starting := list(reserve.starting)):
                started, _ = ray.wait(starting, num_returns=len(starting), timeout=0)
                reserve.idle += map(reserve.starting.pop, started)
            hired, reserve.idle = reserve.idle[:count], reserve.idle[count:]
            if hired:
                self._at_work.add(pool)
            self._lacking[pool] = post, count - len(hired)
            self._dismiss_spares()
            if (missing := self._wanted()[post] - len(reserve)) > 0:
                options = post.demand.ray_options() | {"max_concurrency": post.calls_in_flight}
                kind = ray.remote(post.kind).options(**options)
                for actor in (kind.remote(*arguments) for _ in range(missing)):
                    reserve.starting[actor.ping.remote()] = actor
            return hired

    def release(
        self, pool: object, post: Post, sound: Iterable[Actor], unsound: Iterable[Actor]
    ) -> None:
        """The pool has ended. Its sound actors have no call under way."""
        with self._lock:
            # Ray has been shut down, and would take a call as a request to start again.
            if self._is_disbanded:
                return
            for actor in unsound:
                ray.kill(actor)
            self._reserves[post].idle += sound
            self._reserves[post].last_wanted = time.monotonic()
            self._lacking.pop(pool, None)
            self._at_work.discard(pool)
            self._dismiss_spares()

    def is_busy_for_others(self, pool: object) -> bool:
        with self._lock:
            return bool(self._at_work - {pool})

    def tidy(self) -> None:
        with self._lock:
            self._dismiss_spares()

    def disband(self) -> None:
        with self._lock:
            self._is_disbanded = True
            for reserve in self._reserves.values():
                reserve.shrink_to(0)

    def _wanted(self) -> Counter[Post]:
        wanted = Counter[Post]()
        for post, count in self._lacking.values():
            wanted[post] += count
        return wanted

    def _dismiss_spares(self) -> None:
        wanted, now = self._wanted(), time.monotonic()
        short = {post for post, count in wanted.items() if count > len(self._reserves[post].idle)}
        for post, reserve in self._reserves.items():
            if len(reserve) <= wanted[post]:
                reserve.last_wanted = now
            elif not self._is_shared or short - {post} or now > reserve.last_wanted + SPARE_SECONDS:
                reserve.shrink_to(wanted[post])


shared_crew: ContextVar[Crew | None] = ContextVar("shared_crew", default=None)
"""Set in the threads of jobs that run together. Elsewhere each pool has a crew of its own."""
