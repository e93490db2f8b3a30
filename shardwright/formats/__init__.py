"""Output formats: the files, tensor names and settings that a consumer expects."""

from collections.abc import Callable

from shardwright.blocks import Model
from shardwright.formats import fastertransformer, trtllm
from shardwright.formats.output import Output, Recipe, TensorFile
from shardwright.formats.runtime_adapters import RuntimeAdapters
from shardwright.sources.source import Source

FORMATS: dict[str, Callable[[Model, Recipe, Source], Output]] = {
    "trtllm": trtllm.output,
    "fastertransformer": fastertransformer.output,
}
"""Those that are written from blocks."""

__all__ = ["FORMATS", "Output", "Recipe", "RuntimeAdapters", "TensorFile"]
