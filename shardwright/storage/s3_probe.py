"""Tries on an unknown S3 server what a job would otherwise first need after hours of work."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardwright.errors import InputError, JobError
from shardwright.storage.store import (
    File,
    FileChangedError,
    RefusedError,
    Store,
    WriteConflictError,
)

PROBE_PREFIX = "work/probe-"


def probe_server(store: Store) -> None:
    """Raises InputError with what the server lacks. The one file that it writes is removed."""
    name = PROBE_PREFIX + secrets.token_hex(8)
    try:
        with _needing(store, "conditional writes, which keep jobs from overwriting each other"):
            _try_conditional_writes(store, name)
        with _needing(store, "uploads whose parts differ in size, which workers write at once"):
            _try_uneven_parts(store, name)
    except BaseException as error:
        # A server that has stopped answering must not hold up the error for another minute.
        if isinstance(error, InputError | KeyboardInterrupt):
            with suppress(JobError):
                store.delete([name])
        raise
    store.delete([name])


class _LackError(Exception):
    """The server answered, but not as S3 does."""


@contextmanager
def _needing(store: Store, feature: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.is_denial:
            raise InputError(str(error)) from None
        raise _unfit(store, feature, f"it answered {error.code} to {error.operation}") from None
    except _LackError as error:
        raise _unfit(store, feature, str(error)) from None


def _unfit(store: Store, feature: str, sign: str) -> InputError:
    return InputError(
        f"the S3 server of {store.location.url} lacks {feature}: {sign}. Give DEST on Amazon S3, "
        "MinIO, Ceph or a disk. This server can still hold a SOURCE, with --source-endpoint"
    )


def _try_conditional_writes(store: Store, name: str) -> None:
    if not _is_accepted(store, name, b"first", None):
        raise _LackError("it refused If-None-Match for a new file")
    first = _found(store, name)
    if _is_accepted(store, name, b"rival", None):
        raise _LackError("it ignored If-None-Match")
    if not _is_accepted(store, name, b"second", first):
        raise _LackError("it refused If-Match with the right ETag")
    if _is_accepted(store, name, b"stale", first):
        raise _LackError("it ignored If-Match")


def _is_accepted(store: Store, name: str, data: bytes, previous: File | None) -> bool:
    with suppress(WriteConflictError):
        store.replace(name, data, previous)
        return True
    return False


def _try_uneven_parts(store: Store, name: str) -> None:
    """Every server lets the last part differ, so it takes three. They are sent out of order."""
    least = store.min_part_bytes
    data = memoryview(bytes(2 * least) + b"end")
    spans = {3: (2 * least + 1, len(data)), 1: (0, least), 2: (least, 2 * least + 1)}
    upload = store.begin_upload(name)
    try:
        parts = [store.write_part(upload, n, at, data[at:end]) for n, (at, end) in spans.items()]
        if not store.upload_exists(upload):
            raise _LackError("it does not list the parts of an upload")
        store.finish_upload(upload, parts)
    except (RefusedError, _LackError, KeyboardInterrupt):
        with suppress(JobError):
            store.abort_upload(upload)
        raise
    with suppress(FileChangedError):
        if store.read(_found(store, name), 2 * least) == b"end":
            return
    raise _LackError("it did not give back the bytes that were sent")


def _found(store: Store, name: str) -> File:
    if (file := store.stat(name)) is None:
        raise _LackError("it does not show a file that was just written")
    return file
