"""The `list` command. Its docstring is its help."""

import json

from shardwright.artifact.catalog import artifacts_under
from shardwright.jobs.commands.entries import entries_text, entry_of
from shardwright.jobs.commands.flags import Json
from shardwright.jobs.commands.s3_flags import S3Flags, options_of
from shardwright.jobs.progress import log
from shardwright.storage import open_store


def list(root: str, /, *, as_json: Json = False, s3_flags: S3Flags = None) -> None:
    """List the current artifact of every destination under a folder or prefix.

    Parameters
    ----------
    root
        A folder or URL. It is reached as a DEST is.
    as_json
        Print a JSON array.
    """
    store = open_store(options_of(s3_flags).locate_dest(root))
    entries = [entry_of(url, manifest) for url, manifest in artifacts_under(store).items()]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif entries:
        print(entries_text(entries, "dest", "family", "format", "quant", "gpu", "size", "created"))
    else:
        log.info(f"there is no artifact under {store.location.url}")
