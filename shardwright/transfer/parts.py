"""Divides a file into upload parts of legal sizes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.transfer.pieces import Span

PART_BYTES = 32 << 20
PARTS_AIMED_AT = 3_000
"""For each file. Runs that are cut short or joined can triple it."""


class Run(NamedTuple):
    """Bytes that one unit makes, or with no unit the file's header."""

    span: Span
    unit: int | None


def divide(runs: Sequence[Run], min_part_bytes: int) -> Iterator[list[Run]]:
    """The runs of each part, given all of a file's runs in order.

    A long run is its own part, or several. Short ones are joined, and take what they lack of the
    minimum from the next long run.
    """
    part_bytes = max(PART_BYTES, 2 * min_part_bytes, runs[-1].span.stop // PARTS_AIMED_AT)
    short: list[Run] = []
    for run in runs:
        (file, offset, size), unit = run
        held = offset - short[0].span.offset if short else 0
        lacking = max(min_part_bytes - held, 0) if short else 0
        least = 1 if run is runs[-1] else max(min_part_bytes, 1)
        if unit is None or size - lacking < least:
            short.append(run)
            if held + size >= part_bytes // 2:
                yield short
                short = []
            continue
        if lacking:
            short.append(Run(Span(file, offset, lacking), unit))
        if short:
            yield short
            short = []
        rest = size - lacking
        count = -(-rest // part_bytes)
        for start, stop in pairwise(rest * n // count for n in range(count + 1)):
            yield [Run(Span(file, offset + lacking + start, stop - start), unit)]
    if short:
        yield short
