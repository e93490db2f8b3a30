"""Finds the artifacts under a prefix."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from shardwright.artifact.artifact import HISTORY, MANIFEST, find_manifest
from shardwright.artifact.history import READS_IN_FLIGHT, names_in
from shardwright.artifact.manifest import Manifest
from shardwright.artifact.pulling import STAGING
from shardwright.errors import InputError
from shardwright.storage import Store


def artifacts_under(root: Store) -> dict[str, Manifest]:
    """The current manifests, by their destinations' URLs. It lists every file below once."""
    parts = (name.rpartition("/") for name in root.walk())
    folders = sorted(at for at, _, name in parts if name == MANIFEST and not at.endswith(STAGING))
    with ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
        found = zip(folders, pool.map(partial(_current, root), folders), strict=True)
        return {root.url_of(folder): manifest for folder, manifest in found if manifest}


def _current(root: Store, folder: str) -> Manifest | None:
    """Other programs write a `manifest.json` too, but keep no history beside it."""
    prefix = f"{folder}/" if folder else ""
    try:
        found = find_manifest(root, prefix + MANIFEST)
    except InputError as error:
        if names_in(root, prefix + HISTORY):
            logging.getLogger("shardwright").warning(f"not listed: {error}")
        return None
    return found[1] if found else None
