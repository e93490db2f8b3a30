"""Positioned reads, durable writes and locks on this machine's files."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.errors import JobError
from shardwright.storage.store import StoreFullError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = {
    errno.ENOSPC: "the disk is full; free some space and run the command again",
    errno.EDQUOT: "the disk quota is used up; free some space and run the command again",
    errno.EACCES: "permission denied; change the folder's permissions or use another",
    errno.EROFS: "the file system is read-only; use another folder",
}


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0, error.strerror)
        kind = StoreFullError if error.errno in NO_ROOM else JobError
        raise kind(f"cannot {action} {path}: {cause}") from error


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Hold `path`, created if need be. The holder may rename or remove it."""
    while True:
        with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                still_there = os.path.samestat(os.fstat(descriptor), path.stat())
            except FileNotFoundError:
                continue
            if still_there:
                yield descriptor
                return


def read_at(descriptor: int, offset: int, out: memoryview) -> int:
    """Fill `out`, or as much of it as the file has; returns the number of bytes."""
    filled = 0
    while filled < len(out) and (count := os.preadv(descriptor, [out[filled:]], offset + filled)):
        filled += count
    return filled


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def write_durably(path: Path, offset: int, data: memoryview) -> None:
    """Whole pages bypass the page cache, if `data` is aligned in memory as it is in the file.

    Copying into the cache costs more than quantising does, and evicts the source.
    """
    start = -offset % mmap.PAGESIZE
    stop = start + (len(data) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    # O_DSYNC flushes this range alone, where fsync would wait for other writers' parts too.
    flags = os.O_WRONLY | os.O_DSYNC
    with opened(path, flags) as descriptor:
        if start < stop and _wrote_directly(path, flags, offset + start, data[start:stop]):
            write_at(descriptor, offset, data[:start])
            write_at(descriptor, offset + stop, data[stop:])
        else:
            write_at(descriptor, offset, data)


def _wrote_directly(path: Path, flags: int, offset: int, pages: memoryview) -> bool:
    """False if the file system takes no direct writes, or none from this address."""
    try:
        with opened(path, flags | os.O_DIRECT) as descriptor:
            write_at(descriptor, offset, pages)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
