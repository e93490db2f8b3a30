"""Exclusions, refusals, the old scripts' flags, and what a checkpoint's id covers."""

import json

import numpy as np
import pytest

from shardwright import InputError
from shardwright.jobs.cli import parse
from shardwright.runtime import load
from tests.quantization.support import (
    CALIBRATION_IDS,
    options_of,
    rank_tensors,
    relative_error,
    write_ids,
)
from tests.support.families import tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint

TEXT = object()


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("layers.0", 5), ("layers.[02].*", 10), ("down_proj", 3), ("mlp.proj", 3), ("*.k_proj", 3)],
)
def test_a_pattern_matches_our_names_and_the_sources(pattern, count):
    checkpoint_plan = plan_of_checkpoint(
        tiny_source("llama").folder, quant="int8", exclude=[pattern, "lm_head"]
    )
    assert len(checkpoint_plan.recipe.excluded) == count


@pytest.mark.parametrize("scheme", ["fp8", "smoothquant", "int4-awq", "kv-int8"])
def test_excluded_layers_stay_in_floats(tmp_path, calibration, scheme):
    source, options = tiny_source("llama"), options_of(scheme, calibration)
    artifact = convert_locally(
        source.folder, tmp_path, exclude="layers.0,layers.1,mlp", dtype="float16", **options
    )
    stored, weights = rank_tensors(artifact), source.model.state_dict()
    expected = weights["model.layers.1.self_attn.o_proj.weight"].half().numpy()
    assert np.array_equal(stored["transformer.layers.1.attention.dense.weight"], expected)
    assert stored["transformer.layers.2.attention.dense.weight"].itemsize == 1
    folder = tmp_path / artifact.manifest.checkpoint.folder
    listed = json.loads((folder / "config.json").read_text())["quantization"]["exclude_modules"]
    assert {"*lm_head", "*vocab_embedding", "transformer.layers.2.mlp.gate"} < set(listed)
    assert "transformer.layers.2.attention.qkv" not in listed
    inputs = source.inputs()
    assert relative_error(load(artifact).logits(**inputs), source.logits(**inputs)) < 0.1


def test_an_exclusion_that_differs_between_stages_has_a_caveat():
    def caveats(pattern):
        source = tiny_source("llama").folder
        return plan_of_checkpoint(source, quant="int8", pp=3, exclude=pattern).output.caveats

    assert "on each stage" in caveats("layers.0")[0]
    assert not caveats("down_proj")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"quant": "fp8"}, "--quant fp8 needs --calibration.*per-token"),
        ("llama", {"quant": "smoothquant"}, "--quant smoothquant needs --calibration"),
        ("llama", {"quant": "int4-awq"}, "--quant int4-awq needs --calibration"),
        ("llama", {"quant": "int8", "kv_cache": "int8"}, "--kv-cache int8 needs --calibration"),
        ("llama", {"quant": "int8", "calibration": TEXT}, "--calibration does nothing"),
        ("llama", {"quant": "fp8", "gpu": "A100", "calibration": TEXT}, "A100 has no FP8"),
        ("llama", {"kv_cache": "fp8", "gpu": "A10G", "calibration": TEXT}, "--kv-cache int8"),
        ("llama", {"quant": "int4-gptq"}, "has none. Use --quant int4-awq"),
        ("llama", {"quant": "int8", "group_size": 64}, "--group-size does nothing"),
        ("llama", {"quant": "int4", "group_size": 32}, "64 or 128"),
        ("llama", {"quant": "smoothquant", "smoothquant_alpha": 2}, "less than or equal to 1"),
        ("llama", {"quant": "int8", "exclude": "layers.7"}, "matches no layer.*up_proj"),
        ("llama", {"exclude": "layers.0"}, "without --quant"),
        ("llama", {"quant": "smoothquant", "exclude": "up_proj"}, "both or neither"),
        ("llama", {"quant": "fp8", "fp8_scales": "absent.json"}, "--fp8-scales: there is no file"),
        ("bart", {"quant": "fp8", "calibration": TEXT}, "only decoder-only models"),
        ("ft-alibi-post-norm", {"quant": "smoothquant"}, "a norm before each block"),
    ],
)
def test_refusals(calibration, name, options, message):
    options = {key: calibration if value is TEXT else value for key, value in options.items()}
    with pytest.raises(InputError, match=message):
        plan_of_checkpoint(tiny_source(name).folder, **options)


