import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch

from shardwright.sources import limits, open_adapter, read_array
from shardwright.storage import locate
from shardwright.weights import DTYPES
from tests.sources.folders import LFS_POINTER, opened, refusal, rewrite_zip, values, write_json

BIN = "pytorch_model.bin"
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save(state, path, is_zip=True, **options):
    torch.save(state, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


def awkward_state():
    base = torch.arange(120, dtype=torch.float32).reshape(10, 12)
    state = torch.nn.Linear(3, 5).state_dict()
    state |= {name: base[:2].to(getattr(torch, name), copy=True) for name in DTYPES}
    return state | {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "window": base[3:9:2, 5:],
        "expanded": base[4].expand(3, 12),
        "parameter": torch.nn.Parameter(base + 1),
        "scalar": base[2, 2],
        "empty": torch.zeros(0, 4),
    }


def assert_holds(source, state):
    found = values(source)
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        assert f"torch.{found[name].dtype}" == str(tensor.dtype)
        expected = tensor.detach().double().numpy()
        np.testing.assert_array_equal(found[name].astype(float), expected, name, strict=True)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_reads_what_torch_saved(folder, is_zip, protocol):
    state = awkward_state()
    save(state, folder / BIN, is_zip, pickle_protocol=protocol)
    source = opened(folder)
    assert source.container == "torch"
    assert source.tensors["tied"].offset == source.tensors["base"].offset
    assert_holds(source, state)
    part = read_array(source.tensors["window"].view().transpose().slice(0, 2, 5))
    assert part.tolist() == state["window"].T[2:5].tolist()


def test_a_zip_saved_without_checksums(folder, monkeypatch):
    monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: False)
    state = awkward_state()
    save(state, folder / "pytorch_model.bin")
    with zipfile.ZipFile(folder / "pytorch_model.bin") as archive:
        assert {member.CRC for member in archive.infolist()} == {0}
    assert_holds(opened(folder), state)


def test_shards_of_either_format(folder):
    state = {"a": torch.rand(3, 2), "b": torch.rand(4)}
    shards = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for name, shard in shards.items():
        save({name: state[name]}, folder / shard, is_zip=name == "a")
    write_json(folder / f"{BIN}.index.json", {"weight_map": shards})
    assert_holds(opened(folder), state)


def test_an_older_adapter(tmp_path):
    state = {"lora_A.weight": torch.rand(2, 5)}
    save(state, tmp_path / "adapter_model.bin")
    write_json(tmp_path / "adapter_config.json", {"r": 2})
    assert_holds(open_adapter(locate(tmp_path)), state)


def test_zip64_fields(folder, monkeypatch):
    state = awkward_state()
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 16)
        rewrite_zip(save(state, folder / BIN))
    assert_holds(opened(folder), state)


@pytest.mark.exhaustive
def test_a_file_past_four_gibibytes(folder):
    state = {"large": torch.empty(2**32 + 64, dtype=torch.int8), "after": torch.rand(7)}
    save(state, folder / BIN)
    tensors = opened(folder).tensors
    assert tensors["after"].offset > 2**32
    assert read_array(tensors["after"].view()).tolist() == state["after"].tolist()
    (folder / BIN).unlink()


@both_formats
def test_a_pickle_that_would_run_code(folder, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    save({"a": torch.ones(1), "b": MakesFolder()}, folder / BIN, is_zip)
    assert "mkdir'" in refusal(folder)
    assert not (folder / "ran").exists()


@both_formats
@pytest.mark.parametrize("kept_bytes", [0, 5, 200, -100, -1])
def test_a_truncated_file(folder, is_zip, kept_bytes):
    path = save({"a": torch.rand(99)}, folder / BIN, is_zip)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{BIN!r} is truncated" in refusal(folder)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"model": {"a": torch.ones(1)}, "epoch": 3}, "no state dict"),
        ({"a": torch.ones(2)._neg_view()}, "'a' is not a plain tensor"),
        ([torch.ones(1)], "no state dict"),
        (torch.nn.Linear(1, 1), "Linear"),
    ],
)
def test_what_is_not_a_state_dict(folder, state, message):
    save(state, folder / BIN)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        ("data/0", lambda data: None, "no storage '0'"),
        ("data/0", lambda data: data[:-4], "no storage '0' of 396 bytes"),
        ("data.pkl", lambda data: None, "not one that torch.save wrote"),
        ("data.pkl", lambda data: data.replace(b"K\x63\x85", b"K\x64\x85"), "past the end"),
        ("byteorder", lambda data: b"big", "not little-endian"),
    ],
)
def test_a_damaged_zip(folder, member, edit, message):
    path = save({"a": torch.rand(99)}, folder / BIN)
    rewrite_zip(path, lambda name, data: edit(data) if name.endswith(member) else data)
    assert message in refusal(folder)


def test_a_storage_that_runs_into_the_next(folder):
    path = save({"a": torch.rand(99), "b": torch.rand(99)}, folder / BIN)
    with zipfile.ZipFile(path) as archive:
        start = archive.getinfo("pytorch_model/data/0").header_offset
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, start + 28, 300)
    path.write_bytes(content)
    assert "overlaps the next" in refusal(folder)


def test_a_compressed_zip(folder):
    rewrite_zip(save({"a": torch.rand(9)}, folder / BIN), compression=zipfile.ZIP_DEFLATED)
    assert "compressed" in refusal(folder)


HOSTILE = {
    "pointer": (LFS_POINTER.encode(), "git lfs pull"),
    "other pickle": (pickle.dumps({"a": 1}), "not one that torch.save wrote"),
    "marks": (b"(" * 1000, "nested deeper"),
    "tuples": (b")" + b"\x85" * 50_000 + b".", "nested deeper"),
    "cycle": (b"]\x94h\x00a.", "nested deeper"),
    "doubling": (b")" + b"q\x00h\x00\x86" * 30 + b".", "not one that torch.save wrote"),
    "tuple key": (b"})Ns.", "not one that torch.save wrote"),
    "memo": (b"Nr\xff\xff\xff\xff.", "memo entries"),
    "operations": (b"N" * 200_000, "pickle operations"),
    "bytes": (b"\x8e" + b"\xff" * 8, "truncated"),
    "extension": (b"\x82\x01.", "damaged"),
    "instance": (b"(ios\nmkdir\n.", "damaged"),
}


@pytest.mark.parametrize(("content", "message"), HOSTILE.values(), ids=HOSTILE)
def test_a_hostile_pickle(folder, monkeypatch, content, message):
    monkeypatch.setattr(limits, "PICKLE_OPERATIONS", 100_000)
    (folder / BIN).write_bytes(content)
    assert message in refusal(folder)


def test_a_string_of_gigabytes_is_not_fetched(folder):
    with open(folder / BIN, "wb") as file:
        file.write(b"X\xff\xff\xff\xff")
        file.truncate(2**33)
    assert "bytes of headers" in refusal(folder)
