import numpy as np
import pytest
from safetensors.numpy import save_file

from shardwright.errors import InputError
from shardwright.sources import find_tokenizer, limits, open_adapter, read_settings
from shardwright.storage import locate
from tests.sources.folders import FIRST, INDEX, LFS_POINTER, SECOND, opened, refusal, write_json

STRAYS = (
    *("onnx/model.onnx", "original/model.safetensors", "checkpoint-5/config.json", "tf_model.h5"),
    *("consolidated.safetensors", "training_args.bin", "optimizer.pt", "64-8bits.tflite"),
    *(f"._{FIRST}", "._x.tiktoken", "adapter_model.safetensors", "adapter_config.json"),
    *("pytorch_model.bin", "model-00001-of-00003.safetensors", "tokenization_x.py", "config.ini"),
)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def names(files):
    return [file.name for file in files]


def test_strays_are_left_alone(sharded):
    touch(sharded, *STRAYS, "tokenizer.json", "cl100k_base.tiktoken")
    write_json(sharded / "generation_config.json", {"eos_token_id": 2})
    source = opened(sharded)
    assert list(source.tensors) == ["a", "c", "b"]
    assert source.generation_config == {"eos_token_id": 2}
    assert names(source.files) == ["config.json", "generation_config.json", FIRST, SECOND, INDEX]
    beside = [name for name in STRAYS if "/" not in name]
    assert source.subfolders == tuple(sorted({n.split("/")[0] for n in STRAYS if "/" in n}))
    assert names(source.other_files) == sorted([*beside, "tokenizer.json", "cl100k_base.tiktoken"])


@pytest.mark.parametrize("name", ["config.json", INDEX, SECOND, ""])
def test_a_file_of_the_model_stands_for_its_folder(sharded, name):
    assert opened(f"{sharded}/{name}") == opened(sharded)


def test_shards_need_no_index_when_all_are_there(sharded):
    (sharded / INDEX).unlink()
    assert opened(sharded).tensors.keys() == {"a", "b", "c"}
    touch(sharded, "model-00001-of-00003.safetensors")
    assert "shards of several checkpoints" in refusal(sharded)


@pytest.mark.parametrize("removed", [[FIRST], [SECOND], [FIRST, INDEX], [SECOND, INDEX]])
def test_a_missing_shard_is_named(sharded, removed):
    for name in removed:
        (sharded / name).unlink()
    assert f"{removed[0]!r} is missing" in refusal(sharded)


def test_a_single_file_and_shards_are_rivals_unless_the_index_is_stale(sharded):
    save_file({"whole": np.ones(1)}, sharded / "model.safetensors")
    assert "two checkpoints" in refusal(sharded)
    assert opened(sharded / INDEX).tensors.keys() == {"a", "b", "c"}
    assert opened(sharded / "model.safetensors").tensors.keys() == {"whole"}
    (sharded / FIRST).unlink()
    (sharded / SECOND).unlink()
    assert opened(sharded).tensors.keys() == {"whole"}


def test_another_name_serves_when_it_has_no_rival(folder):
    touch(folder, "._gpt.safetensors", "optimizer.safetensors")
    save_file({"a": np.ones(1)}, folder / "gpt.safetensors")
    assert opened(folder).tensors.keys() == {"a"}
    touch(folder, "other.safetensors")
    assert "['gpt.safetensors', 'other.safetensors']" in refusal(folder)


def test_a_tensor_in_two_shards(sharded):
    save_file({"a": np.ones(1), "b": np.ones(1)}, sharded / FIRST)
    assert f"'b' is in both {FIRST!r} and {SECOND!r}" in refusal(sharded)


def test_a_listed_tensor_that_is_absent(sharded):
    save_file({"b": np.ones(1)}, sharded / SECOND)
    assert f"tensor 'c' in {SECOND!r}" in refusal(sharded)


def test_a_shard_that_the_index_forgets(sharded):
    write_json(sharded / INDEX, {"weight_map": {"a": FIRST}})
    assert f"lists nothing in {SECOND!r}" in refusal(sharded)


