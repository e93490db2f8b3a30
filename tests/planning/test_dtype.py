"""The dtype that a float32 source is given."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally


@pytest.mark.parametrize(
    ("name", "declared", "gpu", "expected"),
    [
        ("llama", {"dtype": "float32"}, "L40S", "bfloat16"),
        ("llama", {}, None, "bfloat16"),
        ("llama", {"dtype": "bfloat16"}, "L40S", "bfloat16"),
        ("llama", {"torch_dtype": "float16"}, "L40S", "float16"),
        ("llama", {"dtype": "float32"}, "T4", "float16"),
        ("starcoder2", {}, "L40S", "bfloat16"),
        ("gpt2", {"dtype": "float32"}, "L40S", "float16"),
        ("gpt2", {"dtype": "bfloat16"}, "L40S", "bfloat16"),
        ("mbart", {}, "L40S", "float16"),
    ],
)
@pytest.mark.parametrize("form", ["trtllm", "hf"])
def test_the_default_for_float32(name, declared, gpu, expected, form, tmp_path):
    file = write_source(name, tmp_path).folder / "config.json"
    config = json.loads(file.read_text())
    del config["dtype"]
    file.write_text(json.dumps(config | declared))
    assert shardwright.plan(tmp_path, gpu=gpu, format=form, builder="none").recipe.dtype == expected


def test_activations_beyond_float16_stay_finite_in_transformers(tmp_path):
    source = write_source("llama", tmp_path / "source")
    tensors = load_file(source.folder / "model.safetensors")
    for name, factor in (("gate", 500), ("up", 500), ("down", 1 / 100)):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"] *= factor
    save_file(tensors, source.folder / "model.safetensors")

    def is_finite(**options):
        artifact = convert_locally(source.folder, tmp_path / "dest", **options)
        folder = tmp_path / "dest" / artifact.manifest.checkpoint.folder
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return bool(model(torch.tensor([[3, 4, 5]])).logits.isfinite().all())

    assert is_finite(format="hf")
    assert not is_finite(format="hf", dtype="float16")


def test_the_id_waits_for_the_gpu_that_decides_the_dtype():
    folder = tiny_source("llama").folder
    assert shardwright.plan(folder).checkpoint_id is None
    assert shardwright.plan(folder, dtype="bfloat16").checkpoint_id
    assert shardwright.plan(tiny_source("gpt2").folder).checkpoint_id
