"""An artifact as the source gives the bytes that its original would."""

import pytest

from shardwright import InputError, JobError
from shardwright.gpus import parse_gpu
from shardwright.jobs.steps.planning import plan_job
from shardwright.options import Options
from tests.quantization.packed_sources import write_packed
from tests.quantization.support import write_ids
from tests.support.families import tiny_source
from tests.support.local import convert_locally


@pytest.mark.parametrize(
    ("family", "options", "gpu"),
    [
        ("llama", {"quant": "int8", "tp": 2, "pp": 2}, "H100"),
        ("mixtral", {"quant": "int4", "tp": 2, "moe_ep": 2}, "B200"),
        ("bart", {"quant": "int8"}, "H100"),
        ("gpt2", {}, "H100"),
    ],
)
def test_there_and_back(tmp_path, family, options, gpu):
    source = tiny_source(family).folder
    first = convert_locally(source, tmp_path / "first", gpu="L40S", **options)
    direct = convert_locally(source, tmp_path / "direct", gpu=gpu, **options)

    there = convert_locally(tmp_path / "first", tmp_path / "there", gpu=gpu)
    back = convert_locally(tmp_path / "there", tmp_path / "back", gpu="L40S")

    for made, expected in ((there, direct), (back, first)):
        assert set(made.manifest.checkpoint.files) == set(expected.manifest.checkpoint.files)
        assert made.manifest.checkpoint.recipe == expected.manifest.checkpoint.recipe
    assert (there.manifest.checkpoint.files != first.manifest.checkpoint.files) == bool(options)


def test_gptq_is_repacked_and_calibrated_scales_are_kept(tmp_path):
    source = write_packed(tiny_source("llama"), tmp_path / "source", "gptq").folder
    options = {"tp": 2, "kv_cache": "int8", "calibration": write_ids(tmp_path / "ids.jsonl")}
    convert_locally(source, tmp_path / "first", **options)
    there = convert_locally(tmp_path / "first", tmp_path / "there", gpu="H100")
    direct = convert_locally(source, tmp_path / "first", gpu="H100", **options)
    assert set(there.manifest.checkpoint.files) == set(direct.manifest.checkpoint.files)


def test_what_cannot_change_is_refused(tmp_path):
    convert_locally(tiny_source("llama").folder, tmp_path / "first", tp=2)
    with pytest.raises(InputError, match="--tp is 2"):
        convert_locally(tmp_path / "first", tmp_path / "second", tp=1)


def test_a_damaged_artifact_is_not_passed_on(tmp_path):
    first = convert_locally(tiny_source("llama").folder, tmp_path / "first")
    path = tmp_path / "first" / first.manifest.checkpoint.folder / "rank0.safetensors"
    path.write_bytes(path.read_bytes()[:-2] + b"??")
    with pytest.raises(JobError, match=r"rank0\.safetensors is damaged"):
        convert_locally(tmp_path / "first", tmp_path / "second")


def test_engines_take_the_artifacts_run_time_adapters(tmp_path):
    adapters = {"lora_target_modules": "attn_q", "max_lora_rank": 8}
    first = convert_locally(tiny_source("llama").folder, tmp_path, **adapters)
    settings = plan_job(first, Options(builder="trtllm"), parse_gpu("H100")).engine_spec.trtllm
    assert (settings.lora_target_modules, settings.max_lora_rank) == (("attn_q",), 8)
