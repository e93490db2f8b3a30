"""StarCoder2: Mistral's attention and names, with GPT's norms, biases and ungated MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardwright.binding import activation
from shardwright.blocks import MLP, FeedForward, Norm
from shardwright.models.gpt2 import GptClass
from shardwright.models.mistral import Mistral


class StarCoder2(Mistral):
    family = "starcoder2"
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 2, "tie_word_embeddings": True}
    has_layer_types = False

    def norm(self, at: str, size: int) -> Norm:
        self.config.require("norm_type", "layer_norm")
        epsilon = self.config.number("norm_epsilon", 1e-5)
        return self.weights.norm(at, "layer", size, epsilon, bias=True)

    def has_bias(self, projection: str) -> bool:
        return self.config.flag("use_bias", True)

    def feed_forward(self, at: str, index: int) -> FeedForward:
        inner, bias = self.config.count("intermediate_size"), self.has_bias("mlp")
        return MLP(
            up_proj=self.weights.linear(f"{at}.mlp.c_fc", inner, self.hidden, bias),
            down_proj=self.weights.linear(f"{at}.mlp.c_proj", self.hidden, inner, bias),
            activation=activation(self.config, "hidden_act", "gelu_pytorch_tanh"),
        )


TRTLLM = GptClass("GPTForCausalLM")
