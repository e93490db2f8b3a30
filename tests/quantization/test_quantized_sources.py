"""Sources that are quantised already: their values are kept, or their variant is named."""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import load_file, save_file

from shardwright import InputError
from shardwright.kernels import reference
from shardwright.runtime import load
from tests.families.checks import EXACT, assert_converts_like, edited
from tests.quantization.packed_sources import FP8, words, write_fp8, write_packed
from tests.quantization.support import rank_tensors, relative_error
from tests.support.families import tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.support.reference import reference_logits
from tests.verification.support import verification_of

OURS, THEIRS = "transformer.layers.1", "model.layers.1"
DENSE = f"{THEIRS}.self_attn.o_proj"


def logits_with(name, packed, ids):
    """Of transformers' model, with the floats that the packed matrices stand for."""
    model = tiny_source(name).model
    weights = {key: value.half().float() for key, value in model.state_dict().items()}
    for module, known in packed.modules.items():
        floats = known.floats.T if name == "gpt2" else known.floats
        weights[f"{module}.weight"] = torch.tensor(floats, dtype=torch.float32)
    with torch.no_grad():
        output = torch.func.functional_call(model, weights, torch.tensor(ids), tie_weights=False)
    return output.logits.numpy()


@pytest.mark.parametrize(
    ("method", "settings", "gpu", "layout"),
    [
        ("gptq", {}, "L40S", "sm80"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "B200", "plain"),
        ("awq", {"version": "GEMM"}, "H100", "sm90"),
    ],
)
def test_four_bit_values_are_kept_exactly(tmp_path, method, settings, gpu, layout):
    packed = write_packed(tiny_source("llama"), tmp_path / "source", method, **settings)
    artifact = convert_locally(packed.folder, tmp_path / "out", tp=2, gpu=gpu)
    stored = rank_tensors(artifact, 1)
    for name, sources, axis in (
        ("attention.qkv", [f"self_attn.{x}_proj" for x in "qkv"], 0),
        ("attention.dense", ["self_attn.o_proj"], 1),
    ):
        parts = [packed.modules[f"{THEIRS}.{source}"] for source in sources]
        codes = np.concatenate([np.split(part.codes, 2, axis)[1] for part in parts]).T
        scales, zeros = (
            np.concatenate([np.split(getattr(part, field), 2, 1 - axis)[1] for part in parts], 1)
            for field in ("scales", "zeros")
        )
        found = stored[f"{OURS}.{name}.weight"].view(np.int8)
        assert_array_equal(reference.unpack_integers(found, "w4a16", layout), codes - 8)
        assert_array_equal(stored[f"{OURS}.{name}.weights_scaling_factor"], scales, strict=True)
        assert_array_equal(stored[f"{OURS}.{name}.zero"], ((8 - zeros) * scales).astype(np.float16))
    ids = tiny_source("llama").inputs()["input_ids"]
    assert relative_error(load(artifact).logits(ids), logits_with("llama", packed, ids)) < 2e-3


def test_a_bias_that_is_summed_over_ranks_is_on_one(tmp_path):
    packed = write_packed(tiny_source("gpt2"), tmp_path / "source", "gptq", skip=("1.mlp.c_fc",))
    artifact = convert_locally(packed.folder, tmp_path / "out", tp=2, pp=3)
    assert artifact.manifest.checkpoint.recipe.excluded == ("decoder.layers.1.mlp.fc",)
    first, second = (rank_tensors(artifact, rank) for rank in (0, 1))
    for name in ("attention.dense", "mlp.proj"):
        assert first[f"transformer.layers.0.{name}.bias"].all()
        assert not second[f"transformer.layers.0.{name}.bias"].any()
    ids = tiny_source("gpt2").inputs()["input_ids"]
    assert relative_error(load(artifact).logits(ids), logits_with("gpt2", packed, ids)) < 2e-3
    assert verification_of(artifact).passed


def test_experts_are_split_verified_and_laid_out_again(tmp_path):
    packed = write_packed(tiny_source("mixtral"), tmp_path / "source", "awq", skip=("o_proj",))
    options = {"tp": 2, "moe_ep": 2, "quant": "int4-awq"}
    first = convert_locally(packed.folder, tmp_path / "first", **options)
    assert verification_of(first).passed
    direct = convert_locally(packed.folder, tmp_path / "direct", gpu="H100", **options)
    repacked = convert_locally(tmp_path / "first", tmp_path / "repacked", gpu="H100")
    before, expected, found = (rank_tensors(x, 1) for x in (first, direct, repacked))
    name = f"{OURS}.attention.qkv.weight"
    assert before[name].tobytes() != expected[name].tobytes()
    assert {k: v.tobytes() for k, v in found.items()} == {
        k: v.tobytes() for k, v in expected.items()
    }


