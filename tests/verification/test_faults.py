"""Verification must fail, at the right layer, on each fault that a converter can make."""

from dataclasses import replace

import numpy as np
import pytest

from shardwright import kernels
from shardwright.graph import linear
from shardwright.jobs.steps.verifying import describe_failure
from shardwright.models.families import FAMILIES
from shardwright.verification import tolerances
from tests.support.families import tiny_source
from tests.support.local import convert_locally
from tests.verification.support import rank_path, rewriting, verification_of

LAYER = "transformer.layers.1"
MODES = {"int8": "w8a16", "int4": "w4a16"}
every_scheme = pytest.mark.parametrize("quant", ["none", "int8", "int4"])
quantised = pytest.mark.parametrize("quant", MODES)


def failure_of(artifact):
    verification = verification_of(artifact)
    assert not verification.passed
    return describe_failure(verification)


def converted(dest, name="gpt2", **options):
    return convert_locally(tiny_source(name).folder, dest, **options)


@every_scheme
def test_two_ranks_swapped(quant, tmp_path):
    artifact = converted(tmp_path, tp=2, pp=2, quant=quant)
    first, second = rank_path(artifact, 2), rank_path(artifact, 3)
    content = first.read_bytes()
    second.replace(first)
    second.write_bytes(content)
    assert failure_of(artifact).startswith("decoder layer 2 is the first")


@quantised
def test_a_layout_flipped(quant, tmp_path):
    artifact = converted(tmp_path, tp=2, quant=quant)
    with rewriting(artifact, 1) as tensors:
        values = kernels.unpack(tensors[f"{LAYER}.mlp.fc.weight"], MODES[quant], "sm80")
        tensors[f"{LAYER}.mlp.fc.weight"] = kernels.pack(values, MODES[quant], "sm90")
    assert "layer 1 is the first" in (failure := failure_of(artifact))
    assert "mlp.fc.weight (rank 1)" in failure


@every_scheme
def test_a_square_weight_transposed(quant, tmp_path):
    name = f"{LAYER}.attention.dense"
    artifact = converted(tmp_path, quant=quant)
    inputs_first = tiny_source("gpt2").model.transformer.h[1].attn.c_proj.weight.detach().numpy()
    with rewriting(artifact, 0) as tensors:
        if quant == "none":
            tensors[f"{name}.weight"] = inputs_first.astype(np.float16)
        else:
            wrong = kernels.quantize(inputs_first.T.astype(np.float16), int(quant[-1]), "sm80")
            tensors[f"{name}.weight"], tensors[f"{name}.per_channel_scale"] = wrong
    assert "layer 1 is the first" in (failure := failure_of(artifact))
    assert "attention.dense.weight" in failure


@every_scheme
def test_a_bias_dropped(quant, tmp_path):
    artifact = converted(tmp_path, tp=2, quant=quant)
    with rewriting(artifact, 1) as tensors:
        tensors[f"{LAYER}.mlp.fc.bias"][:] = 0
    assert "layer 1 is the first" in (failure := failure_of(artifact))
    assert "mlp.fc.bias (rank 1)" in failure


def test_two_experts_swapped(tmp_path):
    artifact = converted(tmp_path, "mixtral", tp=2, moe_ep=2, quant="int4")
    with rewriting(artifact, 1) as tensors:
        for name in (f"{LAYER}.mlp.proj.weight", f"{LAYER}.mlp.proj.per_channel_scale"):
            tensors[name] = tensors[name][::-1].copy()
    assert "layers.1.mlp.proj.weight (rank 1, its expert" in failure_of(artifact)


def test_nan_is_no_agreement(tmp_path):
    artifact = converted(tmp_path)
    with rewriting(artifact, 0) as tensors:
        tensors["transformer.ln_f.weight"][5] = np.nan
    assert failure_of(artifact).startswith("decoder ending is the first")


@pytest.mark.parametrize(
    ("name", "family", "lost"),
    [
        ("mistral", "mistral", lambda attention: replace(attention, window=None)),
        ("grok1", "grok1", lambda attention: replace(attention, score_cap=None)),
        (
            "phi3-longrope",
            "phi3",
            lambda a: replace(
                a,
                rotary=replace(
                    a.rotary,
                    scaling=replace(a.rotary.scaling, long_factors=a.rotary.scaling.short_factors),
                ),
            ),
        ),
    ],
    ids=["window", "cap", "long factors"],
)
def test_a_family_that_misreads_a_setting_shows_through_int4(
    name, family, lost, tmp_path, monkeypatch
):
    row = FAMILIES[family]

    def misread(config, weights):
        model = row.blocks(config, weights)
        first, second, third = model.decoder.layers
        changed = second.with_blocks(lambda b: lost(b) if b is second.attention else b)
        layers = first, changed, third
        return replace(model, decoder=replace(model.decoder, layers=layers))

    monkeypatch.setitem(FAMILIES, family, replace(row, blocks=misread))
    failure = failure_of(converted(tmp_path, name, quant="int4"))
    assert "layer 1 is the first to diverge from the source: even on the source's own" in failure


def test_a_graph_that_misreads_quantised_weights(tmp_path, monkeypatch):
    multiply = linear._multiply

    def doubled(emit, *arguments):
        is_quantised = emit.weights.recipe.scheme.name != "none"
        return multiply(emit, *arguments) * (2.0 if is_quantised else 1.0)

    monkeypatch.setattr(linear, "_multiply", doubled)
    failure = failure_of(converted(tmp_path, quant="int8"))
    assert "layer 0 is the first to diverge from the source: its output" in failure


def test_errors_that_only_add_up(tmp_path, monkeypatch):
    strict = tolerances.ALLOWANCES["int4"]._replace(kl_divergence=1e-3)
    monkeypatch.setitem(tolerances.ALLOWANCES, "int4", strict)
    failure = failure_of(converted(tmp_path, quant="int4"))
    assert "add up to a KL divergence" in failure
    assert "a --max-kl above 0.5, which replaces that limit" in failure
