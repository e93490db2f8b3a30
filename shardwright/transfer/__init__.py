"""Carries out a schedule. `Converter` is a worker's side of it, and `Conversion` the driver's."""

from shardwright.transfer.conversion import Conversion, stored_checkpoint
from shardwright.transfer.converter import Converter
from shardwright.transfer.workspace import Receipt, Workspace

__all__ = ["Conversion", "Converter", "Receipt", "Workspace", "stored_checkpoint"]
