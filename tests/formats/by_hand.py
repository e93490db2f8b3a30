"""What each family's TensorRT-LLM tensors should hold, worked out from the source's files.

Nothing here uses Shardwright. A module is a dictionary with its `weight` and perhaps its `bias`,
and matrices are `[outputs, inputs]`. A fused module is a list of its parts, in order.
"""

import numpy as np
from safetensors.numpy import load_file

from tests.support import handwritten

HIDDEN, HEADS = 256, 8


class Files:
    def __init__(self, arrays):
        self.arrays = arrays

    def __call__(self, module, transposed=False):
        names = {part: f"{module}.{part}" for part in ("weight", "bias")}
        found = {part: self.arrays[name] for part, name in names.items() if name in self.arrays}
        return apply(np.transpose, found) if transposed else found

    def layers(self, prefix):
        numbers = {
            name[len(prefix) :].split(".")[0] for name in self.arrays if name.startswith(prefix)
        }
        return [f"{prefix}{number}." for number in range(len(numbers))]


def apply(function, module):
    return {part: function(array) for part, array in module.items()}


def cut(module, sections):
    count = sections if isinstance(sections, int) else len(sections) + 1
    return [apply(lambda array, n=n: np.split(array, sections)[n], module) for n in range(count)]


def by_group(module, groups, head_size):
    """Q, K and V, from rows that hold each group's queries, then its key, then its value."""

    def taking(heads):
        def take(array):
            grouped = array.reshape(groups, -1, head_size, *array.shape[1:])
            return grouped[:, heads].reshape(-1, *array.shape[1:])

        return apply(take, module)

    return [taking(slice(0, -2)), taking(slice(-2, -1)), taking(slice(-1, None))]


def ends(tokens, norm, head, positions=None):
    return {
        "transformer.vocab_embedding": tokens,
        "transformer.position_embedding": positions,
        "transformer.ln_f": norm,
        "lm_head": head or tokens,
    }


def llama_kin(name, get):
    def experts(at, router, names):
        activated, linear, down = (
            {"weight": np.stack([get(f"{at}experts.{n}.{x}")["weight"] for n in range(4)])}
            for x in names
        )
        return {"mlp.router": get(at + router), "mlp.fc": [linear, activated], "mlp.proj": down}

    def layer(at):
        modules = {
            "input_layernorm": get(at + "input_layernorm"),
            "post_layernorm": get(at + "post_attention_layernorm"),
            "attention.qkv": [get(f"{at}self_attn.{x}_proj") for x in "qkv"],
            "attention.dense": get(at + "self_attn.o_proj"),
            "attention.q_layernorm": get(at + "self_attn.q_norm"),
            "attention.k_layernorm": get(at + "self_attn.k_norm"),
            "mlp.proj": get(at + "mlp.down_proj"),
        }
        if name.startswith("qwen3"):
            # The class's norms of Q and K have an epsilon of 1e-5, and these sources' 1e-6.
            factor, (q, k, v) = np.float32(10**0.5), modules["attention.qkv"]
            modules["attention.qkv"] = [*(apply(lambda a: a * factor, x) for x in (q, k)), v]
        match name:
            case "mixtral":
                return modules | experts(at + "block_sparse_moe.", "gate", ("w1", "w3", "w2"))
            case "mixtral-fused":
                gate, up = np.split(get.arrays[at + "mlp.experts.gate_up_proj"], 2, axis=1)
                return modules | {
                    "mlp.router": get(at + "mlp.gate"),
                    "mlp.fc": [{"weight": up}, {"weight": gate}],
                    "mlp.proj": {"weight": get.arrays[at + "mlp.experts.down_proj"]},
                }
            case "qwen3-moe":
                return modules | experts(at + "mlp.", "gate", ("gate_proj", "up_proj", "down_proj"))
            case "starcoder2":
                return modules | {
                    "mlp.fc": [get(at + "mlp.c_fc")],
                    "mlp.proj": get(at + "mlp.c_proj"),
                }
            case "phi3":
                gate, up = cut(get(at + "mlp.gate_up_proj"), 2)
                qkv = cut(get(at + "self_attn.qkv_proj"), [HIDDEN, HIDDEN + 64])
                return modules | {"attention.qkv": qkv, "mlp.fc": [up, gate]}
            case "phi3-small":
                return modules | {
                    "attention.qkv": by_group(get(at + "self_attn.query_key_value"), 2, 32),
                    "attention.dense": get(at + "self_attn.dense"),
                    "mlp.fc": [get(at + "mlp.up_proj")],
                }
        return modules | {
            "mlp.fc": [get(at + "mlp.gate_proj")],
            "mlp.gate": [get(at + "mlp.up_proj")],
        }

    norm = get("model.norm") or get("model.final_layernorm")
    outer = ends(get("model.embed_tokens"), norm, get("lm_head"))
    return outer, [layer(at) for at in get.layers("model.layers.")]


