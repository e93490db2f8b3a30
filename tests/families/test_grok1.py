"""Grok-1 against the logits of xAI's own code, and its eight blocks of scales."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from shardwright import InputError
from shardwright.kernels import reference
from shardwright.runtime import load
from tests.families.checks import EXACT, assert_converts_like, assert_parity, config_of, label
from tests.formats.stored import rank_tensors
from tests.support import handwritten
from tests.support.checkpoints import write_grok1
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint

FOR_EIGHT_RANKS = {"hidden_size": 512, "head_dim": 64, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("fixture", "options", "tolerance"),
    [
        ("grok1-tiny", EXACT, 1e-4),
        ("grok1-tiny", EXACT | {"tp": 2, "pp": 2}, 1e-4),
        ("grok1-tiny", EXACT | {"tp": 4, "moe_ep": 2}, 1e-4),
        ("grok1-tiny", {"tp": 2, "moe_ep": 2}, 0.3),
        ("grok1-deep", EXACT, 1e-4),
        ("grok1-deep", EXACT | {"tp": 2, "moe_ep": 2, "pp": 5}, 1e-4),
        ("grok1-deep", {"tp": 2, "pp": 3}, 0.3),
    ],
    ids=label,
)
def test_logits_match_those_of_xai(fixture, options, tolerance, golden, tmp_path):
    folder = golden / fixture
    expected = load_file(folder / "expected.safetensors")
    artifact = convert_locally(folder, tmp_path, config=folder / "dims.json", **options)
    inputs = {"input_ids": expected["input_ids"]}
    assert_parity(artifact, inputs, expected["logits_fp32"], tolerance)


def test_by_default_it_stays_int8_with_bfloat16_scales():
    config = config_of(plan_of_checkpoint(tiny_source("grok1").folder))
    assert (config["dtype"], config["quantization"]["quant_algo"]) == ("bfloat16", "W8A16")


def test_each_multiplier_is_applied_once(tmp_path):
    multipliers = {"embedding_multiplier_scale": 3.0, "output_multiplier_scale": 2.5}
    source = write_source("grok1", tmp_path / "in", attn_output_multiplier=0.4, **multipliers)
    assert_converts_like(source, source.folder, tmp_path / "out", tp=2)


def test_no_query_sees_the_pad_token(tmp_path):
    source = tiny_source("grok1")
    inputs = source.inputs()
    inputs["input_ids"][:, [2, 10]] = 0
    assert_parity(
        convert_locally(source.folder, tmp_path, **EXACT), inputs, source.logits(**inputs)
    )


@pytest.fixture(scope="module")
def eight_ways(tmp_path_factory):
    return write_source("grok1", tmp_path_factory.mktemp("grok1"), **FOR_EIGHT_RANKS)


def test_at_tp_8_each_rank_keeps_the_integers_and_scales_of_its_block(eight_ways, tmp_path):
    artifact = convert_locally(eight_ways.folder, tmp_path, tp=8, dtype="float32")
    assert artifact.manifest.checkpoint.quantization_error.overall == 0
    arrays = handwritten.grok1_arrays(handwritten.GROK1 | FOR_EIGHT_RANKS)
    down = "transformer/decoder_layer_0/moe/linear_1"
    for rank in range(8):
        stored = rank_tensors(artifact, rank)
        values = reference.unpack(stored["transformer.layers.0.mlp.proj.weight"], "w8a16", "sm80")
        np.testing.assert_array_equal(values, np.split(arrays[down], 8, axis=1)[rank])
        scales = stored["transformer.layers.0.mlp.proj.per_channel_scale"]
        np.testing.assert_array_equal(scales, arrays[f"{down}.scales"][:, rank].astype(np.float32))
    inputs = eight_ways.inputs()
    assert_parity(artifact, inputs, eight_ways.logits(**inputs))


@pytest.mark.parametrize(
    "split", [{"tp": 1}, {"tp": 2}, {"tp": 4}, {"tp": 8, "moe_ep": 4}], ids=label
)
def test_blocks_that_share_a_rank_are_requantised_and_reported(eight_ways, split, tmp_path):
    artifact = convert_locally(eight_ways.folder, tmp_path, dtype="float32", **split)
    errors = artifact.manifest.checkpoint.quantization_error.by_tensor
    lossy = {path.removeprefix("decoder.layers.0.") for path, error in errors.items() if error}
    assert lossy == ({"mlp.proj"} if split["tp"] == 8 else {"mlp.proj", "attention.dense"})
    assert max(errors.values()) < 0.01
    inputs = eight_ways.inputs()
    differences = abs(load(artifact).logits(**inputs) - eight_ways.logits(**inputs))
    assert np.median(differences.max(axis=-1)) < 0.02


def test_without_settings_the_dimensions_are_the_releases(tmp_path):
    config = config_of(plan_of_checkpoint(write_grok1(tmp_path, {}), tp=8))
    sizes = "num_hidden_layers", "hidden_size", "num_key_value_heads", "head_size", "moe_top_k"
    assert [config[key] for key in sizes] == [64, 6144, 8, 128, 2]
    assert config["attn_output_multiplier"] == pytest.approx(0.08838834764831845)
    assert config["max_attn_value"] == 30


def test_a_release_that_lacks_its_last_twelve_files_is_not_a_shorter_model(tmp_path):
    folder = write_grok1(tmp_path / "in", handwritten.GROK1 | {"num_hidden_layers": 63})
    settings = {k: v for k, v in handwritten.GROK1.items() if k != "num_hidden_layers"}
    (tmp_path / "dims.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"lacks the tensor .*decoder_layer_63"):
        plan_of_checkpoint(folder, config=tmp_path / "dims.json")


def test_other_dimensions_need_a_config_file(golden):
    with pytest.raises(InputError, match=r"\[512, 256\].*\[131072, 6144\]. --config"):
        plan_of_checkpoint(golden / "grok1-tiny")
