"""The `history` command. Its docstring is its help."""

import json

from shardwright.artifact.history import name_of
from shardwright.jobs.commands.entries import entries_text, entry_of, open_history
from shardwright.jobs.commands.flags import Json
from shardwright.jobs.commands.s3_flags import S3Flags


def history(dest: str, /, *, as_json: Json = False, s3_flags: S3Flags = None) -> None:
    """List a destination's manifests, the latest first.

    Parameters
    ----------
    dest
        The artifact's folder or URL.
    as_json
        Print a JSON array.
    """
    found, _ = open_history(dest, s3_flags)
    current, previous = found.current and name_of(found.current), found.previous_good()
    entries = [
        entry_of(found.store.location.url, manifest, name)
        | {
            "current": name == current,
            "previous": name == previous,
            "pinned": name in found.pins,
            "rejected": found.is_rejected(manifest),
        }
        for name, manifest in found.manifests.items()
    ]
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    states = "current", "previous", "pinned", "rejected", "verified"
    for entry in entries:
        entry["state"] = ", ".join(filter(entry.get, states))
    print(entries_text(entries, "name", "state", "engines", "source"))
    for name in sorted(found.rejections.keys() - found.manifests.keys(), reverse=True):
        print(f"{name} was removed by gc, and is still rejected")