def test_other_groups_can_only_be_dequantised(tmp_path):
    packed = write_packed(tiny_source("llama"), tmp_path / "source", "awq", 32)
    with pytest.raises(InputError, match=r"groups have 32 inputs.*--quant int8 or none"):
        plan_of_checkpoint(packed.folder)
    artifact = convert_locally(packed.folder, tmp_path / "out", quant="none", dtype="float32", tp=4)
    ids = tiny_source("llama").inputs()["input_ids"]
    assert relative_error(load(artifact).logits(ids), logits_with("llama", packed, ids)) < 1e-4


def test_fp8_is_kept_or_brought_under_the_largest_scale(tmp_path):
    source = write_fp8(tiny_source("llama"), tmp_path / "source")
    tensors = load_file(source.folder / "model.safetensors")
    for layer in range(3):
        for side, scale in (("k", 0.02), ("v", 0.03)):
            tensors[f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale"] = torch.tensor(
                scale
            )
    save_file(tensors, source.folder / "model.safetensors")
    artifact = convert_locally(source.folder, tmp_path / "out", tp=2, kv_cache="fp8")
    stored, dense = rank_tensors(artifact, 1), source.modules[f"{THEIRS}.self_attn.o_proj"]
    assert stored[f"{OURS}.attention.dense.weight"].tobytes() == dense.weight[:, 256:].tobytes()
    assert stored[f"{OURS}.attention.dense.weights_scaling_factor"] == dense.weight_scale
    assert stored[f"{OURS}.attention.kv_cache_scaling_factor"] == np.float32(0.03)
    parts = [source.modules[f"{THEIRS}.self_attn.{x}_proj"] for x in "qkv"]
    largest, input_scale = (
        max(getattr(p, x) for p in parts) for x in ("weight_scale", "input_scale")
    )
    assert stored[f"{OURS}.attention.qkv.weights_scaling_factor"] == largest
    assert stored[f"{OURS}.attention.qkv.activation_scaling_factor"] == input_scale
    exact = [part.weight.astype(np.float32) * part.weight_scale for part in parts]
    codes = [(floats / largest).astype(FP8) for floats in exact]
    expected = np.concatenate([np.split(part, 2)[1] for part in codes])
    assert stored[f"{OURS}.attention.qkv.weight"].tobytes() == expected.tobytes()
    errors = artifact.manifest.checkpoint.quantization_error.by_tensor
    error = relative_error(
        np.concatenate(codes).astype(np.float32) * largest, np.concatenate(exact)
    )
    assert errors["decoder.layers.1.attention.qkv"] == pytest.approx(error, rel=1e-3)
    assert errors["decoder.layers.1.attention.dense"] == 0
    assert verification_of(artifact).passed


def test_fp8_experts_have_a_scale_each_and_one_for_their_inputs(tmp_path):
    source = write_fp8(tiny_source("mixtral"), tmp_path / "source")
    stored = rank_tensors(convert_locally(source.folder, tmp_path / "out", tp=2, moe_ep=2), 1)
    experts = [
        [source.modules[f"{THEIRS}.block_sparse_moe.experts.{n}.{w}"] for w in ("w1", "w3")]
        for n in range(4)
    ]
    scales = [[max(half.weight_scale for half in expert)] for expert in experts[2:]]
    assert_array_equal(stored[f"{OURS}.mlp.fc.weights_scaling_factor"], scales)
    largest = max(half.input_scale for expert in experts for half in expert)
    assert stored[f"{OURS}.mlp.fc.activation_scaling_factor"] == largest


def stating(settings):
    return lambda config: config.update(quantization_config=settings)


