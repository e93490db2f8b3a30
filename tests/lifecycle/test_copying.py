import random
import zlib

import pytest

from shardwright.artifact import Engines, EngineSpec, FileEntry, Limits
from shardwright.artifact.claims import store_once
from shardwright.artifact.copying import copy_folder
from shardwright.artifact.records import find_record, keep_record
from shardwright.errors import JobError
from shardwright.gpus import parse_gpu
from shardwright.storage import copiers, copying, locate, open_destination

PART = 5 << 20
FOLDER = "engines/0123456789abcdef"
SPEC = EngineSpec(
    builder="rtx",
    builder_version="1.0.0",
    gpu=parse_gpu("L40S"),
    limits=Limits(max_batch_size=1, max_input_len=8, max_seq_len=16),
)


def stored(store, seed=0, parts=2):
    """A folder of a file in parts, an engine, a small file and an empty one."""
    sizes = {"big.bin": PART * parts + 77, "rank0.engine": 70_001, "config.json": 9, "empty": 0}
    files = {name: random.Random(seed + size).randbytes(size) for name, size in sizes.items()}
    for name, data in files.items():
        if len(data) < PART:
            store.write(f"{FOLDER}/{name}", data)
            continue
        upload, view = store.begin_upload(f"{FOLDER}/{name}"), memoryview(data)
        starts = enumerate(range(0, len(data), PART), start=1)
        store.finish_upload(
            upload, [store.write_part(upload, n, at, view[at : at + PART]) for n, at in starts]
        )
    entries = [FileEntry(name=n, size=len(d), crc32=zlib.crc32(d)) for n, d in files.items()]
    record = Engines(id=FOLDER[-16:], folder=FOLDER, spec=SPEC, files=tuple(entries))
    keep_record(store, record)
    return record, files


def contents(store, record):
    return {e.name: store.read_latest(f"{record.folder}/{e.name}")[1] for e in record.files}


@pytest.fixture
def stores(request, tmp_path, monkeypatch):
    monkeypatch.setattr(copiers, "PART_BYTES", PART)

    def opened(kind, name):
        root = request.getfixturevalue("bucket").url if kind == "s3" else tmp_path
        return open_destination(locate(f"{root}/{name}"))

    return [opened(*pair) for pair in zip(request.param.split("-"), "ab", strict=True)]


def between(*pairs):
    return pytest.mark.parametrize("stores", pairs, indirect=True)


everywhere = between("disk-disk", "s3-s3", "disk-s3", "s3-disk")


@everywhere
def test_a_copy_has_the_same_bytes_and_a_record_and_leaves_nothing_else(stores):
    source, dest = stores
    record, files = stored(source)
    counts = []
    assert copy_folder(source, dest, record, progress=counts.append) == record
    assert contents(dest, record) == files
    assert find_record(dest, FOLDER, Engines) == record
    assert sum(counts) == sum(map(len, files.values()))
    assert not dest.list_files("work") | dest.list_files("leases") | dest.list_uploads()


@between("s3-s3")
def test_on_one_server_no_large_file_passes_through_the_client(stores, monkeypatch, s3_server):
    if not s3_server.is_minio:
        pytest.skip("moto keeps no checksums of parts")
    source, dest = stores
    record, files = stored(source)
    with monkeypatch.context() as patch:
        patch.delattr(copiers.Copier, "_read")
        copy_folder(source, dest, record)
    assert contents(dest, record) == files
    # MinIO keeps no checksums of a copy, so the next hop has to read it.
    third = open_destination(locate(dest.location.url + "c"))
    assert contents(third, copy_folder(dest, third, record)) == files


@everywhere
@pytest.mark.parametrize("name", ["big.bin", "config.json"])
def test_a_damaged_file_never_appears(stores, name):
    source, dest = stores
    record, files = stored(source, parts=1)
    source.write(f"{FOLDER}/{name}", files[name][::-1])
    with pytest.raises(JobError, match=f"{name} is damaged"):
        copy_folder(source, dest, record)
    assert not dest.stat(f"{FOLDER}/{name}")
    assert not find_record(dest, FOLDER, Engines)


@everywhere
def test_a_stopped_copy_goes_on_inside_a_file(stores, monkeypatch):
    source, dest = stores
    record, files = stored(source)
    monkeypatch.setattr(copying, "PARTS_IN_FLIGHT", 1)

    def stop(count):
        if count == PART:
            raise JobError("stopped")

    with pytest.raises(JobError, match="stopped"):
        copy_folder(source, dest, record, progress=stop)
    first_parts = []
    for kind in {type(way) for way in dest.copiers(source, source.stat(f"{FOLDER}/big.bin"))} or {
        copiers.Copier
    }:

        def counted(self, upload, span, copy=kind.copy):
            first_parts.append(span.number == 1)
            return copy(self, upload, span)

        monkeypatch.setattr(kind, "copy", counted)
    assert contents(dest, copy_folder(source, dest, record)) == files
    assert first_parts == [False, False]


@between("disk-disk", "s3-s3")
@pytest.mark.parametrize("is_finished", [True, False])
def test_an_id_that_names_other_bytes_is_not_reused(stores, tmp_path, is_finished):
    source, dest = stores
    record, files = stored(source, parts=0)
    if is_finished:
        stored(dest, seed=1, parts=0)
    else:
        (tmp_path / "engine").write_bytes(b"built here")
        store_once(dest, f"{FOLDER}/rank0.engine", tmp_path / "engine")
    before = dest.list_files(FOLDER)
    copy = copy_folder(source, dest, record)
    assert copy.id != record.id
    assert contents(dest, copy) == files
    assert dest.list_files(FOLDER) == before
    assert copy_folder(source, dest, record) == copy
