"""Counters that Ray exports to Prometheus, as `ray_shardwright_<name>_total`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from shardwright.storage import Location, Store, open_store

DESCRIPTIONS = {
    "bytes_read": "Source bytes of finished units.",
    "bytes_written": "Tensor and engine bytes stored.",
    "units": "Units converted.",
    "engines": "Engines built.",
    "retries": "Storage requests sent again.",
    "workers_lost": "Actors that died.",
    "step_seconds": "Time spent, by step.",
}
_counted: WeakKeyDictionary[Store, int] = WeakKeyDictionary()
"""Jobs that run at once may share a store, whose retries count once."""


def count(name: str, amount: float, step: str | None = None) -> None:
    ray = sys.modules.get("ray")
    if amount > 0 and ray and ray.is_initialized():
        _counter(name, step is not None).inc(amount, {"step": step} if step else None)


@contextmanager
def counting_retries(*locations: Location) -> Iterator[None]:
    """Those of this process. Actors report theirs with their results."""
    stores = [open_store(location) for location in set(locations)]
    for store in stores:
        _counted.setdefault(store, store.retries)
    try:
        yield
    finally:
        for store in stores:
            before, _counted[store] = _counted[store], (retries := store.retries)
            count("retries", retries - before)


@cache
def _counter(name: str, by_step: bool) -> Any:
    from ray.util.metrics import Counter

    return Counter(f"shardwright_{name}", DESCRIPTIONS[name], ("step",) if by_step else None)
