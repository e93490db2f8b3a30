"""Seeded rounds, each a job whose actor or driver is killed at a random moment.

Time is counted in the job's own events, requests on S3 and new files on a disk, so that kills
spread over its work and not over its start-up, however busy the machine is.
"""

import itertools
import random
import re
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from shardwright.artifact.garbage import collect
from shardwright.storage import locate, open_destination
from tests.faults.destinations import RECEIPT, Folder, Prefix, manifest_of, numbers_in, published
from tests.support.local import convert_locally

ROUNDS, ROUNDS_IN_CI = 200, 4
JOBS = {
    "joined parts": ("small", {"tp": 2, "pp": 2, "quant": "int8", "builder": "none"}),
    "direct parts": ("wide", {"tp": 2, "builder": "none"}),
    "engines": ("small", {"tp": 2}),
}
SHARES = (5, 3, 2)
SEEDS = [
    seed if seed < ROUNDS_IN_CI else pytest.param(seed, marks=pytest.mark.exhaustive)
    for seed in range(ROUNDS)
]
events_of_a_whole_job = {}


def clock_of(dest, proxy):
    if isinstance(dest, Prefix):
        before = len(proxy.log)
        return lambda: len(proxy.log) - before
    before, seen = dest.names(), set()

    def files_so_far():
        seen.update(name for name in dest.names() - before if not name.endswith(".upload"))
        return len(seen)

    return files_so_far


def kill_at(moment, clock, job, victim, rig, chance):
    """False if the job ended first."""
    while job.process.poll() is None:
        if clock() >= moment:
            time.sleep(chance.uniform(0, 0.02))
            if victim == "driver":
                job.kill()
                return job.process.returncode != 0
            if actors := rig.forks.actors():
                with suppress(psutil.NoSuchProcess):
                    chance.choice(actors).kill()
                    return bool(job.finish().said("lost a worker"))
        time.sleep(0.02)
    job.finish()
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_round(seed, rig, bucket, proxy, small, undisturbed, tmp_path, request, record_property):
    chance = random.Random(seed)
    store, victim = ("s3", "disk")[seed % 2], ("driver", "actor")[seed // 2 % 2]
    [kind], workers = chance.choices(list(JOBS), SHARES), chance.choice((1, 1, 2))
    size, options = JOBS[kind]
    source = request.getfixturevalue(size)
    expected = undisturbed(source, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--gpu=L40S", f"--workers={workers}"]

    for attempt in itertools.count():
        assert attempt < 10, "no kill landed"
        dest = Prefix(bucket, f"d{attempt}") if store == "s3" else Folder(tmp_path / f"d{attempt}")
        convert_locally(small, dest.url)
        previous = dest.get("manifest.json"), published(dest)
        clock, job = clock_of(dest, proxy), rig.start(source, dest.url, *flags)
        events = events_of_a_whole_job.get((store, kind))
        moment = chance.uniform(1, events) if events else float("inf")
        if kill_at(moment, clock, job, victim, rig, chance):
            break
        assert published(dest) == expected
        events_of_a_whole_job.setdefault((store, kind), clock())
        rig.wait_for_actors_to_end()

    if victim == "driver":
        if dest.get("manifest.json") == previous[0]:
            assert published(dest) == previous[1]
        else:
            assert published(dest) == expected
        done = len(numbers_in(dest.names(), RECEIPT))
        # At once, so that the dead driver's actors may still be writing.
        again = rig.build(source, dest.url, *flags)
        if done and "convert" in again.steps():
            [line] = again.said("units are done")
            assert int(re.search(r"\d+", line)[0]) >= done
    assert published(dest) == expected
    if kind == "engines":
        assert sorted(published(dest, "engines")) == ["config.json", "rank0.engine", "rank1.engine"]

    rig.wait_for_actors_to_end()
    collect(open_destination(locate(dest.url)), keep=1, grace_seconds=0, dry_run=False)
    manifest = manifest_of(dest)
    records = list(filter(None, (manifest["checkpoint"], manifest["engines"])))
    files = {f"{record['folder']}/{f['name']}" for record in records for f in record["files"]}
    left = {name for name in dest.names() if not name.startswith(("manifest", ".manifest"))}
    assert {
        name for name in left if not any(f"records/{r['folder']}" in name for r in records)
    } == files
    assert not dest.uploads()

    last = [line for line in job.log if line["event"].startswith("step")][-1:]
    stage = next((f"{line['step']} {line['event']}" for line in last), "no step yet")
    record_property("round", f"{victim}, {store}, {kind}, {attempt}, {stage}")
    shutil.rmtree(tmp_path)
