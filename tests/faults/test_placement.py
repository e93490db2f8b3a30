"""Where actors go, how many CPUs they get, and what the driver tells them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from shardwright.actors.worker import DriverContext, Worker
from shardwright.errors import JobError
from shardwright.jobs.workers import cluster
from shardwright.jobs.workers.demand import Demand
from shardwright.storage import locate
from tests.faults.destinations import published
from tests.faults.rig import CHECKPOINT
from tests.storage.test_read_only import Hub, digest, serving

TOKEN = "a-token-of-no-known-shape"


def test_cpus_are_sized_by_the_first_node_and_actors_spread(fleet):
    nodes, demand = [], Demand("calibrate", 1 << 30)

    def add_node():
        nodes.append(fleet.add_node(num_cpus=12, memory=16 << 30))

    try:
        with cluster.connected(fleet.cluster.address):
            with pytest.raises(JobError, match="no worker came"):
                demand.with_threads(8, timeout=0.1)
            with ThreadPoolExecutor() as job:
                sized = job.submit(demand.with_threads, 8, timeout=60)
                add_node()
                assert sized.result().cpus == 6
            add_node()
            add_node()
            kind = ray.remote(Worker).options(**Demand("convert", 1 << 20).ray_options())
            actors = [kind.remote() for _ in range(6)]
            where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
            assert len(set(ray.get([actor.__ray_call__.remote(where) for actor in actors]))) == 3
    finally:
        for node in nodes:
            fleet.cluster.remove_node(node)


class GatedHub(Hub):
    """It serves files itself, to those who have the token."""

    def do_HEAD(self):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        data = self.server.commits[0][self.path.rpartition("/")[2]]
        if self.command == "HEAD":
            return self.answer(200, headers={"ETag": digest(data)})
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self.answer(206, data[first : last + 1])

    def do_GET(self):
        return self.do_HEAD() if "/resolve/" in self.path else super().do_GET()


def test_a_saved_login_reaches_the_actors_and_nothing_else(rig, small, disk, tmp_path, undisturbed):
    (tmp_path / "token").write_text(TOKEN)
    with serving(GatedHub) as hub:
        hub.commits = [{path.name: path.read_bytes() for path in small.iterdir()}]
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN_PATH": str(tmp_path / "token")}
        job = rig.build("hf://org/gated", disk.url, *CHECKPOINT, env=variables)
    assert published(disk) == undisturbed(small)
    ray_logs = Path(rig.cluster.head_node.get_logs_dir_path())
    files = [path for root in (ray_logs, Path(disk.url)) for path in root.rglob("*")]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files if path.is_file())
    assert TOKEN not in job.stdout + job.stderr


def test_only_work_that_reads_the_hub_gets_the_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "HF_TOKEN" not in DriverContext.of_driver((locate("s3://bucket/model"),)).variables
    context = DriverContext.of_driver((locate("hf://org/gated"),))
    assert context.variables["HF_TOKEN"] == TOKEN
    assert TOKEN not in repr(context)
