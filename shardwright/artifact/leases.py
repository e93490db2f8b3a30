"""How running jobs and `gc` keep out of each other's way.

Each names the folders that it is about to use or remove, and only then looks at what the others
have named. So of two that want one folder, at least one sees the other.
"""

import logging
import re
import secrets
import threading
import time
from contextlib import suppress
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from shardwright.errors import JobError
from shardwright.storage import File, FileChangedError, Store
from shardwright.storage.store import MOST_ROUNDS

LEASES = "leases"
LEASE_NAME = re.compile(rf"{LEASES}/[0-9a-f]{{16}}\.json")
RENEW_SECONDS = 30
EXPIRE_SECONDS = 600
"""A lease not renewed for so long belongs to a process that died."""

Intent = Literal["use", "remove"]


class Terms(BaseModel):
    intent: Intent
    folders: set[str]


class Lease:
    """Nothing is written until the first `hold`."""

    def __init__(self, store: Store, intent: Intent) -> None:
        self._store, self._name = store, f"{LEASES}/{secrets.token_hex(8)}.json"
        self._terms = Terms(intent=intent, folders=set())
        self._writing, self._released = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self._renewer.ident:
            # In a thread, so that a store that has stopped answering cannot hold up the exit.
            self._renewer.join(timeout=5)

    def hold(self, *folders: str) -> None:
        """To use a folder, this waits until no `gc` is removing it."""
        with self._writing:
            self._terms.folders.update(folders)
        self._write()
        if not self._renewer.ident:
            self._renewer.start()
        if self._terms.intent == "use" and self._is_blocked():
            logging.getLogger("shardwright").info(
                "waiting for gc, which is removing files that this job would use. If that gc "
                f"was killed, its lease ends within {EXPIRE_SECONDS} s"
            )
            while self._is_blocked():
                time.sleep(1)

    def _is_blocked(self) -> bool:
        return bool(leased(self._store, "remove") & self._terms.folders)

    def _write(self) -> None:
        with self._writing:
            self._store.write(self._name, self._terms.model_dump_json().encode())

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(JobError):
                self._write()
        with suppress(JobError):
            self._store.delete([self._name])


def leased(store: Store, intent: Intent, expire_seconds: float = EXPIRE_SECONDS) -> set[str]:
    for _ in range(MOST_ROUNDS):
        # One that was renewed or released between the listing and the read means another look.
        with suppress(FileChangedError):
            live = [f for f in lease_files(store) if is_live(f, expire_seconds)]
            found = filter(None, (read_terms(store, file) for file in live))
            return {name for terms in found if terms.intent == intent for name in terms.folders}
    raise store.unsettled(LEASES)


def lease_files(store: Store) -> list[File]:
    return [file for name, file in store.list_files(LEASES).items() if LEASE_NAME.fullmatch(name)]


def is_live(file: File, expire_seconds: float) -> bool:
    return time.time() - file.modified < expire_seconds


def read_terms(store: Store, file: File) -> Terms | None:
    """None for a file that is no lease."""
    try:
        return Terms.model_validate_json(store.read(file, size=1 << 20))
    except ValidationError:
        return None
