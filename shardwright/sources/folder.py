"""What a URL names: a folder, or one file in a folder."""

from dataclasses import dataclass, field, replace

from shardwright.errors import JobError
from shardwright.sources.ignoring import Ignoring
from shardwright.storage import checked_name, open_store
from shardwright.storage.store import File, Location, Store

TEMPLATES_FOLDER = "additional_chat_templates"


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

    def with_subfolders(self) -> dict[str, File]:
        """Ignored files may be among them."""
        try:
            return self.store.list_files()
        except JobError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            # A subfolder that may not be read, such as `lost+found`, is no fault of the model.
            return self.files | self.store.list_files(TEMPLATES_FOLDER)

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
