"""From a parameter's name in transformers to its values in the source, with any adapter."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import JobError
from shardwright.verification.references.contract import Arrays
from shardwright.verification.references.peft_adapter import TOKEN_TABLE, Adapter, spellings
from shardwright.verification.references.torch_math import tensor

EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
TIED_BY_DEFAULT = ("bart", "gpt2", "gpt_bigcode", "mbart", "phi3small", "starcoder2")


def is_santacoder(source: Arrays) -> bool:
    return any(name.endswith(".attn.kv_attn.weight") for name in source.source.tensors)


class Parameters:
    """`root` is what the source's names have before transformers' own."""

    def __init__(self, source: Arrays, adapter: Arrays | None, root: str = "") -> None:
        self._source, self._root = source, root
        self._adapter = Adapter(adapter, root) if adapter else None
        self._is_santacoder = is_santacoder(source)
        self._tables = sorted(filter(TOKEN_TABLE.fullmatch, source.source.tensors), key=_tie_order)
        settings = source.source.config.get("decoder") if root else source.source.config
        model_type = str((settings or {}).get("model_type")).lower()
        self._is_tied = (settings or {}).get("tie_word_embeddings", model_type in TIED_BY_DEFAULT)
        self._stored_rows = source.shape(self._tables[0])[0]
        self.vocab_size = self._stored_rows
        if self._adapter:
            self.vocab_size = self._adapter.vocab_size(self._stored_rows)

    def load(self, model: Any, name: str) -> Tensor:
        module, _, part = name.rpartition(".")
        if name == "final_logits_bias":
            stored = tensor(self._source, name)[0] if name in self._source else torch.zeros(0)
            return torch.nn.functional.pad(stored, (0, self.vocab_size - len(stored)))[None]
        if self._is_santacoder and (".attn." in name or ".mlp." in name):
            parts = ("q_attn", "kv_attn") if "c_attn" in name else ("c_attn",)
            stored = [self.adapted(name.replace("c_attn", part), True) for part in parts]
            return torch.cat(stored, -1).t()
        holder = model.get_submodule(module)
        if part in ("weight", "bias"):
            return self.adapted(name, type(holder).__name__ == "Conv1D")
        is_fused = module.endswith(".experts") and part in EXPERT_PARTS
        value = self._experts(module, part, holder.num_experts) if is_fused else self._base(name)
        if self._adapter:
            shapes = {n: tuple(p.shape) for n, p in holder.named_parameters(recurse=False)}
            value = self._adapter.on_parameter(module, part, value, shapes)
        return value

    def _experts(self, module: str, part: str, count: int) -> Tensor:
        """transformers 5 fuses what the hub, and an adapter of transformers 4, has one by one."""
        name, adapter = f"{module}.{part}", self._adapter
        usual, mixtral = EXPERT_PARTS[part]
        if self._find(name) or (adapter and adapter.find(name)):
            fused = self._base(name).clone() if adapter else self._base(name)
        else:
            names = usual if self._find(f"{module}.0.{usual[0]}.weight") else mixtral
            each = ([self._base(f"{module}.{e}.{n}.weight") for n in names] for e in range(count))
            fused = torch.stack([torch.cat(matrices) for matrices in each])
        if adapter is None:
            return fused
        for expert, names in product(range(count), (usual, mixtral)):
            for matrix, rows in zip(names, fused[expert].chunk(len(names)), strict=True):
                saved = adapter.saved(f"{module}.{expert}.{matrix}.weight")
                base = rows if saved is None else saved
                rows.copy_(adapter.on_weight(f"{module}.{expert}.{matrix}", base, False))
        return fused

    def _find(self, name: str) -> str | None:
        return next((n for n in spellings(name, self._root) if n in self._source), None)

    def _base(self, name: str) -> Tensor:
        if self._adapter and (saved := self._adapter.saved(name)) is not None:
            return saved
        found, is_resized = self._find(name), self.vocab_size != self._stored_rows
        is_shared = found is None or len(self._tables) == 1 or (self._is_tied and is_resized)
        if TOKEN_TABLE.fullmatch(name) and is_shared:
            if self._adapter and (shared := self._adapter.shared_table()) is not None:
                return shared
            found = found or self._tables[0]
        if found is None:
            raise JobError(f"transformers needs the tensor {name!r}, which the source lacks")
        return tensor(self._source, found)

    def adapted(self, name: str, is_transposed: bool = False) -> Tensor:
        base = self._base(name)
        module, _, part = name.rpartition(".")
        if self._adapter is None:
            return base
        if part == "bias":
            return self._adapter.on_bias(module, base)
        if TOKEN_TABLE.fullmatch(name):
            base = self._adapter.on_tokens(module, base, self._is_tied)
        return self._adapter.on_weight(module, base, is_transposed)


def _tie_order(name: str) -> tuple[bool, bool]:
    return "lm_head" in name, "shared" not in name
