"""Runs a published model: its graphs on the CPU, or its engines."""

from shardwright.runtime.model import LoadedModel, load
from shardwright.runtime.pieces import Pieces
from shardwright.runtime.sequences import Sequences
from shardwright.runtime.tokenizer import Tokenizer

__all__ = ["LoadedModel", "Pieces", "Sequences", "Tokenizer", "load"]
