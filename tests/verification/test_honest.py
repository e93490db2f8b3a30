"""Verification must pass on what Shardwright converts, and say what it covered."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from shardwright import kernels
from shardwright.runtime import load
from shardwright.verification.measures import LEAST_PEAK, kl_divergences, row_errors, stored_error
from shardwright.verification.prompts import make_prompts
from shardwright.verification.tolerances import ALLOWANCES
from tests.support.families import FAMILIES, tiny_source, write_source
from tests.support.local import convert_locally
from tests.verification.support import verification_of

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = (
    {"dtype": "float16", "quant": "int8", "tp": 2, "pp": 2},
    {"dtype": "bfloat16", "quant": "int4", "tp": 2},
    {"dtype": "float32", "quant": "none", "tp": 4, "parallel_embedding": True},
)
OWN_REFERENCES = ("phi3-small-longrope", "ft-rotary-gated", "ft-alibi-post-norm", "santacoder")


@pytest.mark.parametrize(("number", "name"), list(enumerate((*FAMILIES, *OWN_REFERENCES))))
def test_every_family_passes(number, name, tmp_path):
    artifact = convert_locally(tiny_source(name).folder, tmp_path, **RECIPES[number % len(RECIPES)])
    verification = verification_of(artifact)
    assert verification.passed
    assert not verification.engines_run
    stacks = artifact.manifest.blocks.stacks
    assert len(verification.pieces) == sum(len(stack.layers) + 2 for stack in stacks)
    assert max(piece.graph_error for piece in verification.pieces) < 1e-5


def test_the_figures_are_those_of_the_whole_models(tmp_path):
    source = tiny_source("qwen2")
    artifact = convert_locally(source.folder, tmp_path, quant="int4", tp=2)
    [ids] = make_prompts(artifact, {}).batches
    ours, theirs = (
        torch.from_numpy(model.logits(ids)).log_softmax(-1) for model in (load(artifact), source)
    )
    kl = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="sum") / ids.size
    verification = verification_of(artifact)
    assert verification.kl_divergence == pytest.approx(kl.item(), rel=1e-3)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    assert verification.top1_agreement == pytest.approx(agreement, abs=0.011)


def test_prompts_cross_the_window_that_fits(tmp_path):
    settings = {"sliding_window": 300, "max_position_embeddings": 4096, "num_hidden_layers": 1}
    folder = write_source("phi3", tmp_path / "source", **settings).folder
    crossed = verification_of(convert_locally(folder, tmp_path / "long"))
    assert crossed.passed
    assert (crossed.prompt_lengths, crossed.crossed) == ((128, 128, 332), ("window of 300",))
    short = make_prompts(convert_locally(folder, tmp_path / "short", max_seq_len=300), {})
    assert (len(short.batches), short.crossed, short.not_crossed) == (1, (), ("window of 300",))


def test_overrides_come_from_the_manifest(golden, tmp_path):
    dims = tmp_path / "dims.json"
    dims.write_text((golden / "grok1-tiny" / "dims.json").read_text())
    artifact = convert_locally(golden / "grok1-tiny", tmp_path / "out", config=dims, tp=2, moe_ep=2)
    assert artifact.manifest.config_overrides == json.loads(dims.read_text())
    dims.unlink()
    assert verification_of(artifact).passed


def test_a_hugging_face_folder_passes(tmp_path):
    folder = tiny_source("llama").folder
    assert verification_of(convert_locally(folder, tmp_path, format="hf", builder="none")).passed


def test_arrays_do_not_grow_with_depth(tmp_path):
    peaks = []
    for depth in (2, 8):
        settings = {"n_layer": depth, "n_inner": 2048, "n_positions": 16}
        folder = write_source("gpt2", tmp_path / f"source{depth}", **settings).folder
        artifact = convert_locally(folder, tmp_path / f"out{depth}")
        tracemalloc.start()
        verification_of(artifact)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    layer_bytes = 2 * 2048 * 256 * 4
    assert layer_bytes < peaks[1] < peaks[0] + layer_bytes


@given(st.integers(0, 2**32), st.integers(-20, 6), st.sampled_from(["float16", "bfloat16"]))
def test_rounding_stays_within_the_stored_limit_for_any_weights(seed, exponent, dtype):
    random = np.random.default_rng(seed)
    rows = (random.standard_cauchy((8, 64)).clip(-500, 500) * 2.0**exponent).astype(np.float32)
    least = LEAST_PEAK if dtype == "float16" else 0
    values, scales = kernels.quantize(rows.astype(dtype).T, 8)
    error = stored_error(*row_errors(values.T * scales[:, None].astype(np.float32), rows), least)
    assert error <= ALLOWANCES[dtype].stored + ALLOWANCES["int8"].stored


def test_a_token_that_only_the_artifact_bans_is_a_divergence():
    expected = np.float32([[0, 1, np.finfo(np.float32).min]])
    assert kl_divergences(expected, expected) == 0
    assert kl_divergences(expected[:, ::-1], expected) > 1e6


@pytest.mark.parametrize(
    ("repository", "quant", "most_kl", "least_agreement"),
    [
        pytest.param(GPT2, "none", 1e-4, 0.98, marks=pytest.mark.slow),
        pytest.param(GPT2, "int8", 3e-3, 0.95, marks=pytest.mark.slow),
        pytest.param(SMOLLM2, "none", 1e-6, 0.99, marks=pytest.mark.slow),
        (SMOLLM2, "int8", 1e-2, 0.95),
    ],
)
def test_real_models(repository, quant, most_kl, least_agreement, tmp_path):
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download(repository, allow_patterns=files)
    verification = verification_of(convert_locally(folder, tmp_path, dtype="float16", quant=quant))
    assert (verification.passed, verification.prompts) == (True, "text")
    assert verification.kl_divergence < most_kl
    assert verification.top1_agreement > least_agreement
