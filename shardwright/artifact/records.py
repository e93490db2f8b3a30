"""Records of finished folders, by which a later job finds work that it need not do again."""

from typing import TypeVar, cast

from shardwright.artifact.manifest import Checkpoint, Engines
from shardwright.storage import Store

Finished = TypeVar("Finished", bound=Checkpoint | Engines)


def record_name(folder: str) -> str:
    return f"records/{folder}.json"


def keep_record(store: Store, finished: Checkpoint | Engines) -> None:
    store.write(record_name(finished.folder), finished.model_dump_json().encode())


def find_record(store: Store, folder: str, kind: type[Finished]) -> Finished | None:
    """None also if one of the folder's files has since been removed or cut short."""
    record = store.read_latest(record_name(folder))
    if record is None:
        return None
    finished = cast(Finished, kind.model_validate_json(record[1]))
    return finished if _has_files(store, folder, finished) else None


def is_stored(store: Store, listed: Checkpoint | Engines) -> bool:
    """Whether a manifest's folder is whole, and no job has since put other bytes in it."""
    record = store.read_latest(record_name(listed.folder))
    if record and set(type(listed).model_validate_json(record[1]).files) != set(listed.files):
        return False
    return _has_files(store, listed.folder, listed)


def _has_files(store: Store, folder: str, finished: Checkpoint | Engines) -> bool:
    sizes = {name: file.size for name, file in store.list_files(folder).items()}
    return all(sizes.get(f"{folder}/{file.name}") == file.size for file in finished.files)
