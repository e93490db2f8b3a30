"""The commit point: one conditional write of `manifest.json`."""

from contextlib import suppress

from shardwright.artifact.artifact import HISTORY, MANIFEST, find_manifest
from shardwright.artifact.manifest import Manifest
from shardwright.errors import JobError
from shardwright.storage import Store, WriteConflictError
from shardwright.storage.store import MOST_ROUNDS


class Publication:
    """Made when a job starts. It publishes only over the manifest that was there at that time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        found = find_manifest(store, MANIFEST)
        self._file = found[0] if found else None
        self.current = found[1] if found else None

    def publish(self, manifest: Manifest) -> Manifest:
        """Returns the manifest that is now current."""
        store = self._store
        text = manifest.model_dump_json(indent=1).encode()
        kept = f"{HISTORY}/{manifest.created:%Y%m%dT%H%M%S.%fZ}-{manifest.checkpoint.id}.json"
        store.write(kept, text)
        for _ in range(MOST_ROUNDS):
            with suppress(WriteConflictError):
                store.replace(MANIFEST, text, self._file)
                return manifest
            self._file, winner = find_manifest(store, MANIFEST) or (None, None)
            if not (winner and winner.holds_same_files(manifest)):
                raise JobError(
                    f"another job published to {store.location.url} while this one ran, and its "
                    f"artifact stays current. This job's is complete, as {kept}; run the same "
                    "command again to make it current"
                )
            if winner.verification or not manifest.verification:
                return winner
        raise store.unsettled(MANIFEST)