def compressed(kind="float", bits=8, inputs=None, **weights):
    group = {"weights": {"type": kind, "num_bits": bits} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        ({"quant_method": "GPTQ", "bits": 8}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (compressed("int", 3), "W3A16"),
        (compressed("int", 4, actorder="group"), "act-order"),
        (compressed("int", inputs={"num_bits": 8}), "W8A8"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, settings, variant):
    def quantize(tensors):
        tensors[f"{DENSE}.weight"] = tensors[f"{DENSE}.weight"].astype(np.int8)

    folder = edited("llama", tmp_path / "in", stating(settings), quantize)
    with pytest.raises(InputError, match=f"quantised with .*{variant}"):
        plan_of_checkpoint(folder)


def test_packed_tensors_without_settings_are_not_guessed_at(tmp_path):
    packed = write_packed(tiny_source("llama"), tmp_path / "source", "gptq")
    with pytest.raises(InputError, match="leave out --dtype"):
        plan_of_checkpoint(packed.folder, dtype="bfloat16")
    shutil.copy(tiny_source("llama").folder / "config.json", packed.folder)
    with pytest.raises(InputError, match=r"is packed, but config\.json does not say how"):
        plan_of_checkpoint(packed.folder)


def with_tensors(folder, **changes):
    """Replaces or, given None, removes tensors of one matrix."""
    tensors = load_file(folder / "model.safetensors")
    for suffix, values in changes.items():
        tensors.pop(f"{DENSE}.{suffix}", None)
        tensors |= {} if values is None else {f"{DENSE}.{suffix}": torch.as_tensor(values)}
    save_file(tensors, folder / "model.safetensors")
    return folder


SHUFFLED = np.random.default_rng(0).permutation(np.arange(512, dtype=np.int32) // 64)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"g_idx": SHUFFLED}, "o_proj.g_idx.*act-order"),
        ({"desc_act": True, "static_groups": True}, {"g_idx": SHUFFLED}, "act-order"),
        ({"desc_act": True}, {"g_idx": None}, "act-order"),
        ({"sym": True}, {}, "qzeros.*sym: true"),
        ({}, {"bias": np.full(256, 0.1, "f2")}, "o_proj.bias' is not zero.*attention_bias"),
        ({}, {"qweight": np.ones((128, 256), "i4")}, r"qweight' has shape \[128, 256\]"),
    ],
    ids=["g_idx", "static", "no-g_idx", "sym", "bias", "8-bit"],
)
def test_gptq_tensors_that_contradict_the_settings(tmp_path, settings, changes, message):
    packed = write_packed(tiny_source("llama"), tmp_path / "in", "gptq", **settings)
    with pytest.raises(InputError, match=message):
        plan_of_checkpoint(with_tensors(packed.folder, **changes))


@pytest.mark.parametrize(
    ("zeros", "settings"),
    [
        ((8, 9), {"sym": True}),
        ((8, 9), {"sym": True, "checkpoint_format": "gptq_v2"}),
        ((0, 16), {"sym": False, "desc_act": True}),
    ],
    ids=["symmetric", "symmetric-v2", "zeros-that-borrow"],
)
def test_gptq_tensors_that_leave_no_doubt(tmp_path, zeros, settings):
    source = tiny_source("llama")
    packed = write_packed(source, tmp_path / "in", "gptq", zero_range=zeros, **settings)
    with_tensors(packed.folder, bias=np.zeros(256, "f2"))
    artifact, ids = convert_locally(packed.folder, tmp_path / "out", **EXACT), source.inputs()
    expected = logits_with("llama", packed, ids["input_ids"])
    assert relative_error(load(artifact).logits(**ids), expected) < 1e-4
    assert relative_error(reference_logits(packed.folder, **ids), expected) < 1e-4


@pytest.mark.parametrize(
    ("weights", "changes", "message"),
    [
        ({"symmetric": False}, {}, "symmetric: false, but it lacks"),
        ({}, {"weight_zero_point": words(np.full((8, 256), 5)).T.copy()}, "symmetric: true"),
        ({}, {"weight_shape": np.array([256, 509])}, r"does not hold \[256, 512\]"),
        ({"group_size": 384}, {"weight_scale": np.ones((256, 2), "f2")}, "does not divide"),
    ],
    ids=["no-zeros", "zeros", "shape", "ragged"],
)
def test_compressed_tensors_that_contradict_the_settings(tmp_path, weights, changes, message):
    settings = compressed("int", 4, **{"group_size": 64} | weights)
    stored = {
        "weight": None,
        "weight_packed": words(np.random.default_rng(0).integers(0, 16, (256, 512))),
        "weight_scale": np.full((256, 8), 0.01, "f2"),
        "weight_shape": np.array([256, 512]),
    }
    folder = edited("llama", tmp_path / "in", stating(settings))
    with pytest.raises(InputError, match=message):
        plan_of_checkpoint(with_tensors(folder, **stored | changes))


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "bitsandbytes", "load_in_4bit": True}, {"quant_method": "gptq", "bits": 8}],
    ids=["bitsandbytes", "gptq"],
)
def test_settings_left_over_plain_floats_are_dropped(tmp_path, settings):
    folder = edited("llama", tmp_path / "in", stating(settings))
    assert "quantization_config" not in plan_of_checkpoint(folder).config
    assert_converts_like(tiny_source("llama"), folder, tmp_path / "out")


def test_bitsandbytes_tensors_are_refused_with_the_cure(tmp_path):
    stored = {"weight": np.ones((65536, 1), "u1"), "weight.absmax": np.ones(2048, "f4")}
    with pytest.raises(InputError, match=r"bitsandbytes.*--lora.*dequantize"):
        plan_of_checkpoint(with_tensors(edited("llama", tmp_path / "in"), **stored))


def test_fp8_without_its_scale_is_refused(tmp_path):
    folder = write_fp8(tiny_source("llama"), tmp_path / "in").folder
    with pytest.raises(InputError, match=r"o_proj\.weight' is FP8, but has no weight_scale"):
        plan_of_checkpoint(with_tensors(folder, weight_scale=None))
