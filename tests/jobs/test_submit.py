"""`submit`, and plain `ray job submit`, against a real head node on loopback."""

import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests

from shardwright.artifact import open_artifact
from shardwright.jobs.cli import run
from shardwright.jobs.commands import submit as submitting
from shardwright.jobs.fleet.placeholders import escaped
from tests.support.cluster import SYSTEM_CONFIG, command, shardwright
from tests.support.s3 import free_port
from tests.support.synthetic import write_llama

ROOT = Path(__file__).parents[2]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
TOKEN = secrets.token_hex(32)
SUBMITTER = {"RAY_AUTH_TOKEN": TOKEN, "AWS_SECRET_ACCESS_KEY": "the-submitters-secret"}


@pytest.fixture(scope="module")
def head(s3_server):
    """Its own Shardwright is broken, so a job that works has brought its code along."""
    address = f"http://127.0.0.1:{(port := free_port())}"
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
    (folder / "shardwright.py").write_text("raise SystemExit('the installed version ran')")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(folder),
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_TMPDIR": str(folder),
    }
    options = {
        "port": free_port(),
        "dashboard-host": "127.0.0.1",
        "dashboard-port": port,
        "dashboard-agent-listen-port": free_port(),
        "min-worker-port": 0,
        "max-worker-port": 0,
        "num-cpus": 2,
        "object-store-memory": 100 << 20,
        "system-config": json.dumps(SYSTEM_CONFIG),
    }
    start = [*RAY, "start", "--head", "--block", *(f"--{k}={v}" for k, v in options.items())]
    node = psutil.Popen(start, env=os.environ | variables, cwd=folder)

    def get(path):
        answer = requests.get(address + path, headers={"Authorization": f"Bearer {TOKEN}"})
        answer.raise_for_status()
        return answer

    def is_up():
        assert node.poll() is None
        with suppress(OSError):
            return get("/api/jobs/").ok and any(folder.glob("ray/session_*/sockets/raylet"))

    try:
        wait_until(is_up)
        yield SimpleNamespace(address=address, get=get)
    finally:
        for process in (node, *node.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def source(tmp_path, bucket):
    write_llama(tmp_path / "model", layers=1)
    return bucket.put_folder(tmp_path / "model", "model")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def job_id_in(text):
    return re.search(r"shardwright-[0-9a-f]{12}", text)[0]


def test_a_spec_and_its_config_travel_but_no_secret_does(head, source, bucket, tmp_path):
    dest = f"{bucket.url}/it's $(exit 7); `x` > é{{a}}"
    (tmp_path / "fix.json").write_text('{"max_position_embeddings": 77}')
    spec = {"source": source, "dest": escaped(dest), "config": "fix.json", "builder": "none"}
    (tmp_path / "job.json").write_text(json.dumps(spec))
    options = ["--spec", "job.json", "--tp", 2, "--log-format", "json", "--address", head.address]
    # Ray's own client would let the variable override the flag.
    variables = SUBMITTER | {"RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"}
    options += ["--json", "--notify", "http://127.0.0.1:1/hush"]
    done = shardwright("submit", *options, env=variables, cwd=tmp_path)

    assert all(line.startswith("{") for line in done.stderr.splitlines()), done.stderr
    events = [json.loads(line) for line in done.stderr.splitlines()]
    kinds = [event["event"] for event in events if event["event"] != "message"]
    assert (kinds[0], kinds[-1]) == ("submitted", "ready")
    assert "the webhook did not take the result" in done.stderr
    assert {event["job"] for event in events} == {dest}
    result = json.loads(done.stdout)
    assert (result["dest"], result["status"]) == (dest, "built")
    manifest = open_artifact(dest).manifest
    assert manifest.checkpoint.recipe.split.tp == 2
    config = json.loads(
        bucket.get(f"{dest.split('/', 3)[3]}/{manifest.checkpoint.folder}/config.json")
    )
    assert config["max_position_embeddings"] == 77
    record = head.get(f"/api/jobs/{job_id_in(done.stderr)}").text
    assert not any(secret in record + done.stderr for secret in (*SUBMITTER.values(), "hush"))


def test_a_refusal_stays_exit_2_and_a_local_path_is_explained(head, tmp_path):
    variables = SUBMITTER | {"RAY_ADDRESS": head.address}
    done = shardwright("submit", "absent", "out", status=2, env=variables, cwd=tmp_path)
    assert f"look on its own disks for {tmp_path}/absent, {tmp_path}/out" in done.stderr
    assert f"error: there are no files directly in {tmp_path}/absent" in done.stderr


@pytest.mark.slow
def test_a_job_outlives_no_wait_and_ctrl_c(head, source, bucket, proxy):
    released = threading.Event()
    proxy.inject(lambda request: released.wait(120), times=None)
    submit = ["submit", source, f"{bucket.url}/out", "--source-endpoint", proxy.endpoint]
    submit += ["--address", head.address]
    watchers = [
        subprocess.Popen(
            command(*submit), env=os.environ | SUBMITTER, stderr=subprocess.PIPE, text=True
        )
        for _ in range(2)
    ]
    try:
        printed = shardwright(*submit, "--no-wait", env=SUBMITTER).stdout
        interrupted, stopped = (job_id_in(watcher.stderr.readline()) for watcher in watchers)
        assert printed == f"{job_id_in(printed)}\n"
        watchers[0].send_signal(signal.SIGINT)
        advice = watchers[0].communicate(timeout=60)[1].splitlines()[-1]
        assert f"`ray job stop --address {head.address} {interrupted}`" in advice
        for job_id in (printed.strip(), interrupted, stopped):
            wait_until(lambda j=job_id: head.get(f"/api/jobs/{j}").json()["status"] == "RUNNING")
            headers = {"Authorization": f"Bearer {TOKEN}"}
            requests.post(f"{head.address}/api/jobs/{job_id}/stop", headers=headers)
        assert f"error: {stopped} is stopped" in watchers[1].communicate(timeout=60)[1]
        assert [watcher.returncode for watcher in watchers] == [1, 1]
    finally:
        released.set()
        for watcher in watchers:
            watcher.kill()


@pytest.mark.parametrize("token", ["", "a-wrong-token", "a-wrong-token\nwrapped"])
def test_a_missing_or_wrong_token(head, token, tmp_path):
    submit = ["submit", "s3://models/a", "s3://artifacts/a", "--address", head.address]
    done = shardwright(*submit, status=2, env={"RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)})
    (line,) = done.stderr.splitlines()
    assert "Set RAY_AUTH_TOKEN" in line
    assert "a-wrong-token" not in line


@pytest.mark.parametrize("cluster_answers", [True, False])
def test_a_log_stream_that_falls_silent_is_not_waited_for(cluster_answers, monkeypatch, capsys):
    from ray.job_submission import JobStatus

    statuses, never = iter([JobStatus.RUNNING, JobStatus.SUCCEEDED]), threading.Event()

    async def tail(job_id):
        yield "first\nsec"
        await asyncio.Event().wait()

    client = SimpleNamespace(
        tail_job_logs=tail,
        get_job_status=lambda _: next(statuses) if cluster_answers else never.wait(),
        get_job_logs=lambda _: "first\nsecond\n",
        get_job_info=lambda _: SimpleNamespace(status=JobStatus.SUCCEEDED, driver_exit_code=0),
    )
    monkeypatch.setattr(submitting, "_connect", lambda address: client)
    monkeypatch.setattr(submitting, "_send", lambda *_: None)
    monkeypatch.setattr(submitting, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(submitting, "ANSWER_SECONDS", 20 if cluster_answers else 0.01)
    status = run(["submit", "s3://models/a", "s3://artifacts/a", "--address", "http://127.0.0.1:1"])
    never.set()
    _, *lines = capsys.readouterr().err.splitlines()
    if cluster_answers:
        assert (status, lines) == (0, ["first", "second"])
    else:
        assert status == 1
        assert "lost touch" in lines[-1]


def test_an_address_where_nothing_answers():
    address = f"http://127.0.0.1:{free_port()}"
    done = shardwright(
        "submit", "s3://models/a", "s3://artifacts/a", "--address", address, status=1, env=SUBMITTER
    )
    (line,) = done.stderr.splitlines()
    assert f"no Ray Jobs API answers at {address}" in line


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--address", "127.0.0.1:6379", "should be a Jobs API"),
        ("--address", "http://me:hush@127.0.0.1:1", "no credentials in it"),
        ("--tokenizer", "s3://models/a?signature=hush", "may hold a secret"),
        ("--source-endpoint", "http://me:hush@127.0.0.1:1", "may hold a secret"),
        ("--tp", "0", "tp is"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(
    option, value, message, capsys, monkeypatch
):
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_port()}")
    assert run(["submit", "hf://org/model", "s3://artifacts/a", option, value]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "hush" not in line


@pytest.mark.parametrize("command", ["build", "submit"])
def test_a_line_about_the_command_names_its_spec_unless_that_is_a_secret(command, tmp_path, capsys):
    absent = str(tmp_path / "absent.yaml")
    for spec, shown in ((absent, absent), ("s3://specs/a.yaml?key=hush", "***")):
        assert run([command, "--spec", spec, "--log-format", "json"]) == 2
        assert json.loads(capsys.readouterr().err)["job"] == shown


def test_plain_ray_job_submit_from_the_checkout(head, source, bucket):
    build = [
        "python",
        "-m",
        "shardwright",
        "build",
        source,
        f"{bucket.url}/out",
        "--builder",
        "none",
    ]
    submit = [*RAY, "job", "submit", "--address", head.address, "--working-dir", "."]
    subprocess.run([*submit, "--", *build], env=os.environ | SUBMITTER, cwd=ROOT, check=True)
    assert open_artifact(f"{bucket.url}/out").manifest.source.url == source
