"""Logits against transformers, or against the separate references for the families it lacks."""

import re

import numpy as np
import pytest

from shardwright.runtime import load
from tests.families.checks import (
    EXACT,
    TOLERANCE,
    assert_converts_like,
    assert_parity,
    edited,
    label,
)
from tests.support.families import FAMILIES, LONGROPE_THRESHOLD, VARIANTS, tiny_source, write_source
from tests.support.local import convert_locally
from tests.support.reference import reference_logits

WITH_EXPERTS = ("grok1", "dbrx", "mixtral", "qwen3-moe")
EXPERT_SPLITS = [{"tp": 2, "moe_ep": 2}, {"tp": 4, "moe_tp": 2, "pp": 2}, {"tp": 4, "moe_ep": 4}]
EVERY_SPLIT = [{"tp": tp, "pp": pp} for tp in (1, 2, 4, 8) for pp in (1, 2, 3)]
BY_TOKEN = {"tp": 4, "parallel_embedding": True}
BY_WIDTH = {"tp": 2, "pp": 2, "parallel_embedding": True, "embedding_sharding_dim": 1}


def splits(name):
    if name in ("gpt2", "llama"):
        return [*EVERY_SPLIT, BY_TOKEN, BY_WIDTH]
    if name in FAMILIES:
        return [{}, BY_WIDTH, BY_TOKEN, *(EXPERT_SPLITS if name in WITH_EXPERTS else [])]
    return [{"tp": 2, "pp": 2}]


@pytest.mark.parametrize(
    ("name", "split"), [(name, split) for name in VARIANTS for split in splits(name)], ids=label
)
def test_float32_logits_match_the_reference(name, split, tmp_path):
    source = tiny_source(name)
    assert_converts_like(source, source.folder, tmp_path, **split)


def snap_to_four_bits(tensors):
    """Whole steps from -8 to 7, with -8 in every shard's every row: int8 and int4 lose nothing."""
    for name, weight in tensors.items():
        if weight.ndim > 1 and re.search(r"\.(layers|h|blocks)\.", name):
            step = np.float32(2 ** np.round(np.log2(weight.std() / 6)))
            tensors[name] = np.clip(np.round(12 * weight / weight.std()), -8, 7) * step


@pytest.mark.parametrize(
    ("name", "split"),
    [(name, {"tp": 2, "quant": "int8"}) for name in FAMILIES if name not in ("grok1", "ft-gpt")]
    + [(name, {"tp": 2, "pp": 2, "quant": "int4"}) for name in ("phi3", "phi3-small", "mbart")]
    + [
        (name, split | {"quant": quant})
        for name, quants in (("dbrx", "884"), ("mixtral", "488"), ("qwen3-moe", "848"))
        for split, quant in zip(EXPERT_SPLITS, (f"int{bits}" for bits in quants), strict=True)
    ],
    ids=label,
)
def test_quantising_weights_that_fit_changes_no_logit(name, split, tmp_path):
    """A sum taken twice, or a scale on the wrong rank, cannot hide in quantisation error here."""
    folder, inputs = (
        edited(name, tmp_path / "in", tensors=snap_to_four_bits),
        tiny_source(name).inputs(),
    )
    artifact = convert_locally(folder, tmp_path / "out", **EXACT | split)
    # Not 0, because the factor that is folded into Qwen3's rows rounds in float32.
    assert artifact.manifest.checkpoint.quantization_error.overall < 1e-7
    assert_parity(artifact, inputs, reference_logits(folder, **inputs))


@pytest.mark.parametrize("name", WITH_EXPERTS)
@pytest.mark.parametrize("moe_ep", [1, 2])
def test_int8_experts_on_two_ranks_stay_close_to_the_source(name, moe_ep, tmp_path):
    source = tiny_source(name)
    inputs = source.inputs()
    artifact = convert_locally(
        source.folder, tmp_path, tp=2, moe_ep=moe_ep, quant="int8", dtype="float16"
    )
    found, expected = load(artifact).logits(**inputs), source.logits(**inputs)
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    # The median, because a token near a tie between two experts may take the other one.
    assert np.median(errors) < 0.04


@pytest.mark.parametrize("name", ["phi3-longrope", "phi4-mini", "phi3-small-longrope"])
def test_longrope_on_both_sides_of_its_threshold(name, tmp_path):
    source = tiny_source(name)
    model = load(convert_locally(source.folder, tmp_path, tp=2, **EXACT))
    ids, sequences, fed = source.inputs(length=100)["input_ids"], model.start(), 0
    for length in (LONGROPE_THRESHOLD - 1, LONGROPE_THRESHOLD, LONGROPE_THRESHOLD + 1, 99, 100):
        expected = source.logits(ids[:, :length])
        whole, decoded = model.logits(ids[:, :length]), sequences.feed(ids[:, fed:length])
        np.testing.assert_allclose(whole, expected, rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose(decoded, expected[:, fed:], rtol=0, atol=TOLERANCE)
        fed = length


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "beta_fast": 4.0}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"scale_attn_weights": False, "n_head": 32, "activation_function": "gelu"}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rms_norm_eps": 0.1, "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3-moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 4}),
        ("starcoder2", {"use_bias": False, "tie_word_embeddings": False}),
        ("dbrx", {"norm_order": 2.0}),
        ("phi3-small", {"mup_use_scaling": False, "rope_position_scale": 0.5}),
        ("phi3-small", {"blocksparse_homo_head_pattern": True, "gegelu_limit": None}),
        ("phi3-small", {"dense_attention_every_n_layers": None, "mup_attn_multiplier": 7.0}),
        ("ft-gpt", {"storage_dtype": "float16", "multi_query_mode": True}),
        ("ft-alibi-post-norm", {"n_head": 6, "n_embd": 192}),
        ("nougat", {"activation_function": "gelu_new"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_settings_that_change_the_arithmetic_are_honoured(name, changes, tmp_path):
    source = write_source(name, tmp_path / "in", **changes)
    assert_converts_like(source, source.folder, tmp_path / "out", tp=2)
