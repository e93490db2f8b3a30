"""A layer: a sequence of residual branches, each a norm and a block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, field_validator
from pydantic_core import core_schema

from shardwright.blocks.attention import Attention
from shardwright.blocks.block import Block
from shardwright.blocks.experts import FeedForward
from shardwright.blocks.norm import Norm, NormRecord
from shardwright.blocks.record import RECORDS, Record, constants
from shardwright.errors import UnsupportedError

if TYPE_CHECKING:
    from shardwright.graph import Emitter, Positions, Value


@dataclass(frozen=True)
class Branch:
    """Gives `x + output_norm(block(norm(x)))`, or with `post_norm`, `norm(x + block(x))`."""

    name: str
    """Its step in paths. The usual ones are `attention`, `cross_attention` and `mlp`."""
    norm: Norm
    block: Block
    output_norm: Norm | None = None
    post_norm: bool = False

    def path_steps(self) -> dict[str, str]:
        name = self.name
        return {"norm": f"{name}_norm", "block": name, "output_norm": f"{name}_output_norm"}

    def forward(self, emit: Emitter, x: Value, at: Positions, layer: int) -> Value:
        if self.post_norm:
            return emit.normalise(x + self.block.forward(emit, x, at, layer), self.norm)
        result = self.block.forward(emit, emit.normalise(x, self.norm), at, layer)
        return x + emit.normalise(result, self.output_norm)


@dataclass(frozen=True)
class Layer:
    """Its properties are for code that needs the usual branches. They refuse other layers."""

    branches: tuple[Branch, ...]

    @classmethod
    def of(cls, *branches: Branch) -> Layer:
        return cls(branches)

    def with_blocks(self, change: Callable[[Block], Block]) -> Layer:
        return Layer(tuple(replace(branch, block=change(branch.block)) for branch in self.branches))

    @property
    def attention(self) -> Attention:
        return self._usual("attention", Attention).block

    @property
    def attention_norm(self) -> Norm:
        return self._usual("attention", Attention).norm

    @property
    def cross_attention(self) -> Attention | None:
        blocks = (branch.block for branch in self.branches)
        return next((b for b in blocks if isinstance(b, Attention) and b.kind == "cross"), None)

    @property
    def mlp(self) -> FeedForward:
        return self._usual("mlp", FeedForward).block

    @property
    def mlp_norm(self) -> Norm:
        return self._usual("mlp", FeedForward).norm

    @property
    def post_norm(self) -> bool:
        return any(branch.post_norm for branch in self.branches)

    def _usual(self, name: str, kind: Any) -> Any:
        for branch in self.branches:
            if branch.name == name and isinstance(branch.block, kind):
                return branch
        raise UnsupportedError(
            f"the job needs an {name} block in every layer, and the model has a layer without one. "
            "Use --format hf"
        )


def _block_records() -> dict[str, type[Record]]:
    of_blocks = (record for stored, record in RECORDS.items() if issubclass(stored, Block))
    return {constants(record)["type"]: record for record in of_blocks}


def _block_record(value: Any) -> Record:
    """The record of any subclass of `Block` is found by its `type`, so no list names them."""
    if isinstance(value, Record):
        return value
    records, name = _block_records(), value.get("type") if isinstance(value, dict) else None
    if not isinstance(name, str) or name not in records:
        raise ValueError(f"a block's type is one of {', '.join(records)}")
    return records[name].model_validate(value)


def _any_block(_: Any, handler: GetCoreSchemaHandler) -> Any:
    """The published schema lists the blocks that have been imported by then."""
    return core_schema.no_info_wrap_validator_function(
        lambda value, _: _block_record(value),
        handler.generate_schema(reduce(or_, _block_records().values())),
        serialization=core_schema.plain_serializer_function_ser_schema(Record.as_json),
    )


class BranchRecord(Record):
    """Gives `x + output_norm(block(norm(x)))`, or with `post_norm`, `norm(x + block(x))`."""

    stores = Branch

    name: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    norm: NormRecord
    block: Annotated[Any, GetPydanticSchema(_any_block)]
    output_norm: NormRecord | None = None
    post_norm: bool = False


class LayerRecord(Record):
    stores = Layer

    branches: tuple[BranchRecord, ...] = Field(min_length=1)

    @field_validator("branches")
    @classmethod
    def _named_apart(cls, branches: tuple[BranchRecord, ...]) -> tuple[BranchRecord, ...]:
        if len({branch.name for branch in branches}) < len(branches):
            raise ValueError("two branches of a layer have one name")
        return branches
