"""A source's subfolders may hold whole training runs, which no job should have to list."""

import pytest

import shardwright
from shardwright.errors import InputError
from shardwright.sources import limits
from tests.support.synthetic import write_llama


@pytest.fixture
def source(tmp_path, bucket):
    write_llama(tmp_path, layers=1)
    for name in ("runs/a/log", "checkpoint-5/adapter_config.json", "LICENSES/MIT.txt"):
        bucket.put(f"model/{name}", b"text")
    bucket.put("model/additional_chat_templates/rag.jinja", b"text")
    bucket.put("model/back\\slash/log", b"text")
    return bucket.put_folder(tmp_path, "model")


def test_only_subfolders_of_side_files_are_listed(source, proxy):
    plan = shardwright.plan(source)
    assert {"LICENSES/MIT.txt", "additional_chat_templates/rag.jinja"} <= set(plan.carried)
    assert plan.left_out["runs/"] == plan.left_out["checkpoint-5/"] == "a subfolder"
    whole = {
        r.query["prefix"] for r in proxy.requests("ListObjectsV2") if "delimiter" not in r.query
    }
    assert whole == {"model/LICENSES/", "model/additional_chat_templates/"}
    assert not proxy.requests(path="checkpoint-5")


def test_an_adapter_is_found_beside_a_subfolder_that_is_denied(source, bucket, proxy):
    bucket.put("model/sql/adapter_config.json", b"{}")
    proxy.inject("AccessDenied", path="/runs/", times=None)
    with pytest.raises(InputError, match=f"--lora '{source}/sql'"):
        shardwright.plan(source)
    for pattern in ("sql", "sql/*", "*/adapter_*"):
        assert "--ignore" in shardwright.plan(source, ignore=[pattern]).left_out.values()


def test_a_pattern_may_name_a_file_deep_in_a_subfolder(source):
    assert shardwright.plan(source, ignore=["runs/*/log"]).left_out["runs/a/log"] == "--ignore"


def test_too_many_subfolders_are_refused_with_a_cure(source, monkeypatch):
    monkeypatch.setattr(limits, "SUBFOLDERS", 2)
    with pytest.raises(InputError, match=r"4 subfolders.*--ignore '\*/'"):
        shardwright.plan(source)
    assert shardwright.plan(source, ignore=["*/"]).left_out["runs/"] == "--ignore"
