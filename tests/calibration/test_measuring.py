"""The layer-by-layer pass, against hooks in transformers and in the rank files' graphs."""

import json
import re
import tracemalloc
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import torch
from numpy.testing import assert_allclose

from shardwright import InputError
from shardwright.calibration.batches import token_batches
from shardwright.calibration.measuring import Measurer
from shardwright.forward.parameters import ConvertedParameters
from shardwright.quantization import projections
from shardwright.runtime import Pieces, Tokenizer
from shardwright.sources import read_array, samples
from tests.adapters.support import adapted
from tests.hf.consumer import convert, stored
from tests.quantization.support import CALIBRATION_IDS, rank_tensors, write_ids
from tests.support.families import VARIANTS, tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.support.modern import MODERN, modern_source
from tests.support.taps import tapped_layer
from tests.support.tiny import VOCAB, token_ids

QUICK = ("gpt2", "phi3-longrope", "grok1", "ft-rotary-gated", "qwen3", "dbrx", "qwen2-yarn-window")
DECODERS = [name for name in VARIANTS if not name.startswith(("bart", "mbart", "nougat"))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def calibration_of(folder, text, **options):
    return plan_of_checkpoint(folder, kv_cache="int8", calibration=text, **options).calibration


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("text") / "ids.jsonl")


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def assert_statistics_equal_the_graphs(folder, text, dest, device="cpu", **options):
    """The graphs run the folded blocks, and the pass runs the source."""
    planned, ids = calibration_of(folder, text, **options), CALIBRATION_IDS.numpy()
    artifact = convert_locally(folder, dest, quant="none", dtype="float32", **options)
    pieces = Pieces(artifact, artifact.manifest.blocks.decoder)
    states = pieces.layer(0)(ids, pieces.embedding()(ids))
    _, [taps] = tapped_layer(artifact, 1, ids, states)
    measured = Measurer(planned, token_batches(planned), device).measure(1)
    statistics, layer = planned.statistics(1, measured, read_array), planned.model.decoder.layers[1]
    for linear in projections(layer):
        for expert, seen in enumerate(statistics.of(linear)):
            tap = taps.get(linear.path) or taps[f"{linear.path}.{expert}"]
            assert seen.tokens == len(tap.input)
            assert_allclose(seen.input_peaks, np.abs(tap.input).max(0), 1e-3, 1e-4)
            assert_allclose(seen.input_means, tap.input.mean(0), 1e-3, 1e-4)
            assert_allclose(seen.input_squares, np.square(tap.input).mean(0), 1e-3, 1e-4)
            assert 0.999 < seen.output_peak / np.abs(tap.output).max() < 4
    qkv = layer.attention.qkv
    cached = max(np.abs(taps[f"{qkv.path}.{side}"].input).max() for side in ("key", "value"))
    assert statistics.cache_peak(qkv) == pytest.approx(cached, 1e-3)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DECODERS]
)
def test_statistics_are_those_of_the_folded_blocks(device, text, name, tmp_path):
    assert_statistics_equal_the_graphs(tiny_source(name).folder, text, tmp_path, device)


def test_statistics_reach_matrices_that_an_adapter_replaces(text, tmp_path):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["experts", "o_proj"]}
    source = adapted("mixtral", tmp_path / "lora", **options)
    assert_statistics_equal_the_graphs(source.folder, text, tmp_path / "a", lora=tmp_path / "lora")


def test_an_actor_can_take_over_at_any_layer(device, text):
    planned = calibration_of(tiny_source("mixtral").folder, text)
    steady, late = (Measurer(planned, token_batches(planned), on) for on in ("cpu", device))
    expected = [steady.measure(index).tensors() for index in range(3)]
    for index in (2, 1):
        for name, values in late.measure(index).tensors().items():
            assert_allclose(values, expected[index][name], 1e-3, 1e-4)
    names = (f"model.layers.0.block_sparse_moe.experts.{n}.w1.weight.tokens" for n in range(4))
    assert sum(expected[0][name] for name in names) == 2 * 512


