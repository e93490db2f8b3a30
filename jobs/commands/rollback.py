"""The `rollback` command. Its docstring is its help."""

from shardwright.artifact import releasing
from shardwright.errors import InputError
from shardwright.jobs.commands.entries import open_history
from shardwright.jobs.commands.s3_flags import S3Flags
from shardwright.jobs.progress import log
from shardwright.jobs.summaries import manifest_text


def rollback(
    dest: str, /, *, to: str | None = None, allow: str | None = None, s3_flags: S3Flags = None
) -> None:
    """Make the previous good artifact current again, and reject the current one.

    Neither build nor promote publishes a rejected artifact again.

    Parameters
    ----------
    dest
        The artifact's folder or s3:// URL.
    to
        The manifest to make current, as history names it. Naming a rejected one undoes a rollback.
    allow
        Only withdraw this manifest's rejection, so that the next build may publish it.
    """
    found, named = open_history(dest, s3_flags, to_write=True)
    url = found.store.location.url
    if sum(given is not None for given in (named, to, allow)) > 1:
        raise InputError("name one manifest: with --to, with --allow, or in place of DEST")
    if allow is not None:
        name = found.resolve(allow)
        was_rejected = releasing.allow(found, name)
        print(f"{name} {'may be published again' if was_rejected else 'was not rejected'}")
        return
    given = named or to
    target = found.previous_good() if given is None else found.resolve(given)
    if target is None:
        raise InputError(
            f"{url} keeps no earlier artifact that was current and is not rejected. "
            f"`shardwright history {url}` names the manifests that --to takes"
        )
    if rejected := releasing.roll_back(found, target):
        log.info(f"{rejected} is rejected: the same inputs will not publish it again")
    log.info(f"{target} is current at {url}")
    print(manifest_text(found.manifests[target], url))
