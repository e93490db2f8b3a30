"""GPT from a FasterTransformer folder. Its shards are joined here, so any split can follow."""

from dataclasses import replace

from shardwright.binding import Config, Weights, activation
from shardwright.binding.settings import ACTIVATIONS
from shardwright.blocks import (
    MLP,
    Activation,
    Attention,
    Branch,
    Embedding,
    Head,
    Layer,
    Linear,
    Model,
    Norm,
    Rotary,
    Stack,
    Table,
    fuse,
    ungrouped,
)
from shardwright.errors import InputError
from shardwright.models.gpt2 import GptClass, score_scale
from shardwright.weights import Expr, Fill, concat

GATED: dict[str, Activation] = {"swiglu": "silu", "geglu": "gelu_tanh", "reglu": "relu"}
KNOWN: dict[str, Activation] = {**ACTIVATIONS, **GATED, "gelu": "gelu_tanh"}
"""The programs that run these folders have only the tanh form of GELU."""


class FasterTransformerGpt:
    """The reader of config.ini has filled in every key. `at` is a module's name."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.hidden, self.head_size = config.count("hidden_size"), config.count("head_dim")
        self.ranks, self.has_bias = config.count("tensor_parallelism"), config.flag("bias", True)
        self.positions = config.text("position_embedding_type")
        self.post_norm = not config.flag("do_layer_norm_before", True)

    @classmethod
    def describe(cls, config: Config, weights: Weights) -> Model:
        return Model(family="fastertransformer_gpt", decoder=cls(config, weights).stack())

    def stack(self) -> Stack:
        config, weights, hidden = self.config, self.weights, self.hidden
        for pattern in ("*.weight.int8*", "*.scale_?_*"):
            weights.ignore(pattern, "a SmoothQuant export; the float weights beside it are used")
        vocab_size, length = config.count("vocab_size"), config.count("max_position_embeddings")
        tokens, positions = Table(weights.tensor("model.wte", vocab_size, hidden)), None
        if self.positions == "learned_absolute":
            positions = Table(weights.tensor("model.wpe", length, hidden))
        weights.ignore("model.wpe", f"the positions are {self.positions}")
        final_norm = None if self.post_norm else self.norm("model.final_layernorm")
        weights.ignore("model.final_layernorm.*", "a post-norm model has no final norm")
        tied = config.flag("tie_word_embeddings", True)
        return Stack(
            vocab_size=vocab_size,
            hidden_size=hidden,
            max_positions=length,
            embedding=Embedding(tokens, positions),
            layers=tuple(map(self.layer, range(config.count("num_hidden_layers")))),
            final_norm=final_norm,
            head=Head(weights.head("model.lm_head", tokens, tied)),
        )

    def layer(self, index: int) -> Layer:
        at, heads = f"model.layers.{index}", self.config.count("num_attention_heads")
        is_multi_query = self.config.flag("multi_query_mode", False)
        attention = Attention(
            qkv=self.qkv(f"{at}.attention.query_key_value", is_multi_query),
            dense=self.joined_by_input(f"{at}.attention.dense", self.hidden),
            heads=heads,
            kv_heads=1 if is_multi_query else heads,
            head_size=self.head_size,
            score_scale=score_scale(self.config, self.head_size, index),
            rotary=self.rotary() if self.positions.startswith("rope") else None,
            alibi=self.positions == "alibi",
        )
        first, second = (self.norm(f"{at}.{x}_layernorm") for x in ("input", "post_attention"))
        return Layer.of(
            Branch("attention", first, attention, post_norm=self.post_norm),
            Branch("mlp", second, self.mlp(f"{at}.mlp"), post_norm=self.post_norm),
        )

    def qkv(self, at: str, is_multi_query: bool) -> Linear:
        queries = self.hidden // self.ranks
        keys = self.head_size if is_multi_query else queries
        qkv = ungrouped(self.joined_by_output(at, queries + 2 * keys), self.ranks, keys)
        if not is_multi_query:
            return qkv
        # Every stored rank has a copy of the one key and value head.
        return qkv.take_outputs(range(self.hidden + keys), range(qkv.outputs - keys, qkv.outputs))

    def rotary(self) -> Rotary:
        size = int(self.head_size * self.config.number("rotary_pct"))
        if size % 2 or not size:
            self.config.refuse("rotary_pct", f"{size} elements of a head cannot be turned in pairs")
        base = self.config.number("rotary_base")
        return Rotary(size, base, adjacent_pairs=self.positions == "rope_gptj")

    def mlp(self, at: str) -> MLP:
        inner = self.config.count("intermediate_size")
        mlp = MLP(
            up_proj=self.joined_by_output(f"{at}.dense_h_to_4h", inner // self.ranks),
            down_proj=self.joined_by_input(f"{at}.dense_4h_to_h", inner),
            activation=activation(self.config, "activation_function", "gelu", KNOWN),
        )
        if self.config.text("activation_function") not in GATED:
            return mlp
        # In these folders `gate` is the matrix that is not activated.
        up = self.joined_by_output(f"{at}.dense_h_to_4h.gate", inner // self.ranks)
        return replace(mlp, gating="separate", gate_proj=mlp.up_proj, up_proj=up)

    def norm(self, at: str) -> Norm:
        weight = self.weights.tensor(f"{at}.weight", self.hidden)
        bias = self.bias(f"{at}.bias", self.hidden, is_optional=not self.has_bias)
        return Norm("layer", self.config.number("layer_norm_epsilon"), weight, bias)

    def joined_by_output(self, at: str, outputs: int) -> Linear:
        """`outputs` are one stored rank's."""
        is_optional = at.endswith(".gate") and not self.weights.has(f"{at}.bias.0")
        shards = []
        for rank in range(self.ranks):
            weight = self.weights.tensor(f"{at}.weight.{rank}", self.hidden, outputs).transpose()
            bias = self.bias(f"{at}.bias.{rank}", outputs, is_optional) if self.has_bias else None
            shards.append(Linear(weight, bias))
        return fuse(*shards)

    def joined_by_input(self, at: str, inputs: int) -> Linear:
        if self.weights.has(f"{at}.smoother.0"):
            raise InputError(
                f"{at}.smoother.0.bin shows that SmoothQuant rescaled these weights; "
                "export the model again without it"
            )
        shape = inputs // self.ranks, self.hidden
        shards = (self.weights.tensor(f"{at}.weight.{rank}", *shape) for rank in range(self.ranks))
        bias = self.weights.tensor(f"{at}.bias", self.hidden) if self.has_bias else None
        return Linear(concat([shard.transpose() for shard in shards], 1), bias)

    def bias(self, name: str, size: int, is_optional: bool) -> Expr:
        """TensorRT-LLM's GPT wants a bias in places where exporters write none."""
        if is_optional and not self.weights.has(name):
            return Fill((size,))
        return self.weights.tensor(name, size)


TRTLLM = GptClass("GPTForCausalLM", variant="gpt2")
