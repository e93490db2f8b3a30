"""The JSON log and the metrics. Every job of the other fault tests has its log parsed too."""

import re
import urllib.request
from collections import Counter
from datetime import datetime
from pathlib import Path

from tests.faults.destinations import RECEIPT, manifest_of, published, written
from tests.faults.rig import CHECKPOINT, DRIVER, ENGINES, Job, wait_until


def scrape(rig):
    """Our counters, by their name and labels. Each driver has labels of its own."""
    token = (Path.home() / ".ray" / "auth_token").read_text().strip()
    url = f"http://127.0.0.1:{rig.cluster.head_node.metrics_export_port}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request) as response:
        lines = re.findall(
            r"^ray_shardwright_(\w+)_total\{(.*)\} (\S+)$", response.read().decode(), re.M
        )
    return {(name, labels): float(value) for name, labels, value in lines}


def test_log_and_metrics_of_a_job(rig, small, s3, proxy):
    def kill(request):
        rig.forks.sender_of(request).kill()
        return "reset"

    proxy.inject(kill, "UploadPart", "rank1.engine")
    proxy.inject("503", "PutObject", "receipts", times=2)
    proxy.inject("503", "PutObject", "/manifest.json")
    job = rig.build(small, s3.url, *ENGINES)

    for line in job.log:
        assert datetime.fromisoformat(line["time"]).utcoffset() is not None
        assert line.keys() >= {"level", "event", "message"}
    finished = {line["step"]: line for line in job.log if line["event"] == "step_finished"}
    assert list(finished) == ["convert", "build"]
    assert all(line["done_bytes"] == line["total_bytes"] > 0 for line in finished.values())
    assert job.log[-1]["event"] == "ready"
    assert job.log[-1]["engines"] == f"{s3.url}/{manifest_of(s3)['engines']['folder']}"

    def counted():
        scraped, totals = scrape(rig), Counter()
        drivers = [
            re.search(r'WorkerId="\w+"', labels)[0]
            for (name, labels), value in scraped.items()
            if name == "step_seconds" and abs(value - finished["build"]["seconds"]) < 0.005
        ]
        for (name, labels), value in scraped.items():
            if any(driver in labels for driver in drivers):
                totals[name] += value
        return totals

    totals = wait_until(counted)
    files = published(s3) | published(s3, "engines")
    stored = sum(len(data) for name, data in files.items() if name.startswith("rank"))
    assert totals["units"] == len(written(proxy, RECEIPT))
    assert (totals["engines"], totals["workers_lost"], totals["retries"]) == (2, 1, 3)
    assert totals["bytes_read"] == finished["convert"]["total_bytes"]
    # The headers are no unit's work.
    assert 0.98 * stored < totals["bytes_written"] <= stored


def test_a_refused_argument_is_a_json_line(forks):
    job = Job(forks.command(DRIVER, "build", "a", "b", "--log-format=json", "--tp", "two"))
    assert "two" in job.finish(2).error


def test_a_warning_and_a_bug_are_json_lines(forks, tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text(
        "import warnings\n"
        "from shardwright.jobs import cli\n"
        "from shardwright.jobs.fleet import runner\n"
        "runner.run_job = lambda *_: warnings.warn('a library speaks') or 1 / 0\n"
        "cli.main()\n"
    )
    job = Job(forks.command(script, "build", "a", "b", *CHECKPOINT, "--log-format", "json"))
    assert job.process.wait() == 1
    assert job.said("a library speaks")
    assert "ZeroDivisionError" in job.error