def gpt(name, get):
    def layer(at):
        def linear(module):
            return get(at + module, transposed=not name.startswith("starcoder"))

        match name:
            case "gpt2":
                qkv = cut(linear("attn.c_attn"), 3)
            case "starcoder":
                qkv = cut(linear("attn.c_attn"), [HIDDEN, HIDDEN + 32])
            case "starcoder-multi-head":
                qkv = by_group(linear("attn.c_attn"), HEADS, 32)
            case "santacoder":
                qkv = [linear("attn.q_attn"), *cut(linear("attn.kv_attn"), 2)]
        return {
            "input_layernorm": get(at + "ln_1"),
            "post_layernorm": get(at + "ln_2"),
            "attention.qkv": qkv,
            "attention.dense": linear("attn.c_proj"),
            "mlp.fc": [linear("mlp.c_fc")],
            "mlp.proj": linear("mlp.c_proj"),
        }

    outer = ends(get("transformer.wte"), get("transformer.ln_f"), None, get("transformer.wpe"))
    return outer, [layer(at) for at in get.layers("transformer.h.")]


def dbrx(get):
    def layer(at):
        w1, v1, w2 = (
            get.arrays[f"{at}ffn.experts.mlp.{x}"].reshape(4, -1, HIDDEN)
            for x in ("w1", "v1", "w2")
        )
        return {
            "input_layernorm": get(at + "norm_attn_norm.norm_1"),
            "post_layernorm": get(at + "norm_attn_norm.norm_2"),
            "attention.qkv": cut(get(at + "norm_attn_norm.attn.Wqkv"), [HIDDEN, HIDDEN + 64]),
            "attention.dense": get(at + "norm_attn_norm.attn.out_proj"),
            "mlp.router": get(at + "ffn.router.layer"),
            "mlp.fc": [{"weight": v1}, {"weight": w1}],
            "mlp.proj": {"weight": w2.swapaxes(1, 2)},
        }

    outer = ends(get("transformer.wte"), get("transformer.norm_f"), get("lm_head"))
    return outer, [layer(at) for at in get.layers("transformer.blocks.")]


