"""Stores a file that two jobs may make at once with different bytes, as builders do.

Each uploads its own, and the first to record its claim has its upload finished. Whoever finds a
claim can finish it, so the claimant's death loses nothing.
"""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from shardwright.artifact.records import record_name
from shardwright.storage import (
    File,
    Part,
    Store,
    Upload,
    UploadGoneError,
    WriteConflictError,
    combine_crc32,
)
from shardwright.storage.store import MAX_PARTS, MOST_ROUNDS

PART_BYTES = 32 << 20
PARTS_IN_FLIGHT = 4


class Claim(BaseModel):
    upload: Upload
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def crc32(self) -> int:
        return combine_crc32((part.crc32, part.size) for part in self.parts)


def find_claimed(store: Store, name: str) -> Claim | None:
    """The claim on the file, if the file is whole or can be finished."""
    return _honour(store, store.read_latest(record_name(name)))


def store_once(store: Store, name: str, path: Path) -> Claim:
    """The claim that stands, which may be for another job's bytes."""
    return claim_once(store, name, lambda: _upload(store, name, path))


def claim_once(store: Store, name: str, upload: Callable[[], Claim]) -> Claim:
    """The same, for bytes that `upload` sends, leaving the upload unfinished."""
    own = upload()
    for _ in range(MOST_ROUNDS):
        record = store.read_latest(record_name(name))
        if standing := _honour(store, record):
            if standing != own:
                store.abort_upload(own.upload)
            return standing
        if not store.upload_exists(own.upload):
            own = upload()
        previous = record[0] if record else None
        with suppress(WriteConflictError):
            store.replace(record_name(name), own.model_dump_json().encode(), previous)
    raise store.unsettled(record_name(name))


def _honour(store: Store, record: tuple[File, bytes] | None) -> Claim | None:
    if record is None:
        return None
    claim = Claim.model_validate_json(record[1])
    if store.upload_exists(claim.upload):
        with suppress(UploadGoneError):
            store.finish_upload(claim.upload, claim.parts)
    file = store.stat(claim.upload.name)
    return claim if file and file.size == claim.size else None


def _upload(store: Store, name: str, path: Path) -> Claim:
    upload = store.begin_upload(name)
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    part_bytes = max(PART_BYTES, -(-len(data) // MAX_PARTS))

    def send(offset: int) -> Part:
        part = data[offset : offset + part_bytes]
        return store.write_part(upload, offset // part_bytes + 1, offset, part)

    with ThreadPoolExecutor(PARTS_IN_FLIGHT) as pool:
        return Claim(upload=upload, parts=list(pool.map(send, range(0, len(data), part_bytes))))
