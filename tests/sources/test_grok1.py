import filecmp
import json
import pickle

import numpy as np
import pytest

from tests.sources.folders import (
    LFS_POINTER,
    assert_same_arrays,
    opened,
    refusal,
    values,
    write_json,
)
from tests.support.checkpoints import grok1_tensors, write_grok1

SMALL = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 2,
}
ROUTER = "transformer/decoder_layer_0/router"
both_fixtures = pytest.mark.parametrize("fixture", ["grok1-tiny", "grok1-deep"])


@pytest.fixture
def checkpoint(tmp_path):
    return write_grok1(tmp_path / "checkpoints", SMALL) / "ckpt-0"


@both_fixtures
def test_matches_the_golden_layout(golden, fixture):
    expected = {
        entry["parameter"] + suffix: (
            entry["file"],
            array["dtype"],
            array["shape"],
            array["offset"],
        )
        for entry in json.loads((golden / fixture / "layout.json").read_text())
        for suffix, array in zip(("", ".scales"), entry["arrays"], strict=False)
    }
    tensors = opened(golden / fixture / "ckpt-0").tensors
    found = {name: (t.file.name, t.dtype, list(t.shape), t.offset) for name, t in tensors.items()}
    assert found == expected


@both_fixtures
def test_the_test_writer_reproduces_the_golden_files(golden, fixture, tmp_path):
    dims = json.loads((golden / fixture / "dims.json").read_text())
    source = opened(golden / fixture)
    write_grok1(tmp_path, dims, values(source))
    names = [file.name for file in source.files]
    assert filecmp.cmpfiles(golden / fixture, tmp_path, names, shallow=False)[0] == names


def test_the_release_at_its_true_size(tmp_path):
    source = opened(write_grok1(tmp_path, {}))
    assert (len(source.files), sum(file.size for file in source.files)) == (770, 318_239_886_140)
    assert {name: (t.dtype, t.shape) for name, t in source.tensors.items()} == grok1_tensors({})
    scales = source.tensors["transformer/decoder_layer_2/moe/linear.scales"]
    assert (scales.file.name, scales.offset) == ("ckpt-0/tensor00146_000", 1_610_613_043)


def test_small_payloads_inside_a_frame(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        name: random.integers(-99, 99, shape).astype(dtype)
        for name, (dtype, shape) in grok1_tensors(SMALL).items()
    }
    assert_same_arrays(values(opened(write_grok1(tmp_path, SMALL, arrays))), arrays)


@pytest.mark.parametrize("path", [".", "..", "../..", "tensor00003_000"])
def test_source_may_be_at_or_above_the_checkpoint(checkpoint, path):
    (checkpoint / "._tensor00000_000").write_text("stray")
    source = opened(checkpoint / path)
    assert (source.container, source.config) == ("grok1", {"model_type": "grok1"})
    assert source.tensors.keys() == grok1_tensors(SMALL).keys()


def test_config_and_tokenizer_beside_the_checkpoint(checkpoint):
    write_json(checkpoint.parent / "config.json", {"head_dim": 2, "rope_theta": 5})
    (checkpoint.parent / "tokenizer.model").write_text("pieces")
    source = opened(checkpoint.parent, rope_theta=7)
    assert source.config == {"model_type": "grok1", "head_dim": 2, "rope_theta": 7}
    assert [file.name for file in source.other_files] == ["tokenizer.model"]


@pytest.mark.parametrize("order", "CF")
def test_an_array_that_numpy_pickled(checkpoint, order):
    router = np.arange(128, dtype=np.float32).reshape(16, 8).copy(order)
    (checkpoint / "tensor00013_000").write_bytes(pickle.dumps(router, 4))
    assert values(opened(checkpoint))[ROUTER].tolist() == router.tolist()


@pytest.mark.parametrize("number", [0, 7, 25])
def test_a_missing_file_is_named(checkpoint, number):
    (checkpoint / f"tensor{number:05}_000").unlink()
    assert f"'tensor{number:05}_000' is missing" in refusal(checkpoint)


def test_a_stated_layer_count_must_match(checkpoint):
    assert "'tensor00026_000' is missing" in refusal(checkpoint, num_hidden_layers=2**40)
    assert "hold 2 layers" in refusal(checkpoint, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:300], "truncated"),
        (lambda data: data + b"\n", "bytes follow"),
        (lambda data: data.replace(b"K\x10K\x08", b"K\x10K\x09"), "[16, 9] has 512 bytes"),
        (lambda data: LFS_POINTER.encode(), "git lfs pull"),
        (lambda data: pickle.dumps(np.ones(3, ">f4"), 4), "little-endian"),
        (lambda data: pickle.dumps(np.array([None]), 4), "little-endian"),
        (lambda data: pickle.dumps(print), "'builtins.print'"),
    ],
)
def test_a_bad_file_is_named(checkpoint, edit, message):
    path = checkpoint / "tensor00013_000"
    path.write_bytes(edit(path.read_bytes()))
    said = refusal(checkpoint)
    assert message in said
    assert path.name in said