@pytest.mark.parametrize("values", [None, [1, 1], [1, 0, 1], [1, "1", 1], 1, [1, float("nan"), 1]])
def test_a_wrong_scales_file_is_refused(tmp_path, values):
    names = ("qkv", "dense", "fc", "proj")
    scales = {f"{name}_{side}": [1, 1, 1] for name in names for side in ("act", "weights")}
    (tmp_path / "scales.json").write_text(json.dumps(scales | {"fc_act": values}))
    with pytest.raises(InputError, match=r"fc_act is .* each of the 3 layers"):
        plan_of_checkpoint(
            tiny_source("gpt2").folder, quant="fp8", fp8_scales=tmp_path / "scales.json"
        )


def test_a_scales_file_is_not_shared_by_encoder_and_decoder(tmp_path):
    (tmp_path / "scales.json").write_text("{}")
    with pytest.raises(InputError, match="only decoder-only"):
        plan_of_checkpoint(
            tiny_source("bart").folder, quant="fp8", fp8_scales=tmp_path / "scales.json"
        )


def test_the_id_covers_the_text_and_the_settings(tmp_path, calibration):
    def ids(**options):
        options = {"quant": "smoothquant", "calibration": calibration} | options
        checkpoint_plan = plan_of_checkpoint(tiny_source("llama").folder, **options)
        return checkpoint_plan.id, checkpoint_plan.recipe.calibration

    checkpoint, statistics = ids()
    assert ids(calibration=write_ids(tmp_path / "copy.jsonl")) == (checkpoint, statistics)
    for change in ({"smoothquant_alpha": 0.6}, {"tp": 2}, {"quant": "fp8"}, {"kv_cache": "int8"}):
        assert ids(**change)[0] != checkpoint
        assert ids(**change)[1] == statistics
    (tmp_path / "config.json").write_text('{"rms_norm_eps": 0.01}')
    for change in (
        {"calibration": write_ids(tmp_path / "other.jsonl", CALIBRATION_IDS[1:])},
        {"calibration_tokens": 200},
        {"config": tmp_path / "config.json"},
    ):
        assert not {*ids(**change)} & {checkpoint, statistics}


STATIC = {"quant": "smoothquant", "weight_scales": "per-tensor", "activation_scales": "static"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--smoothquant 0.8", STATIC | {"smoothquant_alpha": 0.8}),
        ("--use_smooth_quant --per_token", STATIC | {"activation_scales": "per-token"}),
        (
            "-sq=0.3 --per_channel --int8_kv_cache --calib_dataset a_b.txt",
            STATIC
            | {"smoothquant_alpha": 0.3, "weight_scales": "per-channel"}
            | {"kv_cache": "int8", "calibration": "a_b.txt"},
        ),
        ("--enable_fp8 --fp8_kv_cache", {"quant": "fp8", "kv_cache": "fp8"}),
        (
            "--use_weight_only --weight_only_precision int4_awq --per_group --group_size 64",
            {"quant": "int4-awq", "group_size": 64},
        ),
        ("--use_weight_only --weight_only_precision=int4_gptq", {"quant": "int4-gptq"}),
        ("--exclude down_proj --exclude layers.0", {"exclude": ("down_proj", "layers.0")}),
    ],
)
def test_flags(flags, expected):
    _, bound = parse(["plan", "source", *flags.split()])
    assert bound.kwargs["options"].model_dump(exclude_unset=True) == expected
