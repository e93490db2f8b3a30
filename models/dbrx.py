"""DBRX: LayerNorm without biases, clipped Q, K and V, and all experts in three tensors."""

from shardwright.binding import (
    Config,
    Rope,
    Weights,
    activation,
    kv_heads,
    require_no_window,
    top_k,
)
from shardwright.binding.trtllm import (
    ModelClass,
    Settings,
    feed_forward_settings,
    stated_layer,
)
from shardwright.blocks import (
    Attention,
    Branch,
    Embedding,
    Experts,
    Head,
    Layer,
    Linear,
    Model,
    Norm,
    Rotary,
    Stack,
)


def describe(config: Config, weights: Weights) -> Model:
    hidden = config.count(config.synonym("d_model", "hidden_size"))
    vocab_size = config.count("vocab_size")
    positions = config.count(config.synonym("max_seq_len", "max_position_embeddings"))
    layer_count = config.count(config.synonym("n_layers", "num_hidden_layers"))
    require_no_window(config, positions)
    root, tied = weights.prefix("transformer."), config.flag("tie_word_embeddings", False)

    def norm(module: str) -> Norm:
        return weights.norm(module, "layer", hidden, 1e-5, bias=False)

    def layer(index: int) -> Layer:
        at = f"{root}blocks.{index}"
        attention = _attention(config, weights, f"{at}.norm_attn_norm.attn")
        experts = _experts(config.section("ffn_config"), weights, f"{at}.ffn", hidden)
        return Layer.of(
            Branch("attention", norm(f"{at}.norm_attn_norm.norm_1"), attention),
            Branch("mlp", norm(f"{at}.norm_attn_norm.norm_2"), experts),
        )

    tokens = weights.tokens(f"{root}wte", vocab_size, hidden, tied)
    decoder = Stack(
        vocab_size=vocab_size,
        hidden_size=hidden,
        max_positions=positions,
        embedding=Embedding(tokens),
        layers=tuple(map(layer, range(layer_count))),
        final_norm=norm(f"{root}norm_f"),
        head=Head(weights.head("lm_head", tokens, tied)),
    )
    return Model(family="dbrx", decoder=decoder)


def _attention(config: Config, weights: Weights, at: str) -> Attention:
    keys = (
        config.synonym("d_model", "hidden_size"),
        config.synonym("n_heads", "num_attention_heads"),
    )
    hidden, heads = map(config.count, keys)
    head_size, section = config.quotient(*keys), config.section("attn_config")
    config.require("head_dim", head_size)
    shared_heads, rope = kv_heads(section, "kv_n_heads", heads, 1), Rope(config)
    rope.require_type("default")
    at_top = rope.number("rope_theta", 10000.0)
    base = section.number("rope_theta", at_top)
    if at_top != base:
        section.refuse("rope_theta", f"the rope_theta outside attn_config is {at_top:g}")
    return Attention(
        qkv=weights.linear(f"{at}.Wqkv", hidden + 2 * shared_heads * head_size, hidden),
        dense=weights.linear(f"{at}.out_proj", hidden, hidden),
        heads=heads,
        kv_heads=shared_heads,
        head_size=head_size,
        score_scale=head_size**-0.5,
        rotary=Rotary(rope.size(head_size), base),
        clip_qkv=section.number("clip_qkv", None),
    )


def _experts(section: Config, weights: Weights, at: str, hidden: int) -> Experts:
    section = section.with_defaults({"moe_normalize_expert_weights": 1})
    count, inner = section.count("moe_num_experts", 4), section.count("ffn_hidden_size", 3584)
    router = weights.linear(f"{at}.router.layer", count, hidden)
    w1, v1, w2 = (
        weights.tensor(f"{at}.experts.mlp.{name}", count * inner, hidden)
        for name in ("w1", "v1", "w2")
    )
    spans = [range(start, start + inner) for start in range(0, count * inner, inner)]
    return Experts.of(
        router,
        gate=[Linear(w1).take_outputs(span) for span in spans],
        up=[Linear(v1).take_outputs(span) for span in spans],
        down=[Linear(w2.transpose()).take_inputs(span) for span in spans],
        activation=activation(section.section("ffn_act_fn"), "name", "silu"),
        top_k=top_k(section, "moe_top_k", count, 1),
        norm_order=section.number("moe_normalize_expert_weights", None),
    )


class DbrxClass(ModelClass):
    takes_prompt_table = takes_adapters = False

    def settings(self, model: Model, stack: Stack) -> Settings:
        return feed_forward_settings(stack) | {
            "clip_qkv": stated_layer(stack).attention.clip_qkv,
            "bias": False,
        }


TRTLLM = DbrxClass("DbrxForCausalLM", since=(0, 10))
