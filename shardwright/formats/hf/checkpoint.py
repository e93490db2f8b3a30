"""The shards, their index and the settings of a Hugging Face folder."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

from shardwright.formats import compressed_tensors
from shardwright.formats.hf.ignore import ignore_list
from shardwright.formats.output import Output, TensorFile
from shardwright.quantization import Cast, Copied, Product, TensorSpec
from shardwright.tensors import FLOAT_DTYPES, Expr, Stacked, View
from shardwright.tensors.view import row_major_strides
from shardwright.tensors.weight import PROJECTIONS, Weight

SHARD_BYTES = 5 * 10**9
DTYPE_KEYS = ("dtype", "torch_dtype")
"""transformers 5 reads the first, and 4 the second."""
SECTIONS = ("encoder", "decoder", "text_config", "vision_config", "audio_config")
IN_MODEL_DTYPE = (".weight", ".bias", "_proj", "_proj_bias", "_bias_table", "final_logits_bias")
ROUTER_BIAS = ".gate.bias"


def output(table: Sequence[Weight], config: Mapping[str, Any], dtype: str) -> Output:
    """Tensors are written in the table's order, so that the source is read from start to end."""
    settings = _with_dtype(config, dtype)
    if quant := next((weight.quant for weight in table if weight.quant), None):
        settings["quantization_config"] = compressed_tensors.settings(quant, ignore_list(table))
    source_dtype = main_dtype(table)
    files = _shards(_products(weight, source_dtype, dtype) for weight in table)
    documents = {"config.json": settings, "model.safetensors.index.json": _index(files)}
    texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    return Output(files, texts)


def main_dtype(table: Sequence[Weight]) -> str:
    """What most of the projections' elements are stored in."""
    elements: Counter[str] = Counter()
    for weight in table:
        if weight.role in (*PROJECTIONS, "unknown"):
            elements[_stored_dtype(weight)] += prod(weight.value.shape)
    return max(FLOAT_DTYPES, key=elements.__getitem__)


def _stored_dtype(weight: Weight) -> str:
    """An adapter's factors come after what they are added to."""
    return next(weight.value.views(), weight.value).dtype


def _products(weight: Weight, source_dtype: str, dtype: str) -> list[Product]:
    """What its authors stored more finely than the rest, or is no plain weight, keeps its dtype."""
    if weight.quant:
        return compressed_tensors.products(weight, weight.quant, dtype)
    name, value, stored = weight.name, weight.value, _stored_dtype(weight)
    is_plain = name.endswith(IN_MODEL_DTYPE) and not name.endswith(ROUTER_BIAS)
    is_large = weight.role in (*PROJECTIONS, "table")
    is_finer = stored == "float32" != source_dtype
    is_cast = stored in FLOAT_DTYPES and (is_large or (is_plain and not is_finer))
    written = dtype if is_cast else stored
    encoding = Cast(written) if is_cast or value.dtype != stored else Copied()
    return [Product((TensorSpec(name, written, value.shape),), in_rows(value), encoding)]


def in_rows(value: Expr) -> Expr:
    """The same elements as a vector, a matrix or a stack of matrices."""
    shape = value.shape
    if len(shape) in (1, 2) or isinstance(value, Stacked):
        return value
    if isinstance(value, View) and value.strides == row_major_strides(shape):
        flat = (prod(shape[:-1]), shape[-1]) if shape and shape[-1] > 64 else (prod(shape),)
        return View(value.tensor, value.first, flat, row_major_strides(flat))
    matrices = [value]
    while len(matrices[0].shape) > 2:
        matrices = [part.select(index) for part in matrices for index in range(part.shape[0])]
    return Stacked(tuple(matrices))


def _shards(modules: Iterable[list[Product]]) -> tuple[TensorFile, ...]:
    """A matrix and its scales stay in one file."""
    shards: list[list[Product]] = []
    room = 0
    for products in modules:
        size = sum(tensor.nbytes for product in products for tensor in product.tensors)
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1] += products
        room -= size
    names = (f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards)))
    return tuple(TensorFile(n, tuple(shard), n) for n, shard in zip(names, shards, strict=True))


def _index(files: tuple[TensorFile, ...]) -> dict[str, Any]:
    placed = [
        (t, file.name) for file in files for product in file.products for t in product.tensors
    ]
    return {
        "metadata": {"total_size": sum(tensor.nbytes for tensor, _ in placed)},
        "weight_map": dict(sorted((tensor.name, file) for tensor, file in placed)),
    }


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    stated = dict.fromkeys(DTYPE_KEYS, dtype)
    sections = {key: config[key] | stated for key in SECTIONS if isinstance(config.get(key), dict)}
    return {**config, **sections, **stated}
