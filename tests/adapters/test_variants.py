"""DoRA, trainable tokens, biases, and what trainers leave in an adapter's names and settings."""

import numpy as np
import peft
import pytest

from shardwright import models
from shardwright.sources import open_adapter, open_source, read_array
from shardwright.storage import locate
from shardwright.weights import adapted as operations
from tests.adapters.support import adapted, assert_equals, change_settings, change_tensors, merged
from tests.hf.consumer import their_logits
from tests.support.local import convert_locally
from tests.support.tiny import VOCAB
from tests.verification.support import verification_of

LAST = VOCAB - 1
SOME = [LAST, *range(0, 300, 3)]
NEW = [7, VOCAB + 1, VOCAB]
DORA = {"use_dora": True, "target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", DORA),
        ("gpt2", DORA | {"target_modules": ["c_attn", "c_proj", "wte", "wpe", "lm_head"]}),
        ("llama", {"trainable_token_indices": SOME}),
        ("llama", {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": [4, 2]}}),
        ("qwen2", {"trainable_token_indices": SOME}),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": SOME}}),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": [4, 2]}}),
        ("qwen2", {"trainable_token_indices": NEW, "vocab_size": VOCAB + 2}),
        ("bart", {"trainable_token_indices": SOME}),
        ("qwen2", {"config": peft.TrainableTokensConfig(token_indices=SOME)}),
        ("starcoder2", {"lora_bias": True, "bias": "all"}),
        ("qwen2", {"bias": "lora_only"}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"velora_config": {"num_groups": 4}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_variant_equals_the_model_that_was_trained(name, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **{"target_modules": ["q_proj"]} | options)
    assert_equals(source, tmp_path / "lora", tmp_path / "out")


def test_new_tokens_need_no_table_if_all_of_them_were_trained(tmp_path):
    lora = tmp_path / "lora"
    source = adapted(
        "qwen2", lora, VOCAB + 2, target_modules=["q_proj"], trainable_token_indices=NEW
    )
    source.model.save_pretrained(lora, save_embedding_layers=False)
    assert_equals(source, lora, tmp_path / "out")


def test_a_trainers_names_and_keys(tmp_path):
    lora = tmp_path / "lora"
    options = DORA | {"modules_to_save": ["lm_head"], "trainable_token_indices": SOME}
    source = adapted("llama", lora, **options)
    state = source.model.state_dict()
    trained = [name for name, value in source.model.named_parameters() if value.requires_grad]

    def wrapped(name):
        name = name.replace(".default", ".sft").replace(".mlp.", "._fsdp_wrapped_module.mlp.")
        return "module." + name.replace("base_model.model.", "base_model.model._orig_mod.")

    change_tensors(lora, lambda _: {wrapped(name): state[name] for name in trained})
    change_settings(lora, unsloth_training_method="lora", loraplus_lr_ratio=16)
    assert_equals(source, lora, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", DORA | {"target_modules": ["c_attn", "wte"]}),
        ("qwen2", DORA | {"trainable_token_indices": SOME}),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("mixtral-fused", {"target_modules": "all-linear"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hugging_face_folder_equals_the_model_that_was_trained(name, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **options)
    options = {"lora": tmp_path / "lora", "format": "hf", "dtype": "float32"}
    artifact = convert_locally(source.folder, tmp_path / "out", **options)
    folder, inputs = tmp_path / "out" / artifact.manifest.checkpoint.folder, source.inputs()
    np.testing.assert_allclose(their_logits(folder, **inputs), source.logits(**inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"), [("llama", DORA), ("mixtral", {"target_modules": "all-linear"})]
)
def test_a_quantised_merge_verifies_whatever_the_units(name, options, tmp_path):
    source = adapted(name, tmp_path / "lora", **options)
    options = {"lora": tmp_path / "lora", "tp": 2, "quant": "int8", "dtype": "float16"}
    large = convert_locally(source.folder, tmp_path / "a", **options)
    small = convert_locally(source.folder, tmp_path / "b", unit_bytes=1, **options)
    for rank in ("rank0.safetensors", "rank1.safetensors"):
        a, b = (tmp_path / x / large.manifest.checkpoint.folder / rank for x in "ab")
        assert a.read_bytes() == b.read_bytes()
    assert verification_of(small).passed


def test_any_part_of_a_matrix_is_normalised_as_the_whole_is(tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "NORM_BAND_ELEMENTS", 1000)
    options = DORA | {"target_modules": ["o_proj", "embed_tokens"]}
    source = adapted("llama", tmp_path, **options)
    opened = open_source(locate(source.folder)), open_adapter(locate(tmp_path))
    tensors = models.with_adapter(*opened)[0].adapted
    expected = merged(source).model.state_dict()
    for name in ("model.embed_tokens.weight", "model.layers.1.self_attn.o_proj.weight"):
        part = tensors[name].slice(1, 20, 90).slice(0, 3, 40).slice(1, 5, 9)
        np.testing.assert_allclose(
            part.evaluate(read_array), expected[name][3:40, 25:29], atol=1e-6
        )
        assert all(view.shape[0] <= 37 for view in part.views())
