"""Builds on Ray's logical GPUs, with stand-ins for TensorRT and the CUDA driver."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import pytest

from tests.engines.trtllm_environment import write_environment
from tests.faults.destinations import Prefix, manifest_of, published
from tests.faults.rig import HERE
from tests.support.families import tiny_source

ROOM_FOR_ONE_BUILD = 6 << 30


class GpuNode:
    """What its workers find is in a folder, so that a test can change it."""

    def __init__(self, folder):
        self.folder = folder

    def equip(self, gpu, version="11.0.1"):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        (self.folder / "gpu").write_text(gpu)
        (self.folder / "journal").touch()
        if version:
            package = self.folder / f"tensorrt-{version}.dist-info"
            package.mkdir()
            (package / "METADATA").write_text(f"Name: tensorrt\nVersion: {version}\n")

    def builds(self):
        return list(map(json.loads, (self.folder / "journal").read_text().splitlines()))


@contextmanager
def gpu_node(rig, folder, kind, memory):
    node = GpuNode(folder)
    node.equip(f"NVIDIA {kind},9.0")
    path = os.pathsep.join(map(str, (HERE / "stand_ins", folder)))
    started = rig.add_node(
        num_cpus=4,
        num_gpus=2,
        memory=memory,
        resources={f"accelerator_type:{kind}": 1},
        env_vars={"PYTHONPATH": path, "STAND_IN_NODE": str(folder)},
    )
    try:
        yield node
    finally:
        rig.cluster.remove_node(started)


@pytest.fixture(scope="module")
def h100_node(bare_head, tmp_path_factory):
    with gpu_node(bare_head, tmp_path_factory.mktemp("h100"), "H100", 32 << 30) as node:
        yield node


@pytest.fixture
def h100(h100_node):
    h100_node.equip("NVIDIA H100 80GB HBM3,9.0")
    return h100_node


def test_ranks_go_in_waves_on_the_clusters_gpu(fleet, h100, small, s3, hold):
    first_wave = hold("CreateMultipartUpload", ".engine", times=2)
    job = fleet.start(small, s3.url, "--tp", 2, "--pp", 2)
    first_wave.reached(2)
    assert sorted(build["devices"] for build in h100.builds()) == ["0", "1"]
    first_wave.open()
    job.finish()

    builds = h100.builds()
    assert len(builds) == 4
    assert sorted({b["process"]: b["devices"] for b in builds}.values()) == ["0", "1"]
    assert len(published(s3, "engines")) == 5
    spec = manifest_of(s3)["engines"]["spec"]
    assert (spec["builder"], spec["builder_version"]) == ("tensorrt", "11.0.1")
    assert spec["gpu"] == {"name": "H100", "sm": 90}
    assert [build["timings"] > 0 for build in builds] == [False, False, True, True]

    assert fleet.build(small, s3.url, "--tp", 2, "--pp", 2).steps() == []
    fleet.build(small, s3.url)
    assert h100.builds()[4]["timings"] >= 2


def test_trtllm_builds_in_its_own_environment(fleet, h100, s3, tmp_path):
    env = {"SHARDWRIGHT_TRTLLM_PYTHON": str(write_environment(tmp_path / "env") / "python")}
    job = fleet.start(
        tiny_source("llama").folder, s3.url, "--builder", "trtllm", "--tp", 2, env=env
    )
    job.finish()
    assert "rank1.engine: [TRT-LLM] built rank 1" in job.stderr
    assert len(published(s3, "engines")) == 3
    assert manifest_of(s3)["engines"]["spec"]["builder_version"] == "1.2.1"


@pytest.mark.parametrize(
    ("gpu", "version", "message"),
    [
        ("NVIDIA H100,9.0", None, "pip install 'tensorrt>=11.0,<12.0'"),
        ("NVIDIA H100,9.0", "10.9.0", "cannot use tensorrt 10.9.0"),
        ("NVIDIA A100-SXM4-80GB,8.0", "11.0.1", "this machine's GPU is A100"),
    ],
    ids=["no package", "old package", "wrong GPU"],
)
def test_a_worker_that_cannot_build_fails_the_job_at_once(
    fleet, h100, small, s3, gpu, version, message
):
    h100.equip(gpu, version)
    job = fleet.build(small, s3.url, "--gpu", "H100", status=2)
    assert message in job.error
    assert job.steps() == ["find a builder"]
    assert not s3.names()


def test_a_gpu_that_never_comes(fleet, h100, small, s3):
    job = fleet.build(small, s3.url, "--gpu", "B200", "--timeout", 1, status=1)
    assert "within 1 s" in job.error
    assert "needs 1 B200 GPU" in job.error
    assert "2 GPUs (H100)" in job.error
    assert not s3.names()


@pytest.mark.slow
def test_a_late_node_of_the_target_type_builds_what_its_memory_holds(
    fleet, h100, small, bucket, s3, hold, tmp_path
):
    gate = hold("CreateMultipartUpload", ".engine")
    job = fleet.start(small, s3.url, "--tp", 2, "--gpu", "H200")
    job.wait_to_say("find a builder: started")
    with gpu_node(fleet, tmp_path, "H200", ROOM_FOR_ONE_BUILD) as h200:
        gate.reached()
        # The other rank has a free GPU, and would have started by now.
        time.sleep(1)
        assert len(fleet.forks.actors()) == 1
        gate.open()
        job.finish()
        assert len(h200.builds()) == 2
        assert len({build["process"] for build in h200.builds()}) == 1
        assert not h100.builds()

        undecided = fleet.build(small, Prefix(bucket, "other").url, status=2)
        assert "H100, H200" in undecided.error
        assert "--gpu" in undecided.error
