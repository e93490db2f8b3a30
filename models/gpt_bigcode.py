"""StarCoder and the converted SantaCoder: GPT-2's names, with matrices stored `[out, in]`."""

from shardwright.blocks import Linear, Stack, ungrouped
from shardwright.models.gpt2 import Gpt2, GptClass


class GptBigCode(Gpt2):
    family = "gpt_bigcode"
    default_activation = "gelu_pytorch_tanh"
    stores_inputs_first = False

    def stack(self) -> Stack:
        self.config.require("scale_attn_by_inverse_layer_idx", False)
        return super().stack()

    def qkv(self, at: str) -> Linear:
        kv_heads = 1 if self.config.flag("multi_query", True) else self.heads
        outputs = self.hidden + 2 * kv_heads * self.head_size
        return ungrouped(
            self.linear(f"{at}.c_attn", outputs, self.hidden), kv_heads, self.head_size
        )


TRTLLM = GptClass("GPTForCausalLM", variant="starcoder")
