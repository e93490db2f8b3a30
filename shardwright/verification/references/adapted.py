"""A model's parameters as PEFT would compute with them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardwright.forward.lazy import Band, tensor_of
from shardwright.forward.parameters import Parameters
from shardwright.verification.references.peft_adapter import TOKEN_TABLE, Adapter

EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""transformers 5 fuses what an adapter of transformers 4 has one by one, under these names."""


class AdaptedParameters(Parameters):
    def __init__(self, base: Parameters, adapter: Adapter) -> None:
        self._base, self._adapter, self.shapes = base, adapter, base.shapes
        self._tables = [n for n in base.shapes if TOKEN_TABLE.fullmatch(n) and base.tensors(n)]

    def tensors(self, parameter: str, expert: int | None = None) -> list[str]:
        return self._base.tensors(parameter, expert)

    def load(self, parameter: str) -> Tensor:
        adapter, (module, _, part) = self._adapter, parameter.rpartition(".")
        if (value := adapter.saved(parameter)) is None:
            is_sized_by_tokens = parameter == "final_logits_bias"
            value = self._stored(parameter) if is_sized_by_tokens else self._base.load(parameter)
        if parameter == "final_logits_bias":
            return torch.nn.functional.pad(value, (0, self.shapes[parameter][1] - value.shape[1]))
        if part == "bias":
            return adapter.on_bias(module, value)
        if part == "weight":
            return adapter.on_weight(module, value, self._base.is_inputs_first(parameter))
        return (value + adapter.parameter_change(parameter, self._siblings(module))).to(value.dtype)

    def load_expert(self, parameter: str, expert: int) -> Tensor:
        adapter, (module, _, part) = self._adapter, parameter.rpartition(".")
        if (value := adapter.saved(parameter, expert)) is None:
            value = self._base.load_expert(parameter, expert)
        # The reader may keep what it returns, so the rows below are changed in a copy.
        value = value.clone()
        for names in EXPERT_PARTS.get(part, ()):
            for name, rows in zip(names, value.chunk(len(names)), strict=True):
                saved = adapter.saved(f"{module}.{expert}.{name}.weight")
                base = rows if saved is None else saved
                rows.copy_(adapter.on_weight(f"{module}.{expert}.{name}", base, False))
        shapes, is_inputs_first = self._siblings(module), self._base.is_inputs_first(parameter)
        return (
            value + adapter.parameter_change(parameter, shapes, expert, is_inputs_first)
        ).float()

    def load_rows(self, parameter: str, length: int, run: int) -> Tensor:
        rows, saved = slice(run * length, (run + 1) * length), self._adapter.saved(parameter)
        value = self._base.load_rows(parameter, length, run) if saved is None else saved[rows]
        shapes = self._siblings(parameter.rpartition(".")[0])
        return (value + self._adapter.parameter_change(parameter, shapes, rows)).float()

    def bands(self, parameter: str) -> Iterator[Band]:
        """A table that the adapter changes is one band, since DoRA's norms need all of it."""
        adapter, module = self._adapter, parameter.removesuffix(".weight")
        if parameter in self._tables and adapter.changes_tables:
            table = adapter.on_tokens(module, self._table(parameter), bool(self._base.ties))
            table = adapter.on_weight(module, table, False)
        elif adapter.find(parameter) or adapter.find(f"{module}.lora_embedding_A"):
            table = self.load(parameter)
        else:
            yield from self._base.bands(parameter)
            return
        yield range(len(table)), lambda start, stop: table[start:stop]

    def _table(self, parameter: str) -> Tensor:
        if (saved := self._adapter.saved(parameter)) is not None:
            return saved
        rows = self._base.stored(parameter).shape[0]
        is_shared = [*map(self.tensors, self._tables)].count(self.tensors(parameter)) > 1
        is_tied_anew = self._base.ties and self._adapter.vocab_size(rows) != rows
        shared = self._adapter.shared_table() if is_shared or is_tied_anew else None
        return self._stored(parameter) if shared is None else shared

    def _stored(self, parameter: str) -> Tensor:
        return tensor_of(self._base.stored(parameter), self._base.read)

    def _siblings(self, module: str) -> dict[str, tuple[int, ...]]:
        split = ((*name.rpartition("."), shape) for name, shape in self.shapes.items())
        return {part: shape for holder, _, part, shape in split if holder == module}
