"""Matrices and releases of what is no rank file of today: format 1, and a model without blocks."""

import json
import shutil

import pytest

from tests.faults.destinations import Folder, leftovers, manifest_of, published
from tests.releases.test_stored_artifacts import NAMES, assert_gives_its_logits, stored  # noqa: F401
from tests.support.local import convert_locally
from tests.support.modern import modern_source


def test_format_1_is_listed(run, stored):  # noqa: F811
    root = stored / "artifacts"
    assert {e["dest"] for e in run("list", root, "--json")} == {str(root / n) for n in NAMES}
    assert len(run("list", root).splitlines()) == 1 + len(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_format_1_is_pinned_restored_and_promoted(name, run, stored, nights, tmp_path):  # noqa: F811
    old = Folder(shutil.copytree(stored / "artifacts" / name, tmp_path / "old"))
    live, written, files = Folder(tmp_path / "live"), manifest_of(old), published(old)
    [entry] = run("history", old.url, "--json")
    assert run("pin", old.url) == f"{entry['manifest']}\n"
    convert_locally(nights[0], old.url)
    run("gc", old.url, "--keep", 1)
    run("rollback", old.url)
    # A server that has not been upgraded must still read it.
    assert written.items() <= manifest_of(old).items()
    assert "current, pinned" in run("history", old.url)

    run("promote", old.url, live.url)
    run("gc", live.url)
    assert published(live) == files
    assert manifest_of(live)["restored"] is None
    if written["engines"]:
        assert published(live, "engines") == published(old, "engines")
    if (logits := stored / "artifacts" / f"{name}.npy").exists():
        assert_gives_its_logits(live.url, logits)


def test_models_without_blocks_go_through_a_matrix(run, ray_cluster, tmp_path):
    names, spec = ("deepseek_v3", "gemma3", "qwen3_next"), tmp_path / "spec.json"
    sources = [shutil.copytree(modern_source(n).folder, tmp_path / "models" / n) for n in names]
    matrix = {"source": [f"{tmp_path}/models/*"], "gpu": ["L40S", "H100"]}
    settings = {"dest": f"{tmp_path}/out/{{name}}/{{gpu}}", "format": "hf", "quant": "fp8"}
    spec.write_text(json.dumps(settings | {"matrix": matrix}))

    planned = run("plan", "--spec", spec)
    assert "6 job(s): 6 to build" in planned
    assert planned.count("fits: ") == 6
    assert "unknown size" not in planned
    run("build", "--spec", spec, "--address", ray_cluster.address)
    assert "6 job(s): 6 unchanged" in run("plan", "--spec", spec)
    assert [e["format"] for e in run("list", tmp_path / "out", "--json")] == ["hf"] * 6
    assert "--quant was fp8, and is now int8" in run("plan", "--spec", spec, "--quant", "int8")

    live = Folder(tmp_path / "live")
    for source in sources:
        built = Folder(tmp_path / "out" / source.name / "H100")
        run("promote", built.url, live.url)
        assert published(live) == published(built)
    run("rollback", live.url)
    run("gc", live.url, "--keep", 1)
    assert published(live) == published(Folder(tmp_path / "out/gemma3/L40S"))
    assert not leftovers(live)
