"""How the jobs of a spec bear on each other, going by the places that they name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shardwright.artifact import MANIFEST
from shardwright.artifact.garbage import OWN_FOLDERS
from shardwright.errors import InputError
from shardwright.jobs.fleet.spec import URL_OPTIONS, Job
from shardwright.storage import Location
from shardwright.storage.locations import place_of

MOST_SIBLINGS = 16
_WRITTEN = {MANIFEST, *(folder.partition("/")[0] for folder in OWN_FOLDERS)}


@dataclass
class Dependencies:
    """Jobs are counted from 0. One waits only for earlier ones, so no wait is circular."""

    reads: set[int] = field(default_factory=set)
    """The earlier jobs whose DEST this one reads."""
    replaces: set[int] = field(default_factory=set)
    """The earlier jobs that read this one's DEST, and must find it as it was."""
    siblings: list[Location] = field(default_factory=list)
    """The DESTs of its nearest jobs with the same source."""


def dependencies_of(jobs: Sequence[Job]) -> list[Dependencies]:
    dests = [job.locate_dest(job.dest) for job in jobs]
    writers = {place_of(dest): index for index, dest in enumerate(dests)}
    dependencies, by_source = [Dependencies() for _ in jobs], defaultdict(list)
    for index, job in enumerate(jobs):
        by_source[job.locate_input(job.source)].append(index)
        for writer in (writers[place] for place in _artifacts_read(job) if place in writers):
            if writer < index:
                dependencies[index].reads.add(writer)
            elif writer > index:
                dependencies[writer].replaces.add(index)
    for group in by_source.values():
        for position, index in enumerate(group):
            near = group[max(position - MOST_SIBLINGS // 2, 0) :][: MOST_SIBLINGS + 1]
            dependencies[index].siblings = [dests[other] for other in near if other != index]
    return dependencies


def _artifacts_read(job: Job) -> Iterator[str]:
    """The places at which an artifact would hold one of the job's inputs."""
    for url in filter(None, (getattr(job, name) for name in ("source", *URL_OPTIONS))):
        # The job itself refuses a bad URL.
        with suppress(InputError):
            yield (place := place_of(job.locate_input(url)))
            parts = place.split("/")
            yield from ("/".join(parts[:n]) + "/" for n, p in enumerate(parts) if p in _WRITTEN)
