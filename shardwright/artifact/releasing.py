"""Rolls back and pins. Each leases what it is about to keep, and only then checks it is there."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from shardwright.artifact.artifact import MANIFEST, find_manifest
from shardwright.artifact.history import (
    PINS,
    REJECTED,
    History,
    Rejection,
    ids_of,
    kept_name,
    name_of,
    predecessors_of,
)
from shardwright.artifact.leases import Lease
from shardwright.artifact.manifest import Manifest
from shardwright.artifact.records import is_stored
from shardwright.errors import InputError, JobError
from shardwright.storage import WriteConflictError
from shardwright.storage.store import MOST_ROUNDS


def roll_back(history: History, name: str) -> str | None:
    """Makes that manifest current, and returns the name of the one that it rejected, if any.

    The rejection is stored first. So a job that does not see it read `manifest.json` before the
    rollback wrote it, and that job's conditional write fails.
    """
    store, current = history.store, history.current
    assert current
    store.probe()
    with _kept_from_gc(history, name) as (target, text):
        left = name_of(current)
        is_undo = history.is_rejected(target) and left in predecessors_of(store, target)
        rejects = ids_of(target) != ids_of(current) and not is_undo
        if rejects:
            store.write(f"{REJECTED}/{left}", Rejection.of(current).model_dump_json().encode())
        if name != left:
            _make_current(history, left, name, text)
        allow(history, name)
    return left if rejects else None


def allow(history: History, name: str) -> bool:
    """Withdraws the artifact's rejection. Returns whether it had one."""
    own = history.rejections.get(name) or Rejection.of(_manifest(history, name))
    names = [
        f"{REJECTED}/{other}"
        for other, rejection in history.rejections.items()
        if (rejection.checkpoint, rejection.engines) == (own.checkpoint, own.engines)
    ]
    history.store.delete(names)
    return bool(names)


def pin(history: History, name: str) -> None:
    with _kept_from_gc(history, name):
        history.store.write(f"{PINS}/{name}", b"{}")


def unpin(history: History, name: str) -> None:
    history.store.delete([f"{PINS}/{name}"])


def _manifest(history: History, name: str) -> Manifest:
    if name not in history.manifests:
        raise InputError(f"{history.store.url_of(kept_name(name))} is gone: gc may have removed it")
    return history.manifests[name]


@contextmanager
def _kept_from_gc(history: History, name: str) -> Iterator[tuple[Manifest, bytes]]:
    store, manifest = history.store, _manifest(history, name)
    with Lease(store, "use") as lease:
        lease.hold(kept_name(name), *(record.folder for record in manifest.folders))
        found = store.read_latest(kept_name(name))
        if not (found and all(is_stored(store, record) for record in manifest.folders)):
            raise JobError(
                f"files of {store.url_of(kept_name(name))} were removed or replaced, so nothing "
                f"was changed; `shardwright history {store.location.url}` names other manifests"
            )
        yield manifest, found[1]


def _make_current(history: History, left: str, name: str, text: bytes) -> None:
    store, file = history.store, history.current_file
    # The time also changes the ETag, so that a job which began while this manifest was last current
    # cannot take it for untouched. The format stays, for the servers that have read it before.
    restored = json.loads(text) | {"restored": datetime.now(UTC).isoformat()}
    text = json.dumps(restored, indent=1).encode()
    for _ in range(MOST_ROUNDS):
        with suppress(WriteConflictError):
            return store.replace(MANIFEST, text, file)
        file, winner = find_manifest(store, MANIFEST) or (None, None)
        if winner and name_of(winner) == name:
            return None
        if winner is None or name_of(winner) != left:
            raise JobError(
                f"another artifact became current at {store.location.url} meanwhile, and stays "
                f"so. See `shardwright history {store.location.url}` before you roll back again"
            )
    raise store.unsettled(MANIFEST)
