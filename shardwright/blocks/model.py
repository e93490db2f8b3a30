"""A whole model, and its place in a manifest."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from shardwright.blocks.record import Record, recorded, restored
from shardwright.blocks.split import Split
from shardwright.blocks.stack import Stack, StackRecord
from shardwright.blocks.walk import map_parameters


@dataclass(frozen=True)
class SpecialTokens:
    """The ids that decoding needs."""

    bos: int | None = None
    eos: tuple[int, ...] = ()
    pad: int | None = None
    decoder_start: int | None = None
    forced_bos: int | None = None
    forced_eos: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What is known of every model, with blocks or without. The sizes are its decoder's."""

    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: dict[str, int]
    """By stack: `encoder` if there is one, and `decoder`."""
    has_cross_attention: bool = False
    tokens: SpecialTokens = field(default_factory=SpecialTokens)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A whole model on one device. Without an encoder, cross-attention is given its states."""

    family: str
    encoder: Stack | None = None
    decoder: Stack
    tokens: SpecialTokens = field(default_factory=SpecialTokens)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return (self.encoder, self.decoder) if self.encoder else (self.decoder,)

    @property
    def has_cross_attention(self) -> bool:
        return self.decoder.has_cross_attention

    @property
    def outline(self) -> Outline:
        return Outline(
            family=self.family,
            vocab_size=self.decoder.vocab_size,
            hidden_size=self.decoder.hidden_size,
            max_positions=self.decoder.max_positions,
            layers={stack.role: len(stack.layers) for stack in self.stacks},
            has_cross_attention=self.has_cross_attention,
            tokens=self.tokens,
        )

    def with_paths(self) -> Model:
        return map_parameters(self, lambda parameter, path: replace(parameter, path=path))

    def padded(self, split: Split, multiple: int) -> Model:
        """With feed-forward widths that give each rank a multiple of `multiple`."""
        encoder = self.encoder and self.encoder.padded(split, multiple)
        return replace(self, encoder=encoder, decoder=self.decoder.padded(split, multiple))

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> Any:
        """A model is written and read as its `ModelRecord`."""

        def read(value: Any, validate: Any) -> Model:
            return value if isinstance(value, Model) else restored(validate(value)).with_paths()

        def write(model: Model) -> Any:
            return recorded(model).as_json()

        return core_schema.no_info_wrap_validator_function(
            read,
            handler.generate_schema(ModelRecord),
            serialization=core_schema.plain_serializer_function_ser_schema(write),
        )


class TokensRecord(Record):
    stores = SpecialTokens

    bos: int | None = None
    eos: tuple[int, ...] = ()
    pad: int | None = None
    decoder_start: int | None = None
    forced_bos: int | None = None
    forced_eos: int | None = None


class ModelRecord(Record):
    """A key that has its default value is left out."""

    stores = Model

    version: Literal[1]
    family: str
    encoder: StackRecord | None = None
    decoder: StackRecord
    tokens: TokensRecord
