"""A unit's source and output bytes, laid out in memory that is used again for the next unit."""

import mmap
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from shardwright import kernels
from shardwright.sources.reading import read_tensor_ranges
from shardwright.storage import File, Location, open_store
from shardwright.transfer.pieces import Span
from shardwright.transfer.schedule import Unit
from shardwright.weights import Array, View

CACHE_LINE = 64


class Arena:
    """Touching fresh pages costs about as much as copying them, so they are kept."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def divide(self, extents: list[tuple[int, int, int]]) -> list[Array]:
        """A buffer for each (offset, size, period), whose address is `offset` modulo `period`."""
        needed = sum(size + period for _, size, period in extents)
        if needed > len(self._memory):
            self._memory = np.empty(0, np.uint8)  # Freed first, so that the two are never held.
            self._memory = kernels.allocate(needed)
        buffers, position, address = [], 0, self._memory.ctypes.data
        for offset, size, period in extents:
            position += (offset - address - position) % period
            buffers.append(self._memory[position : position + size])
            position += size
        return buffers


class UnitBuffers:
    def __init__(self, unit: Unit, arena: Arena) -> None:
        self._unit = unit
        # A source may be misaligned in its file, and is better placed on a line's start.
        sources = [(0, read.stop - read.start, CACHE_LINE) for read in unit.reads]
        # An output that lies on pages as it will in its file goes to a disk without a copy.
        outputs = [(run.offset, run.size, mmap.PAGESIZE) for run in unit.runs]
        buffers = arena.divide(sources + outputs)
        self._outputs = buffers[len(sources) :]
        self._sources: dict[Location, dict[File, list[tuple[int, Array]]]] = {}
        for read, buffer in zip(unit.reads, buffers, strict=False):
            files = self._sources.setdefault(read.location, defaultdict(list))
            files[read.file].append((read.start, buffer))

    def fetch_sources(self) -> None:
        for location, files in self._sources.items():
            ranges = [(file, at, buffer.data) for file in files for at, buffer in files[file]]
            read_tensor_ranges(open_store(location), ranges)

    def source(self, view: View) -> Array:
        start, stop = view.extent
        ranges = self._sources[view.tensor.location][view.tensor.file]
        first, buffer = ranges[bisect_right(ranges, start, key=lambda entry: entry[0]) - 1]
        return view.array_over(buffer[start - first : stop - first])

    def output(self, span: Span) -> Array:
        runs = self._unit.runs
        index = bisect_right(runs, span[:2], key=lambda run: run[:2]) - 1
        start = span.offset - runs[index].offset
        return self._outputs[index][start : start + span.size]
