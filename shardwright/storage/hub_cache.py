"""A model in the hub's cache on this machine, for when the hub's client is offline."""

import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from shardwright.errors import InputError
from shardwright.storage.disk import DiskStore
from shardwright.storage.locations import hub_path
from shardwright.storage.read_only import ReadOnlyStore
from shardwright.storage.store import File, Location


class HubCacheStore(ReadOnlyStore):
    """Versions are the hub's own, so a job makes the same artifact online and offline."""

    parallel_reads = 1

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    def revision(self) -> str:
        folder = hub_path(self.location.url).folder
        return Path(self._snapshot().location.url.removesuffix(folder)).name

    def list_files(self, folder: str = "", recursive: bool = True) -> dict[str, File]:
        snapshot = self._snapshot()
        files = snapshot.list_files(folder, recursive)
        return {name: _as_on_hub(snapshot, file) for name, file in files.items()}

    def list_folders(self, folder: str = "") -> list[str]:
        return self._snapshot().list_folders(folder)

    def stat(self, name: str) -> File | None:
        snapshot = self._snapshot()
        file = snapshot.stat(name)
        return file and _as_on_hub(snapshot, file)

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        snapshot = self._snapshot()
        cached = snapshot.stat(file.name)
        if cached is None or _as_on_hub(snapshot, cached).version != file.version:
            raise self._changed(file)
        snapshot.read_into(cached, offset, out)

    def _snapshot(self) -> DiskStore:
        repo, revision, folder = hub_path(self.location.url)
        try:
            # No file is demanded, since transformers caches only those that it loads.
            root = snapshot_download(
                repo, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except (HFValidationError, LocalEntryNotFoundError):
            raise InputError(
                f"cannot read {self.location.url}: HF_HUB_OFFLINE is set, and the cache at "
                f"{constants.HF_HUB_CACHE} lacks it. Unset that, or run "
                f"`hf download {repo} --revision {revision}` first"
            ) from None
        return DiskStore(Location(str(Path(root, folder))))


def _as_on_hub(snapshot: DiskStore, file: File) -> File:
    """A link names its blob by the hub's hash, which holds unless the blob was edited later."""
    path = Path(snapshot.url_of(file.name))
    if path.is_symlink() and path.stat().st_ctime_ns <= path.lstat().st_ctime_ns:
        blob = Path(os.readlink(path))
        if blob.parent.name == "blobs":
            return replace(file, version=blob.name)
    return file
