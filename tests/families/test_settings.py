"""Overrides, rope sections, the longest sequence, tied tables and the tokens of generation."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from shardwright import InputError, load
from shardwright.engines.spec import _limits
from shardwright.options import Options, checked
from shardwright.sources.settings import merged
from tests.families.checks import EXACT, assert_parity, config_of, edited
from tests.families.mutations import changed, inputs_for, small_source, transformers_logits
from tests.support.families import longrope, tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
THETA = {"rope_theta": 5e5}
PLAIN = {"rope_type": "default"} | THETA
BY_LAYER = {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}}


def overridden(folder, tmp_path, overrides, **options):
    (tmp_path / "overrides.json").write_text(json.dumps(overrides))
    builder = "none" if options.get("format") == "hf" else "rtx"
    return plan_of_checkpoint(
        folder, config=tmp_path / "overrides.json", builder=builder, **options
    )


def update(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.mark.parametrize(
    ("stated", "overrides", "meant"),
    [
        ({"rope_parameters": PLAIN}, {"rope_scaling": OLD_YARN}, YARN | THETA),
        (THETA | {"rope_scaling": None}, {"rope_parameters": YARN}, YARN | THETA),
        (THETA, {"rope_parameters": YARN}, YARN | THETA),
        ({"rope_parameters": YARN | THETA, "rope_scaling": {}}, {}, YARN | THETA),
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, THETA, YARN | THETA),
        ({"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": YARN}, {}, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, THETA, YARN | THETA),
        ({"rope_theta": 9.0, "rope_scaling": YARN}, {"rope_parameters": THETA}, YARN | THETA),
        ({"rope_scaling": YARN | {"rope_type": "linear"}}, {"rope_scaling": OLD_YARN}, YARN),
        ({"rope_parameters": YARN | THETA}, {"rope_scaling": None}, PLAIN),
    ],
)
def test_one_rope_section_results(stated, overrides, meant):
    nested = merged({"text_config": stated}, {"text_config": overrides})["text_config"]
    config = merged(stated, overrides)
    assert nested == config
    assert not {"rope_scaling", "rope_parameters"} <= config.keys()
    meant = {"rope_theta": 1e4} | meant
    old = config.get("rope_scaling", {})
    in_4 = {"rope_type": old.get("type", "default")} | old
    in_4["rope_theta"] = config.get("rope_theta", 1e4)
    in_5 = transformers.LlamaConfig(**config).rope_parameters
    for read in (in_4, in_5):
        assert {key: value for key, value in read.items() if key != "type"} == meant


@pytest.mark.parametrize(
    "stated",
    [{"rope_parameters": YARN | THETA}, THETA | {"rope_scaling": OLD_YARN}, BY_LAYER, {}],
)
def test_settings_that_leave_no_doubt_stay_as_they_are(stated):
    assert merged(stated, {"use_cache": True}) == stated | {"use_cache": True}


@pytest.mark.parametrize(
    ("stated", "overrides", "message"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, {}, '{"rope_theta": 500000.0}'),
        ({"rope_parameters": PLAIN, "rope_theta": 9}, {}, "rope_theta is 9.*says 500000"),
        ({}, {"rope_parameters": PLAIN, "rope_theta": 9}, "in --config, rope_theta is 9"),
        (BY_LAYER, {"rope_scaling": YARN}, "for each kind of layer"),
    ],
)
def test_rope_that_readers_would_take_differently_is_refused(stated, overrides, message):
    with pytest.raises(InputError, match=message):
        merged(stated, overrides)


def test_yarn_added_to_a_hugging_face_folder_keeps_its_theta(tmp_path):
    source = write_source("qwen2", tmp_path / "in", rope_parameters=dict(PLAIN))
    meant = write_source("qwen2", tmp_path / "meant", rope_parameters=YARN | THETA)
    output = overridden(source.folder, tmp_path, {"rope_scaling": OLD_YARN}, format="hf", **EXACT)
    (source.folder / "config.json").write_text(json.dumps(config_of(output)))
    inputs = inputs_for("qwen2")
    np.testing.assert_allclose(transformers_logits(source), meant.logits(**inputs), 0, 1e-4)


def test_dbrx_is_given_its_theta_where_transformers_5_looks():
    published = {"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}
    for overrides, theta in (
        ({}, 5e5),
        ({"rope_theta": 9.0}, 9),
        ({"attn_config": {"rope_theta": 9.0}}, 9),
    ):
        config = transformers.AutoConfig.for_model(**merged(published, overrides))
        assert config.rope_parameters["rope_theta"] == config.attn_config.rope_theta == theta


@pytest.mark.parametrize(
    ("overrides", "output", "message"),
    [
        ({"rope_thetha": 5e5}, "hf", "'rope_thetha'.*Did you mean rope_theta"),
        ({"rope_scaling": YARN | {"beta_fats": 8}}, "hf", "Did you mean beta_fast"),
        ({"max_position_embedding": 512}, "hf", "Did you mean max_position_embeddings"),
        ({"rope_scaling": {"factor": 4.0}}, "hf", "factor without a rope_type"),
        (YARN, "hf", "belongs inside rope_scaling"),
        ({"quantization_config": {"bits": 4}}, "hf", "not quantised; --quant"),
        ({"hf_token": "hush"}, "hf", "'hf_token' to what looks like a secret"),
        ({"_name_or_path": "s3://key:hush@bucket"}, "trtllm", "looks like a secret"),
        ({"rope_base": 5e5}, "trtllm", "'rope_base', which this model makes no use of"),
        ({"sliding_window": 5}, "trtllm", "Did you mean use_sliding_window"),
    ],
)
def test_an_override_without_effect_or_with_a_secret_is_refused(
    overrides, output, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        overridden(tiny_source("qwen2").folder, tmp_path, overrides, format=output)


def test_what_only_a_server_reads_can_be_overridden(tmp_path):
    folder, known = tiny_source("llama").folder, {"use_cache": False, "temperature": 0.6}
    assert overridden(folder, tmp_path, known).config_overrides == known
    assert config_of(overridden(folder, tmp_path, {"head_dtype": "x"}, format="hf"))["head_dtype"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "dbrx", "nougat", "phi3-small"])
def test_a_whole_config_can_be_given(name, tmp_path):
    folder = edited(name, tmp_path / "in")
    settings = json.loads((folder / "config.json").read_text()) | {"trainer_note": 1}
    (folder / "config.json").unlink()
    assert overridden(folder, tmp_path, settings).blocks.decoder.vocab_size == 331


@pytest.mark.parametrize(
    ("name", "stated", "rope", "limit"),
    [
        ("qwen2", 128, YARN, 512),
        ("qwen2", 512, YARN, 512),
        ("qwen2", 128, {"rope_type": "yarn", "factor": 4.0}, 512),
        ("llama", 128, {"rope_type": "linear", "factor": 2.5}, 320),
        ("llama3", 128, {"factor": 32.0}, 128),
        ("phi3-longrope", 128, {}, 128),
        ("phi3-longrope", 32, longrope(16) | {"factor": 4.0}, 128),
    ],
)
def test_stretched_rope_gives_more_positions(name, stated, rope, limit, tmp_path):
    overrides = {"max_position_embeddings": stated, "rope_parameters": rope}
    model = overridden(tiny_source(name).folder, tmp_path, overrides).blocks
    assert _limits(checked(Options, {"max_seq_len": limit}), model).max_seq_len == limit
    with pytest.raises(InputError, match=f"give at most {limit}"):
        _limits(checked(Options, {"max_seq_len": limit + 1}), model)


def test_a_window_beyond_the_stated_length_holds_in_the_stretched_one(tmp_path):
    source = small_source("mistral", tmp_path / "in")
    rope = YARN | {"original_max_position_embeddings": 16}
    changes = {"max_position_embeddings": 16, "sliding_window": 20, "rope_scaling": rope}
    update(source.folder / "config.json", lambda config: config | changes)
    artifact = convert_locally(source.folder, tmp_path / "out", builder="rtx", **EXACT)
    assert_parity(artifact, inputs_for("mistral"), transformers_logits(source))


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("qwen2", "lm_head"),
        ("gpt2", "lm_head"),
        ("bart", "lm_head"),
        ("bart", "model.decoder.embed_tokens"),
        ("mbart", "model.encoder.embed_tokens"),
    ],
)
def test_a_stored_table_wins_over_the_setting_that_ties_it(name, added, tmp_path):
    source = small_source(name, tmp_path / "in")
    file, table = (
        source.folder / "model.safetensors",
        np.random.default_rng(0).normal(0, 0.2, (331, 32)),
    )
    save_file(load_file(file) | {f"{added}.weight": table.astype("f4")}, file, {"format": "pt"})
    artifact = convert_locally(source.folder, tmp_path / "out", builder="rtx", **EXACT)
    assert_parity(artifact, inputs_for(name), transformers_logits(source))


@pytest.mark.parametrize(
    "generation",
    [None, {"decoder_start_token_id": 2}, {"bos_token_id": 9, "forced_eos_token_id": [8, 7]}],
    ids=["none", "bare", "other-start"],
)
def test_tokens_are_generated_as_transformers_does(generation, tmp_path):
    source = small_source("bart", tmp_path / "in")
    left = [(("forced_bos_token_id",), 5), (("forced_eos_token_id",), 6)]
    update(source.folder / "config.json", lambda config: changed(config, left))
    (file := source.folder / "generation_config.json").unlink()
    if generation:
        file.write_text(json.dumps(generation))
    ids = inputs_for("bart")["encoder_input_ids"]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source.folder)
    expected = model.generate(torch.tensor(ids), max_new_tokens=5)[:, 1:].tolist()
    artifact = convert_locally(source.folder, tmp_path / "out", builder="rtx", **EXACT)
    assert load(artifact).generate(ids.tolist(), max_new_tokens=5) == expected


def test_an_overridden_end_token_reaches_the_generation_config(tmp_path):
    output = overridden(
        tiny_source("llama").folder, tmp_path, {"eos_token_id": [2, 7]}, format="hf"
    )
    assert output.model.tokens.eos == (2, 7)
    assert json.loads(output.output.documents["generation_config.json"])["eos_token_id"] == [2, 7]