def test_batches_share_each_read_of_an_expert(text, monkeypatch):
    planned, reads = calibration_of(tiny_source("mixtral").folder, text), []
    load = ConvertedParameters.load_expert
    monkeypatch.setattr(
        ConvertedParameters, "load_expert", lambda *given: reads.append(given[2]) or load(*given)
    )
    [ids] = token_batches(planned)
    apart = Measurer(planned, np.split(ids, 4), "cpu").measure(0).tensors()
    assert reads == [0, 0, 1, 1, 2, 2, 3, 3]
    for name, values in Measurer(planned, [ids], "cpu").measure(0).tensors().items():
        assert_allclose(apart[name], values, 1e-3, 1e-5)


@pytest.mark.parametrize("name", MODERN)
def test_static_fp8_for_a_family_without_blocks(name, tmp_path):
    source, ids, peaks = modern_source(name), token_ids(4, 32, 5), {}
    text = write_ids(tmp_path / "ids.jsonl", ids)
    _, folder = convert(source.folder, tmp_path / "dest", quant="fp8", calibration=text)

    def record(module, given):
        peaks[module.weight.flatten()[:64].bfloat16().float().numpy().tobytes()] = (
            given[0].abs().max()
        )

    linears = (m for m in source.model.modules() if isinstance(m, torch.nn.Linear))
    hooks = [module.register_forward_pre_hook(record) for module in linears]
    source.logits(ids)
    for hook in hooks:
        hook.remove()
    original, written, checked = stored(source.folder), stored(folder), 0
    scales = {
        key: t.item()
        for key, t in written.items()
        if key.endswith((".weight_scale", ".input_scale"))
    }
    for key, scale in scales.items():
        assert 0 < scale < 10
        module, _, side = key.rpartition(".")
        for one, other in (("q_proj", "k_proj"), ("gate_proj", "up_proj"), ("w1", "w3")):
            assert scales.get(f"{module.removesuffix(one)}{other}.{side}", scale) == scale
        if side == "weight_scale":
            assert written[f"{module}.weight"].float().abs().max() > 16
        elif ".experts." in key:
            assert scale == scales[re.sub(r"experts\.\d+", "experts.0", key)]
        elif peak := peaks.get(
            original[f"{module}.weight"].flatten()[:64].float().numpy().tobytes()
        ):
            assert scale == pytest.approx(peak.item() / 448, 1e-3), key
            checked += 1
    assert checked >= 4


def test_a_folder_takes_supplied_scales_and_shares_them_in_fused_groups(tmp_path):
    names = ("qkv", "dense", "fc", "gate", "proj")
    scales = {f"{name}_weights": [1, 0.01 * n, 1] for n, name in enumerate(names, 1)}
    scales |= {f"{name}_act": [1, 0.1 * n, 1] for n, name in enumerate(names, 1)}
    (file := tmp_path / "scales.json").write_text(json.dumps(scales))
    _, folder = convert(tiny_source("llama").folder, tmp_path / "a", quant="fp8", fp8_scales=file)
    tensors = {key.split(".", 4)[-1]: t for key, t in stored(folder).items() if ".1." in key}
    for part, n in {"q": 1, "v": 1, "o": 2, "gate": 4, "up": 4, "down": 5}.items():
        found = [tensors[f"{part}_proj.{side}_scale"].item() for side in ("weight", "input")]
        assert found == pytest.approx([0.01 * n, 0.1 * n])
    file.write_text(json.dumps(scales | {"proj_act": [1, 0, 1]}))
    with pytest.raises(InputError, match=r"proj_act is .* a positive number"):
        plan_of_checkpoint(tiny_source("llama").folder, format="hf", quant="fp8", fp8_scales=file)


