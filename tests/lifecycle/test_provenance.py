"""What a manifest says of how it came to be."""

import json
from dataclasses import replace

import pytest

from shardwright.artifact import open_artifact
from shardwright.errors import InputError
from shardwright.jobs.steps.planning import open_input
from shardwright.jobs.steps.provenance import Provenance
from shardwright.options import Options, checked
from shardwright.storage import locate, open_store
from tests.faults.conftest import forks, one_node, rig  # noqa: F401
from tests.faults.destinations import manifest_of, published
from tests.faults.rig import ENGINES
from tests.storage.test_read_only import hub  # noqa: F401
from tests.support.families import tiny_source
from tests.support.local import convert_locally


def test_labels_as_flags_and_as_a_mapping():
    labels = {"run": "7", "note": "a=b, c", "max_tokens": "", "image": "ghcr.io/a:1@sha256:00ff"}
    assert checked(Options, {"label": labels | {"run": 7}}).labels == labels
    assert checked(Options, {"label": list(map("=".join, labels.items()))}).labels == labels


@pytest.mark.parametrize(
    "label", ["plain", "=a", "a=\x1b[0m", "a=" + "b" * 1025, "password=hunter22", "a=s3://u:p@h"]
)
def test_a_malformed_label_or_a_secret_is_refused(label):
    with pytest.raises(InputError, match=r"KEY=VALUE|secret"):
        checked(Options, {"label": label})


def test_an_unchanged_job_adds_its_labels_and_nothing_else(run, nights, disk):
    convert_locally(nights[0], disk.url)
    before = disk.names(), manifest_of(disk)
    for label in ("run=1", "team=a b"), ("run=2", "by=ci"):
        flags = [part for text in label for part in ("--label", text)]
        shown = run("build", nights[0], disk.url, "--builder", "none", *flags)
    labels = {"run": "2", "team": "a b", "by": "ci"}
    assert (disk.names(), manifest_of(disk)) == (before[0], before[1] | {"labels": labels})
    assert "team=a b" in shown
    assert [entry["labels"] for entry in run("history", disk.url, "--json")] == [labels]


def test_a_later_verification_is_recorded_if_it_passes(run, disk, tmp_path):
    convert_locally(tiny_source("gpt2").folder, disk.url, quant="int8")
    pinned = run("pin", disk.url).strip()
    run("verify", disk.url, "--record", "--max-kl", 1e-12, status=1)
    assert manifest_of(disk)["verification"] is None
    run("verify", disk.url, "--record")
    run("promote", disk.url, tmp_path / "prod")
    for url in (disk.url, pinned, tmp_path / "prod"):
        assert open_artifact(url).manifest.verification.passed


@pytest.mark.slow
def test_real_engines_are_promoted_rolled_back_and_not_built_again(rig, run, nights, s3, disk):  # noqa: F811
    rig.build(nights[0], s3.url, *ENGINES, "--label", "night=1")
    first = manifest_of(s3)
    assert first["labels"] == {"night": "1"}
    assert len(bytes.fromhex(first["ray_job"])) == 4
    run("promote", s3.url, disk.url)
    assert published(disk, "engines") == published(s3, "engines")
    assert rig.build(nights[0], disk.url, *ENGINES).said("nothing has changed")
    rig.build(nights[1], s3.url, *ENGINES)
    run("rollback", s3.url)
    run("gc", s3.url, "--keep", 1)
    again = rig.build(nights[1], s3.url, *ENGINES, "--label", "night=3")
    assert again.said("rollback rejected")
    assert not again.steps()
    assert manifest_of(s3)["restored"]
    assert manifest_of(s3) | {"restored": None} == first


def test_the_hubs_commit_and_the_submission_id(hub, nights, disk, monkeypatch):  # noqa: F811
    hub.commits.append({path.name: path.read_bytes() for path in nights[0].iterdir()})
    location = locate("hf://org/provenance")
    open_store(location).list_files()
    job_input = open_input(locate(nights[0]), Options())
    job_input = replace(job_input, source=replace(job_input.source, location=location))
    # As Ray's JobSupervisor sets it.
    config = {"runtime_env": {}, "metadata": {"job_submission_id": "nightly-7"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(config))
    manifest = Provenance(job_input, Options()).stamped(
        convert_locally(nights[0], disk.url).manifest
    )
    assert (manifest.source.revision, manifest.ray_job) == ("1", "nightly-7")
