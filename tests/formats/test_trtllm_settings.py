"""The settings and caveats that no golden case covers."""

from fnmatch import fnmatchcase

import pytest

from shardwright import InputError
from tests.families.checks import config_of, label
from tests.quantization.packed_sources import write_packed
from tests.quantization.support import SCHEMES, write_ids
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint

RENORMALISED = {"num_experts": 4, "top_k": 2, "normalization_mode": 1}
SETTINGS = {
    "mistral": {"architecture": "MistralForCausalLM", "hidden_act": "silu", "head_size": 64},
    "qwen3": {"architecture": "Qwen3ForCausalLM", "qwen_type": "qwen3", "attn_bias": False},
    "qwen3-moe": {
        "architecture": "Qwen3MoeForCausalLM",
        "qwen_type": "qwen3_moe",
        "hidden_act": "swiglu",
        "moe_intermediate_size": 192,
        "moe": RENORMALISED,
    },
    "dbrx-unnormalised": {"moe": RENORMALISED | {"normalization_mode": 0}, "clip_qkv": 1.5},
    "llama-biases": {"rotary_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {
        "rotary_base": 500000.0,
        "rotary_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "phi4-mini": {"rotary_pct": 0.75, "position_embedding_type": "long_rope"},
    "santacoder": {"gpt_variant": "santacoder", "num_key_value_heads": 1},
    "ft-rotary-gated": {"hidden_act": "swiglu", "bias": False, "rotary_pct": 0.5},
    "ft-gptj": {"position_embedding_type": "rope_gptj", "hidden_act": "geglu", "bias": True},
    "ft-alibi-post-norm": {"position_embedding_type": "alibi"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_class_is_told_what_the_source_computes(name):
    config = config_of(plan_of_checkpoint(tiny_source(name).folder))
    assert {key: config[key] for key in SETTINGS[name]} == SETTINGS[name]


def test_a_decoder_is_told_of_its_own_encoder():
    checkpoint_plan = plan_of_checkpoint(tiny_source("bart").folder)
    encoder, decoder = (
        config_of(checkpoint_plan, "encoder/"),
        config_of(checkpoint_plan, "decoder/"),
    )
    sizes = "num_hidden_layers", "num_attention_heads", "intermediate_size"
    assert [encoder[key] for key in sizes] == [2, 4, 192]
    assert [decoder[key] for key in sizes] == [3, 8, 320]
    assert (decoder["encoder_num_heads"], decoder["encoder_head_size"]) == (4, 64)
    assert decoder["has_lm_head_bias"]
    assert list(plan_of_checkpoint(tiny_source("nougat").folder).output.documents) == [
        "decoder/config.json"
    ]


@pytest.mark.parametrize(
    "name", ["gpt2", "llama3", "mixtral", "qwen3-moe", "dbrx", "phi4-mini", "mbart"]
)
def test_what_the_class_expresses_has_no_caveat(name):
    assert plan_of_checkpoint(tiny_source(name).folder, tp=2).output.caveats == ()


@pytest.mark.parametrize(
    ("name", "caveat"),
    [
        ("bart", "tanh form of GELU"),
        ("mistral", "max_attention_window_size to 5 for each layer"),
        ("qwen2-yarn-window", "to 5 for the layers that slide"),
        ("phi3-small", "3 dummy tokens"),
        ("grok1", "pad token"),
    ],
    ids=label,
)
def test_what_is_set_at_run_time_or_only_rounds_is_noted(name, caveat):
    [note] = plan_of_checkpoint(tiny_source(name).folder, builder="none").output.caveats
    assert caveat in note


def test_a_window_that_no_sequence_outgrows_has_no_caveat(tmp_path):
    source = write_source("mistral", tmp_path, sliding_window=4096)
    assert plan_of_checkpoint(source.folder).output.caveats == ()


@pytest.mark.parametrize(
    ("name", "scheme", "options", "reason"),
    [
        ("llama3", "smoothquant", {}, None),
        ("qwen2", "smoothquant", {}, None),
        ("qwen3", "smoothquant", {}, "no norms of queries and keys"),
        ("phi3-longrope", "smoothquant", {}, "no LongRoPE"),
        ("phi3-small", "smoothquant", {}, "no block-sparse attention"),
        ("llama", "smoothquant", {"lora_target_modules": "attn_q"}, "no run-time adapters"),
        ("gpt2", "fp8-per-token", {}, None),
        ("gpt2", "fp8-per-token", {"trtllm_version": "0.20"}, "before 1.1"),
        ("qwen2", "fp8-per-token", {}, "Qwen class"),
        ("mbart", "fp8-per-token", {}, "encoder-decoder"),
        ("llama", "fp8-per-token", {"exclude": "down_proj"}, "no exclusions"),
        ("gpt2", "int4-rtn", {"exclude": "mlp.fc", "tp": 2}, None),
        ("gpt2", "int4-rtn", {"exclude": "mlp.proj", "tp": 2}, "zeroes an excluded layer's bias"),
    ],
    ids=label,
)
def test_what_a_quantised_layer_lacks_is_named(name, scheme, options, reason, tmp_path):
    if scheme == "smoothquant":
        options = options | {"calibration": write_ids(tmp_path / "ids.jsonl")}
    caveats = plan_of_checkpoint(
        tiny_source(name).folder, **SCHEMES[scheme], **options
    ).output.caveats
    refusals = [caveat for caveat in caveats if "reject" in caveat]
    assert [reason in refusal for refusal in refusals] == ([True] if reason else [])


def test_gptq_experts_load_only_in_a_late_release(tmp_path):
    source = write_packed(tiny_source("mixtral"), tmp_path / "source", "awq").folder
    assert plan_of_checkpoint(source).output.caveats == ()
    assert "experts" in plan_of_checkpoint(source, trtllm_version="0.14").output.caveats[0]


def test_the_loader_is_kept_from_quantising_an_excluded_weight():
    checkpoint_plan = plan_of_checkpoint(
        tiny_source("llama").folder, quant="int8", exclude="down_proj"
    )
    patterns = config_of(checkpoint_plan)["quantization"]["exclude_modules"]
    for product in checkpoint_plan.output.tensor_files[0].products:
        weight = product.tensors[0]
        if weight.name.endswith((".qkv.weight", ".fc.weight", ".proj.weight")):
            is_matched = any(fnmatchcase(weight.name, pattern) for pattern in patterns)
            assert is_matched == (weight.dtype != "int8"), weight.name


def test_the_manifest_records_caveats_and_start_tokens(tmp_path):
    manifest = convert_locally(tiny_source("bart").folder, tmp_path).manifest
    assert ["GELU" in caveat for caveat in manifest.caveats] == [True]
    tokens = manifest.model.tokens
    assert (tokens.decoder_start, tokens.forced_bos, tokens.forced_eos) == (2, 0, 2)


def test_limits_for_run_time_adapters_reach_each_stack_that_has_the_module():
    options = {"lora_target_modules": "attn_q, Cross_Attn_V", "max_lora_rank": 16}
    checkpoint_plan = plan_of_checkpoint(tiny_source("bart").folder, **options)
    assert config_of(checkpoint_plan, "encoder/")["lora_target_modules"] == ["attn_q"]
    decoder = config_of(checkpoint_plan, "decoder/")
    assert (decoder["lora_target_modules"], decoder["max_lora_rank"]) == (
        ["attn_q", "cross_attn_v"],
        16,
    )


def test_an_adapter_module_that_the_model_lacks_is_refused():
    with pytest.raises(InputError, match="gpt2 has no mlp_gate; it has attn_qkv"):
        plan_of_checkpoint(tiny_source("gpt2").folder, lora_target_modules=["mlp_gate"])


def test_the_prompt_tuning_sizes_of_a_fastertransformer_folder_are_carried(tmp_path):
    source = write_source("ft-gpt", tmp_path, prompt_num_tasks=2, prompt_max_vocab_size=20)
    config = config_of(plan_of_checkpoint(source.folder))
    assert (config["prompt_num_tasks"], config["prompt_max_vocab_size"]) == (2, 20)


def test_releases_without_an_expert_mapping_get_none():
    folder = tiny_source("mixtral").folder
    assert (
        "moe_tp_size" not in config_of(plan_of_checkpoint(folder, trtllm_version="0.10"))["mapping"]
    )
    with pytest.raises(InputError, match=r"0\.11 or later"):
        plan_of_checkpoint(folder, tp=2, moe_ep=2, trtllm_version="0.10")
