"""What lies beside the model is followed, refused, or left out with `--ignore`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright
from tests.sources.folders import write_json
from tests.sources.trained import assert_parity, copy_of, refused, weights_of
from tests.support.families import TinySource, tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.verification.support import verification_of


def save_adapter(base, folder, name="default"):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config, adapter_name=name)
    tuned.save_pretrained(folder)
    return TinySource("llama", folder, tuned.eval())


def test_an_adapter_in_the_models_folder(tmp_path):
    source = copy_of(tmp_path / "source")
    tuned = save_adapter(source, source)
    other = save_adapter(tiny_source("llama").folder, tmp_path / "other")
    for message in (
        refused(source),
        refused(source / "model.safetensors"),
        refused(source, lora=other.folder),
    ):
        assert "--lora" in message
        assert "--ignore 'adapter_*'" in message
    assert_parity(source, tmp_path / "merged", tuned, ["trtllm"], lora=source)
    base = assert_parity(source, tmp_path, tiny_source("llama"), ["trtllm"], ignore=["adapter_*"])
    assert base.manifest.source.ignored_files == (
        "adapter_config.json",
        "adapter_model.safetensors",
    )
    assert_parity(
        source, tmp_path / "third", other, ["trtllm"], lora=other.folder, ignore=["adapter_*"]
    )


def test_a_named_adapter_in_a_subfolder(tmp_path):
    source = copy_of(tmp_path / "source")
    save_adapter(source, source, "sql")
    assert f"--lora '{source}/sql'" in refused(source)
    assert plan_of_checkpoint(source, lora=source / "sql").adapter
    assert plan_of_checkpoint(source, ignore=["sql/"]).adapter is None
    (source / "sql").rename(source / "checkpoint-20")
    assert shardwright.plan(source).left_out["checkpoint-20/"] == "a subfolder"


def test_what_was_trained_beside_an_adapter(tmp_path):
    source = tiny_source("llama").folder
    tuned = save_adapter(source, lora := tmp_path / "lora")
    torch.save({"model.norm.weight": torch.ones(256)}, lora / "non_lora_trainables.bin")
    assert "--ignore non_lora_trainables.bin" in refused(source, lora=lora)
    head = {"base_model.model.v_head.weight": torch.ones(1, 256)}
    save_file(
        load_file(lora / "adapter_model.safetensors") | head, lora / "adapter_model.safetensors"
    )
    made = assert_parity(
        source, tmp_path, tuned, ["trtllm"], lora=lora, ignore=["non_lora*", "v_head.*"]
    )
    assert made.manifest.adapter.ignored_tensors == tuple(head)


def test_ignored_tensors_through_verification_and_a_rebuild(tmp_path):
    source = copy_of(tmp_path / "source")
    save_file(
        weights_of() | {"module.v_head.weight": torch.ones(1, 256)}, source / "model.safetensors"
    )
    assert "v_head.weight" in refused(source)
    assert "'vhead.*' matches no tensor or file" in refused(source, ignore=["v_head.*", "vhead.*"])
    assert shardwright.plan(source, ignore=["v_head.*"]).ignored == {
        "module.v_head.weight": "--ignore"
    }
    assert_parity(source, tmp_path, tiny_source("llama"), ignore=["v_head.*"])
    rebuilt = convert_locally(tmp_path / "trtllm", tmp_path / "rebuilt")
    assert rebuilt.manifest.source.ignored_tensors == ("module.v_head.weight",)
    assert verification_of(rebuilt).passed
    assert "--ignore is" in refused(tmp_path / "trtllm", ignore=["lm_head.*"])


def test_ignoring_a_stored_head_changes_the_id(tmp_path):
    source = copy_of(tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    write_json(source / "config.json", config | {"tie_word_embeddings": True})
    assert plan_of_checkpoint(source).id != plan_of_checkpoint(source, ignore=["lm_head.weight"]).id


@pytest.mark.parametrize(
    "name", ["tuned.safetensors", "final/model.safetensors", "tuned.safetensors.index.json"]
)
def test_transformers_weights_is_followed(tmp_path, name):
    source, shard = copy_of(tmp_path / "source"), name.removesuffix(".index.json")
    (source / "final").mkdir()
    weights = {key: tensor * 1.1 for key, tensor in weights_of().items()}
    save_file(weights, source / shard, {"format": "pt"})
    if name != shard:
        write_json(source / name, {"metadata": {}, "weight_map": dict.fromkeys(weights, shard)})
    config = json.loads((source / "config.json").read_text())
    write_json(source / "config.json", config | {"transformers_weights": name})
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert_parity(source, tmp_path, TinySource("llama", source, model), ["trtllm"])


def test_verification_reads_only_what_the_build_read(tmp_path):
    source = copy_of(tmp_path / "source")
    (source / "README.md").write_text("first")
    artifact = convert_locally(source, tmp_path / "dest", dtype="float32")
    save_adapter(source, source)
    shutil.copy(source / "model.safetensors", source / "model-00001-of-00001.safetensors")
    assert verification_of(artifact).passed
