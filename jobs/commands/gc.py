"""`gc`: frees what no kept artifact and no running job needs."""

from shardwright.artifact.garbage import collect
from shardwright.artifact.leases import EXPIRE_SECONDS
from shardwright.errors import InputError
from shardwright.jobs.commands.s3_flags import S3Flags, options_of
from shardwright.jobs.wording import printable, size_text
from shardwright.storage import open_destination


def gc(
    dest: str,
    /,
    *,
    keep: int = 3,
    dry_run: bool = False,
    grace: int = EXPIRE_SECONDS,
    s3_flags: S3Flags = None,
) -> None:
    """Remove old artifacts, and what stopped jobs have left.

    The current artifact, pinned ones, a running job's files and others' files always stay.

    Parameters
    ----------
    dest
        The artifact's folder or s3:// URL.
    keep
        How many artifacts to keep: the current one, the previous good one, then the latest.
    dry_run
        List what would be removed, and remove nothing.
    grace
        Seconds of silence after which a job counts as dead. A running job reports every 30.
    """
    if keep < 1:
        raise InputError("--keep must be at least 1, since the current artifact always stays")
    store = open_destination(options_of(s3_flags).locate_dest(dest))
    garbage = collect(store, keep, grace, dry_run)
    remove, abort = ("would remove", "would abort") if dry_run else ("removed", "aborted")
    for file in garbage.files:
        print(printable(f"{remove} {store.url_of(file.name)}"))
    for upload in garbage.uploads:
        print(printable(f"{abort} the upload of {store.url_of(upload.name)}"))
    size = size_text(sum(file.size for file in garbage.files))
    print(
        f"{remove} {len(garbage.files)} file(s), {size}; {abort} {len(garbage.uploads)} upload(s)"
    )
    if garbage.files and store.keeps_deleted(garbage.files[-1].name):
        print(
            "the bucket keeps old versions, so this frees no space until a lifecycle rule "
            "(NoncurrentVersionExpiration) removes them"
        )
