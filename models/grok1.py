"""Grok-1, from xAI's files: int8 matrices stored `[in, out]`, and a norm on each block's output."""

from dataclasses import replace

from shardwright.binding import Config, Rope, Weights, kv_heads, top_k
from shardwright.binding.trtllm import (
    ModelClass,
    Settings,
    Target,
    first_experts,
    gated_name,
    moe_settings,
    stated_layer,
    unless_same,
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
    SpecialTokens,
    Stack,
    Table,
    fuse,
)
from shardwright.weights import Quantized
from shardwright.weights.scales import scaled

RELEASE = {
    "vocab_size": 131072,
    "hidden_size": 6144,
    "intermediate_size": 32768,
    "num_hidden_layers": 64,
    "num_attention_heads": 48,
    "head_dim": 128,
    "num_experts": 8,
    "embedding_multiplier_scale": 78.38367176906169,
    "output_multiplier_scale": 0.5773502691896257,
    "max_attn_value": 30.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "row_parallel_scale_groups": 8,
}
"""The checkpoint has no settings of its own."""


def describe(config: Config, weights: Weights) -> Model:
    config = config.with_defaults(RELEASE)
    config.require("tie_word_embeddings", True)
    vocab_size, hidden = config.count("vocab_size"), config.count("hidden_size")

    def norm(name: str) -> Norm:
        return Norm("rms", config.number("rms_norm_eps"), weights.tensor(name, hidden))

    def layer(index: int) -> Layer:
        at = f"transformer/decoder_layer_{index}"
        attention = _attention(config, weights, f"{at}/multi_head_attention")
        experts = _experts(config, weights, at)
        return Layer.of(
            Branch("attention", norm(f"{at}/rms_norm"), attention, norm(f"{at}/rms_norm_1")),
            Branch("mlp", norm(f"{at}/rms_norm_2"), experts, norm(f"{at}/rms_norm_3")),
        )

    table = weights.tensor("language_model/in_out_embed", vocab_size, hidden)
    decoder = Stack(
        vocab_size=vocab_size,
        hidden_size=hidden,
        max_positions=config.count("max_position_embeddings"),
        embedding=Embedding(Table(table), scale=config.number("embedding_multiplier_scale")),
        layers=tuple(map(layer, range(config.count("num_hidden_layers")))),
        final_norm=norm("language_model/rms_norm"),
        head=Head(Linear(table), config.number("output_multiplier_scale")),
    )
    return Model(family="grok1", decoder=decoder, tokens=SpecialTokens(bos=1, eos=(2,), pad=0))


def _attention(config: Config, weights: Weights, at: str) -> Attention:
    hidden, heads, size = map(config.count, ("hidden_size", "num_attention_heads", "head_dim"))
    shared_heads, rope = kv_heads(config, "num_key_value_heads", heads, 8), Rope(config)
    rope.require_type("default")
    counts = {"query": heads, "key": shared_heads, "value": shared_heads}
    qkv = (_linears(weights, f"{at}/{x}", (hidden, counts[x] * size))[0] for x in counts)
    blocks = _scale_blocks(config, heads * size)
    return Attention(
        qkv=fuse(*qkv),
        dense=_linears(weights, f"{at}/linear", (heads * size, hidden), blocks)[0],
        heads=heads,
        kv_heads=shared_heads,
        head_size=size,
        score_scale=config.number("attn_output_multiplier", size**-0.5),
        rotary=Rotary(rope.size(size), rope.number("rope_theta", 10000.0)),
        score_cap=config.number("max_attn_value"),
        masks_pad_token=True,
    )


def _experts(config: Config, weights: Weights, at: str) -> Experts:
    count, hidden, inner = map(config.count, ("num_experts", "hidden_size", "intermediate_size"))
    blocks = _scale_blocks(config, inner)
    return Experts.of(
        Linear(weights.tensor(f"{at}/router", hidden, count).transpose()),
        gate=_linears(weights, f"{at}/moe/linear", (count, hidden, inner)),
        up=_linears(weights, f"{at}/moe/linear_v", (count, hidden, inner)),
        down=_linears(weights, f"{at}/moe/linear_1", (count, inner, hidden), blocks),
        activation="gelu_tanh",
        top_k=top_k(config, "num_experts_per_tok", count, 2),
        norm_order=None,
    )


def _scale_blocks(config: Config, inputs: int) -> int:
    """Where xAI's devices split a matrix's inputs, each device's block has its own scales."""
    blocks = config.count("row_parallel_scale_groups")
    if inputs % blocks:
        config.refuse("row_parallel_scale_groups", f"it should divide {inputs} inputs")
    return blocks


def _linears(weights: Weights, name: str, shape: tuple[int, ...], blocks: int = 1) -> list[Linear]:
    """One layer, or with three axes one for each expert."""
    values = weights.tensor(name, *shape, dtypes=("int8",))
    scales = weights.tensor(f"{name}.scales", *shape[:-2], blocks, shape[-1])
    pairs = [(values, scales)]
    if len(shape) == 3:
        pairs = [(values.select(n), scales.select(n)) for n in range(shape[0])]
    return [Linear(Quantized(matrix.transpose(), rows.transpose())) for matrix, rows in pairs]


class Grok1Class(ModelClass):
    def settings(self, model: Model, stack: Stack) -> Settings:
        attention, experts = stated_layer(stack).attention, first_experts(stack)
        assert experts
        assert stack.embedding
        assert stack.head
        return {
            "hidden_act": gated_name(experts),
            "attn_bias": False,
            **{f"moe_{key}": value for key, value in moe_settings(experts).items()},
            "max_attn_value": attention.score_cap,
            "attn_output_multiplier": attention.score_scale,
            "embedding_multiplier_scale": stack.embedding.scale,
            "output_multiplier_scale": stack.head.scale,
        }

    def folded(self, model: Model, target: Target) -> Model:
        """It multiplies embeddings by the release's number, whatever its config says."""
        embedding = model.decoder.embedding
        assert embedding
        scale = unless_same(embedding.scale, RELEASE["embedding_multiplier_scale"])
        weight = scaled(embedding.tokens.weight, embedding.scale / scale)
        embedding = replace(embedding, tokens=replace(embedding.tokens, weight=weight), scale=scale)
        return replace(model, decoder=replace(model.decoder, embedding=embedding))


TRTLLM = Grok1Class("Grok1ModelForCausalLM", since=(0, 11))