def test_the_shards_decide_where_a_tensor_is_as_in_transformers(sharded):
    write_json(sharded / INDEX, {"weight_map": {"b": FIRST, "a": SECOND}})
    assert {name: t.file.name for name, t in opened(sharded).tensors.items()} == {
        "a": FIRST,
        "b": SECOND,
        "c": SECOND,
    }


@pytest.mark.parametrize("name", ["absent.safetensors", "pytorch_model.bin", 3, f"../{FIRST}"])
def test_transformers_weights_that_transformers_would_not_load(sharded, name):
    touch(sharded, "pytorch_model.bin")
    message = refusal(sharded, transformers_weights=name)
    assert "transformers_weights" in message or "inside the folder" in message


@pytest.mark.parametrize("name", [f"../{FIRST}", f"x/../../{FIRST}", f"..\\{FIRST}", None])
def test_a_shard_outside_the_folder(sharded, name):
    inner = sharded / "inner"
    touch(sharded, "inner/config.json")
    write_json(inner / INDEX, {"weight_map": {"a": name or str(sharded / FIRST)}})
    assert "inside the folder" in refusal(inner)


@pytest.mark.parametrize("weight_map", [None, {}, [], {"a": 1}])
def test_an_index_without_a_map(sharded, weight_map):
    write_json(sharded / INDEX, {"weight_map": weight_map})
    assert "no weight_map" in refusal(sharded)


def test_folders_without_a_model(tmp_path):
    assert "missing or empty" in refusal(tmp_path)
    assert "missing or empty" in refusal(tmp_path / "absent")
    touch(tmp_path, "config.json", "model.gguf")
    assert "only ['config.json', 'model.gguf']" in refusal(tmp_path)


def test_a_named_file_of_another_format_is_not_swapped_for_its_neighbours(sharded):
    touch(sharded, "model.gguf")
    assert "model.gguf" in refusal(sharded / "model.gguf")


def test_an_adapter_is_no_source(tmp_path):
    save_file({"lora_A": np.ones(1)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        open_adapter(locate(tmp_path))
    write_json(tmp_path / "adapter_config.json", {"r": 4})
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        assert "--lora" in refusal(path)
        adapter = open_adapter(locate(path))
        assert (adapter.config, list(adapter.tensors)) == ({"r": 4}, ["lora_A"])


def test_overrides_merge_into_nested_objects(sharded):
    write_json(sharded / "config.json", {"attn": {"heads": 2, "clip": 8}, "rope": {"a": 1}})
    config = opened(sharded, attn={"heads": 4}, rope=None, new=[1]).config
    assert config == {"attn": {"heads": 4, "clip": 8}, "rope": None, "new": [1]}


def test_overrides_can_stand_in_for_the_config(sharded):
    (sharded / "config.json").unlink()
    assert "no config.json" in refusal(sharded)
    assert opened(sharded, model_type="llama").config == {"model_type": "llama"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "dims.json").write_text('{\r\n"name": "é"\r\n}\r\n', encoding)
    assert read_settings(locate(tmp_path / "dims.json")) == {"name": "é"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no file"),
        ("[1]", "JSON object"),
        ('{"a": 1,}', "line 1 column"),
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        pytest.param(LFS_POINTER, "git lfs pull", id="pointer"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "nested deeper", id="deep"),
        pytest.param("{}" + " " * limits.CONFIG_BYTES, "the limit is", id="large"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    if text:
        (tmp_path / "dims.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_settings(locate(tmp_path / "dims.json"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("", ["tokenizer.json", "tokenizer.model", "tokenizer_config.json"]),
        ("tokenizer.model", ["tokenizer.model", "tokenizer_config.json"]),
        ("mine.model", ["mine.model"]),
    ],
)
def test_finds_a_tokenizer(tmp_path, name, expected):
    touch(tmp_path, "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "mine.model")
    location, files = find_tokenizer(locate(tmp_path / name))
    assert (location, names(files)) == (locate(tmp_path), expected)


@pytest.mark.parametrize("name", ["", "tokenizer.py", "config.json", "absent"])
def test_refuses_what_is_no_tokenizer(folder, name):
    touch(folder, "tokenizer.py", "tokenizer_config.json")
    with pytest.raises(InputError, match="--tokenizer"):
        find_tokenizer(locate(folder / name))
