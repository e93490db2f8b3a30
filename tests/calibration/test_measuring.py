"""The layer-by-layer pass, against each family's reference."""

import json
import tracemalloc
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import torch
from numpy.testing import assert_allclose

from shardwright import InputError
from shardwright.blocks import Rank, Split
from shardwright.calibration.batches import token_batches
from shardwright.calibration.interpreter import Interpreter
from shardwright.calibration.measuring import Measurer
from shardwright.graph import Emitter, embedding_graph, ending_graph, layer_graph
from shardwright.runtime import Tokenizer
from shardwright.sources import read_array, samples
from shardwright.verification.unconverted import SourceWeights
from tests.quantization.support import rank_tensors, write_ids
from tests.support.families import VARIANTS, tiny_source, write_source
from tests.support.local import blueprint_of, convert_locally
from tests.support.tiny import VOCAB, token_ids

WITH_EVERY_OPERATOR = ("gpt2", "phi3-small-longrope", "grok1", "ft-alibi-post-norm", "qwen3")
DECODERS = [name for name in VARIANTS if not name.startswith(("bart", "mbart", "nougat"))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def calibration_of(folder, text, **options):
    return blueprint_of(folder, kv_cache="int8", calibration=text, **options).calibration


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("text") / "ids.jsonl")


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize(
    "name",
    [n if n in WITH_EVERY_OPERATOR else pytest.param(n, marks=pytest.mark.slow) for n in DECODERS],
)
def test_the_interpreter_gives_the_sources_logits(device, text, name):
    source, ids = tiny_source(name), token_ids(length=40).int().numpy()
    planned = calibration_of(source.folder, text)
    stack = planned.model.decoder
    weights = SourceWeights(stack, stack, planned.recipe, read_array)
    inputs = {"input_ids": ids, "sequence_ids": ids, "start_positions": np.zeros(2, np.int32)}
    inputs["logit_indices"] = np.tile(np.arange(40, dtype=np.int32), (2, 1))
    layers = [lambda emit, n=n: layer_graph(emit, n) for n in range(len(stack.layers))]
    for piece in (embedding_graph, *layers, ending_graph):
        emit = Emitter(weights, Rank(Split(), 0), "float32", planned.model.tokens.pad, taps=True)
        outputs = dict(Interpreter(piece(emit), device).run(inputs))
        inputs["hidden_states"] = outputs.get("logits", outputs.get("output_states")).cpu().numpy()
    assert_allclose(inputs["hidden_states"], source.logits(ids.astype(np.int64)), 1e-3, 1e-3)


def test_an_actor_can_take_over_at_any_layer(device, text):
    planned = calibration_of(tiny_source("mixtral").folder, text)
    steady, late = (Measurer(planned, token_batches(planned), on) for on in ("cpu", device))
    expected = [steady.measure(index).tensors() for index in range(3)]
    for index in (2, 1):
        for name, values in late.measure(index).tensors().items():
            assert_allclose(values, expected[index][name], 1e-3, 1e-4)
    tokens = [expected[0][f"decoder.layers.0.mlp.fc.{expert}.tokens"] for expert in range(4)]
    assert sum(tokens) == 2 * 512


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
    seen = Measurer(planned, token_batches(planned), "cpu").measure(0).seen
    experts = [seen[f"decoder.layers.0.mlp.proj.{expert}"] for expert in range(4)]
    unreached = [number for number, expert in enumerate(experts) if expert.tokens == 0]
    assert len(unreached) == 2
    peak = max(expert.input_peaks.max() for expert in experts)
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
