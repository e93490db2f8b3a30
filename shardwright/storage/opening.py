"""From a location to its store."""

import os
import threading
from functools import lru_cache

from shardwright.storage.disk import DiskStore
from shardwright.storage.locations import scheme_of
from shardwright.storage.read_only import refuse_writing
from shardwright.storage.store import Location, Store

_VARIABLES = "AWS_", "HF_ENDPOINT", "SHARDWRIGHT_"
_opening = threading.Lock()


def open_store(location: Location) -> Store:
    """The store of a location, shared within this process. Opening contacts nothing."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    with _opening:
        return _open(location, os.getpid(), settings)


def open_destination(location: Location) -> Store:
    """A store that takes shared parts and conditional writes. Nothing is created."""
    if scheme_of(location.url) not in ("file", "s3"):
        refuse_writing(location.url)
    store = open_store(location)
    store.check_writable()
    return store


@lru_cache(maxsize=64)
def _open(location: Location, pid: int, settings: frozenset[tuple[str, str]]) -> Store:
    """`pid` and `settings` are cache keys: connections survive neither a fork nor new settings."""
    match scheme_of(location.url):
        case "file":
            return DiskStore(location)
        case "s3":
            from shardwright.storage.s3 import S3Store

            return S3Store(location)
        case "hf":
            from huggingface_hub import is_offline_mode

            from shardwright.storage.hub import HubStore
            from shardwright.storage.hub_cache import HubCacheStore

            return HubCacheStore(location) if is_offline_mode() else HubStore(location)
        case _:
            from shardwright.storage.fsspec_store import FsspecStore

            return FsspecStore(location)
