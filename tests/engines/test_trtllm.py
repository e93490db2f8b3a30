"""The hand-over to TensorRT-LLM's own environment, where a stand-in takes its place."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from shardwright import InputError, JobError
from shardwright.engines import build_rank, check_builder, engine_spec, installed_version
from shardwright.engines.trtllm_process import SETTING
from shardwright.gpus import parse_gpu
from shardwright.options import Options, checked
from tests.engines.trtllm_environment import write_environment
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as TensorRT-LLM, only for Linux")


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    folder = write_environment(tmp_path / "env")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv(SETTING, raising=False)
    return folder


def converted(source, folder, **options):
    options |= {"builder": "trtllm", "max_batch_size": 3, "max_input_len": 20, "max_seq_len": 50}
    artifact = convert_locally(source.folder, folder / "dest", **options)
    recipe = artifact.manifest.checkpoint.recipe
    spec = engine_spec(checked(Options, options), parse_gpu("L40S"), artifact.model, recipe)
    return artifact, spec


def build(artifact, spec, out, stack=-1, rank=0, timings=None):
    ranks = list(artifact.manifest.checkpoint.recipe.split.ranks())
    built = build_rank(artifact, spec, artifact.model.stacks[stack], ranks[rank], out, timings)
    return built, json.loads(out.read_text())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    adapters = {"lora_target_modules": "attn_q,attn_v", "max_lora_rank": 12}
    folder = tmp_path_factory.mktemp("llama")
    return converted(tiny_source("llama"), folder, tp=2, quant="int8", **adapters)


def test_a_rank_is_built_from_its_own_file(llama, tmp_path):
    built, given = build(*llama, tmp_path / "engine", rank=1, timings=b"earlier")
    [entry] = (file for file in llama[0].manifest.checkpoint.files if file.rank == 1)
    assert (given["files"], given["crc32"]) == (["config.json", entry.name], entry.crc32)
    limits = [given[f"max_{n}"] for n in ("batch_size", "input_len", "seq_len", "num_tokens")]
    assert limits == [3, 20, 50, 60]
    assert (given["lora_target_modules"], given["max_lora_rank"]) == (["attn_q", "attn_v"], 12)
    assert (given["timings"], built.timing_cache) == ("earlier", b"timed by 1")
    assert built.log == ("[TRT-LLM] built rank 1",)
    assert sorted(os.listdir(tmp_path)) == ["engine", "env"]


def test_the_window_is_added_to_the_engines_config(tmp_path):
    source = write_source("mistral", tmp_path / "source", sliding_window=7)
    artifact, spec = converted(source, tmp_path)
    config = json.loads(build(artifact, spec, tmp_path / "engine")[0].config)["pretrained_config"]
    assert config["runtime_defaults"] == {"max_attention_window": [7] * config["num_hidden_layers"]}


def test_an_encoder_and_its_decoder_get_their_own_limits(tmp_path):
    bart = converted(tiny_source("bart"), tmp_path)
    names = "max_input_len", "max_seq_len", "max_encoder_input_len", "paged_kv_cache"
    encoder, decoder = (build(*bart, tmp_path / "engine", stack)[1] for stack in (0, 1))
    assert [encoder[name] for name in names] == [20, 20, None, "disable"]
    assert [decoder[name] for name in names] == [1, 50, 20, None]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)rank 0 on .* exited with 1.*RuntimeError: no tactic"),
        ("kill", "memory runs out"),
        ("idle", "without writing rank0.engine"),
    ],
)
def test_a_failure_is_one_error(llama, tmp_path, monkeypatch, capsys, fault, message):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "q" * 34)
    with pytest.raises(JobError, match=message) as raised:
        build(*llama, tmp_path / "engine")
    assert secret not in str(raised.value) + capsys.readouterr().err


def test_the_version_is_that_of_the_environment_found(llama, programs, tmp_path, monkeypatch):
    spec = llama[1]
    assert installed_version(spec) == "1.2.1"
    (programs / "trtllm-build").write_text("#!/bin/sh\n")
    assert installed_version(spec) == "1.2.1"
    monkeypatch.setenv(SETTING, str(write_environment(tmp_path / "a b", "1.1.0") / "python"))
    with pytest.raises(InputError, match=r"cannot use tensorrt-llm 1\.1\.0"):
        check_builder(spec)
    for python in (sys.executable, tmp_path / "absent"):
        monkeypatch.setenv(SETTING, str(python))
        with pytest.raises(InputError, match=f"needs tensorrt-llm.*{SETTING}"):
            check_builder(spec)


def test_the_build_dies_with_its_parent(llama, tmp_path, monkeypatch):
    arguments = build(*llama, tmp_path / "engine")[1]["argv"]
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    script = f"from shardwright.engines.trtllm_process import *; run_build(0, {arguments}, '.')"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stderr.readline()))
        parent.kill()
    _, alive = psutil.wait_procs([child], timeout=5)
    assert not alive or child.status() == psutil.STATUS_ZOMBIE
