"""What a disk and S3 both promise, checked through the file system and plain boto3."""

import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from shardwright.errors import InputError
from shardwright.storage import (
    FileChangedError,
    UploadGoneError,
    WriteConflictError,
    locate,
    open_destination,
    read_ranges,
)


class Folder:
    def __init__(self, root):
        self.url = str(root)
        self.root = root

    def get(self, key):
        return (self.root / key).read_bytes()

    def put(self, key, data):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(data)

    def keys(self):
        return sorted(str(p.relative_to(self.root)) for p in self.root.rglob("*") if p.is_file())


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return Folder(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.fixture
def store(place):
    return open_destination(locate(f"{place.url}/in"))


def test_listing_and_stat_agree_and_stay_inside_the_folder(place, store):
    for key in ("in/a b+%é#.json", "in/sub/b", "in/sub/deep/c", "in/subway", "inner/x"):
        place.put(key, key.encode())
    files = store.list_files()
    assert set(files) == {"a b+%é#.json", "sub/b", "sub/deep/c", "subway"}
    assert all(store.stat(name) == file for name, file in files.items())
    assert all(store.read(file) == f"in/{name}".encode() for name, file in files.items())
    assert set(store.list_files("sub")) == {"sub/b", "sub/deep/c"}
    assert set(store.list_files("sub/", recursive=False)) == {"sub/b"}
    assert store.list_files("none") == store.list_files("subway") == {}
    assert store.stat("none") is store.stat("sub") is None


def test_ranges_fill_buffers_of_any_shape(place, store):
    data = random.Random(0).randbytes(4096)
    place.put("in/f", data)
    file = store.stat("f")
    matrix, empty = np.zeros((4, 8), np.float32), np.zeros((0, 8))
    read_ranges(store, [(file, 100, matrix.data), (file, 7, empty.data)])
    assert matrix.tobytes() == data[100:228]
    assert store.read(file, 4090, 100) == data[4090:]
    assert store.read(file, 5000) == store.read(file, 0, 0) == b""
    with pytest.raises(InputError, match="truncated"):
        store.read_into(file, 4090, matrix.data)


def test_a_replaced_or_removed_file_is_never_read(store):
    store.write("f", b"old")
    file = store.stat("f")
    store.write("f", b"new")
    with pytest.raises(FileChangedError):
        store.read(file)
    store.delete(["f", "never-there"])
    with pytest.raises(FileChangedError):
        store.read(file)


def test_replace_needs_the_version_that_was_read(place, store):
    store.replace("m", b"1", None)
    first = store.stat("m")
    store.replace("m", b"2", first)
    for stale in (None, first):
        with pytest.raises(WriteConflictError):
            store.replace("m", b"3", stale)
    assert place.get("in/m") == b"2"
    second = store.stat("m")
    store.delete(["m"])
    with pytest.raises(WriteConflictError):
        store.replace("m", b"4", second)
    assert place.keys() == []


def test_racing_writers_lose_no_update(place, store):
    def append(letter):
        while True:
            with suppress(WriteConflictError, FileChangedError):
                seen = store.stat("m")
                return store.replace("m", store.read(seen) + bytes([letter]), seen)

    store.write("m", b"")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, b"abcdefgh"))
    assert bytes(sorted(place.get("in/m"))) == b"abcdefgh"


def test_parts_arrive_in_any_order_and_appear_at_once(place, store):
    head, tail = random.Random(1).randbytes((5 << 20) + 3), b"tail"
    upload = store.begin_upload("out/f")
    last = store.write_part(upload, 2, len(head), memoryview(tail))
    store.write_part(upload, 1, 0, memoryview(head))
    first = store.write_part(upload, 1, 0, memoryview(head))
    assert (first.size, first.crc32) == (len(head), zlib.crc32(head))
    assert store.upload_exists(upload)
    assert store.list_files() == {}
    store.finish_upload(upload, [first, last])
    assert place.keys() == ["in/out/f"]
    assert place.get("in/out/f") == head + tail
    assert not store.upload_exists(upload)


def test_abandoned_uploads_are_found_and_removed(place, store, s3_server):
    upload = store.begin_upload("out/f")
    open_destination(locate(f"{place.url}/inner")).begin_upload("not-ours")
    part = store.write_part(upload, 1, 0, memoryview(b"x"))
    found = store.list_uploads()
    assert list(found) == [upload]
    assert found[upload] <= time.time() + 1
    assert store.list_uploads("elsewhere") == {}
    store.abort_upload(upload)
    store.abort_upload(upload)
    assert store.list_uploads() == {}
    if not (s3_server.is_minio or isinstance(place, Folder)):
        pytest.skip("moto answers 500 for an aborted upload")
    with pytest.raises(UploadGoneError):
        store.write_part(upload, 1, 0, memoryview(bytes(1 << 20)))
    with pytest.raises(UploadGoneError):
        store.finish_upload(upload, [part])


def test_no_name_leaves_the_folder(place, store):
    place.put("outside", b"kept")
    for attempt in (
        store.stat,
        store.list_files,
        store.begin_upload,
        lambda name: store.write(name, b""),
        lambda name: store.replace(name, b"", None),
        lambda name: store.delete([name]),
    ):
        with pytest.raises(InputError, match="inside the folder"):
            attempt("../outside")
    assert place.get("outside") == b"kept"


def test_folders_are_listed_one_level_at_a_time(place, store):
    for key in ("in/file", "in/b c/x", "in/a/deep/x", "in/a/y", "inner/z/x"):
        place.put(key, b"")
    assert store.list_folders() == ["a", "b c"]
    assert store.list_folders("a") == ["a/deep"]
    assert store.list_folders("file") == store.list_folders("none") == []