def grok1():
    arrays = handwritten.grok1_arrays(handwritten.GROK1)

    def get(name):
        if f"{name}.scales" not in arrays:
            return {"weight": arrays[name]}
        values, scales = arrays[name], arrays[f"{name}.scales"].astype(np.float32)
        by_input = np.repeat(scales, values.shape[-2] // scales.shape[-2], axis=-2)
        return {"weight": (values * by_input).swapaxes(-1, -2)}

    def layer(at):
        return {
            "input_layernorm": get(at + "rms_norm"),
            "post_attn_layernorm": get(at + "rms_norm_1"),
            "post_layernorm": get(at + "rms_norm_2"),
            "post_mlp_layernorm": get(at + "rms_norm_3"),
            "attention.qkv": [
                get(f"{at}multi_head_attention/{x}") for x in ("query", "key", "value")
            ],
            "attention.dense": get(at + "multi_head_attention/linear"),
            "mlp.router": apply(np.transpose, get(at + "router")),
            "mlp.fc": [get(at + "moe/linear_v"), get(at + "moe/linear")],
            "mlp.proj": get(at + "moe/linear_1"),
        }

    outer = ends(get("language_model/in_out_embed"), get("language_model/rms_norm"), None)
    return outer, [layer(f"transformer/decoder_layer_{n}/") for n in range(3)]


def fastertransformer(name):
    """From the arrays as they were before they were split into files."""
    settings, tied = handwritten.FASTERTRANSFORMER, name == "ft-gpt"
    if not tied:
        gated = {"rotary_pct": 0.5, "activation_function": "swiglu", "bias": False}
        settings = settings | gated | {"multi_query_mode": True}
    get = Files(handwritten.fastertransformer_arrays(settings, tied))

    def layer(at):
        qkv = get(at + "attention.query_key_value", True)
        return {
            "input_layernorm": get(at + "input_layernorm"),
            "post_layernorm": get(at + "post_attention_layernorm"),
            "attention.qkv": cut(qkv, 3 if tied else [HIDDEN, HIDDEN + 32]),
            "attention.dense": get(at + "attention.dense", True),
            "mlp.fc": [get(at + "mlp.dense_h_to_4h", True)],
            "mlp.gate": None if tied else [get(at + "mlp.dense_h_to_4h.gate", True)],
            "mlp.proj": get(at + "mlp.dense_4h_to_h", True),
        }

    tokens, positions = {"weight": get.arrays["wte"]}, tied and {"weight": get.arrays["wpe"]}
    outer = ends(tokens, get("final_layernorm"), get("lm_head"), positions)
    return outer, [layer(at) for at in get.layers("layers.")]


def bart(name, get, role):
    outside = "decoder." if name == "nougat" else ""
    root = f"{outside}model.{role}."

    def attention(ours, at):
        return {
            f"{ours}.qkv": [get(f"{at}.{x}_proj") for x in "qkv"],
            f"{ours}.dense": get(f"{at}.out_proj"),
            f"{ours}_layernorm": get(f"{at}_layer_norm"),
        }

    def layer(at):
        mlp = {"mlp.fc": [get(at + "fc1")], "mlp.proj": get(at + "fc2")}
        mlp["mlp_layernorm"] = get(at + "final_layer_norm")
        if role == "encoder":
            return mlp | attention("attention", at + "self_attn")
        cross = attention("cross_attention", at + "encoder_attn")
        return mlp | cross | attention("self_attention", at + "self_attn")

    tokens = get(root + "embed_tokens") or get("model.shared")
    head = get(outside + "lm_head") or tokens
    if "final_logits_bias" in get.arrays:
        head = head | {"bias": get.arrays["final_logits_bias"][0]}
    positions = apply(lambda table: table[2:], get(root + "embed_positions"))
    outer = ends(tokens, get(root + "layer_norm"), head, positions)
    outer["transformer.ln_embed"] = get(root + "layernorm_embedding")
    if role == "encoder":
        del outer["lm_head"]
    return outer, [layer(at) for at in get.layers(root + "layers.")]


def whole_stacks(source):
    """For each folder of the checkpoint: the modules outside the layers, and each layer's."""
    name = source.name
    if name == "grok1":
        return {"": grok1()}
    if name.startswith("ft-"):
        return {"": fastertransformer(name)}
    get = Files(load_file(source.folder / "model.safetensors"))
    if name.startswith(("bart", "mbart", "nougat")):
        roles = ["decoder"] if name == "nougat" else ["encoder", "decoder"]
        return {role: bart(name, get, role) for role in roles}
    if name in ("gpt2", "starcoder", "starcoder-multi-head", "santacoder"):
        return {"": gpt(name, get)}
    return {"": dbrx(get) if name == "dbrx" else llama_kin(name, get)}
