import json
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from shardwright.binding.adapter_settings import read_adapter_settings
from shardwright.errors import InputError
from shardwright.sources import limits
from tests.adapters.support import adapted, change_settings, change_tensors
from tests.support.families import tiny_source
from tests.support.local import plan_of_checkpoint

Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    adapted("llama", folder, target_modules=["q_proj"])
    return folder


@pytest.fixture
def lora(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "lora")


def refusal(lora, name="llama"):
    with pytest.raises(InputError, match="--lora") as caught:
        plan_of_checkpoint(tiny_source(name).folder, lora=lora)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("lora_bias", True),
        ("target_parameters", ["mlp.down_proj.weight"]),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("init_lora_weights", "pissa"),
        ("use_qalora", True),
        ("lora_alpha", 0),
        ("alpha_pattern", {"q_proj": 0}),
        ("target_modules", ["k_proj"]),
        ("target_modules", ["q_proj", "k_proj"]),
        ("target_modules", ["q_proj", "lm_head"]),
        ("target_modules", r".*\.[qk]_proj"),
        ("modules_to_save", ["lm_head"]),
        ("modules_to_save", ["norm"]),
        ("modules_to_save", ["input_layernorm"]),
        ("kasa_config", {"beta": 0.1}),
        ("r", 0),
        ("lora_alpha", "many"),
        ("rank_pattern", {"q_proj": 1.5}),
    ],
)
def test_an_option_is_refused_by_name(key, value, lora):
    change_settings(lora, **{key: value})
    assert key in refusal(lora)


@pytest.mark.parametrize("change", [{"layers_to_transform": [0]}, {"exclude_modules": ".*1.*"}])
def test_factors_that_peft_would_not_load(change, lora):
    change_settings(lora, **change)
    assert "PEFT would not load" in refusal(lora)


def test_an_unknown_option_of_a_newer_peft(lora):
    change_settings(lora, peft_version="1.4.0", an_option_of_next_year=1)
    assert "an_option_of_next_year" in refusal(lora)


def test_an_adapter_that_was_never_trained(lora):
    change_tensors(lora, lambda tensors: {n: t * ("lora_A" in n) for n, t in tensors.items()})
    assert "its factors are zero" in refusal(lora)


def test_an_adapter_of_only_the_part_that_is_left_out(tmp_path):
    adapted("nougat", tmp_path, target_modules=r"encoder\..*(query|q_proj)")
    assert "would change nothing" in refusal(tmp_path, "nougat")


def test_a_bias_for_a_layer_without_one(tmp_path):
    adapted("llama", tmp_path, target_modules=["q_proj"], lora_bias=True)
    assert "lora_bias" in refusal(tmp_path)


def test_experts_that_were_not_saved(tmp_path):
    adapted("mixtral", tmp_path, target_modules="all-linear")
    change_tensors(
        tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "experts" not in n}
    )
    assert "target_parameters" in refusal(tmp_path, "mixtral")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({f"{Q}.lora_B.weight": None}, "needs lora_A, lora_B"),
        ({f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None}, "layers.1.self_attn.q_proj"),
        ({f"{Q}.lora_B.weight": torch.ones(0)}, "ZeRO-3"),
        ({f"{Q}.lora_A.other.weight": torch.ones(16, 256)}, "several adapters"),
        ({f"{Q}.lora_A.default.weight": torch.ones(16, 256)}, "two names"),
        ({f"{Q}.weight": torch.ones(512, 256)}, "PEFT would not load"),
        ({f"{Q}.lora_A.weight": torch.ones(8, 256)}, "[16, 256]"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(512)}, "lora_magnitude_vector"),
        ({f"{Q.replace('.1.', '.7.')}.lora_A.weight": torch.ones(16, 256)}, "layers.7"),
        ({"base_model.model.score.weight": torch.ones(2, 256)}, "score.weight"),
        ({"base_model.model.model.norm.weight": torch.ones(128)}, "norm.weight"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(400, 256)}, "lm_head.weight"),
    ],
)
def test_every_tensor_must_fit(change, named, lora):
    change_tensors(lora, lambda tensors: tensors | change)
    assert named in refusal(lora)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "grok1"])
def test_an_adapter_of_another_model(name, lora):
    assert "trained on this model" in refusal(lora, name)


def test_a_pattern_that_is_no_regular_expression():
    with pytest.raises(InputError, match=r"q_\(proj"):
        read_adapter_settings({"rank_pattern": {"q_(proj": 4}}).rank("q_proj")


def test_a_pattern_that_backtracks_for_ever(monkeypatch):
    monkeypatch.setattr(limits, "FOREIGN_CODE_SECONDS", 0.05)
    settings = read_adapter_settings({"rank_pattern": {"(.*)*k_proj": 4}})
    with pytest.raises(InputError, match="takes over"):
        settings.rank(Q)


def test_pefts_defaults_are_accepted():
    settings = read_adapter_settings(json.loads(json.dumps(peft.LoraConfig().to_dict())))
    assert (settings.rank(Q), settings.factor(Q)) == (8, 1)


words = st.lists(st.sampled_from(["a", "ab", "b", "1", "11"]), min_size=1, max_size=3).map(".".join)


@given(st.dictionaries(words | words.map("^{}".format), st.integers(1, 7), max_size=4), words)
def test_patterns_match_as_pefts_do(ranks, module):
    expected = ranks.get(get_pattern_key(ranks, module), 8)
    assert read_adapter_settings({"rank_pattern": ranks}).rank(module) == expected


@given(st.sets(words, min_size=1), st.sets(words), st.sets(st.sampled_from([1, 11])), words)
def test_targets_match_as_pefts_do(targets, excluded, layers, ending):
    options = {"target_modules": list(targets), "exclude_modules": list(excluded)}
    options["layers_to_transform"], module = list(layers), f"model.layers.1.{ending}"
    expected = bool(check_target_module_exists(peft.LoraConfig(**options), module))
    assert read_adapter_settings(options).targets_module(module) == expected
