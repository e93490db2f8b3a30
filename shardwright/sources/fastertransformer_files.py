"""A FasterTransformer GPT folder: bare arrays, already split, whose shapes the config implies."""

import math
import re
from collections.abc import Iterator
from typing import Any

from shardwright.errors import InputError
from shardwright.sources.documents import read_document
from shardwright.sources.fastertransformer_config import MODEL_TYPE, Settings, read_ini
from shardwright.sources.folder import Folder
from shardwright.sources.reading import LFS_POINTER_BYTES, in_parallel, refuse_lfs_pointer, shown
from shardwright.storage.store import File, Store
from shardwright.weights.dtypes import DTYPES
from shardwright.weights.view import StoredTensor, row_major_strides

MOST_RANKS_SOUGHT = 64
ARRAY_FILE = re.compile(r"model\..+\.bin")
NORM = re.compile(r"model\.(final|layers\.[0-9]+\.(input|post_attention))_layernorm\.(weight|bias)")
PROJECTION = re.compile(
    r"model\.layers\.[0-9]+\.(?P<projection>attention\.(query_key_value|dense)"
    r"|mlp\.(dense_h_to_4h(\.gate)?|dense_4h_to_h))\.(?P<part>[a-z_8.]+?)(?P<rank>\.[0-9]+)?"
)
QKV = "attention.query_key_value"
SPLIT_ON_INPUT = ("attention.dense", "mlp.dense_4h_to_h")


def find_fastertransformer(folder: Folder) -> File | None:
    """The `config.ini` in the folder, or in its one `<t>-gpu` subfolder."""
    if ini := folder.files.get("config.ini"):
        return ini
    # A recursive listing would find them too, but has no bound when SOURCE is mistyped.
    names = (f"{ranks}-gpu/config.ini" for ranks in range(1, MOST_RANKS_SOUGHT + 1))
    found = list(filter(None, in_parallel(folder.store.stat, names)))
    if len(found) > 1:
        subfolders = ", ".join(ini.name.partition("/")[0] for ini in found)
        raise InputError(f"{folder.url} holds {subfolders}; give one of them as SOURCE")
    return found[0] if found else None


def index_fastertransformer(
    store: Store, ini: File, overrides: dict[str, Any]
) -> tuple[dict[str, Any], list[StoredTensor]]:
    """The config and the tensors."""
    prefix = ini.name.removesuffix("config.ini")
    files = {
        name.removeprefix(prefix).removesuffix(".bin"): file
        for name, file in store.list_files(prefix.rstrip("/"), recursive=False).items()
        if ARRAY_FILE.fullmatch(name.removeprefix(prefix))
    }
    settings = read_ini(read_document(store, ini), overrides, files)
    for name in _required(settings):
        if name not in files:
            raise InputError(
                f"{prefix}{name}.bin is missing, though config.ini calls for it; "
                "copy it there, or correct the settings with --config"
            )
    tensors = [_tensor(store, name, files[name], settings) for name in sorted(files)]
    return {"model_type": MODEL_TYPE} | settings.model_dump(), tensors


def _required(settings: Settings) -> Iterator[str]:
    yield "model.wte"
    if settings.position_embedding_type == "learned_absolute":
        yield "model.wpe"
    if not settings.tie_word_embeddings:
        yield "model.lm_head.weight"
    for layer in range(settings.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.input_layernorm.weight"
        yield f"{prefix}.post_attention_layernorm.weight"
        for rank in range(settings.tensor_parallelism):
            for projection in (QKV, "mlp.dense_h_to_4h", *SPLIT_ON_INPUT):
                yield f"{prefix}.{projection}.weight.{rank}"
                if settings.bias:
                    suffix = "" if projection in SPLIT_ON_INPUT else f".{rank}"
                    yield f"{prefix}.{projection}.bias{suffix}"
            if settings.is_gated:
                yield f"{prefix}.mlp.dense_h_to_4h.gate.weight.{rank}"


def _tensor(store: Store, name: str, file: File, settings: Settings) -> StoredTensor:
    layout = _layout(name, settings)
    if layout is None:
        raise InputError(
            f"{shown(file.name)} is no array of a GPT that Shardwright knows; "
            "if the model does not need it, move it out of the folder"
        )
    dtype, shape = layout
    expected_bytes = math.prod(shape) * DTYPES[dtype].itemsize
    if file.size != expected_bytes:
        refuse_lfs_pointer(file, store.read(file, 0, LFS_POINTER_BYTES))
        raise InputError(
            f"{shown(file.name)} has {file.size:,} bytes, but {dtype} {list(shape)} takes "
            f"{expected_bytes:,}: it is truncated, or config.ini is wrong about storage_dtype, "
            "tensor_parallelism or a dimension (--config overrides it)"
        )
    return StoredTensor(name, dtype, shape, row_major_strides(shape), store.location, file, 0)


def _layout(name: str, settings: Settings) -> tuple[str, tuple[int, ...]] | None:
    stored, hidden = settings.storage_dtype, settings.hidden_size
    if name in ("model.wte", "model.lm_head.weight"):
        return stored, (settings.vocab_size, hidden)
    if name == "model.wpe":
        return stored, (settings.max_position_embeddings, hidden)
    if NORM.fullmatch(name):
        return stored, (hidden,)
    if not (parts := PROJECTION.fullmatch(name)):
        return None
    ranks = settings.tensor_parallelism if parts["rank"] else 1
    inputs, outputs = _matrix_shape(parts["projection"], settings, ranks)
    match parts["part"]:
        case "weight":
            return stored, (inputs, outputs)
        case "bias":
            return stored, (outputs,)
        case "weight.int8" | "weight.int8.col":
            return "int8", (inputs, outputs)
        case "scale_x_orig_quant" | "scale_y_quant_orig":
            return "float32", (1,)
        case "scale_w_quant_orig.col" | "scale_y_accum_quant.col":
            return "float32", (outputs,)
        case "scale_w_quant_orig" | "scale_y_accum_quant":
            # Q, K and V have one scale each, which the exporter repeats for every column.
            return "float32", (outputs if parts["projection"] == QKV else 1,)
        case "smoother":
            return "float32", (inputs,)
    return None


def _matrix_shape(projection: str, settings: Settings, ranks: int) -> tuple[int, int]:
    hidden = settings.hidden_size
    if projection == QKV:
        kv_width = settings.head_dim if settings.multi_query_mode else hidden // ranks
        return hidden, hidden // ranks + 2 * kv_width
    share = (settings.intermediate_size if projection.startswith("mlp") else hidden) // ranks
    return (share, hidden) if projection in SPLIT_ON_INPUT else (hidden, share)
