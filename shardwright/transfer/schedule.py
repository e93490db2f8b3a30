"""The work of a conversion: units that write parts directly, and parts joined from short runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from shardwright.errors import InputError
from shardwright.formats import TensorFile
from shardwright.planning.collector import collector_paused
from shardwright.storage.store import MAX_PARTS
from shardwright.transfer.parts import PARTS_AIMED_AT, Run, divide
from shardwright.transfer.pieces import Piece, Span, cut
from shardwright.transfer.placement import PlacedFile, place
from shardwright.transfer.units import UNIT_BYTES, Read, gather, reads_of, runs_of

LEAST_RUN_BYTES = 6 << 20
"""What a unit aims to give each file: a little over S3's smallest part."""
TEMPORARY_BYTES_PER_ELEMENT = 8
ACTOR_BASE_BYTES = 300 << 20
CUDA_LIBRARY_BYTES = 2 << 30
ACTOR_BUFFER_BYTES = 1536 << 20
MOST_UNITS_IN_FLIGHT = 3


class DirectPart(NamedTuple):
    number: int
    span: Span


@dataclass(frozen=True)
class Unit:
    """Reads `reads` once and makes `runs`, which it sends as `parts` or stores as `staged`."""

    index: int
    pieces: tuple[Piece, ...]
    reads: tuple[Read, ...]
    runs: tuple[Span, ...]
    parts: list[DirectPart] = field(default_factory=list)
    staged: list[Span] = field(default_factory=list)

    @property
    def read_bytes(self) -> int:
        return sum(read.stop - read.start for read in self.reads)

    @property
    def write_bytes(self) -> int:
        return sum(run.size for run in self.runs)


class Staged(NamedTuple):
    """A unit's staged span, by its `position`. It starts `offset` bytes into what was stored."""

    unit: int
    position: int
    offset: int
    size: int


@dataclass(frozen=True)
class JoinedPart:
    """A part put together, once the units are done, from the header and staged spans."""

    number: int
    span: Span
    header: bytes
    staged: tuple[Staged, ...]


@dataclass(frozen=True)
class Schedule:
    files: tuple[PlacedFile, ...]
    units: tuple[Unit, ...]
    joins: tuple[JoinedPart, ...]
    unit_memory_bytes: int
    """The most that one unit holds: what it reads and writes, and its temporaries."""

    @property
    def units_in_flight(self) -> int:
        """On one actor, so that reading, computing and uploading overlap."""
        return max(min(ACTOR_BUFFER_BYTES // self.unit_memory_bytes, MOST_UNITS_IN_FLIGHT), 1)

    @property
    def actor_memory_bytes(self) -> int:
        return ACTOR_BASE_BYTES + self.units_in_flight * self.unit_memory_bytes

    def memory_bytes_on(self, device: str) -> int:
        """Of the host, for an actor that converts on that `--device`."""
        return self.actor_memory_bytes + (CUDA_LIBRARY_BYTES if device == "cuda" else 0)


@collector_paused()
def schedule(
    tensor_files: Sequence[TensorFile], min_part_bytes: int, unit_bytes: int | None = None
) -> Schedule:
    """`unit_bytes` overrides the size of units. Neither argument changes the files' bytes."""
    files = tuple(map(place, tensor_files))
    run_bytes = max(LEAST_RUN_BYTES, max(file.size for file in files) // PARTS_AIMED_AT)
    side_by_side = max(Counter(file.group for file in tensor_files).values())
    sizes = (unit_bytes, 0) if unit_bytes else (UNIT_BYTES, run_bytes * side_by_side)
    units = tuple(
        Unit(index, tuple(pieces), reads_of(pieces), runs_of(pieces))
        for index, pieces in enumerate(gather(_pieces(tensor_files, files), *sizes))
    )
    joins = _assign_parts(files, units, min_part_bytes)
    return Schedule(files, units, joins, max(map(_memory_bytes, units)))


def _pieces(tensor_files: Sequence[TensorFile], files: Sequence[PlacedFile]) -> list[Piece]:
    """In an order that moves through all the files of a group at the same pace."""
    groups = {group: n for n, group in enumerate(dict.fromkeys(f.group for f in tensor_files))}
    keyed = [
        ((groups[tensor_file.group], position, band, index), piece)
        for index, tensor_file in enumerate(tensor_files)
        for position, product in enumerate(tensor_file.products)
        for band, piece in enumerate(cut(product, index, files[index]))
    ]
    return [piece for _, piece in sorted(keyed, key=lambda entry: entry[0])]


def _assign_parts(
    files: Sequence[PlacedFile], units: Sequence[Unit], min_part_bytes: int
) -> tuple[JoinedPart, ...]:
    """Fills in each unit's `parts` and `staged`, and returns the parts that remain to be joined."""
    runs: dict[int, list[Run]] = defaultdict(list)
    for unit in units:
        for span in unit.runs:
            runs[span.file].append(Run(span, unit.index))
    joins = []
    for index, file in enumerate(files):
        header = [Run(Span(index, 0, len(file.header)), None)] if file.header else []
        parts = list(divide(header + sorted(runs[index]), min_part_bytes))
        if min_part_bytes and len(parts) > MAX_PARTS:
            raise InputError(f"{file.name} needs over {MAX_PARTS} parts; raise --tp or --pp")
        for number, part in enumerate(parts, start=1):
            first = part[0]
            if len(part) == 1 and first.unit is not None:
                units[first.unit].parts.append(DirectPart(number, first.span))
                continue
            span = first.span._replace(size=part[-1].span.stop - first.span.offset)
            staged = tuple(_stage(units[unit], own) for own, unit in part if unit is not None)
            joins.append(JoinedPart(number, span, b"" if span.offset else file.header, staged))
    return tuple(joins)


def _stage(unit: Unit, span: Span) -> Staged:
    offset = sum(earlier.size for earlier in unit.staged)
    unit.staged.append(span)
    return Staged(unit.index, len(unit.staged) - 1, offset, span.size)


def _memory_bytes(unit: Unit) -> int:
    largest = max(prod(piece.rows.shape) for piece in unit.pieces)
    staged = sum(span.size for span in unit.staged)
    return unit.read_bytes + unit.write_bytes + max(staged, largest * TEMPORARY_BYTES_PER_ELEMENT)
