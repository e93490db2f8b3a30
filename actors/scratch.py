"""Folders for a build's temporary files, which a killed build cannot leave behind for long."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.errors import JobError
from shardwright.storage.local_files import NO_ROOM, opened

PREFIX = "shardwright-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Locked while in use, so that the node's next build can tell it from a dead one's."""
    parent = Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    try:
        unlocked = Path(tempfile.mkdtemp(prefix=f".{PREFIX}", dir=parent))
        with opened(unlocked, os.O_RDONLY) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            folder = unlocked.rename(parent / unlocked.name.removeprefix("."))
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise JobError(
            f"the disk of {parent} on {socket.gethostname()} is full. A build needs room there for "
            "twice its rank's file: free some, or start the node's Ray with another TMPDIR"
        ) from None


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError), opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
