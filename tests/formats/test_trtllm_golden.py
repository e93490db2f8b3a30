"""Names, shapes, dtypes and settings against what TensorRT-LLM's own loader demands."""

import json

import pytest

from shardwright import InputError
from tests.families.checks import config_of
from tests.formats.golden_cases import FAMILY_FILES, assert_matches, plan_for

QUANT = {"none": "none", "W8A16": "int8", "W4A16": "int4"}
NEVER_WRITTEN = {
    "exclude_empty": "the default exclusions are left unsaid",
    "tp2cp2": "context-parallel ranks share the files of tp 2",
    "encoder_hidden384": "BART's stacks have one width",
}


def cases_of(golden, family):
    return json.loads((golden / "trtllm-tensors" / f"{family}.json").read_text())


def quant_of(label):
    return next((QUANT[word] for word in label.split("/") if word in QUANT), None)


@pytest.mark.parametrize("family", FAMILY_FILES)
def test_every_sound_case_is_matched(family, golden):
    recorded, checked = cases_of(golden, family), 0
    for label, case in recorded["cases"].items():
        is_sound = "error" not in case and "note" not in case
        if is_sound and quant_of(label) and not NEVER_WRITTEN.keys() & set(label.split("/")):
            checkpoint_plan = plan_for(family, case["config"], quant=quant_of(label))
            assert_matches(checkpoint_plan, case, recorded["tensor_sets"])
            checked += 1
    assert checked >= 12


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_padded_feed_forward_has_the_shapes_that_the_loader_rounds_up_to(family, golden):
    recorded = cases_of(golden, family)
    case = recorded["cases"]["tp2/W8A16/ffn320_padded"]
    checkpoint_plan = plan_for(family, case["config"], quant="int8")
    case["config"]["intermediate_size"] = 384
    assert_matches(checkpoint_plan, case, recorded["tensor_sets"])


@pytest.mark.parametrize(
    ("family", "label", "message"),
    [
        ("gpt2", "pp3/none/uneven_stages", "drop the last 1"),
        ("llama", "tp3/none/heads_do_not_divide", "--tp can be 1, 2, 4, 8"),
    ],
)
def test_cases_that_load_as_broken_models_are_refused(family, label, message, golden):
    config = cases_of(golden, family)["cases"][label]["config"]
    with pytest.raises(InputError, match=message):
        plan_for(family, config, quant=quant_of(label))


@pytest.mark.parametrize("family", ["bart", "mbart", "phi3", "phi3-small"])
def test_splits_that_the_class_cannot_express_are_not_given_to_it(family, golden):
    folder, faulty = "decoder/" if "bart" in family else "", 0
    for label, case in cases_of(golden, family)["cases"].items():
        if label.endswith("/none") and not label.startswith("encoder"):
            written = config_of(plan_for(family, case["config"]), folder)["architecture"]
            is_given = written == case["config"]["architecture"]
            splits_sparse_heads = (
                family == "phi3-small" and case["config"]["mapping"]["tp_size"] > 1
            )
            assert is_given == ("note" not in case and not splits_sparse_heads), label
            faulty += not is_given
    assert faulty


def test_the_later_encoder_decoder_names_differ_only_as_documented(golden):
    recorded = cases_of(golden, "mbart")
    renames = {
        "embedding.embedding_layernorm": "transformer.ln_embed",
        "embedding.vocab": "transformer.vocab",
        "embedding.position": "transformer.position",
        "encoder_layers": "transformer.layers",
        "decoder_layers": "transformer.layers",
        "final_layernorm": "transformer.ln_f",
    }

    def renamed(name):
        old = next((old for old in renames if name.startswith(old)), "")
        return renames.get(old, "") + name.removeprefix(old)

    tables = [{renamed(k): v for k, v in table.items()} for table in recorded["tensor_sets"]]
    for label in ("encoder/tp2pp2/none", "decoder/tp2pp2/none/vocab332"):
        case = recorded["cases"][label]
        assert_matches(plan_for("mbart", case["config"], trtllm_version="1.2"), case, tables)


@pytest.mark.parametrize("family", ["phi3", "phi3-small"])
def test_phi3_has_the_key_that_its_later_class_reads(family, golden):
    config = cases_of(golden, family)["cases"]["tp1/none"]["config"]
    assert config_of(plan_for(family, config, trtllm_version="1.2"))["rotary_pct"] == 1
