"""Many jobs on one Ray."""

import inspect
import json
import signal
import subprocess
import threading

import pytest
import ray

import shardwright as api
from shardwright.artifact import open_artifact
from shardwright.jobs.workers import cluster
from shardwright.jobs.workers.actor_cache import ActorCache, shared_cache
from shardwright.jobs.workers.demand import Demand
from shardwright.jobs.workers.pool import Pool
from tests.faults.rig import wait_until
from tests.jobs.sleepers import Other, Sleeper
from tests.quantization.support import write_ids
from tests.support.cluster import command, running_cluster, shardwright
from tests.support.local import convert_locally
from tests.support.synthetic import write_llama


@pytest.fixture(scope="module")
def one_cpu():
    """So that every job needs what another holds."""
    with running_cluster(num_cpus=1) as running:
        yield running.address


def test_a_matrix_with_a_broken_source(one_cpu, bucket, proxy, tmp_path):
    for seed, name in enumerate(("a", "b")):
        write_llama(tmp_path / name, seed=seed)
        bucket.put_folder(tmp_path / name, f"models/{name}")
    bucket.put("models/broken/config.json", b"{")
    out = f"{bucket.url}/out"
    (spec := tmp_path / "spec.yaml").write_text(f"""
        builder: none
        quant: int8
        jobs:
          - source: {bucket.url}/models/*
            dest: {out}/{{name}}-{{gpu}}
            matrix: {{gpu: [L40S, L4]}}
          - dest: {out}/{{name}}-again
            gpu: H100
            matrix: {{source: [{out}/a-L4, {out}/broken-L4]}}
    """)
    flags = "--spec", spec, "--address", one_cpu, "--json", "--log-format", "json"
    done = shardwright("build", *flags, "--notify", "http://127.0.0.1:1/hush", status=2)

    results = {r["dest"].rpartition("/")[2]: r for r in map(json.loads, done.stdout.splitlines())}
    built = {"a-L40S", "a-L4", "b-L40S", "b-L4", "a-L4-again"}
    refused = {"broken-L40S", "broken-L4", "broken-L4-again"}
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == dict.fromkeys(built, "built") | dict.fromkeys(refused, "refused")
    for name in built:
        made = open_artifact(f"{out}/{name}").manifest.checkpoint
        assert results[name] == {
            "source": f"{out}/a-L4" if "again" in name else f"{bucket.url}/models/{name[0]}",
            "dest": f"{out}/{name}",
            "status": "built",
            "checkpoint": f"{out}/{name}/{made.folder}",
            "engines": None,
            "error": None,
        }
        options = {"quant": "int8", "gpu": "H100" if "again" in name else "L4"}
        alone = convert_locally(tmp_path / name[0], tmp_path / "alone" / name, **options)
        assert set(made.files) == set(alone.manifest.checkpoint.files)
        assert b"hush" not in bucket.get(f"out/{name}/manifest.json")
    *lines, summary = map(json.loads, done.stderr.splitlines())
    assert summary["message"] == "3 of 8 jobs failed: job 5, 6, 8"
    assert {line["job"] for line in lines} == {result["dest"] for result in results.values()}
    steps = sorted(line["step"] for line in lines if line["event"] == "step_finished")
    assert steps == ["checksums", *["convert"] * 3, *["copy"] * 2]
    weights = (tmp_path / "b" / "model.safetensors").stat().st_size
    assert sum(r.bytes_down for r in proxy.requests("GetObject", "/models/b/")) < 1.2 * weights
    assert not sum(r.bytes_down for r in proxy.requests("GetObject", r"/out/b-.*/rank0"))

    again = api.build_spec(spec, address=one_cpu)
    assert [result.status for result in again[3:7]] == ["unchanged", *["refused"] * 2, "unchanged"]
    assert not any(result.changed for result in again)


def test_one_calibration_serves_every_split(one_cpu, llama, tmp_path, caplog):
    text = {"calibration": write_ids(tmp_path / "ids.jsonl"), "calibration_tokens": 200}
    spec = {"source": llama, "dest": f"{tmp_path}/{{tp}}", "matrix": {"tp": [1, 2]}, **text}
    with caplog.at_level("INFO", "shardwright"):
        results = api.build_spec(spec, quant="fp8", builder="none", address=one_cpu)
    assert [result.changed for result in results] == [True, True]
    assert caplog.text.count("calibrate: started") == caplog.text.count("fit scales: started") == 1
    one, two = (
        {path.relative_to(dest): path.read_bytes() for path in dest.glob("calibration/**/*.*")}
        for dest in (tmp_path / "1", tmp_path / "2")
    )
    assert one == two != {}


def test_build_returns_the_manifest_and_whether_it_is_new(one_cpu, llama, tmp_path):
    first, second = (api.build(llama, tmp_path, builder="none", address=one_cpu) for _ in range(2))
    assert (first.changed, second.changed) == (True, False)
    assert open_artifact(tmp_path).manifest == second
    assert first.model_dump_json(indent=1) == (tmp_path / "manifest.json").read_text()
    assert inspect.signature(api.build).parameters["tp"].default == 1


def test_actors_pass_between_pools_and_make_way_for_other_kinds(one_cpu):
    def work(kind, name):
        shared_cache.set(cache)
        with Pool(kind, (name,), Demand("sleep"), timeout=60, size=2) as pool:
            answers[name] = [answer for _, answer in pool.map("sleep", [0.1, 0.1])]

    cache, answers = ActorCache(is_shared=True), {}
    with cluster.connected(one_cpu):
        for jobs in ([(Sleeper, "a"), (Sleeper, "b"), (Sleeper, "c")], [(Other, "d")]):
            threads = [threading.Thread(target=work, args=job) for job in jobs]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        cache.close()
        wait_until(lambda: ray.available_resources().get("CPU") == 1)
    pid = answers["a"][0][1]
    assert [answers[name] for name in "abc"] == [[(name, pid)] * 2 for name in "abc"]
    assert answers["d"][0][1] != pid


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(2, marks=pytest.mark.slow)])
def test_a_signal_stops_every_job(one_cpu, llama, bucket, proxy, tmp_path, number):
    reached, released = threading.Event(), threading.Event()
    proxy.inject(
        lambda _: reached.set() or (released.wait(120) and "reset"), "PutObject", "receipts"
    )
    matrix = {"tp": [1, 2], "gpu": ["L4", "L40S"]}
    spec = {"source": str(llama), "dest": f"{bucket.url}/{{tp}}-{{gpu}}", "matrix": matrix}
    (tmp_path / "spec.json").write_text(json.dumps(spec | {"builder": "none"}))
    arguments = "build", "--spec", tmp_path / "spec.json", "--address", one_cpu, "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*arguments), **pipes) as process:
        try:
            assert reached.wait(120)
            process.send_signal(number)
            out, err = process.communicate(timeout=30)
        finally:
            process.kill()
            released.set()
    assert process.returncode == 1
    assert err.splitlines()[-1].startswith("error: stopped")
    assert "Traceback" not in err
    assert [json.loads(line)["status"] for line in out.splitlines()] == ["failed"] * 4
    assert not [key for key in bucket.keys("") if "/leases/" in key or "manifest" in key]