def test_memory_does_not_grow_with_the_experts(tmp_path, text):
    def peak_bytes(count):
        changes = {"num_hidden_layers": 1, "num_local_experts": count}
        planned = calibration_of(
            write_source("mixtral", tmp_path / str(count), **changes).folder, text
        )
        measurer = Measurer(planned, token_batches(planned), "cpu")
        with torch.profiler.profile(profile_memory=True) as profile:
            measurer.measure(0)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        held = np.cumsum([event.self_cpu_memory_usage for event in events])
        return held.max(), planned.measuring_bytes

    (few, predicted_few), (many, predicted_many) = peak_bytes(4), peak_bytes(32)
    one_expert = 4 * 3 * 192 * 256
    assert one_expert < many < few + 2 * one_expert
    assert predicted_many < predicted_few + 2 * one_expert


def test_memory_does_not_grow_with_depth(tmp_path, text):
    def peak_bytes(layers):
        source = write_source("llama", tmp_path / str(layers), num_hidden_layers=layers)
        planned = calibration_of(source.folder, text, calibration_tokens=128)
        measurer = Measurer(planned, token_batches(planned), "cpu")
        tracemalloc.start()
        measurer.measure(layers - 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert 1 << 20 < peak_bytes(10) < 1.2 * peak_bytes(2)


def test_an_expert_that_no_token_reached_gets_its_layers_peak(tmp_path, monkeypatch):
    text = write_ids(tmp_path / "one.jsonl", np.full((128, 1), 7))
    monkeypatch.setattr(samples, "LEAST_VARIETY", 1)
    options = {"quant": "smoothquant", "activation_scales": "static", "calibration": text}
    stored = rank_tensors(convert_locally(tiny_source("mixtral").folder, tmp_path, **options))
    planned = calibration_of(tiny_source("mixtral").folder, text)
    seen = Measurer(planned, token_batches(planned), "cpu").measure(0)
    experts = [seen.get(f"model.layers.0.block_sparse_moe.experts.{n}.w2.weight") for n in range(4)]
    unreached = [number for number, expert in enumerate(experts) if expert is None]
    assert len(unreached) == 2
    peak = max(expert.input_peaks.max() for expert in experts if expert)
    assert_allclose(
        stored["transformer.layers.0.mlp.proj.scale_to_int"][unreached], 127 / peak, 1e-6
    )
    assert (stored["transformer.layers.0.mlp.proj.smoother"][unreached] == 1).all()
    assert all(np.isfinite(values).all() for values in stored.values())


def test_samples_are_cut_to_the_models_positions_and_the_budget(tmp_path):
    text = write_ids(tmp_path / "long.jsonl", token_ids(batch=3, length=200))
    planned = calibration_of(tiny_source("llama").folder, text, calibration_tokens=300)
    assert [ids.shape for ids in token_batches(planned)] == [(3, 96), (1, 8), (1, 4)]


def test_samples_that_are_not_the_models_are_refused(tmp_path):
    source, text = tiny_source("llama").folder, tmp_path / "text.jsonl"
    text.write_text(json.dumps({"input_ids": [*range(200), 331]}))
    with pytest.raises(InputError, match="sample 1 has the token 331"):
        token_batches(calibration_of(source, text))
    text.write_text(json.dumps({"text": "many other words " * 40}))
    with pytest.raises(InputError, match=r"no tokenizer .* Give --tokenizer"):
        calibration_of(source, text)


def test_a_long_text_is_tokenised_in_pieces_and_only_as_far_as_needed(tmp_path, monkeypatch):
    tokenizer, prose = tokenizers.ByteLevelBPETokenizer(), " ".join(topics["types"].split() * 20)
    tokenizer.train_from_iterator([topics["types"]], vocab_size=VOCAB, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(prose, "utf-8")
    options = {"tokenizer": tmp_path / "tokenizer.json", "calibration_tokens": 48_000}
    planned = calibration_of(tiny_source("llama").folder, tmp_path / "text", **options)
    encode, lengths = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda t, s: lengths.append(len(s)) or encode(t, s))
    ids = sorted(np.concatenate(token_batches(planned), axis=None).tolist())
    expected = tokenizer.encode(prose[:200_000]).ids[:48_000]
    assert ids == sorted(expected)
    assert max(lengths) <= 32768
    assert sum(lengths) <= len(tokenizer.decode(expected)) + 32768
