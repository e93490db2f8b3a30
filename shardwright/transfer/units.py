"""Gathers pieces into units, so that each stored byte is read by one of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwright.storage import File, Location
from shardwright.transfer.pieces import Piece, Span

UNIT_BYTES = 64 << 20
"""Read plus written. It does not depend on the model's depth, and so neither does memory."""
UNIT_BYTES_CEILING = 384 << 20
BRIDGED_GAP_BYTES = 256


class Read(NamedTuple):
    """A range of a source file."""

    location: Location
    file: File
    start: int
    stop: int


def gather(pieces: Sequence[Piece], unit_bytes: int, least_output_bytes: int) -> list[list[Piece]]:
    """Units in the pieces' order. Each writes enough to give its files parts of a legal size."""
    units: list[list[Piece]] = [[]]
    read = written = 0
    ceiling = max(UNIT_BYTES_CEILING, 4 * least_output_bytes)
    for cluster, reads in _clusters(pieces):
        writes = sum(span.size for piece in cluster for span in piece.spans)
        is_full = read + written >= unit_bytes and written >= least_output_bytes
        if units[-1] and (is_full or read + written + reads + writes > ceiling):
            units.append([])
            read = written = 0
        units[-1] += cluster
        read, written = read + reads, written + writes
    return units


def _clusters(pieces: Sequence[Piece]) -> list[tuple[list[Piece], int]]:
    """Pieces that share stored bytes, and how many bytes those are.

    Only a piece's first view counts. The others are scales or an adapter's factors: small, and
    shared so widely that following them would chain a whole tensor into one cluster.
    """
    extents: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    found: list[tuple[list[int], int]] = []
    for index, piece in enumerate(pieces):
        if view := next(piece.rows.views(), None):
            extents[view.tensor.file.name].append((*view.extent, index))
        else:
            found.append(([index], 0))
    for in_file in extents.values():
        reached = -1
        for start, stop, index in sorted(in_file):
            if start >= reached:
                members: list[int] = []
                first = start
                found.append((members, 0))
            members.append(index)
            reached = max(reached, stop)
            found[-1] = members, reached - first
    found.sort(key=lambda cluster: min(cluster[0]))
    return [([pieces[index] for index in sorted(members)], size) for members, size in found]


def reads_of(pieces: Iterable[Piece]) -> tuple[Read, ...]:
    """The fewest ranges that hold everything the pieces need."""
    extents: dict[tuple[Location, File], set[tuple[int, int]]] = defaultdict(set)
    for piece in pieces:
        for view in piece.rows.views():
            extents[view.tensor.location, view.tensor.file].add(view.extent)
    reads: list[Read] = []
    for (location, file), in_file in extents.items():
        (first, reached), *rest = sorted(in_file)
        for start, stop in rest:
            if start > reached + BRIDGED_GAP_BYTES:
                reads.append(Read(location, file, first, reached))
                first = start
            reached = max(reached, stop)
        reads.append(Read(location, file, first, reached))
    return tuple(reads)


def runs_of(pieces: Iterable[Piece]) -> tuple[Span, ...]:
    """The bytes that the pieces write, with neighbours merged."""
    runs: list[Span] = []
    for span in sorted(span for piece in pieces for span in piece.spans):
        if runs and runs[-1].file == span.file and runs[-1].stop == span.offset:
            runs[-1] = Span(span.file, runs[-1].offset, runs[-1].size + span.size)
        else:
            runs.append(span)
    return tuple(runs)
