"""Downloads an artifact into a folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from shardwright.artifact.artifact import MANIFEST, Artifact, find_manifest
from shardwright.artifact.manifest import FileEntry, Manifest
from shardwright.errors import InputError, JobError
from shardwright.storage import File, Location, crc32, download, open_store
from shardwright.storage.local_files import explained, locked, make_folder, sync
from shardwright.storage.locations import place_of
from shardwright.storage.transfers import crc32_of

FOLDERS = ("checkpoint", "engines")
STAGING = ".pulling"
REPLACED = "replaced.json"
"""In the staging folder: the earlier pull's manifest, while its files are being replaced."""
FILES_IN_FLIGHT = 4
TRITON = "triton"
STAMP = b"# Written by `shardwright pull --triton`. CRC-32 of the lines below: "
"""No manifest lists the model repository's files, so each says that it is a pull's, unedited."""


class Wanted(NamedTuple):
    """A file in the artifact's `folder`, and its name in the pulled one."""

    folder: str
    entry: FileEntry
    name: str


def wanted_files(manifest: Manifest, ranks: Collection[int], target: Path) -> list[Wanted]:
    """No `ranks` means all. Ranks of the same artifact that `target` already has stay."""
    count = manifest.checkpoint.recipe.split.world_size
    if beyond := [rank for rank in ranks if not 0 <= rank < count]:
        raise InputError(f"there is no rank {beyond[0]}: --rank can be 0 to {count - 1}")
    is_same = _holds(target, manifest)
    return [
        Wanted(record.folder, entry, f"{folder}/{entry.name}")
        for record, folder in zip(manifest.folders, FOLDERS, strict=False)
        for entry in record.files
        if not ranks
        or entry.rank in (None, *ranks)
        or (is_same and (target / folder / entry.name).exists())
    ]


def pull(
    artifact: Artifact,
    files: list[Wanted],
    target: Path,
    progress: Callable[[int], object],
    repository: Mapping[str, str] | None = None,
) -> None:
    """A folder that exists may be a mount point, so its new contents are staged inside it.

    `repository` is the text of each file to write under `triton/`.
    """
    made = {
        f"{TRITON}/{name}": _stamped(text.encode()) for name, text in (repository or {}).items()
    }
    target = Path(os.path.realpath(target))
    staging = target / STAGING if target.exists() else target.with_name(f".{target.name}{STAGING}")
    lock = staging.with_name(f"{staging.name}.lock")

    def staged(name: str) -> Path:
        folder, _, rest = name.partition("/")
        return _staging_of(target / folder, staging) / rest

    def fetch(wanted: Wanted) -> None:
        file = artifact.file(wanted.folder, wanted.entry.name)
        if file.size != wanted.entry.size:
            raise JobError(
                f"{artifact.store.url_of(file.name)} is damaged: it has {file.size} bytes, "
                f"not {wanted.entry.size}"
            )
        download(artifact.store, file, staged(wanted.name), wanted.entry.crc32, progress)

    with explained("write", target):
        _check_links(artifact, target, staging, (*FOLDERS, TRITON) if made else FOLDERS)
        make_folder(staging.parent)
        with locked(lock):
            try:
                kept, _ = _kept_and_stale(target, files)
                _stale_repository(target, artifact.manifest, made)
                progress(sum(wanted.entry.size for wanted in files if wanted.name in kept))
                missing = [wanted for wanted in files if wanted.name not in kept]
                with ThreadPoolExecutor(FILES_IN_FLIGHT) as pool:
                    list(pool.map(fetch, missing))
                moves = {staged(wanted.name): target / wanted.name for wanted in missing}
                for name, content in made.items():
                    path = staged(name)
                    open_store(Location(str(path.parent))).write(path.name, content)
                    moves[path] = target / name
                # The download may have taken hours, so the folder is looked at again.
                still_kept, stale = _kept_and_stale(target, files)
                if still_kept != kept:
                    raise JobError(f"{target} changed during the pull; run the command again")
                stale += _stale_repository(target, artifact.manifest, made)
                _install(_as_pulled(artifact.manifest), moves, stale, staging, target)
            finally:
                lock.unlink()


def _holds(target: Path, manifest: Manifest) -> bool:
    return any(m.holds_same_files(_as_pulled(manifest)) for m in _earlier_pulls(target)[:1])


def _as_pulled(manifest: Manifest) -> Manifest:
    records = zip(manifest.folders, FOLDERS, strict=False)
    return manifest.model_copy(
        update={name: record.model_copy(update={"folder": name}) for record, name in records}
    )


def _staging_of(folder: Path, staging: Path) -> Path:
    """A link or a mount point may lead to another disk, which no rename can reach."""
    if folder.is_symlink() or folder.is_mount():
        return Path(os.path.realpath(folder), STAGING)
    return staging / folder.name


def _check_links(artifact: Artifact, target: Path, staging: Path, names: Collection[str]) -> None:
    places = {target / name: place_of(Location(str(target / name))) for name in names}
    for folder, place in places.items():
        others = [other for path, other in places.items() if path != folder]
        if folder.is_symlink():
            others += [
                place_of(Location(artifact.store.url_of(name)))
                for name in ("checkpoints", "engines")
                if artifact.manifest.checkpoint.folder not in FOLDERS
            ]
        if any(place.startswith(other) for other in others):
            raise InputError(
                f"{folder} leads to {place}, which is for other files; link it to its own folder"
            )
    for path in (target / MANIFEST, staging, *(_staging_of(f, staging) for f in places)):
        if path.is_symlink():
            raise _not_ours(path, "is a link that no pull made")


