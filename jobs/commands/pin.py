"""The `pin` command. Its docstring is its help."""

from shardwright.artifact import releasing
from shardwright.artifact.history import kept_name, name_of
from shardwright.errors import InputError
from shardwright.jobs.commands.entries import open_history
from shardwright.jobs.commands.s3_flags import S3Flags
from shardwright.jobs.progress import log
from shardwright.jobs.wording import printable


def pin(
    dest: str, manifest: str | None = None, /, *, remove: bool = False, s3_flags: S3Flags = None
) -> None:
    """Keep an artifact from gc, and print the URL that will go on naming it.

    Parameters
    ----------
    dest
        The artifact's folder or s3:// URL.
    manifest
        A manifest, as history names it. By default the current one.
    remove
        Take the pin away.
    """
    found, named = open_history(dest, s3_flags, to_write=True)
    if named and manifest is not None:
        raise InputError("name one manifest: after DEST, or in its place")
    assert found.current
    name = found.resolve(named or name_of(found.current) if manifest is None else manifest)
    if not remove:
        releasing.pin(found, name)
    elif name in found.pins:
        releasing.unpin(found, name)
    else:
        pinned = ", ".join(sorted(found.pins)) or "none"
        log.warning(f"{name} was not pinned; the pinned manifests are: {pinned}")
    print(printable(found.store.url_of(kept_name(name))))
