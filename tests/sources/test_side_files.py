"""What is carried beside the weights. transformers says what the folder then means."""

import json
import os
from pathlib import Path

import pytest
import tokenizers
import transformers

import shardwright
from shardwright.artifact.pulling import pull, wanted_files
from shardwright.jobs.summaries import plan_text
from shardwright.options import Options
from shardwright.planning import describe_source
from shardwright.runtime.tokenizer import Tokenizer
from shardwright.sources import limits
from shardwright.storage import locate
from tests.hf.consumer import convert
from tests.sources.folders import LFS_POINTER, opened, write_json
from tests.sources.test_ignoring import save_adapter
from tests.sources.trained import copy_of, refused
from tests.support.families import tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint

CARRIED = (
    *("LICENSE", "LICENSE-MODEL", "License.txt", "LICENSE.APACHE", "LICENSES/Apache-2.0.txt"),
    *("NOTICE", "Notice.md", "THIRD_PARTY_NOTICES.txt", "USE_POLICY.md", "COPYING", "README.md"),
    *("additional_chat_templates/tool_use.jinja", "video_preprocessor_config.json"),
    *("tokenizer.model.v7", "qwen.tiktoken", "merges.txt", "source.spm"),
)
LEFT = (
    *(".gitattributes", ".env", "._LICENSE", "train.log", "events.out.tfevents.1", "notes.txt"),
    *("trainer_state.json", "all_results.json", "training_args.bin", "optimizer.pt"),
    *("rng_state_0.pth", "pytorch_model.bin", "model.gguf", "license.pkl", "policy.pt", "train.py"),
)


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"version 2 of {name} in {folder.name}")


def save_tokenizer(folder, template=None, embedded=False, eos="a"):
    model = tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), chat_template=template, eos_token=eos
    )
    tokenizer.save_pretrained(folder, save_jinja_files=not embedded)


@pytest.fixture
def source(tmp_path):
    return copy_of(tmp_path / "source")


@pytest.fixture
def lora(tmp_path):
    return save_adapter(tiny_source("llama").folder, tmp_path / "lora").folder


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "trtllm"), ("llama", "hf"), ("nougat", "fastertransformer")]
)
def test_side_files_are_carried_recorded_and_pulled(tmp_path, family, kind):
    source = copy_of(tmp_path / "source", family)
    write(source, *CARRIED, *LEFT, "checkpoint-5/LICENSE")
    artifact = convert_locally(source, tmp_path / "dest", format=kind)
    target = tmp_path / "pulled"
    pull(artifact, wanted_files(artifact.manifest, (), target), target, lambda _: None)
    for name in CARRIED:
        assert (target / "checkpoint" / name).read_text() == (source / name).read_text()
    names = [file.name for file in artifact.manifest.checkpoint.files]
    assert len(names) == len(set(names))
    assert not {*LEFT, "checkpoint-5/LICENSE"} & set(names)
    assert {file.name for file in artifact.manifest.source.files if file.side_file} == set(CARRIED)


def test_plan_says_what_is_left_out(source):
    write(source, "LICENSE", "README.md", *LEFT, "runs/a/b", "runs/c")
    plan = shardwright.plan(source, ignore=["README.md"])
    assert plan.carried == ("generation_config.json", "LICENSE")
    assert plan.left_out.keys() == {*LEFT, "runs/", "README.md"}
    assert (plan.left_out["README.md"], plan.left_out["train.log"]) == ("--ignore", "a log")
    assert all(name in plan_text(plan) for name in plan.left_out)


def test_a_new_licence_makes_a_new_checkpoint(source):
    before = plan_of_checkpoint(source).id
    write(source, "train.log")
    assert plan_of_checkpoint(source).id == before
    write(source, "LICENSE")
    assert plan_of_checkpoint(source).id != before


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "LICENSE.pdf"])
def test_a_pointer_is_not_published(source, name):
    (source / name).write_text(LFS_POINTER)
    assert f"{name!r} is a Git LFS pointer" in refused(source)


def test_limits(source):
    write(source, "README.md", "LICENSE")
    os.truncate(source / "README.md", limits.DOCUMENT_BYTES + 1)
    assert shardwright.plan(source).left_out == {"README.md": "past the limit of 16 MiB"}
    os.truncate(source / "LICENSE", limits.DOCUMENT_BYTES + 1)
    assert "'LICENSE' has 16,777,217 bytes" in refused(source)
    write(source, "LICENSE", *(f"{n}.md" for n in range(limits.SIDE_FILES)))
    assert "the limits are 256" in refused(source)


