"""Tiny random sources of the families that transformers cannot save."""

import json

import numpy as np
from safetensors.numpy import save_file

from shardwright.weights import DTYPES
from tests.support.checkpoints import grok1_tensors, write_grok1
from tests.support.tiny import POSITIONS, VOCAB

GROK1 = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "attn_output_multiplier": 32**-0.5,
    "max_attn_value": 3.0,
    "max_position_embeddings": POSITIONS,
}
PHI3_SMALL = {
    "model_type": "phi3small",
    "architectures": ["Phi3SmallForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "ff_intermediate_size": 320,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": POSITIONS,
    "attention_bias": False,
    "hidden_act": "gegelu",
    "gegelu_limit": 1.5,
    "layer_norm_epsilon": 1e-5,
    "rope_embedding_base": 1000000,
    "rope_position_scale": 1.0,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 1.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 2,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "blocksparse_homo_head_pattern": False,
    "dummy_token_indices": [0, 300, 330],
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FASTERTRANSFORMER = {
    "n_embd": 256,
    "n_head": 8,
    "n_layer": 3,
    "n_inner": 320,
    "n_positions": POSITIONS,
    "vocab_size": VOCAB,
    "activation_function": "gelu_new",
    "storage_dtype": "float32",
}


def _drawn(random, name, shape, inputs):
    noise = random.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise * np.float32(inputs**-0.5)
    return noise * np.float32(0.1) + np.float32("bias" not in name)


def grok1_arrays(dims):
    random = np.random.default_rng(0)

    def values(name, dtype, shape):
        if dtype == "int8":
            return random.integers(-127, 128, shape)
        if name.endswith(".scales"):
            return random.uniform(0.5, 2, shape) / (73 * dims["hidden_size"] ** 0.5)
        return _drawn(random, name, shape, dims["hidden_size"])

    return {
        name: values(name, dtype, shape).astype(DTYPES[dtype])
        for name, (dtype, shape) in grok1_tensors(dims).items()
    }


def grok1(folder, **changes):
    """`ckpt-0`, with the dimensions in a config.json beside it."""
    dims = GROK1 | changes
    write_grok1(folder, dims, grok1_arrays(dims))
    (folder / "config.json").write_text(json.dumps(dims))


def phi3_small(folder, **changes):
    random, config = np.random.default_rng(0), PHI3_SMALL | changes
    hidden, inner = config["hidden_size"], config["ff_intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    modules = {"model.final_layernorm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        for module, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.query_key_value": (hidden + 2 * kv_width, hidden),
            "self_attn.dense": (hidden, hidden),
            "mlp.up_proj": (2 * inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            modules[f"model.layers.{layer}.{module}"] = shape
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for module, shape in modules.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    tensors = {name: _drawn(random, name, shape, shape[-1]) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def fastertransformer_arrays(settings, tied=True):
    """A whole GPT under FasterTransformer's names. Matrices are `[in, out]`."""
    random, hidden, inner = np.random.default_rng(0), settings["n_embd"], settings["n_inner"]
    kv_width = hidden // settings["n_head"] if settings.get("multi_query_mode") else hidden
    shapes = {"wte": (settings["vocab_size"], hidden)}
    if not tied:
        shapes["lm_head.weight"] = shapes["wte"]
    if not settings.keys() & {"rotary_pct", "position_embedding_type"}:
        shapes["wpe"] = (settings["n_positions"], hidden)
    norms = ["final_layernorm"] if settings.get("do_layer_norm_before", True) else []
    for layer in range(settings["n_layer"]):
        at = f"layers.{layer}"
        norms += [f"{at}.input_layernorm", f"{at}.post_attention_layernorm"]
        for module, shape in {
            "attention.query_key_value": (hidden, hidden + 2 * kv_width),
            "attention.dense": (hidden, hidden),
            "mlp.dense_h_to_4h": (hidden, inner),
            "mlp.dense_4h_to_h": (inner, hidden),
        }.items():
            shapes[f"{at}.{module}.weight"] = shape
            if settings.get("bias", True):
                shapes[f"{at}.{module}.bias"] = shape[1:]
        if settings["activation_function"].endswith("glu"):
            shapes[f"{at}.mlp.dense_h_to_4h.gate.weight"] = (hidden, inner)
    shapes |= {f"{norm}.{part}": (hidden,) for norm in norms for part in ("weight", "bias")}
    return {name: _drawn(random, name, shape, hidden) for name, shape in shapes.items()}


def fastertransformer(folder, ranks=1, tied=True, own_dialect=False, **changes):
    """The same weights, however many `ranks` they are stored for."""
    settings = FASTERTRANSFORMER | {"tensor_parallelism": ranks} | changes
    hidden = settings["n_embd"]
    for name, array in fastertransformer_arrays(settings, tied).items():
        array = array.astype(settings["storage_dtype"])
        if "query_key_value" in name:
            q, k, v = np.split(array, [hidden, (hidden + array.shape[-1]) // 2], -1)
            is_shared = settings.get("multi_query_mode")
            keys, values = ([x] * ranks if is_shared else np.split(x, ranks, -1) for x in (k, v))
            thirds = zip(np.split(q, ranks, -1), keys, values, strict=True)
            shards = [np.concatenate(own, -1) for own in thirds]
        elif "dense_h_to_4h" in name:
            shards = np.split(array, ranks, -1)
        elif "dense" in name and name.endswith("weight"):
            shards = np.split(array, ranks, 0)
        else:
            array.tofile(folder / f"model.{name}.bin")
            continue
        for rank, shard in enumerate(shards):
            shard.tofile(folder / f"model.{name}.{rank}.bin")
    if own_dialect:
        settings = {
            "head_num": settings["n_head"],
            "size_per_head": hidden // settings["n_head"],
            "inter_size": settings["n_inner"],
            "num_layer": settings["n_layer"],
            "max_pos_seq_len": settings["n_positions"],
            "vocab_size": settings["vocab_size"],
            "weight_data_type": settings["storage_dtype"].replace("float", "fp"),
            "tensor_para_size": ranks,
        }
    lines = [f"{key} = {value}\n" for key, value in settings.items()]
    (folder / "config.ini").write_text("".join(["[gpt]\n", *lines]))
