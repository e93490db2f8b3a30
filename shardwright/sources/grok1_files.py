"""xAI's `ckpt-0`: one pickle for each parameter, numbered in the string order of their paths."""

import math
import re
from collections.abc import Iterator
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.folder import Folder
from shardwright.sources.pickles import Call, Global, Payload, read_pickle
from shardwright.sources.reading import in_parallel, refuse_lfs_pointer, shown
from shardwright.sources.shapes import is_count, is_shape
from shardwright.sources.stream import Allowance, Stream
from shardwright.storage.store import File, Store
from shardwright.weights.dtypes import DTYPES
from shardwright.weights.view import StoredTensor, row_major_strides

SUBFOLDERS = ("ckpt-0", "checkpoints/ckpt-0")
FILE_NAME = re.compile(r"(.*/)?tensor[0-9]{5}_000")
MODEL_PARAMETERS = ("language_model/in_out_embed", "language_model/rms_norm")
LAYER_PARAMETERS = (
    *(f"moe/{name}" for name in ("linear", "linear_1", "linear_v")),
    *(f"multi_head_attention/{name}" for name in ("key", "linear", "query", "value")),
    *("rms_norm", "rms_norm_1", "rms_norm_2", "rms_norm_3", "router"),
)

QUANTIZED = {"__main__.QuantizedWeight8bit", "model.QuantizedWeight8bit"}
ARRAY = {"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"}
GROK_GLOBALS = {*QUANTIZED, *ARRAY, "numpy.ndarray", "numpy.dtype", "ml_dtypes.bfloat16"}
DTYPE_NAMES = {
    "f4": "float32",
    "f2": "float16",
    "i1": "int8",
    Global("ml_dtypes.bfloat16"): "bfloat16",
}


def find_grok1(folder: Folder) -> list[File]:
    """The numbered files in the folder, or in a `ckpt-0` below it; empty if there are none."""
    for subfolder in ("", *SUBFOLDERS):
        files = folder.store.list_files(subfolder, recursive=False) if subfolder else folder.files
        if numbered := [files[name] for name in sorted(files) if FILE_NAME.fullmatch(name)]:
            return numbered
    return []


def index_grok1(store: Store, files: list[File], stated_layers: Any) -> Iterator[StoredTensor]:
    paths = _parameter_paths(_layer_count(files, stated_layers))
    allowance = Allowance()
    for tensors in in_parallel(
        lambda pair: _tensors(store, *pair, allowance), zip(files, paths, strict=True)
    ):
        yield from tensors


def _layer_count(files: list[File], stated_layers: Any) -> int:
    """No file says which parameter it is, so one missing file would rename the others."""
    if len(files) > limits.FILES:
        raise InputError(f"the checkpoint has more than the limit of {limits.FILES:,} files")
    layers = max(math.ceil((len(files) - len(MODEL_PARAMETERS)) / len(LAYER_PARAMETERS)), 1)
    if is_count(stated_layers):
        if stated_layers < layers:
            raise InputError(
                f"num_hidden_layers is {stated_layers}, but the checkpoint's {len(files)} files "
                f"hold {layers} layers; correct it with --config"
            )
        layers = stated_layers
    names = {file.name for file in files}
    prefix = files[0].name.rpartition("tensor")[0]
    for number in range(len(MODEL_PARAMETERS) + layers * len(LAYER_PARAMETERS)):
        if (name := f"{prefix}tensor{number:05}_000") not in names:
            raise InputError(
                f"{shown(name)} is missing from a checkpoint of {layers} layers; copy it there"
            )
    return layers


def _parameter_paths(layers: int) -> list[str]:
    return [
        *MODEL_PARAMETERS,
        *(
            f"transformer/decoder_layer_{layer}/{parameter}"
            for layer in sorted(range(layers), key=str)
            for parameter in LAYER_PARAMETERS
        ),
    ]


def _tensors(store: Store, file: File, path: str, allowance: Allowance) -> list[StoredTensor]:
    stream = Stream(store, file, allowance)
    refuse_lfs_pointer(file, stream.read(8))
    stream.seek(0)
    root = read_pickle(stream, file, GROK_GLOBALS, allowance)
    if stream.tell() != file.size:
        raise InputError(f"{shown(file.name)} is damaged: bytes follow its pickle; copy it again")
    match root:
        case Call(kind, state={"weight": values, "scales": scales}) if kind in QUANTIZED:
            arrays = {path: values, f"{path}.scales": scales}
        case _:
            arrays = {path: root}
    return [_tensor(store, file, name, array) for name, array in arrays.items()]


def _tensor(store: Store, file: File, name: str, array: Any) -> StoredTensor:
    match array:
        case Call(
            kind,
            state=(
                1,
                tuple(shape),
                Call("numpy.dtype", ((str() | Global()) as code, _, _), state=(_, "<" | "|", *_)),
                bool(is_column_major),
                Payload(offset, size),
            ),
        ) if kind in ARRAY and code in DTYPE_NAMES and is_shape(shape):
            dtype = DTYPE_NAMES[code]
            if math.prod(shape) * DTYPES[dtype].itemsize != size:
                raise InputError(
                    f"{shown(file.name)} is damaged: {dtype} {list(shape)} has {size:,} bytes"
                )
            order = -1 if is_column_major else 1
            strides = row_major_strides(shape[::order])[::order]
            return StoredTensor(name, dtype, shape, strides, store.location, file, offset)
    raise InputError(
        f"{shown(file.name)} does not hold {name} as a little-endian NumPy array of "
        f"{', '.join(DTYPE_NAMES.values())}"
    )
