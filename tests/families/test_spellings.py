"""The same model, as other releases of transformers and as the hub's repositories store it."""

import numpy as np
import pytest

from tests.families.checks import EXACT, assert_converts_like, edited
from tests.formats.stored import checkpoint_folder
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint


def as_transformers_4(config, type_key="type", type_name=None):
    rope = config.pop("rope_parameters")
    for key in ("rope_theta", "partial_rotary_factor"):
        config |= {key: rope.pop(key)} if key in rope else {}
    kind = type_name or rope["rope_type"]
    scaling = {key: value for key, value in rope.items() if key not in ("type", "rope_type")}
    config["rope_scaling"] = None if kind == "default" else scaling | {type_key: kind}
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if "num_local_experts" in config and config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")


def without(*keys):
    return lambda entries: [entries.pop(key) for key in keys]


def renamed(change):
    def rename(tensors):
        old = dict(tensors)
        tensors.clear()
        tensors |= {change(name): tensor for name, tensor in old.items()}

    return rename


def replacing(old, new):
    return renamed(lambda name: name.replace(old, new))


def adding(name, values):
    return lambda stored: stored.update({name: values})


SAME_MODELS = {
    "llama3-v4": ("llama3", lambda config: as_transformers_4(config, "rope_type"), None),
    "linear-v4": ("llama-biases", as_transformers_4, None),
    "yarn-window-v4": ("qwen2-yarn-window", as_transformers_4, None),
    "qwen3-moe-v4": ("qwen3-moe", as_transformers_4, None),
    "phi3-su": ("phi3-longrope", lambda config: as_transformers_4(config, type_name="su"), None),
    "phi3-yarn": (
        "phi3-longrope",
        lambda config: as_transformers_4(config, type_name="yarn"),
        None,
    ),
    "phi4-v4": ("phi4-mini", as_transformers_4, None),
    "stale-type": ("llama3", lambda config: config["rope_parameters"].update(type="linear"), None),
    "mixtral-defaults": (
        "mixtral",
        without("rope_parameters", "rms_norm_eps", "sliding_window"),
        None,
    ),
    "starcoder2-defaults": ("starcoder2", without("tie_word_embeddings", "use_bias"), None),
    "letter-case": ("phi3-small", lambda config: config.update(hidden_act="GeGELU"), None),
    "dbrx-published": ("dbrx", without("rope_parameters"), None),
    "dbrx-saved-again": (
        "dbrx",
        lambda config: config["rope_parameters"].update(rope_theta=1e4),
        None,
    ),
    "gpt2-published": ("gpt2", without("tie_word_embeddings"), replacing("transformer.", "")),
    "gpt2-masks": (
        "gpt2",
        None,
        adding("transformer.h.0.attn.bias", np.tri(4, dtype="u1")[None, None]),
    ),
    "llama-inv-freq": (
        "llama",
        None,
        adding(
            "model.layers.0.self_attn.rotary_emb.inv_freq",
            (1e4 ** -(np.arange(32) / 32)).astype("f2"),
        ),
    ),
    "tied-under-the-head": ("qwen2", None, replacing("model.embed_tokens", "lm_head")),
    "bart-large-cnn": ("bart", None, replacing("model.shared", "model.decoder.embed_tokens")),
    "bart-without-a-head": ("bart", None, replacing("model.", "")),
    "bart-from-fairseq": ("bart", None, adding("model.encoder.version", np.ones(1, "f4"))),
    "mbart-under-the-head": ("mbart", None, replacing("model.shared", "lm_head")),
}


def published_bytes(artifact):
    folder = checkpoint_folder(artifact)
    files = artifact.manifest.checkpoint.files
    return {f.name: (folder / f.name).read_bytes() for f in files if "generation" not in f.name}


@pytest.mark.parametrize("case", SAME_MODELS)
def test_another_spelling_gives_the_same_checkpoint(case, tmp_path):
    name, config, tensors = SAME_MODELS[case]
    folders = tiny_source(name).folder, edited(name, tmp_path / "in", config, tensors)
    clean, other = (convert_locally(f, tmp_path / str(n), **EXACT) for n, f in enumerate(folders))
    assert other.manifest.blocks == clean.manifest.blocks
    assert published_bytes(other) == published_bytes(clean)


@pytest.mark.parametrize(
    ("stated", "window"),
    [({}, 4096), ({"sliding_window": None}, None), ({"sliding_window": 8192}, None)],
)
def test_mistrals_window_is_on_unless_null_or_out_of_reach(stated, window, tmp_path):
    def change(config):
        del config["sliding_window"]
        config |= stated | {"max_position_embeddings": 8192}

    model = plan_of_checkpoint(edited("mistral", tmp_path / "in", change)).blocks
    assert model.decoder.layers[0].attention.window == window


def test_phi3_small_bans_the_published_dummy_tokens_when_the_config_lists_none(tmp_path):
    sizes = {"vocab_size": 100352, "hidden_size": 16, "dummy_token_indices": None}
    banned = plan_of_checkpoint(
        write_source("phi3-small", tmp_path, **sizes).folder
    ).blocks.decoder.head.banned_tokens
    assert sorted(set(range(100256, 100352)) - set(banned)) == [
        100257,
        100261,
        100262,
        100263,
        100266,
    ]


def test_a_fastertransformer_folder_is_split_afresh_however_it_was_stored(tmp_path):
    sources = [write_source("ft-gpt", tmp_path / f"in{n}", ranks=n) for n in (1, 4)]
    one, four = (convert_locally(s.folder, s.folder / "out", tp=2, quant="int8") for s in sources)
    assert published_bytes(one) == published_bytes(four)


def test_nougat_takes_states_that_are_already_projected(tmp_path):
    source = write_source("nougat", tmp_path / "in", encoder_width=32)
    assert_converts_like(source, source.folder, tmp_path / "out")
