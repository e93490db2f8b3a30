"""The limits for LoRA adapters that TensorRT-LLM loads at run time, beside the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.blocks import MLP, Attention, Block, Experts, Model, Stack
from shardwright.errors import InputError
from shardwright.options import Options

ATTENTION_MODULES = ("attn_qkv", "attn_q", "attn_k", "attn_v", "attn_dense")


@dataclass(frozen=True)
class RuntimeAdapters:
    """Modules go by TensorRT-LLM's names."""

    target_modules: tuple[str, ...]
    max_rank: int

    @classmethod
    def of(cls, model: Model, options: Options) -> "RuntimeAdapters | None":
        if not options.lora_target_modules:
            if "max_lora_rank" in options.model_dump(exclude_defaults=True):
                raise InputError("--max-lora-rank does nothing without --lora-target-modules")
            return None
        present = _modules(model.decoder)
        if absent := [name for name in options.lora_target_modules if name not in present]:
            raise InputError(
                f"--lora-target-modules: {model.family} has no {absent[0]}; "
                f"it has {', '.join(present)}"
            )
        return cls(options.lora_target_modules, options.max_lora_rank)

    def targets_in(self, stack: Stack) -> list[str]:
        return [name for name in self.target_modules if name in _modules(stack)]


def _modules(stack: Stack) -> list[str]:
    return list(dict.fromkeys(name for block in stack.blocks for name in _block_modules(block)))


def _block_modules(block: Block) -> Sequence[str]:
    match block:
        case Attention(kind="cross"):
            return [f"cross_{name}" for name in ATTENTION_MODULES]
        case Attention():
            return ATTENTION_MODULES
        case Experts():
            return "moe_h_to_4h", "moe_gate", "moe_4h_to_h", "moe_router"
        case MLP():
            return "mlp_h_to_4h", *(["mlp_gate"] if block.gate_proj else []), "mlp_4h_to_h"
    return ()
