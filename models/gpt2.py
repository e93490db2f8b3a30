"""GPT-2, and the original SantaCoder, which has the same `model_type`."""

from shardwright.binding import Config, Weights, activation, ignore_masks, require_no_window
from shardwright.blocks import (
    MLP,
    Attention,
    Embedding,
    Head,
    Layer,
    Linear,
    Model,
    Norm,
    Stack,
    fuse,
)


def describe(config: Config, weights: Weights) -> Model:
    is_santacoder = weights.has(f"{weights.prefix('transformer.')}h.0.attn.q_attn.weight")
    return (SantaCoder if is_santacoder else Gpt2).describe(config, weights)


class Gpt2:
    """A relative overrides the methods in which it differs. `at` is a module's name."""

    family = "gpt2"
    default_activation = "gelu_new"
    stores_inputs_first = True

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        hidden = config.synonym("n_embd", "hidden_size")
        heads = config.synonym("n_head", "num_attention_heads")
        self.hidden, self.heads = config.count(hidden), config.count(heads)
        self.head_size = config.quotient(hidden, heads)

    @classmethod
    def describe(cls, config: Config, weights: Weights) -> Model:
        return Model(family=cls.family, decoder=cls(config, weights).stack())

    def stack(self) -> Stack:
        config, weights = self.config, self.weights
        config.require("add_cross_attention", False)
        ignore_masks(weights, "*.attn.bias")
        weights.ignore("*.attn.masked_bias", "the stored value of masked scores")
        vocab_size = config.count("vocab_size")
        positions = config.count(config.synonym("n_positions", "max_position_embeddings"))
        layer_count = config.count(config.synonym("n_layer", "num_hidden_layers"))
        require_no_window(config, positions)
        root, tied = weights.prefix("transformer."), config.flag("tie_word_embeddings", True)
        tokens = weights.tokens(f"{root}wte", vocab_size, self.hidden, tied)
        return Stack(
            vocab_size=vocab_size,
            max_positions=positions,
            embedding=Embedding(tokens, weights.table(f"{root}wpe", positions, self.hidden)),
            layers=tuple(self.layer(f"{root}h.{n}", n) for n in range(layer_count)),
            final_norm=self.norm(f"{root}ln_f"),
            head=Head.of(weights.head("lm_head", tokens, tied)),
        )

    def layer(self, at: str, index: int) -> Layer:
        hidden, qkv = self.hidden, self.qkv(f"{at}.attn")
        inner = self.config.count("n_inner", 4 * hidden)
        return Layer(
            attention_norm=self.norm(f"{at}.ln_1"),
            attention=Attention(
                qkv=qkv,
                dense=self.linear(f"{at}.attn.c_proj", hidden, hidden),
                heads=self.heads,
                kv_heads=(qkv.outputs - hidden) // (2 * self.head_size),
                head_size=self.head_size,
                score_scale=score_scale(self.config, self.head_size, index),
            ),
            mlp_norm=self.norm(f"{at}.ln_2"),
            mlp=MLP(
                fc=self.linear(f"{at}.mlp.c_fc", inner, hidden),
                proj=self.linear(f"{at}.mlp.c_proj", hidden, inner),
                activation=activation(self.config, "activation_function", self.default_activation),
            ),
        )

    def qkv(self, at: str) -> Linear:
        return self.linear(f"{at}.c_attn", 3 * self.hidden, self.hidden)

    def norm(self, at: str) -> Norm:
        epsilon = self.config.number("layer_norm_epsilon", 1e-5)
        return self.weights.norm(at, "layer", self.hidden, epsilon, bias=True)

    def linear(self, at: str, outputs: int, inputs: int) -> Linear:
        return self.weights.linear(at, outputs, inputs, True, self.stores_inputs_first)


class SantaCoder(Gpt2):
    """One key and value head, stored apart from the queries."""

    family = "santacoder"

    def qkv(self, at: str) -> Linear:
        queries = self.linear(f"{at}.q_attn", self.hidden, self.hidden)
        return fuse(queries, self.linear(f"{at}.kv_attn", 2 * self.head_size, self.hidden))


def score_scale(config: Config, head_size: int, layer: int) -> float:
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    return scale / (layer + 1) if config.flag("scale_attn_by_inverse_layer_idx", False) else scale
