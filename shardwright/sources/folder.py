"""What a URL names: a folder, or one file in a folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from shardwright.errors import InputError, JobError
from shardwright.sources import limits
from shardwright.sources.ignoring import Ignoring
from shardwright.sources.reading import in_parallel
from shardwright.storage import checked_name, open_store
from shardwright.storage.store import File, Location, RefusedError, Store

TEMPLATES_FOLDER = "additional_chat_templates"
ADAPTER_FOLDER = "adapter"
"""Where an adapter's licence or model card goes when the base model has one of that name."""
WITH_SIDE_FILES = re.compile(rf"{TEMPLATES_FOLDER}|{ADAPTER_FOLDER}|licen[cs]es", re.IGNORECASE)
NEVER_AN_ADAPTER = (".", "checkpoint-")
"""PEFT saves all but the default adapter in subfolders. `checkpoint-N` are a trainer's history."""


@dataclass(frozen=True)
class Folder:
    """The files directly in a folder, and the one among them that the URL named, if it did."""

    store: Store
    files: dict[str, File]
    named: File | None = None
    ignoring: Ignoring = field(default_factory=Ignoring)
    """What it drops is not among `files`."""

    @property
    def url(self) -> str:
        return self.store.location.url

    def subfolders(self) -> list[str]:
        """Those that `--ignore` does not drop whole."""
        names = self.store.list_folders()
        return [name for name in names if not self.ignoring.drops_file(f"{name}/")]

    def files_in(self, subfolders: Iterable[str]) -> dict[str, File]:
        """Those that matter to a job, which ignored files may be among.

        A subfolder may hold a whole training run, so most are only asked for an adapter's config.
        """
        named = {pattern.partition("/")[0] for pattern in self.ignoring.patterns}

        def is_listed(name: str) -> bool:
            return name in named or bool(WITH_SIDE_FILES.fullmatch(name))

        def look_in(name: str) -> list[File]:
            try:
                if is_listed(name):
                    return list(self.store.list_files(name).values())
                return list(filter(None, [self.store.stat(f"{name}/adapter_config.json")]))
            except InputError:
                # No job could name this subfolder, since its name is not a plain path.
                return []
            except JobError as error:
                # A subfolder that may not be read, such as `lost+found`, is no fault of the model.
                is_denial = isinstance(error, RefusedError) and error.is_denial
                if is_denial or isinstance(error.__cause__, PermissionError):
                    return []
                raise

        wanted = [n for n in subfolders if is_listed(n) or not n.startswith(NEVER_AN_ADAPTER)]
        if len(wanted) > limits.SUBFOLDERS:
            raise InputError(
                f"{self.url} has {len(wanted):,} subfolders that may hold an adapter; the limit is "
                f"{limits.SUBFOLDERS:,}. Leave them out with --ignore '*/'"
            )
        return {file.name: file for files in in_parallel(look_in, wanted) for file in files}

    def find(self, name: str) -> File | None:
        """The file of that name, which may be in a subfolder."""
        file = self.files.get(name) or self.store.stat(checked_name(name))
        return file if name in self.files or (file and not self.ignoring.drops_file(name)) else None


def find_file(location: Location) -> tuple[Store, File] | None:
    """The file at `location`, in the store of its folder."""
    parent, _, name = location.url.rpartition("/")
    if not name or parent.endswith(":/"):
        return None
    store = open_store(replace(location, url=parent or "/"))
    file = store.stat(name)
    return (store, file) if file else None


def open_folder(location: Location, ignoring: Ignoring | None = None) -> Folder:
    store, named, ignoring = open_store(location), None, ignoring or Ignoring()
    files = store.list_files(recursive=False)
    if not files and (found := find_file(location)):
        store, named = found
        files = store.list_files(recursive=False) | {named.name: named}
    kept = {n: file for n, file in files.items() if file == named or not ignoring.drops_file(n)}
    return Folder(store, kept, named, ignoring)
