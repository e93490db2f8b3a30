"""Each scheme's logits, verification and engines, with tensor, pipeline and expert splits."""

import numpy as np
import pytest

import shardwright
from shardwright import InputError
from shardwright.runtime import load
from tests.engines.test_rtx import build_all
from tests.quantization.packed_sources import write_packed
from tests.quantization.support import SCHEMES, options_of, relative_error
from tests.support.families import FAMILIES, tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.verification.support import rewriting, verification_of

NOISE = {
    "fp8": 0.1,
    "fp8-per-token": 0.1,
    "smoothquant": 0.03,
    "smoothquant-static": 0.05,
    "int4-awq": 0.25,
    "int4-rtn": 0.25,
    "kv-int8": 0.03,
    "kv-fp8": 0.05,
}
"""Of a random GPT-2's logits. An unrelated model is at 1.4."""
DECODERS = [name for name in FAMILIES if name not in ("bart", "mbart", "nougat")]


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    """Shared, so that each source is calibrated once."""
    return tmp_path_factory.mktemp("dest")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_and_decoding(dest, calibration, scheme):
    source = tiny_source("gpt2")
    artifact = convert_locally(source.folder, dest, tp=2, pp=2, **options_of(scheme, calibration))
    ids, model = source.inputs()["input_ids"], load(artifact)
    logits = model.logits(ids)
    assert NOISE[scheme] / 5 < relative_error(logits, source.logits(ids)) < NOISE[scheme]
    sequences = model.start()
    stepwise = np.concatenate([sequences.feed(ids[:, :-2]), sequences.feed(ids[:, -2:])], 1)
    assert relative_error(stepwise, logits) < NOISE[scheme] / 2


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("mixtral", scheme) for scheme in ("fp8", "smoothquant-static", "int4-awq")]
    + [("llama-biases", "smoothquant"), ("gpt2", "smoothquant-static"), ("qwen3", "kv-int8")]
    + [pytest.param(n, s, marks=pytest.mark.slow) for n in DECODERS for s in SCHEMES],
)
def test_verification_passes(dest, calibration, name, scheme):
    source = tiny_source(name)
    split = {"tp": 2, "pp": 2, "moe_ep": 2 if source.has_experts else None}
    artifact = convert_locally(source.folder, dest, **split, **options_of(scheme, calibration))
    verification = verification_of(artifact)
    assert verification.passed, verification


@pytest.mark.parametrize("scheme", ["fp8", "smoothquant-static", "int4-awq"])
def test_a_split_changes_no_stored_value(dest, calibration, scheme):
    """The width of 192 is padded for AWQ at moe_tp 2."""
    source, options = (
        tiny_source("mixtral"),
        {"dtype": "float32", **options_of(scheme, calibration)},
    )
    whole, *splits = (
        load(convert_locally(source.folder, dest, **options, **split)).logits(**source.inputs())
        for split in ({}, {"tp": 2}, {"tp": 2, "moe_ep": 2, "pp": 3})
    )
    for logits in splits:
        by_token = np.linalg.norm(logits - whole, axis=-1) / np.linalg.norm(whole, axis=-1)
        assert np.median(by_token) < 1e-4


@pytest.mark.parametrize(
    ("scheme", "tensor", "culprit"),
    [
        ("smoothquant", "input_layernorm.weight", "attention.qkv.weight"),
        ("smoothquant", "mlp.proj.smoother", "mlp.proj.weight"),
        ("int4-awq", "mlp.gate.prequant_scaling_factor", "mlp.gate.weight"),
    ],
)
def test_verification_sees_a_rescaling_that_is_not_undone(
    tmp_path, calibration, scheme, tensor, culprit
):
    source = tiny_source("llama").folder
    artifact = convert_locally(source, tmp_path, **options_of(scheme, calibration))
    with rewriting(artifact, 0) as tensors:
        tensors[f"transformer.layers.1.{tensor}"][..., :32] *= 3
    verification = verification_of(artifact)
    worst = verification.pieces[2].worst_quantized
    assert not verification.passed
    assert culprit in worst.tensor
    assert worst.error > verification.tolerances.quantized_error


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("llama", s) for s in ("fp8", "smoothquant", "int4-awq", "int4-gptq")]
    + [
        pytest.param(name, scheme, marks=pytest.mark.slow)
        for name, scheme in [("llama", "fp8-per-token"), ("llama", "smoothquant-static")]
        + [("mixtral", s) for s in ("fp8", "smoothquant", "int4-awq", "int4-gptq")]
    ],
)
def test_weights_stay_quantised_in_the_engine(tmp_path, calibration, name, scheme):
    """Kernels add about 3.5 MB, and weights of twice the bits would double the size."""
    width = 24576 if name == "llama" else 12288
    source = write_source(name, tmp_path / "floats", num_hidden_layers=1, intermediate_size=width)
    if scheme == "int4-gptq":
        source, options = write_packed(source, tmp_path / "packed", "gptq"), {}
    else:
        options = options_of(scheme, calibration)
        options |= {"calibration_tokens": 128} if "calibration" in options else {}
    artifact, engines = build_all(source.folder, tmp_path, **options)
    stored = max(file.size for file in artifact.manifest.checkpoint.files)
    assert stored < (engines / "rank0.engine").stat().st_size < 1.5 * stored


def test_split_experts_and_a_rounded_cache_build(tmp_path, calibration):
    source = write_source("mixtral", tmp_path / "source", num_hidden_layers=1)
    options = {"quant": "fp8", "kv_cache": "fp8", "dtype": "bfloat16", "calibration": calibration}
    artifact, engines = build_all(source.folder, tmp_path, tp=2, moe_ep=2, **options)
    assert len(list(engines.glob("*.engine"))) == 2
    assert any("hold it in bfloat16" in caveat for caveat in artifact.manifest.caveats)


@pytest.mark.parametrize("quant", ["int4-awq", "smoothquant"])
def test_plan_says_what_tensorrt_llm_cannot_take(calibration, quant):
    source, options = tiny_source("mixtral").folder, {"quant": quant, "calibration": calibration}
    assert any("reject" in line for line in shardwright.plan(source, **options).caveats)
    with pytest.raises(InputError, match=r"TensorRT-LLM cannot run .* experts"):
        plan_of_checkpoint(source, builder="trtllm", **options)
