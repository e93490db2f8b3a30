"""What a format is given, and what it answers with."""

from dataclasses import dataclass
from typing import Literal

from shardwright.blocks import Linear, Split
from shardwright.formats.runtime_adapters import RuntimeAdapters
from shardwright.quantization import Product, Scheme
from shardwright.quantization.peaks import KvCache
from shardwright.weights import FloatDType


@dataclass(frozen=True)
class Recipe:
    """The settled choices that decide a checkpoint's bytes."""

    format: Literal["trtllm", "fastertransformer", "hf"]
    release: tuple[int, int]
    """The release of TensorRT-LLM."""
    split: Split
    dtype: FloatDType
    scheme: Scheme
    runtime_adapters: RuntimeAdapters | None = None
    kv_cache: KvCache | None = None
    excluded: tuple[str, ...] = ()
    """The paths of the projections that stay in floating point."""
    calibration: str | None = None
    """The id of the statistics that scales were fitted to, which stands for source and text."""

    def scheme_of(self, linear: Linear) -> Scheme:
        is_quantized = linear.role == "projection" and linear.path not in self.excluded
        return self.scheme if is_quantized else Scheme()


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file, or without a header the bare bytes of its tensors.

    Files of one `group` are cut from the same source tensors, and so are written side by side.
    """

    name: str
    products: tuple[Product, ...]
    group: str
    rank: int | None = None
    has_header: bool = True


@dataclass(frozen=True)
class Output:
    """A checkpoint folder. `caveats` are what its consumer must be told, or rounds otherwise."""

    tensor_files: tuple[TensorFile, ...]
    documents: dict[str, str]
    caveats: tuple[str, ...] = ()
