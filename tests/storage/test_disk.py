"""What is particular to a disk."""

import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from shardwright.errors import JobError
from shardwright.storage import FileChangedError, StoreFullError, locate, open_store


@pytest.fixture
def store(tmp_path):
    return open_store(locate(tmp_path))


def test_links_to_files_are_followed_and_loops_are_not(store, tmp_path):
    (tmp_path / "blob").write_bytes(b"weights")
    (tmp_path / "model").symlink_to("blob")
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "itself").symlink_to("itself")
    files = store.list_files()
    assert set(files) == {"blob", "model"}
    assert store.read(files["model"]) == b"weights"


def test_a_write_in_place_is_noticed(store, tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    os.utime(tmp_path / "f", (0, 0))
    file = store.stat("f")
    (tmp_path / "f").write_bytes(b"new")
    with pytest.raises(FileChangedError):
        store.read(file)


def test_delete_removes_empty_folders_but_not_the_root(store, tmp_path):
    store.write("a/b/c", b"")
    store.write("a/d", b"")
    store.delete(["a/b/c"])
    assert os.listdir(tmp_path / "a") == ["d"]
    store.delete(["a/d"])
    assert os.listdir(tmp_path) == []


def test_an_upload_that_lacks_its_end_is_not_published(store):
    upload = store.begin_upload("f")
    part = store.write_part(upload, 1, 0, memoryview(b"abc"))
    with pytest.raises(JobError, match="add up to 6"):
        store.finish_upload(upload, [part, part])
    assert store.stat("f") is None


@pytest.mark.parametrize("skew", [0, 1], ids=["aligned", "misaligned"])
def test_neighbouring_parts_that_share_pages_keep_their_bytes(store, tmp_path, skew):
    rng, page = random.Random(skew), mmap.PAGESIZE
    data = rng.randbytes(200 * page + 17)
    memory = memoryview(mmap.mmap(-1, len(data) + skew))[skew:]
    memory[:] = data
    cuts = {0, 8 * page, 12 * page, len(data), *rng.sample(range(len(data)), 40)}
    ranges, upload = list(pairwise(sorted(cuts))), store.begin_upload("f")
    rng.shuffle(ranges)
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda r: store.write_part(upload, 1, r[0], memory[slice(*r)]), ranges)
    store.finish_upload(upload, list(parts))
    assert (tmp_path / "f").read_bytes() == data


@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "disk is full"), (errno.EACCES, "permission denied")]
)
def test_a_failed_write_is_explained_and_loses_nothing(store, tmp_path, monkeypatch, code, message):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    store.write("f", b"old")
    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(JobError, match=message) as raised:
        store.write("f", b"new")
    assert isinstance(raised.value, StoreFullError) == (code == errno.ENOSPC)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": b"old"}
    with pytest.raises(JobError, match=message):
        store.write_part(store.begin_upload("g"), 1, 0, memoryview(b"new"))
