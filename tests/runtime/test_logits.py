import numpy as np
import pytest
import torch

from shardwright import InputError
from shardwright.runtime import Pieces, load
from tests.support import tiny
from tests.support.local import convert_locally
from tests.support.taps import tapped_layer

IDS = tiny.token_ids()
SPLITS = [
    {},
    {"tp": 2, "pp": 2, "parallel_embedding": True},
    {"tp": 4, "pp": 3, "parallel_embedding": True, "embedding_sharding_dim": 1},
]


@pytest.fixture(scope="module")
def llama(sources, tmp_path_factory):
    folder, reference = sources["llama"]
    dest = tmp_path_factory.mktemp("artifact")
    return load(convert_locally(folder, dest, dtype="float32", tp=2, pp=2)), reference


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_prompt_and_cached_steps_match_transformers(sources, tmp_path, family, split):
    folder, reference = sources[family]
    convert_locally(folder, tmp_path, dtype="float32", **split)
    model, expected = load(tmp_path), tiny.logits_of(reference, IDS)
    logits = model.logits(IDS)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    sequences = model.start()
    steps = [sequences.feed(part) for part in IDS.split([7, 1, 1, 3], dim=1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "float16"}, 0.003),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quant": "int8"}, 0.04),
        ({"quant": "int4"}, 0.5),
    ],
    ids=str,
)
def test_narrow_weights_stay_near_the_source(sources, tmp_path, options, limit):
    folder, reference = sources["llama"]
    logits = load(convert_locally(folder, tmp_path, tp=2, **options)).logits(IDS)
    expected = tiny.logits_of(reference, IDS)
    assert limit / 20 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < limit


def test_rows_of_unequal_lengths_do_not_affect_each_other(llama):
    model, reference = llama
    sequences, rows = model.start(), IDS.tolist()
    expected = tiny.logits_of(reference, IDS)
    first = sequences.extend([rows[0][:2], rows[1][:9]])
    second = sequences.extend([rows[0][2:8], rows[1][9:10]])
    np.testing.assert_allclose(first, expected[[0, 1], [1, 8]], atol=1e-4)
    np.testing.assert_allclose(second, expected[[0, 1], [7, 9]], atol=1e-4)


def test_ids_past_the_vocabulary_take_rows_of_the_prompt_table(llama):
    model, reference = llama
    table = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        embedded = torch.cat([table[[2, 0]], reference.get_input_embeddings()(IDS[0])])
        expected = reference(inputs_embeds=embedded[None]).logits.numpy()
    ids = [[tiny.VOCAB + 2, tiny.VOCAB, *IDS[0].tolist()]]
    np.testing.assert_allclose(model.logits(ids, prompt_table=table), expected, atol=1e-4)


def test_pieces_give_each_layers_states_and_taps(llama):
    model, reference = llama
    with torch.no_grad():
        expected = reference(IDS, output_hidden_states=True)
    pieces, ids = Pieces(model.artifact, model.artifact.manifest.blocks.decoder), IDS.numpy()
    states = pieces.embedding()(ids)
    for index, layer in enumerate(reference.model.layers):
        np.testing.assert_allclose(states, expected.hidden_states[index], atol=1e-4)
        states, taps = tapped_layer(model.artifact, index, ids, states)
        with torch.no_grad():
            normed = layer.input_layernorm(expected.hidden_states[index]).flatten(0, 1)
            values = layer.self_attn.v_proj(normed).chunk(2, dim=1)
        for tp_rank, of_rank in enumerate(taps):
            tap = of_rank[f"decoder.layers.{index}.attention.qkv"]
            np.testing.assert_allclose(tap.input, normed, atol=1e-4)
            np.testing.assert_allclose(tap.output[:, -32:], values[tp_rank], atol=1e-4)
            cached = of_rank[f"decoder.layers.{index}.attention.qkv.value"].input
            np.testing.assert_allclose(cached, values[tp_rank], atol=1e-4)
    np.testing.assert_allclose(pieces.ending()(ids, states), expected.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[1, 2]], "rows of whole numbers"),
        ([[[1.5]]], "rows of whole numbers"),
        (["text"], "rows of whole numbers"),
        ([[[]]], "is empty"),
        ([[[tiny.VOCAB]]], "ids run from 0 to 330"),
        ([[[-1]]], "ids run from 0"),
        ([[[1], [1, 2]]], "from 1 to 2 tokens"),
        ([[[1] * 97]], "limit of 96"),
        ([[[1]], [[1]]], "only a decoder"),
    ],
)
def test_bad_inputs_are_refused(llama, arguments, message):
    with pytest.raises(InputError, match=message):
        llama[0].logits(*arguments)
