"""Refuses a DEST at which the artifact would land among a model's own files."""

import os
from dataclasses import replace

from shardwright.artifact.garbage import OWN_FOLDERS
from shardwright.errors import InputError
from shardwright.options import Options
from shardwright.sources.folder import find_file
from shardwright.storage import Location, Store
from shardwright.storage.locations import place_of

SETTINGS_FILES = ("config.json", "adapter_config.json", "params.json", "config.ini")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp")


def check_apart(source: Location, options: Options, dest: Location) -> None:
    """Other nestings do no harm: a job writes only `manifest.json` and its own folders."""
    folders = {"SOURCE": source}
    for flag, url in (("--lora", options.lora), ("--tokenizer", options.tokenizer)):
        if url:
            location = options.locate_input(url)
            found = find_file(location)
            folders[flag] = found[0].location if found else location
    for name, folder in folders.items():
        if _is_same(folder, dest):
            raise InputError(
                f"DEST is the folder of {name}, {folder.url}, so the artifact would land among "
                f"its files. Give DEST a folder of its own, such as {dest.url}-artifact"
            )
        for own in OWN_FOLDERS:
            if place_of(folder).startswith(place_of(replace(dest, url=f"{dest.url}/{own}"))):
                raise InputError(
                    f"{name} is inside {dest.url}/{own}, which jobs write to and gc removes from. "
                    "Give DEST a folder of its own"
                )


def check_holds_no_model(dest: Store) -> None:
    """This also finds SOURCE under a name that nothing else shows to be the same."""
    names = dest.list_files(recursive=False)
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
    if weights and any(name in names for name in SETTINGS_FILES):
        raise InputError(
            f"DEST holds a model ({dest.url_of(weights[0])}), so the artifact would land among "
            f"its files. Give DEST a folder of its own, such as {dest.location.url}-artifact"
        )


def _is_same(one: Location, other: Location) -> bool:
    if os.path.isdir(one.url) and os.path.isdir(other.url):
        return os.path.samefile(one.url, other.url)
    return place_of(one) == place_of(other)
