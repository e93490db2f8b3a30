"""A job's own Ray, and wrong addresses, in a network namespace that has only loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.infra.files import ROOT

ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
)
RECORDER = """
import sys

def record(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        target = arguments[0] if "get" in event else arguments[1]
        with open({log!r}, "a") as log:
            print(target[0] if isinstance(target, tuple) else target, file=log)

sys.addaudithook(record)
"""
JOB = """
import json, os, psutil, ray, socket
from shardwright.jobs.workers import cluster

with cluster.connected(None):
    niceness = ray.get(ray.remote(lambda: os.nice(0)).remote()) - os.nice(0)
    ray.get(ray.remote(lambda: socket.gethostbyname("127.0.0.9")).remote())
    listening = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}
    is_shared = bool(cluster._heads_of_raylets_here())
with open("/proc/net/snmp") as table:
    names, counts = (line.split() for line in table if line.startswith("Ip:"))
unrouted = int(dict(zip(names, counts))["OutNoRoutes"])
print(json.dumps([niceness, sorted(listening), unrouted, is_shared]))
"""
ADDRESSES = """
import socket
from shardwright.errors import ShardwrightError
from shardwright.jobs.workers import cluster

with socket.create_server(("127.0.0.1", 6379)):
    for address in ("127.0.0.1:6379", "auto"):
        try:
            cluster.connected(address).__enter__()
        except ShardwrightError as error:
            print(type(error).__name__, error)
"""


@pytest.fixture
def isolated(tmp_path):
    """Runs a script with an empty home, and none of the variables that keep the tests offline."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("without a network namespace, a failure would reach outside")

    def run_script(script, **variables):
        paths = filter(None, (str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH")))
        variables |= {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(paths)}
        command = *ISOLATED, sys.executable, "-c", script
        return subprocess.check_output(
            command, env=variables | {"HOME": str(tmp_path)}, text=True, timeout=150
        )

    return run_script


def test_a_local_ray_keeps_to_loopback_at_the_drivers_priority(isolated, tmp_path):
    """Ray is imported first, as a caller of the API may have done."""
    log = tmp_path / "contacts"
    (tmp_path / "sitecustomize.py").write_text(RECORDER.format(log=str(log)))
    niceness, listening, unrouted, is_shared = json.loads(isolated(JOB))
    hosts = {line for line in log.read_text().split() if not line.startswith("/")}
    assert hosts - {"127.0.0.1", "localhost", "::1"} == {"127.0.0.9"}
    assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    # The kernel's count also covers Ray's native processes.
    assert (niceness, unrouted, is_shared) == (0, 0, False)
    assert not (tmp_path / ".ray").exists()


def test_a_machine_outside_the_cluster_is_pointed_to_submit(isolated, tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.1:6379")
    outside, stale = isolated(ADDRESSES, RAY_TMPDIR=str(tmp_path)).splitlines()
    assert outside.startswith("InputError this machine is no node")
    assert stale.startswith("JobError --address auto: no Ray node")
    assert all("shardwright submit" in line for line in (outside, stale))


def test_submit_gives_up_on_a_silent_server():
    script = (
        "from shardwright.jobs import cli; from shardwright.jobs.commands import submit; "
        "submit.ANSWER_SECONDS = 0.2; cli.main()"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        submit = "submit", "s3://models/a", "s3://artifacts/a", "--address", address
        done = subprocess.run(
            [sys.executable, "-c", script, *submit],
            env=os.environ | {"RAY_AUTH_TOKEN": "a-token"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 1
    assert f"no Ray Jobs API answers at {address} (TimeoutError)" in done.stderr
