"""A stored file as a seekable stream, for formats whose headers have no stated length."""

import io
import threading

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.reading import shown
from shardwright.storage.store import File, Store

# One request covers all that precedes, or follows, an array in a Grok-1 file.
LEAST_REQUEST_BYTES = 256


class Allowance:
    """What the pickles of one source may cost together, however many threads read them."""

    def __init__(self, scale: float = 1) -> None:
        self.memo_entries = int(limits.PICKLE_MEMO * scale)
        self._most_bytes = int(limits.PICKLE_BYTES * scale)
        self._most_operations = int(limits.PICKLE_OPERATIONS * scale)
        self._bytes = self._operations = 0
        self._lock = threading.Lock()

    def spend(self, file: File, *, size: int = 0, operations: int = 0) -> None:
        with self._lock:
            self._bytes += size
            self._operations += operations
        if self._bytes > self._most_bytes:
            passed = f"{self._most_bytes:,} bytes of headers"
        elif self._operations > self._most_operations:
            passed = f"{self._most_operations:,} pickle operations"
        else:
            return
        raise InputError(
            f"{shown(file.name)} takes the source past the limit of {passed}; "
            "save the model as safetensors"
        )


class Stream(io.IOBase):
    """Reads ahead by half of what it has read since the last seek, so little is read in vain."""

    def __init__(
        self, store: Store, file: File, allowance: Allowance, span: range | None = None
    ) -> None:
        """With a `span`, the stream is only those bytes of the file."""
        self._span = range(file.size) if span is None else span
        self._store, self._file, self._allowance = store, file, allowance
        self._position = self._run_start = self._window_start = 0
        self._window = b""

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._span))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = self._run_start = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(len(self._span) - self._position, 0)
        size = left if size < 0 else min(size, left)
        start = self._position - self._window_start
        if size and not 0 <= start <= len(self._window) - size:
            kept = self._window[start:] if start >= 0 else b""
            ahead = max(LEAST_REQUEST_BYTES, (self._position - self._run_start) // 2)
            wanted = min(max(size, ahead), left) - len(kept)
            self._allowance.spend(self._file, size=wanted)
            offset = self._span.start + self._position + len(kept)
            self._window = kept + self._store.read(self._file, offset, wanted)
            self._window_start, start = self._position, 0
        self._position += size
        return self._window[start : start + size]