def test_a_subfolder_that_may_not_be_read(source, monkeypatch):
    write(source, "lost+found/a", "additional_chat_templates/rag.jinja")
    scandir = os.scandir

    def guarded(path):
        if Path(path).name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert [file.name for file in opened(source).other_files] == [
        "additional_chat_templates/rag.jinja"
    ]


@pytest.mark.parametrize("kind", ["trtllm", "hf"])
def test_an_adapters_generation_config_wins_and_both_cards_stay(source, lora, tmp_path, kind):
    write(source, "README.md")
    write_json(lora / "generation_config.json", {"eos_token_id": [2, 17]})
    manifest = convert_locally(source, tmp_path / "dest", lora=lora, format=kind).manifest
    folder = tmp_path / "dest" / manifest.checkpoint.folder
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 17]
    assert manifest.model.tokens.eos == (2, 17)
    assert (folder / "README.md").read_text() == (source / "README.md").read_text()
    assert (folder / "adapter/README.md").read_text() == (lora / "README.md").read_text()
    assert {"generation_config.json", "README.md"} < {file.name for file in manifest.adapter.files}


@pytest.mark.parametrize("is_embedded_in_base", [False, True])
@pytest.mark.parametrize("saved", ["template", "settings", "tokenizer"])
def test_an_adapters_template_wins_wherever_each_is(
    source, lora, tmp_path, is_embedded_in_base, saved
):
    save_tokenizer(source, {"default": "a", "tool_use": "c"}, is_embedded_in_base)
    write_json(source / "special_tokens_map.json", {"eos_token": "a"})
    if saved == "template":
        (lora / "chat_template.jinja").write_text("b")
    else:
        save_tokenizer(lora, "b", embedded=True, eos="c")
    if saved == "settings":
        (lora / "tokenizer.json").unlink()
    artifact, folder = convert(source, tmp_path / "dest", lora=lora)
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    assert (loaded.chat_template, loaded.eos_token) == ("b", "a" if saved == "template" else "c")
    assert Tokenizer.of(artifact).encode_chat([{"role": "user", "content": ""}]) == [1]


def test_a_template_that_no_tokenizer_would_read(source, lora):
    save_tokenizer(source, "a", embedded=True)
    write_json(lora / "chat_template.json", {"chat_template": "b"})
    assert "Save it as chat_template.jinja" in refused(source, lora=lora)


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [
        ("special_tokens_map.json", {"eos_token": {"content": "b"}}, {"eos_token": "c"}),
        ("added_tokens.json", {"b": 1}, {"b": 1, "c": 2}),
    ],
)
def test_tokens_that_no_tokenizer_would_read(source, lora, name, same, other):
    settings = {"eos_token": "b", "added_tokens_decoder": {"1": {"content": "b"}}}
    write_json(source / "tokenizer_config.json", settings)
    write_json(lora / name, same)
    assert name in {copy.name for copy in plan_of_checkpoint(source, lora=lora).copies}
    write_json(lora / name, other)
    assert "Save the whole tokenizer there" in refused(source, lora=lora)


def test_no_vocabulary_of_the_base_outlives_the_adapters(source, lora):
    save_tokenizer(source)
    write(source, "added_tokens.json")
    write(lora, "tokenizer.model")
    names = {copy.name for copy in plan_of_checkpoint(source, lora=lora).copies}
    assert names == {
        "tokenizer.model",
        "tokenizer_config.json",
        "generation_config.json",
        "README.md",
    }


def test_code_is_gathered_only_for_an_auto_map(source):
    write(source, "modeling_x.py", ".hidden.py", "scripts/train.py")
    assert describe_source(locate(source), Options()).code == ()
    config = json.loads((source / "config.json").read_text())
    write_json(source / "config.json", config | {"auto_map": {"AutoModel": "modeling_x.X"}})
    assert [copy.name for copy in describe_source(locate(source), Options()).code] == [
        "modeling_x.py"
    ]
    assert "modeling_x.py" not in {copy.name for copy in plan_of_checkpoint(source).copies}
