"""Keeps a build's weights in a scratch file, as pages that the kernel is free to drop."""

import mmap
from typing import IO

import numpy as np

from shardwright.blocks.split import round_up
from shardwright.weights import Array

SEGMENT_BYTES = 1 << 30
"""Weights share mappings, because each mapping holds a file descriptor."""
ALIGNMENT_BYTES = 64


class Spill:
    """The file is sparse, so it takes only the room of what was added."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._end = file, 0
        self._room: Array = np.empty(0, np.uint8)

    def add(self, content: Array) -> Array:
        """The same flat bytes, read-only."""
        if content.nbytes > self._room.nbytes:
            size = round_up(content.nbytes, SEGMENT_BYTES)
            start, self._end = self._end, self._end + size
            self._file.truncate(self._end)
            pages = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
            self._room = np.frombuffer(pages, np.uint8)
        self._file.seek(self._end - self._room.nbytes)
        self._file.write(content.data)
        self._file.flush()
        kept = self._room[: content.nbytes]
        self._room = self._room[round_up(content.nbytes, ALIGNMENT_BYTES) :]
        return kept
