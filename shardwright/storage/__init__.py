"""Folders on a disk, on S3 or at any fsspec URL, behind one contract."""

from shardwright.storage.checksums import combine_crc32, crc32
from shardwright.storage.locations import checked_name, locate
from shardwright.storage.opening import open_destination, open_store
from shardwright.storage.store import (
    File,
    FileChangedError,
    Location,
    Part,
    Store,
    StoreFullError,
    Upload,
    UploadGoneError,
    WriteConflictError,
)
from shardwright.storage.transfers import download, read_ranges

__all__ = [
    "File",
    "FileChangedError",
    "Location",
    "Part",
    "Store",
    "StoreFullError",
    "Upload",
    "UploadGoneError",
    "WriteConflictError",
    "checked_name",
    "combine_crc32",
    "crc32",
    "download",
    "locate",
    "open_destination",
    "open_store",
    "read_ranges",
]
