"""What trainers and Mistral save, against the model that it was made from."""

import argparse
import collections
import json
import pathlib
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from shardwright.errors import InputError
from shardwright.jobs.steps.planning import open_input
from shardwright.options import Options
from shardwright.sources import assembly, read_array
from shardwright.storage import locate
from tests.sources.folders import assert_same_arrays, opened, refusal, values, write_json
from tests.sources.trained import assert_parity, config_only, refused, weights_of
from tests.support.families import TinySource, llama_kin, tiny_source
from tests.support.local import convert_locally

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
NATIVE_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "^model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe": "feed_forward",
}
PARAMS = {
    **{"dim": 256, "n_layers": 3, "head_dim": 32, "hidden_dim": 320, "n_heads": 8},
    **{"n_kv_heads": 2, "norm_eps": 1e-3, "vocab_size": 331, "rope_theta": 50.0},
}


def native(weights):
    """With Mistral's names, and each rotated pair of rows side by side."""
    result = {}
    for name, tensor in weights.items():
        if re.search("[qk]_proj", name):
            halves = tensor.view(8 if "q_proj" in name else 2, 2, -1, 256)
            tensor = torch.stack([halves[:, 0], halves[:, 1]], 2).reshape(-1, 256)
        for pattern, replacement in NATIVE_NAMES.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def assert_holds_llama(folder):
    assert_same_arrays(values(opened(folder)), {k: v.numpy() for k, v in weights_of().items()})


def adam_state(weights):
    parameters = [torch.nn.Parameter(tensor.clone()) for tensor in list(weights.values())[:3]]
    optimizer = torch.optim.AdamW(parameters)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed") / "step-3"
    weights = tiny_source("llama").folder / "model.safetensors"
    command = [sys.executable, "-m", "tests.sources.save_distributed", weights, folder]
    subprocess.run(command, check=True, timeout=300)
    return config_only(folder)


def test_a_checkpoint_of_four_ranks(four_ranks, tmp_path):
    artifact = assert_parity(four_ranks, tmp_path, tiny_source("llama"))
    read = {file.name for file in artifact.manifest.source.files}
    assert read == {".metadata", "config.json", *(f"__{rank}_0.distcp" for rank in range(4))}


def test_any_window_of_an_assembled_tensor(four_ranks, monkeypatch):
    monkeypatch.setattr(assembly, "BAND_BYTES", 5000)
    view, draw = opened(four_ranks).tensors["lm_head.weight"].view(), random.Random(0)
    whole = weights_of()["lm_head.weight"].numpy()
    for _ in range(30):
        rows, columns = (sorted(draw.sample(range(size + 1), 2)) for size in whole.shape)
        window = read_array(view.slice(0, *rows).slice(1, *columns).transpose())
        np.testing.assert_array_equal(window, whole[slice(*rows), slice(*columns)].T)


@pytest.mark.parametrize(
    ("subfolder", "arrange"),
    [
        ("", lambda model: model),
        ("pytorch_model_fsdp_0", lambda model: {"model": model}),
        (
            "",
            lambda model: {
                "app": {"optim": {"master": model}, "model": model, "rng": [torch.ones(2)]}
            },
        ),
        (
            "",
            lambda model: (
                native(model)
                | {"freqs_cis": torch.ones(4), "train_state": {"step": torch.tensor(1)}}
            ),
        ),
    ],
    ids=["bare", "accelerate", "stateful", "torchtitan"],
)
def test_where_trainers_put_the_model(tmp_path, subfolder, arrange):
    dcp.save(arrange(weights_of()), checkpoint_id=config_only(tmp_path) / subfolder)
    assert_holds_llama(tmp_path)


def test_a_distributed_checkpoint_that_is_not_whole(four_ranks, tmp_path):
    for file in four_ranks.iterdir():
        if file.name != "__2_0.distcp":
            (tmp_path / file.name).symlink_to(file)
    assert "'__2_0.distcp' is missing" in refusal(tmp_path)
    (tmp_path / "__2_0.distcp").write_bytes((four_ranks / "__2_0.distcp").read_bytes()[:9000])
    assert "'__2_0.distcp' is truncated" in refusal(tmp_path)


