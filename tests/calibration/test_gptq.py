"""GPTQ, against the paper's algorithm and against transformers' own layers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright.artifact import open_artifact
from shardwright.calibration import gptq, rounding
from shardwright.calibration.batches import token_batches
from shardwright.calibration.stored import CalibrationStore
from shardwright.sources import samples
from shardwright.storage import locate, open_destination
from tests.hf.by_formula import floats_of
from tests.hf.consumer import convert, distance, loaded, logits_of, our_logits, stored
from tests.quantization.support import write_ids
from tests.support.families import tiny_source, write_source
from tests.support.local import plan_of_checkpoint
from tests.support.modern import MODERN, modern_source
from tests.support.tiny import token_ids
from tests.verification.support import verification_of

IDS = token_ids(8, 64, 5)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    text = write_ids(tmp_path_factory.mktemp("text") / "ids.jsonl", IDS)
    return {"quant": "int4-gptq", "calibration": text, "calibration_tokens": IDS.numel()}


def correlated(outputs=24, inputs=320, tokens=2000):
    random = torch.Generator().manual_seed(1)
    weight, x, mixing = (
        torch.randn(n, inputs, generator=random) for n in (outputs, tokens, inputs)
    )
    return weight, x @ (mixing / torch.arange(1, inputs + 1)[:, None].sqrt())


def floats(codes, scales):
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def test_the_codes_are_those_of_the_papers_updates(monkeypatch):
    monkeypatch.setattr(gptq, "SHRINKAGE", 0)
    monkeypatch.setattr(gptq, "MOST_STEPS", 99)
    weight, x = correlated()
    codes, scales = gptq.gptq(weight, x.T @ x, len(x), 64, torch.bfloat16)
    assert torch.equal(scales, scales.bfloat16().float())
    hessian, left, expected = (x.T @ x).double(), weight.double(), torch.zeros_like(codes)
    inverse = (hessian + gptq.DAMPING * hessian.diagonal().mean() * torch.eye(320)).inverse()
    for k in hessian.diagonal().argsort(descending=True):
        expected[:, k] = (left[:, k] / scales[:, k // 64]).round().clamp(-8, 7)
        error = left[:, k] - expected[:, k] * scales[:, k // 64]
        left -= error[:, None] * inverse[k] / inverse[k, k]
        inverse -= inverse[:, k, None] * inverse[k] / inverse[k, k]
    # One near tie changes the rest of its row.
    assert (codes == expected).all(1).sum() >= 22


def test_it_beats_rounding_on_other_tokens_and_keeps_each_weight_within_its_limit():
    weight, x = correlated()
    weight[3, :64], x[:, 7], x[:, 9] = 0, 0, 1000 * x[:, 8]
    found = floats(*gptq.gptq(weight, x[:1000].T @ x[:1000], 1000, 64, torch.float16))
    assert ((found - weight).abs().amax(1) < 0.35 * weight.abs().amax(1)).all()
    assert not found[3, :64].any()
    weight, x = correlated()
    found = floats(*gptq.gptq(weight, x[:1000].T @ x[:1000], 1000, 64, torch.float16))
    plain = floats(*gptq.rounded(weight, 64, torch.float16))
    assert (x[1000:] @ (found - weight).T).norm() < 0.8 * (x[1000:] @ (plain - weight).T).norm()


def test_a_layer_is_rounded_for_what_the_rounded_layers_before_it_give(options, tmp_path):
    source = tiny_source("llama")
    artifact, folder = convert(source.folder, tmp_path, dtype="float32", **options)
    model, name, seen = loaded(folder), "model.layers.2.self_attn.k_proj", []
    model.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert distance(our_logits(artifact, input_ids=IDS), logits_of(model, input_ids=IDS)) < 1e-5
    x, size = seen[0].flatten(0, 1), artifact.manifest.checkpoint.recipe.scheme.group_size
    weight = stored(source.folder)[f"{name}.weight"].float()
    expected = floats(*gptq.gptq(weight, x.T @ x, len(x), size, torch.float32))
    assert torch.isclose(floats_of(stored(folder), name), expected).all(1).float().mean() > 0.9


def test_an_expert_is_rounded_for_its_own_tokens_of_every_batch(options, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.calibration.batches.BATCH_TOKENS", 64)
    monkeypatch.setattr("shardwright.calibration.measuring.BATCHES_TOGETHER", 2)
    source, seen = tiny_source("mixtral"), []
    artifact, folder = convert(source.folder, tmp_path, dtype="float32", **options)
    experts = source.model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, given: seen.extend(given)):
        source.logits(IDS)
    size, written = artifact.manifest.checkpoint.recipe.scheme.group_size, stored(folder)
    for expert in range(4):
        x = seen[0][(seen[1] == expert).any(1)]
        gate, up = (x @ experts.gate_up_proj[expert].detach().T).chunk(2, 1)
        x, weight = torch.nn.functional.silu(gate) * up, experts.down_proj[expert].detach()
        expected = floats(*gptq.gptq(weight, x.T @ x, len(x), size, torch.float32))
        found = floats_of(written, f"model.layers.0.block_sparse_moe.experts.{expert}.w2")
        assert torch.isclose(found, expected).all(1).float().mean() > 0.9


def rounder(source, dest, options):
    planned = plan_of_checkpoint(source, format="hf", **options).calibration
    store = CalibrationStore(open_destination(locate(dest)).location, planned)
    return rounding.Rounder(store, token_batches(planned), "cpu"), planned


def test_an_expert_that_no_token_chose_is_rounded_and_reported(options, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "LEAST_VARIETY", 1)
    options = options | {"calibration": write_ids(tmp_path / "one.jsonl", np.full((128, 1), 7))}
    source = tiny_source("mixtral").folder
    rare = list(rounder(source, tmp_path / "dest", options)[0].run())
    assert len(rare) == 2 * 3
    found = floats_of(stored(convert(source, tmp_path / "dest", **options)[1]), f"{rare[0]}.w1")
    assert distance(found, stored(source)[f"{rare[0]}.w1.weight"].float()) < 0.11


QUICK = ("deepseek_v3", "qwen3_5_moe")


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODERN],
)
def test_a_resumed_job_writes_the_same_codes(name, options, tmp_path):
    """So running a layer twice leaves no mark on a pass, in any family."""
    source, options = modern_source(name).folder, options | {"calibration_tokens": 128}
    list(rounder(source, tmp_path, options)[0].run())
    files = {file: file.read_bytes() for file in tmp_path.rglob("*.safetensors")}
    [first] = tmp_path.rglob("layer0.safetensors")
    last = max(first.parent.glob("codes/layer*"))
    shutil.rmtree(last)
    first.with_stem(last.name).unlink()
    written = first.stat().st_mtime_ns
    list(rounder(source, tmp_path, options)[0].run())
    assert first.stat().st_mtime_ns == written
    assert all(file.read_bytes() == content for file, content in files.items())
    shutil.rmtree(last)
    with pytest.raises(shardwright.JobError, match="codes are gone"):
        convert(source, tmp_path, **options)


def test_memory_does_not_grow_with_the_experts(options, tmp_path, monkeypatch):
    def peak_bytes(count):
        changes = {"num_hidden_layers": 1, "num_local_experts": count}
        source = write_source("mixtral", tmp_path / str(count), **changes).folder
        running, planned = rounder(source, tmp_path / f"dest{count}", options)
        held = []

        def record(weight, hessian, *rest):
            held.append(sum(h.nbytes for h, _ in running._sums.values()) + hessian.nbytes)
            return gptq.rounded(weight, *rest[1:])

        monkeypatch.setattr(rounding, "gptq", record)
        list(running.run())
        assert len(held) > count
        return max(held), planned.measuring_bytes

    (few, predicted_few), (many, predicted_many) = peak_bytes(4), peak_bytes(32)
    assert many == few
    assert predicted_many < predicted_few + 2 * (4 * 3 * 192 * 256)


@pytest.mark.slow
def test_a_job_verifies_and_a_wrong_scale_does_not(options, tmp_path, ray_cluster):
    settings = {"format": "hf", "verify": True, "address": ray_cluster.address}
    shardwright.build(tiny_source("mixtral").folder, tmp_path, **settings, **options)
    artifact = open_artifact(tmp_path)
    assert artifact.manifest.verification.passed
    [file] = tmp_path.glob("checkpoints/*/*.safetensors")
    tensors = load_file(file)
    tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight_scale"][5] *= 0.5
    save_file(tensors, file)
    verdict = verification_of(open_artifact(tmp_path))
    assert not verdict.passed
    assert max(p.worst_quantized.error for p in verdict.pieces if p.worst_quantized) > 0.36


def test_what_it_cannot_improve_is_refused(options, tmp_path):
    source = tiny_source("llama").folder
    with pytest.raises(shardwright.InputError, match="int4-gptq needs --calibration"):
        plan_of_checkpoint(source, format="hf", quant="int4-gptq")
    with pytest.raises(shardwright.InputError, match="has 4-bit integers already"):
        plan_of_checkpoint(convert(source, tmp_path, quant="int4")[1], format="hf", **options)
