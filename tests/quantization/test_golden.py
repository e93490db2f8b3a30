"""Names, shapes, dtypes and settings against what TensorRT-LLM's own loader demands."""

import json
from types import SimpleNamespace

import pytest

from shardwright import InputError
from tests.formats.golden_cases import assert_matches, plan_for
from tests.quantization.packed_sources import write_packed
from tests.support.local import plan_of_checkpoint

STATIC, PER_TENSOR = {"activation_scales": "static"}, {"weight_scales": "per-tensor"}
OPTIONS = {
    None: {},
    "W8A16": {"quant": "int8"},
    "FP8": {"quant": "fp8"},
    "W4A16_AWQ": {"quant": "int4-awq"},
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": {"quant": "smoothquant"},
    "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN": {"quant": "smoothquant", **STATIC},
    "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN": {"quant": "smoothquant", **PER_TENSOR},
    "W8A8_SQ_PER_TENSOR_PLUGIN": {"quant": "smoothquant", **STATIC, **PER_TENSOR},
}


def sound_cases(golden, family):
    recorded = json.loads((golden / "trtllm-tensors" / f"{family}.json").read_text())
    for case in recorded["cases"].values():
        if case.get("loads") and "note" not in case:
            yield case, case["config"].get("quantization") or {}, recorded["tensor_sets"]


def assert_matches_with_more_settings(checkpoint_plan, case, tensor_sets):
    stated = json.loads(checkpoint_plan.output.documents["config.json"])["quantization"]
    assert case["config"]["quantization"].items() <= stated.items()
    assert stated.keys() - case["config"]["quantization"].keys() <= {
        "quant_algo",
        "smoothquant_val",
    }
    config = case["config"] | {"quantization": stated}
    assert_matches(checkpoint_plan, case | {"config": config}, tensor_sets)


@pytest.mark.parametrize(("family", "count"), [("gpt2", 24), ("llama", 23), ("mixtral", 6)])
def test_calibrated_schemes_have_the_loaders_tensors(family, count, golden, calibration):
    checked = 0
    for case, settings, tensor_sets in sound_cases(golden, family):
        algorithm, cache = settings.get("quant_algo"), settings.get("kv_cache_quant_algo")
        if algorithm in OPTIONS and (cache or algorithm not in (None, "W8A16")):
            options = OPTIONS[algorithm] | {"group_size": settings.get("group_size")}
            checkpoint_plan = plan_for(
                family, case["config"], kv_cache=cache, calibration=calibration, **options
            )
            assert_matches_with_more_settings(checkpoint_plan, case, tensor_sets)
            checked += 1
    assert checked == count


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_gptq_source_has_the_loaders_tensors(family, golden, tmp_path):
    cases = [c for c in sound_cases(golden, family) if c[1].get("quant_algo") == "W4A16_GPTQ"]
    for case, settings, tensor_sets in cases:
        size, mapping = settings["group_size"], case["config"]["mapping"]
        if not (folder := tmp_path / str(size)).exists():
            floats = SimpleNamespace(folder=plan_for(family, case["config"]).origin.url)
            write_packed(floats, folder, "gptq", size)
        checkpoint_plan = plan_of_checkpoint(folder, tp=mapping["tp_size"], pp=mapping["pp_size"])
        assert_matches_with_more_settings(checkpoint_plan, case, tensor_sets)
    assert len(cases) >= 3


def test_a_width_that_the_loader_would_round_up_is_refused_or_avoided(golden, calibration):
    recorded = json.loads((golden / "trtllm-tensors" / "llama.json").read_text())
    config = recorded["cases"]["tp2/W4A16_AWQ/group128"]["config"]
    options = {"quant": "int4-awq", "calibration": calibration}
    with pytest.raises(InputError, match=r"Q, K and V, 384, to be a multiple of 128 times tp 2"):
        plan_for("llama", config, group_size=128, **options)
    assert plan_for("llama", config, **options).recipe.scheme.group_size == 64
