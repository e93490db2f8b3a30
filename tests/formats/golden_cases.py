"""Sources with the dimensions of golden/trtllm-tensors, and plans held against its cases."""

import json
import tempfile
from functools import cache
from pathlib import Path

from safetensors import safe_open

from tests.families.checks import config_of
from tests.support.checkpoints import write_sparse_safetensors
from tests.support.families import write_source
from tests.support.local import plan_of_checkpoint

FAMILY_FILES = (
    *("bart", "dbrx", "gpt2", "grok1", "llama", "mbart", "mixtral"),
    *("phi3", "phi3-small", "qwen2", "starcoder", "starcoder2"),
)
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh")
_FOLDERS = tempfile.TemporaryDirectory(prefix="shardwright-golden-")


def _changes(family, config):
    """What turns the family's tiny source into the one that a golden config describes."""
    layers, inner = config["num_hidden_layers"], config["intermediate_size"]
    sizes = {"num_hidden_layers": layers, "intermediate_size": inner}
    rope = {"rope_type": "default", "rope_theta": config.get("rotary_base")}
    long_rope = {}
    if config.get("position_embedding_type") == "long_rope":
        factors = {
            f"{x}_factor": config[f"longrope_scaling_{x}_factors"] for x in ("short", "long")
        }
        original = {"original_max_position_embeddings": config["original_max_position_embeddings"]}
        long_rope = {"rope_type": "longrope"} | factors | original
    match family:
        case "gpt2" | "starcoder":
            return {"n_layer": layers, "n_inner": inner}
        case "bart" | "mbart":
            each = {"layers": layers, "ffn_dim": inner, "attention_heads": 8}
            both = {f"{role}_{key}": each[key] for role in ("encoder", "decoder") for key in each}
            return both | {"vocab_size": config["vocab_size"], "activation_function": "gelu"}
        case "dbrx":
            attention = {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 500000.0}
            experts = {"ffn_hidden_size": inner, "moe_num_experts": 4, "moe_top_k": 2}
            return {"n_layers": layers, "attn_config": attention, "ffn_config": experts}
        case "grok1":
            constants = {key: config[key] for key in ("max_attn_value", "attn_output_multiplier")}
            return sizes | constants | {"hidden_size": 256}
        case "phi3-small":
            mscales = {f"{x}_mscale": config.get(f"longrope_{x}_mscale") for x in ("short", "long")}
            return sizes | {
                "ff_intermediate_size": inner,
                "gegelu_limit": 20.0,
                "blocksparse_block_size": 64,
                "blocksparse_num_local_blocks": 16,
                "blocksparse_vert_stride": 8,
                "rope_scaling": long_rope | mscales if long_rope else None,
            }
        case "phi3":
            return sizes | {"rope_parameters": rope | long_rope} | (original if long_rope else {})
        case "llama":
            biases = {"attention_bias": "attn_bias" in config, "mlp_bias": "mlp_bias" in config}
            return sizes | biases | {"head_dim": config.get("head_size", 32)}
    return sizes | {"rope_parameters": rope}


@cache
def _source(family, changes, has_logits_bias):
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    write_source(family, folder, **json.loads(changes))
    if family in ("bart", "mbart") and not has_logits_bias:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            names = set(file.keys()) - {"final_logits_bias"}
            shapes = {name: ("float32", file.get_slice(name).get_shape()) for name in names}
        (folder / "model.safetensors").unlink()
        write_sparse_safetensors(folder, shapes)
    return folder


def plan_for(family, config, **options):
    """The plan for a source and options that correspond to a golden case's config."""
    changes = json.dumps(_changes(family, config))
    folder = _source(family, changes, config.get("has_lm_head_bias", False))
    mapping = config["mapping"]
    implied = {
        "tp": mapping["tp_size"],
        "pp": mapping["pp_size"],
        "moe_ep": mapping.get("moe_ep_size"),
        "dtype": config["dtype"],
        "parallel_embedding": config.get("use_parallel_embedding", False),
        "embedding_sharding_dim": config.get("embedding_sharding_dim", 0),
        "trtllm_version": "0.17",
    }
    return plan_of_checkpoint(folder, **implied | options)


def assert_matches(checkpoint_plan, case, tensor_sets):
    expected = case["config"]
    folder = {"EncoderModel": "encoder/", "DecoderModel": "decoder/"}.get(
        expected["architecture"], ""
    )
    files = {file.name: file for file in checkpoint_plan.output.tensor_files}
    for rank, table in enumerate(case.get("on_disk", case["ranks"])):
        products = files[f"{folder}rank{rank}.safetensors"].products
        found = {t.name: [list(t.shape), t.dtype] for product in products for t in product.tensors}
        assert found == tensor_sets[table]
    config = config_of(checkpoint_plan, folder)
    for key, value in expected.items():
        if key == "hidden_act" and value in TANH_GELUS:
            assert config[key] in TANH_GELUS
        elif key == "architecture":
            # These cases pin names and shapes, also of some splits that the class runs wrongly.
            assert config[key].removeprefix("NotLoadableAs") == value
        elif key == "attn_output_multiplier":
            assert config[key] == config["head_size"] ** -0.5, "the class ignores any other"
        elif key == "mapping" and "moe_ep_size" in config[key]:
            assert config[key] == {"moe_tp_size": value["tp_size"], "moe_ep_size": 1} | value
        else:
            assert config[key] == value, key
