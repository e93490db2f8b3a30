"""The story of docs/operations.md, on two Ray nodes and MinIO."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.faults.destinations import Prefix, leftovers, manifest_of, published
from tests.support.cluster import NODE_MEMORY_BYTES, add_node, running_cluster, shardwright
from tests.support.s3 import free_port

SPEC = """
dest: {root}/staging/{{name}}/{{quant}}
gpu: L40S
builder: none
matrix:
  source: ["{root}/models/*"]
  quant: [int8, int4]
"""


@pytest.fixture
def jobs_api(s3_server, monkeypatch):
    """Its address. The head has no CPU to offer, so every actor is on the other node."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    port = free_port()
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    with running_cluster(num_cpus=0, **dashboard) as cluster:
        add_node(cluster, num_cpus=2, memory=NODE_MEMORY_BYTES)
        yield f"http://127.0.0.1:{port}"


@pytest.mark.slow
def test_a_matrix_is_submitted_promoted_rolled_back_rebuilt_and_collected(
    jobs_api, bucket, nights, run, tmp_path
):
    from ray.job_submission import JobSubmissionClient

    spec = tmp_path / "nightly.yaml"
    spec.write_text(SPEC.format(root=bucket.url))
    staging, live = Prefix(bucket, "staging/chat/int8"), Prefix(bucket, "live/chat")

    def submit(night, status):
        """Ray's id of the job, and the statuses by DEST."""
        flags = "--json", "--log-format", "json", "--label", f"night={night}"
        command = "submit", "--spec", spec, "--address", jobs_api, *flags
        done = shardwright(*command, status=status)
        results = {r["dest"]: r for r in map(json.loads, done.stdout.splitlines())}
        events = list(map(json.loads, done.stderr.splitlines()))
        assert {event["job"] for event in events} == {*results, str(spec)}
        for result in results.values():
            assert (result["status"] == "refused") == ("model-00002" in (result["error"] or ""))
        [job_id] = (event["job_id"] for event in events if event["event"] == "submitted")
        return job_id, {re.sub(".*/staging/", "", d): r["status"] for d, r in results.items()}

    def each(**statuses):
        return {f"{name}/{q}": s for name, s in statuses.items() for q in ("int8", "int4")}

    bucket.put_folder(nights[0], "models/chat")
    bucket.put_folder(nights[3], "models/code")
    Prefix(bucket, "models/code").delete("model-00002-of-00002.safetensors")
    first_job, statuses = submit(1, status=2)
    assert statuses == each(chat="built", code="refused")
    assert JobSubmissionClient(jobs_api).get_job_info(first_job).driver_exit_code == 2
    listed = run("list", bucket.url, "--json")
    assert [(e["ray_job"], e["labels"]) for e in listed] == [(first_job, {"night": "1"})] * 2
    good = published(staging)
    run("promote", staging.url, live.url, "--label", "approved-by=sam")
    assert published(live) == good

    bucket.put_folder(nights[1], "models/chat")
    bucket.put_folder(nights[3], "models/code")
    second_job, statuses = submit(2, status=0)
    assert statuses == each(chat="built", code="built")
    run("promote", staging.url, live.url)
    assert published(live) == published(staging) != good
    assert manifest_of(live)["ray_job"] == second_job != first_job
    bad = manifest_of(live)["checkpoint"]["folder"]

    for dest in (live, staging):
        run("rollback", dest.url)
    assert submit(3, status=0)[1] == each(chat="unchanged", code="unchanged")
    assert published(live) == published(staging) == good
    restored = manifest_of(live)
    assert restored["ray_job"] == first_job
    assert restored["labels"] == {"night": "1", "approved-by": "sam"}
    assert restored["promoted_from"]["url"] == staging.url

    bucket.put_folder(nights[2], "models/chat")
    assert submit(4, status=0)[1] == each(chat="built", code="unchanged")
    run("promote", staging.url, live.url)
    assert published(live) == published(staging) != good
    for dest in (live, staging):
        run("gc", dest.url, "--keep", 2)
        assert not leftovers(dest)
        assert not any(bad in name for name in dest.names())
    run("rollback", live.url)
    assert published(live) == good
