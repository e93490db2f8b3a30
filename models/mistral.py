"""Mistral: Llama with a sliding window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardwright.binding import layer_slides, sliding_window
from shardwright.models.llama import Llama, LlamaClass


class Mistral(Llama):
    family = "mistral"
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 8, "sliding_window": 4096}
    has_layer_types = True
    """Whether transformers lets layers differ in their window."""

    def window(self, index: int) -> int | None:
        window = sliding_window(self.config, self.max_positions)
        if layer_slides(self.config, index, self.layer_count, self.slides(index)):
            return window
        if window and not self.has_layer_types:
            self.config.refuse(
                "layer_types",
                "in this family transformers gives every layer the sliding_window, and servers "
                "may not. Set one of the two to null",
            )
        return None

    def slides(self, index: int) -> bool:
        """Where there is no `layer_types`."""
        return True


TRTLLM = LlamaClass("MistralForCausalLM")