def _earlier_pulls(target: Path) -> list[Manifest]:
    """The folder's own manifest, or both of a pull that was stopped as it moved the files."""
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file; name a folder to pull into")
    store = open_store(Location(str(target)))
    if current := find_manifest(store, MANIFEST):
        if current[1].checkpoint.folder not in FOLDERS:
            raise InputError(f"{target} is a job's destination; name another folder to pull into")
        return [current[1]]
    found = (find_manifest(store, f"{STAGING}/{name}") for name in (MANIFEST, REPLACED))
    return [manifest for _, manifest in filter(None, found)]


def _kept_and_stale(target: Path, files: list[Wanted]) -> tuple[set[str], list[Path]]:
    """What is already right, and what must go. Refuses if any of it is not as a pull wrote it."""
    written = {
        (f"{record.folder}/{entry.name}", entry.size, entry.crc32)
        for manifest in _earlier_pulls(target)
        for record in manifest.folders
        for entry in record.files
    }
    listed = {name for name, _, _ in written}
    wanted = {(file.name, file.entry.size, file.entry.crc32) for file in files}
    store, kept, stale = open_store(Location(str(target))), set(), []
    for path in (path for name in FOLDERS for path in _entries(target / name)):
        name = path.relative_to(target).as_posix()
        if name not in listed or (file := store.stat(name)) is None:
            raise _not_ours(path, "is not from a pull")
        content = name, file.size, _crc32(path, file)
        if content in wanted:
            kept.add(name)
        elif path.is_symlink():
            raise _not_ours(path, "is a link that no pull made")
        elif content in written:
            stale.append(path)
        else:
            raise _not_ours(path, "was edited or damaged after it was pulled")
    return kept, stale


def _stamped(content: bytes) -> bytes:
    return b"%b%08x\n%b" % (STAMP, crc32(content), content)


def _stale_repository(target: Path, manifest: Manifest, made: Collection[str]) -> list[Path]:
    """A pull's repository goes with its artifact. One that the user wrote stays, or is refused."""
    if not made and (not _earlier_pulls(target) or _holds(target, manifest)):
        return []
    stale = []
    for path in _entries(target / TRITON):
        # Triton's Python writes these as it loads a model.
        if path.parent.name == "__pycache__":
            continue
        if path.is_symlink() or not _has_stamp(path):
            if made:
                raise _not_ours(path, "is not from a pull")
        elif (content := path.read_bytes()) == _stamped(content.partition(b"\n")[2]):
            stale.append(path)
        else:
            raise _not_ours(path, "was edited or damaged after it was pulled")
    return stale


def _has_stamp(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(STAMP)) == STAMP


def _entries(folder: Path) -> Iterator[Path]:
    """Files and links, at any depth. `folder` itself may be a link."""
    if folder.is_dir():
        for path in sorted(folder.rglob("*")):
            is_staged = path.is_relative_to(folder / STAGING)
            if not is_staged and (path.is_symlink() or not path.is_dir()):
                yield path
    elif folder.exists():
        yield folder


@lru_cache(maxsize=1 << 16)
def _crc32(path: Path, version: File) -> int:
    """`version` is a cache key, so that a second look reads only what has changed."""
    return crc32_of(path)


def _not_ours(path: Path, fault: str) -> InputError:
    return InputError(
        f"{path} {fault}, and would be lost. Move or delete it, or name another folder"
    )


def _install(
    manifest: Manifest, moves: dict[Path, Path], stale: list[Path], staging: Path, target: Path
) -> None:
    """At every step, each file in `target` is listed by a manifest that `_earlier_pulls` finds."""
    is_new = not target.exists()
    journal = staging if is_new else target / STAGING
    if not is_new:
        make_folder(journal)
        with suppress(FileNotFoundError):
            (target / MANIFEST).replace(journal / REPLACED)
        for path in stale:
            path.unlink()
            with suppress(OSError):
                for folder in path.relative_to(target).parents[:-1]:
                    (target / folder).rmdir()
    text = manifest.model_dump_json(indent=1).encode()
    open_store(Location(str(journal))).write(MANIFEST, text)
    if is_new:
        _keep_only(staging, {*moves, staging / MANIFEST})
        staging.rename(target)
        sync(target.parent)
        return
    for staged, path in moves.items():
        make_folder(Path(os.path.realpath(path.parent)))
        staged.rename(path)
        sync(path.parent)
    (journal / MANIFEST).rename(target / MANIFEST)
    sync(target)
    stagings = (_staging_of(target / name, staging) for name in (*FOLDERS, TRITON))
    for folder in (*stagings, staging, journal):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _keep_only(staging: Path, paths: set[Path]) -> None:
    """An earlier try may have been of other ranks, or of another artifact."""
    for path in sorted(staging.rglob("*"), reverse=True):
        if path.is_dir():
            with suppress(OSError):
                path.rmdir()
        elif path not in paths:
            path.unlink()
