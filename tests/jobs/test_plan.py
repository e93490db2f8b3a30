import json

import pytest

import shardwright
from shardwright.jobs.cli import parse
from tests.support.local import convert_locally
from tests.support.synthetic import write_llama


def test_plan_foretells_the_checkpoint(run, tmp_path):
    needed = write_llama(tmp_path / "source", layers=5)
    flags = ["--tp", "2", "--pp", "2", "--quant", "int8", "--gpu", "L40S"]

    plan = json.loads(run("plan", tmp_path / "source", *flags, "--json").out)
    made = convert_locally(tmp_path / "source", tmp_path / "dest", tp=2, pp=2, quant="int8")

    checkpoint = made.manifest.checkpoint
    assert plan["checkpoint_id"] == checkpoint.id
    assert plan["files"] == {f.name: f.size for f in checkpoint.files if f.rank is not None}
    assert plan["read_bytes"] == needed
    assert [rank["layers"]["decoder"] for rank in plan["ranks"]] == [[0, 1, 2]] * 2 + [[3, 4]] * 2
    text = run("plan", tmp_path / "source", *flags).out
    assert all(word in text for word in ("3-4", "converting actor", "engine build", "sm80"))


def test_without_a_gpu_the_id_is_open_only_if_the_bytes_are(llama):
    assert shardwright.plan(llama, quant="int8").checkpoint_id is None
    assert (
        shardwright.plan(llama).checkpoint_id == shardwright.plan(llama, gpu="h100").checkpoint_id
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--model_dir a_b --output_dir=c_d --tp_size 2 --pp_size=4", "a_b c_d --tp 2 --pp 4"),
        ("a b --use_weight_only", "a b --quant int8"),
        ("a --dataset_cache_dir cache b --dtype=auto", "a b"),
        ("a b --weight_only_precision int4 --use_weight_only", "a b --quant int4"),
        ("a b --moe_tp_size -1 --moe_ep_size 2 --dtype auto", "a b --moe-ep 2"),
        (
            "a b --use_parallel_embedding --embedding_sharding_dim 1 --load_model_on_cpu",
            "a b --parallel-embedding --embedding-sharding-dim 1",
        ),
        (
            "-i a -o b -i_g 2 -p 4 --weight_data_type float32 --nougat",
            "a b --tp 2 --workers 4 --dtype float32",
        ),
    ],
)
def test_the_old_scripts_flags(old, new):
    assert parse(["build", *old.split()])[1] == parse(["build", *new.split()])[1]


def test_a_mistyped_override_is_refused(run, llama, tmp_path):
    (tmp_path / "fix.json").write_text(json.dumps({"rope_thetha": 5e5, "rms_norm_eps": 1e-5}))
    said = run("plan", llama, "--config", tmp_path / "fix.json", status=2).err
    assert "'rope_thetha', which this model makes no use of. Did you mean rope_theta?" in said


def test_mixed_formats_are_shown_by_role(run, llama):
    text = run("plan", llama, "--format", "hf", "--quant", "attention=fp8,mlp=int4").out
    assert "attention fp8-dynamic, mlp int4-group" in text
