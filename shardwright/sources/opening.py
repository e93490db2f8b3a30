"""From a location to a Source: tell the container, index it, and read the settings."""

from collections.abc import Iterable
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.documents import read_object
from shardwright.sources.fastertransformer_files import (
    find_fastertransformer,
    index_fastertransformer,
)
from shardwright.sources.folder import Folder, open_folder
from shardwright.sources.grok1_files import find_grok1, index_grok1
from shardwright.sources.reading import shown
from shardwright.sources.safetensors_files import index_safetensors
from shardwright.sources.selection import (
    ADAPTER_WEIGHTS,
    MODEL_WEIGHTS,
    Selection,
    select_unrivalled,
    select_weights,
)
from shardwright.sources.settings import merged
from shardwright.sources.source import Container, Source
from shardwright.sources.tokenizer import tokenizer_files
from shardwright.sources.torch_files import index_torch
from shardwright.storage.store import File, Location
from shardwright.tensors import StoredTensor

UNREAD_SUFFIXES = (".gguf", ".h5", ".msgpack", ".nemo", ".onnx", ".tflite", ".tar", ".gz", ".zip")


def open_source(location: Location, overrides: dict[str, Any] | None = None) -> Source:
    """Index the checkpoint at `location`. `overrides` merge into its config."""
    folder = open_folder(location)
    overrides = overrides or {}
    named = folder.named.name if folder.named else ""
    if named.endswith(UNREAD_SUFFIXES) or named.startswith("adapter_"):
        raise _no_checkpoint(folder, [named])
    names_bare_array = "config.ini" in folder.files and named.endswith((".ini", ".bin"))
    if not names_bare_array and (selection := select_weights(folder, MODEL_WEIGHTS)):
        return _open_hugging_face(folder, selection, overrides)
    if numbered_files := find_grok1(folder):
        return _open_grok1(folder, numbered_files, overrides)
    if ini := find_fastertransformer(folder):
        config, tensors = index_fastertransformer(folder.store, ini, overrides)
        return _source(folder, "fastertransformer", config, _by_name(tensors), ini)
    if selection := select_unrivalled(folder):
        return _open_hugging_face(folder, selection, overrides)
    raise _no_checkpoint(folder, sorted(folder.files))


def open_adapter(location: Location) -> Source:
    """A PEFT adapter, with `adapter_config.json` as its config."""
    folder = open_folder(location)
    config_file = folder.files.get("adapter_config.json")
    selection = select_weights(folder, ADAPTER_WEIGHTS)
    if config_file is None or selection is None:
        missing = " or ".join(ADAPTER_WEIGHTS) if config_file else "adapter_config.json"
        raise InputError(f"--lora: {folder.url} has no {missing}; name the folder that PEFT saved")
    return _selected_source(folder, selection, read_object(folder.store, config_file), config_file)


def _open_hugging_face(folder: Folder, selection: Selection, overrides: dict[str, Any]) -> Source:
    config_file = folder.files.get("config.json")
    if config_file is None and not overrides:
        raise InputError(
            f"{folder.url} has weights but no config.json; copy it there, or give it with --config"
        )
    stated = read_object(folder.store, config_file) if config_file else {}
    return _selected_source(folder, selection, merged(stated, overrides), config_file)


def _open_grok1(folder: Folder, files: list[File], overrides: dict[str, Any]) -> Source:
    beside_weights = files[0].name.rpartition("tensor")[0] + "config.json"
    config_file = folder.store.stat(beside_weights) or folder.files.get("config.json")
    stated = read_object(folder.store, config_file) if config_file else {}
    config = merged(stated | {"model_type": "grok1"}, overrides)
    tensors = _by_name(index_grok1(folder.store, files, config.get("num_hidden_layers")))
    return _source(folder, "grok1", config, tensors, config_file)


def _selected_source(
    folder: Folder, selection: Selection, config: dict[str, Any], config_file: File | None
) -> Source:
    is_safetensors = selection.shards[0].name.endswith(".safetensors")
    index = index_safetensors if is_safetensors else index_torch
    tensors = _by_name(index(folder.store, selection.shards))
    if not tensors:
        raise InputError(f"{shown(selection.shards[0].name)} holds no tensors")
    for name, shard in selection.shard_of_tensor.items():
        if name not in tensors:
            raise InputError(
                f"the index lists tensor {shown(name)} in {shown(shard)}, but no shard holds it; "
                "copy the index and the shards from one revision of the model"
            )
    container: Container = "safetensors" if is_safetensors else "torch"
    return _source(folder, container, config, tensors, config_file, selection.index)


def _source(
    folder: Folder,
    container: Container,
    config: dict[str, Any],
    tensors: dict[str, StoredTensor],
    *documents: File | None,
) -> Source:
    generation_file = folder.files.get("generation_config.json")
    files = {*documents, generation_file, *(tensor.file for tensor in tensors.values())}
    return Source(
        folder.store.location,
        container,
        config,
        read_object(folder.store, generation_file) if generation_file else {},
        tensors,
        tuple(sorted(filter(None, files), key=lambda file: file.name)),
        tokenizer_files(folder.files),
    )


def _by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    table: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if earlier := table.get(tensor.name):
            raise InputError(
                f"tensor {shown(tensor.name)} is in both {shown(earlier.file.name)} and "
                f"{shown(tensor.file.name)}; copy the shards from one revision of the model"
            )
        if len(table) == limits.TENSORS:
            raise InputError(f"the source has more than the limit of {limits.TENSORS:,} tensors")
        table[tensor.name] = tensor
    return table


def _no_checkpoint(folder: Folder, names: list[str]) -> InputError:
    if any(name.startswith("adapter_") for name in names):
        return InputError(
            f"{folder.url} holds a PEFT adapter; give its base model as SOURCE, and it as --lora"
        )
    if not names:
        return InputError(
            f"there are no files directly in {folder.url}: it is missing or empty, or the model "
            "is in a subfolder. SOURCE is the folder that holds the weights"
        )
    return InputError(
        f"found no checkpoint in {folder.url}, only {shown(names)}; Shardwright reads "
        f"{' and '.join(MODEL_WEIGHTS)} (whole or sharded), Grok-1's ckpt-0, and "
        "FasterTransformer folders with a config.ini"
    )
