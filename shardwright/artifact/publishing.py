"""The commit point: one conditional write of `manifest.json`."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shardwright.artifact.artifact import MANIFEST, find_manifest
from shardwright.artifact.history import (
    Rejection,
    kept_name,
    name_of,
    predecessors_of,
    read_rejections,
)
from shardwright.artifact.manifest import MOST_PREDECESSORS, Manifest
from shardwright.errors import JobError
from shardwright.storage import Store, WriteConflictError
from shardwright.storage.store import MOST_ROUNDS


class Publication:
    """Made when a job starts. It publishes only over the artifact that was current at that time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        found = find_manifest(store, MANIFEST)
        self._file = found[0] if found else None
        self.current = found[1] if found else None
        self.is_published = False
        """Whether `publish` made its manifest the current one."""

    def held_back(self, is_meant: Callable[[Rejection], bool]) -> Manifest | None:
        """The current manifest, if a rollback rejected the artifact that is meant."""
        store, url = self._store, self._store.location.url
        for name, rejection in read_rejections(store).items():
            # Read again, since the rollback may have come after the job's start.
            if is_meant(rejection) and (found := find_manifest(store, MANIFEST)):
                logging.getLogger("shardwright").warning(
                    f"{url} is unchanged: a rollback rejected this artifact, so it is not "
                    f"published again. To allow it, run `shardwright rollback {url} --allow {name}`"
                )
                return found[1]
        return None

    def publish(self, manifest: Manifest) -> Manifest:
        """Returns the manifest that is now current."""
        store, manifest = self._store, self._as_successor(manifest)
        text, kept = _text(manifest), kept_name(name_of(manifest))
        if current := self.held_back(lambda rejection: rejection.covers(manifest)):
            return current
        store.write(kept, text)
        for _ in range(MOST_ROUNDS):
            with suppress(WriteConflictError):
                store.replace(MANIFEST, text, self._file)
                self.is_published = True
                return manifest
            self._file, winner = find_manifest(store, MANIFEST) or (None, None)
            if current := self.held_back(lambda rejection: rejection.covers(manifest)):
                return current
            if winner and self.current and name_of(winner) == name_of(self.current):
                continue  # It was only labelled or verified meanwhile, or was rolled back to.
            if not (winner and winner.holds_same_files(manifest)):
                raise JobError(
                    f"another job published to {store.location.url} while this one ran, or it was "
                    f"rolled back, and that artifact stays current. This job's is complete, as "
                    f"{kept}; run the same command again to make it current"
                )
            if winner.verification or not manifest.verification:
                return amend(store, winner, manifest.labels)
        raise store.unsettled(MANIFEST)

    def _as_successor(self, manifest: Manifest) -> Manifest:
        current = self.current
        names = (name_of(current), *predecessors_of(self._store, current)) if current else ()
        update: dict[str, Any] = {"restored": None}
        if current and current.holds_same_files(manifest):
            # Verifying the same files again and again must not crowd out the previous artifact.
            names = (*names[1:], names[0])
            update["labels"] = current.labels | manifest.labels
            update["promoted_from"] = manifest.promoted_from or current.promoted_from
        return manifest.model_copy(update=update | {"predecessors": names[:MOST_PREDECESSORS]})


def amend(store: Store, manifest: Manifest, labels: Mapping[str, str], **fields: Any) -> Manifest:
    """Adds labels and facts to a stored manifest, which keeps its name, its pin and its files."""

    def amended(found: Manifest) -> Manifest:
        return found.model_copy(update=fields | {"labels": found.labels | dict(labels)})

    if labels.items() <= manifest.labels.items() and all(
        getattr(manifest, name) == value for name, value in fields.items()
    ):
        return manifest
    is_stored = False
    for name in (kept_name(name_of(manifest)), MANIFEST):
        for _ in range(MOST_ROUNDS):
            if not (found := find_manifest(store, name)) or name_of(found[1]) != name_of(manifest):
                break
            with suppress(WriteConflictError):
                store.replace(name, _text(amended(found[1])), found[0])
                is_stored = True
                break
        else:
            raise store.unsettled(name)
    if not is_stored:
        raise JobError(f"gc has removed {store.url_of(kept_name(name_of(manifest)))} meanwhile")
    return amended(manifest)


def _text(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=1).encode()
