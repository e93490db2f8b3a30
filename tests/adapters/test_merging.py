import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters.support import adapted, assert_equals, merged
from tests.support.families import tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.support.tiny import VOCAB
from tests.verification.support import verification_of

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "starcoder": "all-linear",
    "starcoder-multi-head": "all-linear",
    "starcoder2": "all-linear",
    "llama": "all-linear",
    "mistral": "all-linear",
    "qwen2": "all-linear",
    "qwen3": "all-linear",
    "phi3": ["qkv_proj", "gate_up_proj"],
    "mixtral": ATTENTION,
    "qwen3-moe": ATTENTION,
    "dbrx": ["Wqkv", "out_proj", "router.layer"],
    "bart": "all-linear",
    "mbart": ["q_proj", "v_proj", "fc1"],
    "nougat": "all-linear",
}
MORE_TOKENS = VOCAB + 6


@pytest.mark.parametrize("name", TARGETS)
def test_every_family_equals_pefts_merge(name, tmp_path):
    source = merged(adapted(name, tmp_path / "lora", target_modules=TARGETS[name]))
    inputs = source.inputs()
    assert np.abs(source.logits(**inputs) - tiny_source(name).logits(**inputs)).max() > 0.1
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_alpha": 6},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 4, "[kv]_proj": 2, "proj": 3},
            "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 7, "v_proj": 1},
        },
        {"modules_to_save": ["norm", "lm_head", "mlp"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["rslora", "patterns", "modules_to_save", "embeddings"],
)
def test_options_equal_pefts_merge(options, tmp_path):
    source = adapted("llama", tmp_path / "lora", **{"target_modules": ATTENTION} | options)
    assert_equals(merged(source), tmp_path / "lora", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"target_modules": ["lm_head"]}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"vocab_size": MORE_TOKENS}),
        ("qwen2", {"vocab_size": MORE_TOKENS, "target_modules": ["embed_tokens"]}),
        ("qwen2", {"vocab_size": MORE_TOKENS, "modules_to_save": ["embed_tokens"]}),
        ("llama", {"vocab_size": MORE_TOKENS, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"target_modules": ["wte", "wpe"]}),
        ("bart", {"vocab_size": MORE_TOKENS}),
        ("bart", {"modules_to_save": ["decoder.embed_tokens"]}),
        ("mbart", {"target_modules": ["encoder.embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_changed_tables_equal_the_model_that_was_trained(name, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **{"target_modules": ["q_proj"]} | options)
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "old", "new", "options"),
    [
        ("gpt2", "transformer.", "", {"target_modules": ["c_attn"], "vocab_size": MORE_TOKENS}),
        ("bart", "shared", "decoder.embed_tokens", {"vocab_size": MORE_TOKENS}),
        ("bart", "shared", "decoder.embed_tokens", {"modules_to_save": ["decoder.embed_tokens"]}),
    ],
)
def test_a_source_with_the_hubs_names(name, old, new, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **options)
    shutil.copy(source.folder / "config.json", tmp_path)
    tensors = load_file(source.folder / "model.safetensors")
    save_file({k.replace(old, new): v for k, v in tensors.items()}, tmp_path / "model.safetensors")
    assert_equals(source, tmp_path / "lora", tmp_path / "out", folder=tmp_path)


def test_the_merge_comes_before_quantisation(tmp_path):
    source = merged(adapted("phi3", tmp_path / "lora", target_modules=TARGETS["phi3"]))
    source.model.save_pretrained(tmp_path / "merged")
    options = {"tp": 2, "quant": "int8", "dtype": "float16"}
    ours = convert_locally(source.folder, tmp_path / "a", lora=tmp_path / "lora", **options)
    pefts = convert_locally(tmp_path / "merged", tmp_path / "b", **options)
    found, expected = (
        load_file(
            f"{artifact.location.url}/{artifact.manifest.checkpoint.folder}/rank1.safetensors"
        )
        for artifact in (ours, pefts)
    )
    for name in ("attention.qkv", "mlp.fc"):
        key = f"transformer.layers.1.{name}.weight"
        assert found[key].dtype == torch.int8
        assert (found[key] != expected[key]).float().mean() < 1e-3
    assert verification_of(ours).passed


def test_the_adapter_is_part_of_the_id_and_the_manifest(tmp_path):
    lora, folder = tmp_path / "lora", tiny_source("llama").folder
    adapted("llama", lora, target_modules=["q_proj"])
    manifest = convert_locally(folder, tmp_path / "out", lora=lora).manifest
    assert manifest.adapter.url == str(lora)
    names = [file.name for file in manifest.adapter.files if not file.side_file]
    assert names == ["adapter_config.json", "adapter_model.safetensors"]
    assert (
        plan_of_checkpoint(folder, lora=lora).id
        == manifest.checkpoint.id
        != plan_of_checkpoint(folder).id
    )
    adapted("llama", lora, target_modules=["q_proj"], lora_alpha=33)
    assert plan_of_checkpoint(folder, lora=lora).id != manifest.checkpoint.id


def test_the_adapters_tokenizer_replaces_the_sources(tmp_path):
    source, lora = tmp_path / "source", tmp_path / "lora"
    shutil.copytree(adapted("llama", lora, target_modules=["q_proj"]).folder, source)
    (source / "tokenizer.json").write_text("{}")

    def folder_of_tokenizer(**options):
        copies = plan_of_checkpoint(source, lora=lora, **options).copies
        return next(copy.location.url for copy in copies if copy.name == "tokenizer.json")

    assert folder_of_tokenizer() == str(source)
    (lora / "tokenizer.json").write_text("{}")
    assert folder_of_tokenizer() == str(lora)
    assert folder_of_tokenizer(tokenizer=source) == str(source)
