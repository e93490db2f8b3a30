"""An artifact's history, and its manifests as rows, for the commands about releases."""

from dataclasses import replace
from typing import Any

from shardwright.artifact import Manifest
from shardwright.artifact.artifact import HISTORY, MANIFEST_URL, no_manifest
from shardwright.artifact.history import History, check_not_pulled, kept_name, name_of
from shardwright.jobs.commands.s3_flags import S3Flags, options_of
from shardwright.jobs.summaries import table
from shardwright.jobs.wording import size_text
from shardwright.storage import open_destination, open_store


def open_history(
    dest: str, s3_flags: S3Flags, to_write: bool = False
) -> tuple[History, str | None]:
    """The history, and the manifest that was named in DEST's place, if one was."""
    location, named = options_of(s3_flags).locate_dest(dest), None
    if match := MANIFEST_URL.fullmatch(location.url):
        location = replace(location, url=match[1])
        named = match[2] if match[2].startswith(f"{HISTORY}/") else None
    found = History.read(open_destination(location) if to_write else open_store(location))
    if found.current is None:
        raise no_manifest(found.store)
    check_not_pulled(found.store, found.current)
    return found, named


def entry_of(url: str, manifest: Manifest, name: str | None = None) -> dict[str, Any]:
    built, recipe, name = manifest.engines, manifest.checkpoint.recipe, name or name_of(manifest)
    is_pulled = manifest.checkpoint.folder == "checkpoint"
    return {
        "dest": url,
        "name": name,
        "manifest": f"{url}/{'manifest.json' if is_pulled else kept_name(name)}",
        "family": manifest.model.family,
        "source": manifest.source.url,
        "revision": manifest.source.revision,
        "format": recipe.format,
        "quant": recipe.scheme.name,
        "gpu": built.spec.gpu.name if built else None,
        "checkpoint": manifest.checkpoint.id,
        "engines": built.id if built else None,
        "bytes": size_of(manifest),
        "verified": bool(manifest.verification and manifest.verification.passed),
    } | manifest.model_dump(mode="json", include={"created", "labels", "ray_job", "promoted_from"})


def size_of(manifest: Manifest) -> int:
    return sum(file.size for record in manifest.folders for file in record.files)


def entries_text(entries: list[dict[str, Any]], *columns: str) -> str:
    rows = [(*columns, "labels")]
    for entry in entries:
        shown = entry | {"size": size_text(entry["bytes"]), "created": entry["created"][:19] + "Z"}
        labels = " ".join(map("=".join, entry["labels"].items()))
        rows.append((*(shown[column] or "-" for column in columns), labels))
    return table(rows)