def test_chunks_that_leave_a_hole(four_ranks, tmp_path):
    metadata = dcp.FileSystemReader(four_ranks).read_metadata()
    metadata.state_dict_metadata["model.lm_head.weight"].chunks.pop()
    (config_only(tmp_path) / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "'model.lm_head.weight' do not fill it" in refusal(tmp_path)


def test_damaged_metadata_is_refused_or_read(tmp_path):
    dcp.save({"model": {"a.weight": torch.ones(2, 3)}}, checkpoint_id=config_only(tmp_path))
    content, draw, refusals = (tmp_path / ".metadata").read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[draw.randrange(len(content))] = draw.randrange(256)
        (tmp_path / ".metadata").write_bytes(damaged)
        try:
            assert [array.tolist() for array in values(opened(tmp_path)).values()] == [
                [[1] * 3] * 2
            ]
        except InputError:
            refusals += 1
    assert refusals > 100


def source_of(path, **options):
    return open_input(locate(str(path)), Options(**options)).source


def test_a_distributed_checkpoint_beside_other_weights(tmp_path):
    dcp.save({"model": weights_of()}, checkpoint_id=config_only(tmp_path))
    save_file(weights_of(), tmp_path / "model.safetensors")
    assert "two checkpoints" in refused(tmp_path)
    assert source_of(tmp_path / ".metadata").container == "distributed"
    assert source_of(tmp_path, ignore=[".metadata"]).container == "safetensors"


@pytest.mark.parametrize(
    ("family", "changes", "params"),
    [
        ("mistral", {"sliding_window": 5}, {"sliding_window": "5"}),
        (
            "mixtral",
            {"num_local_experts": 4},
            {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
        ),
    ],
)
def test_mistrals_own_files(tmp_path, family, changes, params):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    model = llama_kin(family, tmp_path / "hub", rms_norm_eps=1e-3, rope_parameters=rope, **changes)
    weights = list(native(load_file(tmp_path / "hub/model.safetensors")).items())
    (source := tmp_path / "own").mkdir()
    if family == "mistral":
        save_file(dict(weights), source / "consolidated.safetensors")
    else:
        for n in range(2):
            save_file(
                dict(weights[n::2]), source / f"consolidated-0000{n + 1}-of-00002.safetensors"
            )
    write_json(source / "params.json", PARAMS | params)
    (source / "tokenizer.model.v3").write_text("pieces")
    artifact = assert_parity(source, tmp_path, TinySource(family, source, model))
    assert "tokenizer.model.v3" in {file.name for file in artifact.manifest.checkpoint.files}


@pytest.mark.parametrize(
    "params",
    [
        {"vision_encoder": {"a": 1}},
        {"yarn": {"factor": 4}},
        {"use_scaled_rope": True},
        {"causal": False},
        {"hidden_dim": None},
    ],
)
def test_params_that_mean_another_model(tmp_path, params):
    torch.save(native(weights_of()), tmp_path / "consolidated.00.pth")
    write_json(tmp_path / "params.json", PARAMS | params)
    assert next(iter(params)) in refusal(tmp_path)
    config = tiny_source("llama").folder / "config.json"
    source = source_of(tmp_path, config=config, ignore=["params.json"])
    assert source.config == json.loads(config.read_text())


def test_a_lightning_checkpoint(tmp_path):
    weights, source = weights_of(), config_only(tmp_path / "source")
    loop = argparse.Namespace(path=pathlib.Path("x"), seen={1, 2}, last=collections.deque([1.0]))
    loop.parent = loop
    state = collections.OrderedDict((f"model.{name}", t) for name, t in weights.items())
    saved = {"state_dict": state, "optimizer_states": [adam_state(weights)], "loops": loop}
    torch.save(saved | {"rng": np.random.RandomState(0).get_state()}, source / "last.ckpt")
    torch.save(loop, source / "training_args.bin")
    assert_parity(source, tmp_path, tiny_source("llama"))


@pytest.mark.parametrize(
    ("key", "file", "saving"),
    [
        ("state_dict", "pytorch_model.bin", {}),
        ("model", "ckpt.pt", {"_use_new_zipfile_serialization": False}),
        ("module", "mp_rank_00_model_states.pt", {"pickle_protocol": 5}),
    ],
)
def test_weights_under_a_key(tmp_path, key, file, saving):
    weights = weights_of()
    others = {"optimizer": adam_state(weights), "loss": torch.tensor(0.5), "seen": {"a"}}
    torch.save(others | {key: weights}, config_only(tmp_path) / file, **saving)
    assert_holds_llama(tmp_path)


def test_two_models_in_one_file(tmp_path):
    weights, source = weights_of(), config_only(tmp_path / "source")
    torch.save({"model": {k: v * 2 for k, v in weights.items()}, "ema": weights}, source / "a.pt")
    assert "--ignore 'ema.*'" in refused(source)
    assert_parity(
        source,
        tmp_path,
        tiny_source("llama"),
        ["trtllm"],
        ignore=["model.*"],
    )


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "_forward_module.model."),
        (r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_what_wrappers_leave_on_names(tmp_path, pattern, replacement):
    weights = {re.sub(pattern, replacement, name): t for name, t in weights_of().items()}
    save_file(weights, config_only(tmp_path) / "model.safetensors")
    assert_holds_llama(tmp_path)
    assert all(name == tensor.name for name, tensor in opened(tmp_path).tensors.items())


def test_names_that_collide_once_unwrapped(folder):
    weights = {"module.a.weight": torch.ones(1), "a.weight": torch.zeros(1)}
    save_file(weights, folder / "model.safetensors")
    assert "'a.weight' and 'module.a.weight'" in refusal(folder)


def test_assembled_tensors_quantise_to_the_same_bytes(four_ranks, tmp_path):
    options = {"tp": 2, "quant": "int8", "dtype": "float16", "unit_bytes": 50_000}
    chunked = convert_locally(four_ranks, tmp_path / "chunked", **options)
    whole = convert_locally(tiny_source("llama").folder, tmp_path / "whole", **options)
    assert chunked.manifest.checkpoint.files[:2] == whole.manifest.checkpoint.files[:2]
