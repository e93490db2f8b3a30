"""Nodes that never come, come late, and are lost."""

import time
from collections import Counter

import pytest

from shardwright.jobs.workers.pool import MOST_TRIES
from tests.faults.destinations import RECEIPT, leftovers, published, written
from tests.faults.rig import CHECKPOINT, ENGINES, running_rig, wait_until


def test_no_worker_comes(fleet, small, s3):
    job = fleet.build(small, s3.url, *CHECKPOINT, "--timeout", 1, status=1)
    assert "within 1 s: a worker to convert needs 1 CPU and" in job.error
    assert "0 CPUs" in job.error
    assert "manifest.json" not in s3.names()


@pytest.mark.slow
def test_the_head_is_lost(rig, small, s3, hold, undisturbed):
    gate = hold("PutObject", "receipts", skip=3, times=None)
    with running_rig(rig.forks) as doomed:
        job = doomed.start(small, s3.url, *CHECKPOINT)
        gate.reached(3)
        doomed.cluster.remove_node(doomed.cluster.head_node, allow_graceful=False)
        assert job.process.wait(180) != 0
        assert "Failed to connect to GCS" in job.stderr
    gate.open()
    assert rig.build(small, s3.url, *CHECKPOINT).said("resuming")
    assert published(s3) == undisturbed(small)


def test_nodes_that_come_late_and_are_lost(fleet, small, s3, proxy, hold, undisturbed):
    """The first takes more actors with it than an item has tries, most of them idle."""
    actors = MOST_TRIES + 1
    converting, joining = hold("PutObject", "receipts", times=None), hold("UploadPart", times=2)
    building = hold("UploadPart", "rank1.engine")

    def lose(node, gate):
        gate.reached()
        for actor in fleet.forks.actors():
            actor.kill()
        fleet.cluster.remove_node(node, allow_graceful=False)
        gate.open("reset")

    job = fleet.start(small, s3.url, *ENGINES[:4], "--workers", actors)
    job.wait_to_say("find a builder: started")
    first = fleet.add_node(num_cpus=actors, memory=16 << 30)
    job.wait_to_say("convert: started")
    wait_until(lambda: len(fleet.forks.actors()) == actors)
    time.sleep(1)
    converting.open()
    lose(first, joining)
    second = fleet.add_node(num_cpus=1, memory=16 << 30)
    lose(second, building)
    third = fleet.add_node(num_cpus=1, memory=16 << 30)
    try:
        job.finish()
    finally:
        fleet.cluster.remove_node(third)

    assert len(job.said("lost a worker")) > MOST_TRIES
    assert set(Counter(written(proxy, RECEIPT)).values()) == {1}
    assert len(proxy.requests("CreateMultipartUpload", "rank0.engine")) == 1
    assert published(s3) == undisturbed(small)
    assert len(published(s3, "engines")) == 3
    assert all(name.endswith("rank1.engine") for name in leftovers(s3))
