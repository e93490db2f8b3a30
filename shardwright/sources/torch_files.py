"""What `torch.save` writes: a zip of a pickle and its storages, or the legacy run of pickles."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.ignoring import Ignoring
from shardwright.sources.pickles import Persistent, read_pickle
from shardwright.sources.reading import (
    in_parallel,
    read_exactly,
    refuse_lfs_pointer,
    shown,
    truncated,
)
from shardwright.sources.stream import Allowance, Stream
from shardwright.sources.torch_tensors import (
    TORCH_GLOBALS,
    Window,
    storage_of,
    storage_sizes,
    window_of,
    windows_of,
)
from shardwright.storage.store import File, Store
from shardwright.weights import DTYPES, StoredTensor

ZIP_SIGNATURE = b"PK\x03\x04"
ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
ZIP_FAULTS = (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError)
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_COUNT_BYTES = 8


@dataclass(frozen=True, slots=True)
class _Record:
    """The part of a file that holds one storage, behind a header."""

    file: File
    start: int
    stop: int
    storage_bytes: int
    is_zip_member: bool


def index_torch(store: Store, files: Sequence[File], ignoring: Ignoring) -> Iterator[StoredTensor]:
    allowance = Allowance()
    contents = in_parallel(lambda file: _contents(store, file, allowance, ignoring), files)
    records = [record for _, by_key in contents for record in by_key.values()]
    found = in_parallel(lambda record: _storage_offset(store, record), records)
    offsets = dict(zip(records, found, strict=True))
    for windows, by_key in contents:
        for window in windows:
            record = by_key[window.storage_key]
            yield _tensor(store, record.file, window, offsets[record])


def index_embedded_tensor(store: Store, file: File, span: range) -> StoredTensor:
    """The one tensor that `torch.save` wrote into those bytes of a larger file."""
    allowance = Allowance(limits.DISTRIBUTED_CHUNK_SCALE)
    stream = Stream(store, file, allowance, span)
    (window,), records = _zip_contents(
        stream, file, allowance, lambda saved: [window_of(file, f"at byte {span.start}", saved)]
    )
    record = records[window.storage_key]
    record = replace(record, start=span.start + record.start, stop=span.start + record.stop)
    return _tensor(store, file, window, _storage_offset(store, record))


def _tensor(store: Store, file: File, window: Window, storage_offset: int) -> StoredTensor:
    offset = storage_offset + window.first * DTYPES[window.dtype].itemsize
    layout = window.dtype, window.shape, window.strides
    return StoredTensor(window.name, *layout, store.location, file, offset)


def _contents(
    store: Store, file: File, allowance: Allowance, ignoring: Ignoring
) -> tuple[list[Window], dict[str, _Record]]:
    find_windows = partial(windows_of, file=file, ignoring=ignoring)
    stream = Stream(store, file, allowance)
    start = stream.read(8)
    stream.seek(0)
    refuse_lfs_pointer(file, start)
    if start.startswith(ZIP_SIGNATURE):
        return _zip_contents(stream, file, allowance, find_windows)
    return _legacy_contents(stream, file, allowance, find_windows)


def _zip_contents(
    stream: Stream, file: File, allowance: Allowance, find_windows: Callable[[Any], list[Window]]
) -> tuple[list[Window], dict[str, _Record]]:
    try:
        with zipfile.ZipFile(stream) as archive:
            ordered = sorted(archive.infolist(), key=lambda member: member.header_offset)
            members = {member.filename.partition("/")[2]: member for member in ordered}
            if any(member.compress_type != zipfile.ZIP_STORED for member in ordered):
                raise InputError(
                    f"{shown(file.name)} is compressed, so it cannot be read by range; "
                    "use the file as torch.save wrote it"
                )
            if "data.pkl" not in members or len(members) < len(ordered):
                raise InputError(f"{shown(file.name)} is a zip, but not one that torch.save wrote")
            if not any(member.CRC for member in ordered):
                # Saved after `set_crc32_options(False)`. zipfile checks only a CRC that is there.
                for member in ordered:
                    del member.CRC
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise _big_endian(file)
            pickled = archive.read(members["data.pkl"])
            starts = [*(member.header_offset for member in ordered), archive.start_dir]
    except ZIP_FAULTS as error:
        raise InputError(
            f"{shown(file.name)} is truncated or damaged ({shown(str(error))}); copy it again"
        ) from None
    saved = read_pickle(io.BytesIO(pickled), file, TORCH_GLOBALS, allowance, skips_others=True)
    windows = find_windows(saved)
    stops = dict(pairwise(starts))
    if len(stops) < len(ordered) or starts[0] < 0 or starts[-2] > starts[-1]:
        raise InputError(f"{shown(file.name)} is damaged: its members overlap or lie outside it")
    records = {}
    for key, size in storage_sizes(windows, file).items():
        storage = members.get(f"data/{key}")
        if storage is None or storage.file_size != size:
            raise InputError(
                f"{shown(file.name)} is damaged: it has no storage {shown(key)} of {size:,} bytes"
            )
        records[key] = _Record(
            file, storage.header_offset, stops[storage.header_offset], size, True
        )
    return windows, records


def _legacy_contents(
    stream: Stream, file: File, allowance: Allowance, find_windows: Callable[[Any], list[Window]]
) -> tuple[list[Window], dict[str, _Record]]:
    references: list[Persistent] = []

    def next_pickle() -> object:
        return read_pickle(
            stream, file, TORCH_GLOBALS, allowance, skips_others=True, references=references
        )

    if next_pickle() != LEGACY_MAGIC:
        raise InputError(f"{shown(file.name)} is a pickle, but not one that torch.save wrote")
    _protocol, system = next_pickle(), next_pickle()
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise _big_endian(file)
    windows = find_windows(next_pickle())
    # The storages lie back to back, so the optimiser's count too.
    sizes = {key: size for key, _, size in filter(None, map(storage_of, references))}
    sizes, keys = sizes | storage_sizes(windows, file), next_pickle()
    if not (
        isinstance(keys, list)
        and all(isinstance(key, str) for key in keys)
        and sorted(keys) == sorted(sizes)
    ):
        raise InputError(f"{shown(file.name)} is damaged: it lists other storages than it uses")
    records, position = {}, stream.tell()
    for key in keys:
        start, position = position, position + LEGACY_COUNT_BYTES + sizes[key]
        records[key] = _Record(file, start, position, sizes[key], False)
    if position > file.size:
        raise truncated(file, position)
    if position < file.size:
        raise InputError(f"{shown(file.name)} is damaged: bytes follow its last storage")
    return windows, records


def _storage_offset(store: Store, record: _Record) -> int:
    if not record.is_zip_member:
        return record.start + LEGACY_COUNT_BYTES
    # torch pads the local header to align the data, and the zip's directory does not say how far.
    header = read_exactly(store, record.file, record.start, ZIP_LOCAL_HEADER.size)
    signature, name_bytes, extra_bytes = ZIP_LOCAL_HEADER.unpack(header)
    offset: int = record.start + len(header) + name_bytes + extra_bytes
    if signature != ZIP_SIGNATURE or offset + record.storage_bytes > record.stop:
        raise InputError(
            f"{shown(record.file.name)} is damaged: the member at byte {record.start:,} "
            "is missing or overlaps the next"
        )
    return offset


def _big_endian(file: File) -> InputError:
    return InputError(f"{shown(file.name)} is not little-endian; save the model as safetensors")
