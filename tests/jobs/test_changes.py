"""Weights that are replaced by others of the same size and modification time."""

import os
import shutil
import subprocess

import pytest

from shardwright.artifact import Origin
from shardwright.storage import FileChangedError, locate, open_store
from shardwright.verification.origin import FolderLocation, open_original
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.support.synthetic import write_llama

WEIGHTS = "model.safetensors"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.mark.parametrize(
    "command",
    [
        f"cp -p other/{WEIGHTS} source",
        f"tar -cC other {WEIGHTS} | tar -xC source",
        f"mv other/{WEIGHTS} source",
    ],
)
def test_replaced_weights_make_a_new_artifact(source, tmp_path, command):
    write_llama(tmp_path / "other", seed=1)
    for folder in (source, tmp_path / "other"):
        os.utime(folder / WEIGHTS, (1e9, 1e9))
    store = open_store(locate(source))
    file, first = store.stat(WEIGHTS), convert_locally(source, tmp_path / "dest").manifest
    assert plan_of_checkpoint(source).id == first.checkpoint.id
    store.check_unchanged(file)

    subprocess.run(command, shell=True, check=True, cwd=tmp_path)
    assert (store.stat(WEIGHTS).size, store.stat(WEIGHTS).modified) == (file.size, file.modified)
    assert plan_of_checkpoint(source).id != first.checkpoint.id
    with pytest.raises(FileChangedError):
        store.check_unchanged(file)


def test_a_new_link_or_mode_stops_neither_a_read_nor_verification(source, tmp_path):
    store = open_store(locate(source))
    file, manifest = store.stat(WEIGHTS), convert_locally(source, tmp_path / "dest").manifest
    os.link(source / WEIGHTS, tmp_path / "backup")
    (source / WEIGHTS).chmod(0o400)
    assert store.read(file) == (tmp_path / "backup").read_bytes()
    assert open_original(manifest, FolderLocation(store.location), None).source.tensors


def test_a_version_without_the_change_time_still_names_its_file(source, tmp_path):
    manifest = convert_locally(source, tmp_path / "dest").manifest
    files = []
    for file in manifest.source.files:
        status = (source / file.name).stat()
        version = f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ino:x}"
        files.append(file.model_copy(update={"version": version}))
    earlier = manifest.model_copy(update={"source": Origin(url=str(source), files=tuple(files))})
    assert open_original(earlier, FolderLocation(locate(source)), None).source.tensors
