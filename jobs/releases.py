"""The commands that list, promote, roll back and pin artifacts."""

import json
from dataclasses import replace
from typing import Annotated, Any

from cyclopts import Parameter

from shardwright.artifact import Manifest, open_artifact, promoting, releasing
from shardwright.artifact.artifact import HISTORY, MANIFEST_URL, no_manifest
from shardwright.artifact.catalog import artifacts_under
from shardwright.artifact.history import History, check_not_pulled, kept_name, name_of
from shardwright.artifact.publishing import Publication
from shardwright.errors import InputError
from shardwright.jobs import overlap
from shardwright.jobs.progress import log, step
from shardwright.jobs.reach import Reach, options_of
from shardwright.jobs.summaries import _table, manifest_text
from shardwright.jobs.wording import printable, size_text
from shardwright.options import Options, checked
from shardwright.storage import open_destination, open_store
from shardwright.storage.locations import place_of

Json = Annotated[bool, Parameter(name="--json")]


def list_artifacts(root: str, /, *, as_json: Json = False, reach: Reach = None) -> None:
    """List the current artifact of every destination under a folder or prefix.

    Parameters
    ----------
    root
        A folder or URL. It is reached as a DEST is.
    as_json
        Print a JSON array.
    """
    store = open_store(options_of(reach).locate_dest(root))
    entries = [_entry(url, manifest) for url, manifest in artifacts_under(store).items()]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif entries:
        print(_entries_text(entries, "dest", "family", "format", "quant", "gpu", "size", "created"))
    else:
        log.info(f"there is no artifact under {store.location.url}")


list_artifacts.__name__ = "list"


def history(dest: str, /, *, as_json: Json = False, reach: Reach = None) -> None:
    """List a destination's manifests, the latest first.

    Parameters
    ----------
    dest
        The artifact's folder or URL.
    as_json
        Print a JSON array.
    """
    found, _ = _open(dest, reach)
    current, previous = found.current and name_of(found.current), found.previous_good()
    entries = [
        _entry(found.store.location.url, manifest, name)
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
    print(_entries_text(entries, "name", "state", "engines", "source"))
    for name in sorted(found.rejections.keys() - found.manifests.keys(), reverse=True):
        print(f"{name} was removed by gc, and is still rejected")


def promote(
    source: Annotated[str, Parameter(name="FROM")],
    dest: Annotated[str, Parameter(name="TO")],
    /,
    *,
    label: list[str] | None = None,
    reach: Reach = None,
) -> None:
    """Copy an artifact's very bytes to another destination, and make it current there.

    Nothing is converted or built. The same command resumes it.

    Parameters
    ----------
    source
        A destination, one of its manifests, or a folder made by pull. It is reached as a SOURCE is.
    dest
        A folder or s3:// URL. It is reached as a DEST is.
    label
        KEY=VALUE, to add to the artifact's labels at TO. May be repeated.
    """
    options, labels = options_of(reach), checked(Options, {"label": label or ()}).labels
    artifact, location = open_artifact(options.locate_input(source)), options.locate_dest(dest)
    if MANIFEST_URL.fullmatch(location.url):
        raise InputError(f"TO is a manifest, {location.url}; name a folder")
    if place_of(location) == place_of(artifact.location):
        raise InputError(
            f"FROM and TO are both {location.url}. To make an earlier manifest current there, "
            "use `shardwright rollback` with --to"
        )
    store = open_destination(location)
    publication = Publication(store)
    check_not_pulled(store, publication.current)
    if publication.current is None:
        overlap.check_holds_no_model(store)
    with step("copy", _size(artifact.manifest)) as advance:
        manifest = promoting.promote(artifact, store, publication, labels, advance)
    log.info(f"{location.url} is {'ready' if publication.is_published else 'unchanged'}")
    print(manifest_text(manifest, location.url))


def rollback(
    dest: str, /, *, to: str | None = None, allow: str | None = None, reach: Reach = None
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
    found, named = _open(dest, reach, to_write=True)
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


def pin(
    dest: str, manifest: str | None = None, /, *, remove: bool = False, reach: Reach = None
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
    found, named = _open(dest, reach, to_write=True)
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


def _open(dest: str, reach: Reach, to_write: bool = False) -> tuple[History, str | None]:
    """The history, and the manifest that was named in DEST's place, if one was."""
    location, named = options_of(reach).locate_dest(dest), None
    if match := MANIFEST_URL.fullmatch(location.url):
        location = replace(location, url=match[1])
        named = match[2] if match[2].startswith(f"{HISTORY}/") else None
    found = History.read(open_destination(location) if to_write else open_store(location))
    if found.current is None:
        raise no_manifest(found.store)
    check_not_pulled(found.store, found.current)
    return found, named


def _entry(url: str, manifest: Manifest, name: str | None = None) -> dict[str, Any]:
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
        "bytes": _size(manifest),
        "verified": bool(manifest.verification and manifest.verification.passed),
    } | manifest.model_dump(mode="json", include={"created", "labels", "ray_job", "promoted_from"})


def _size(manifest: Manifest) -> int:
    return sum(file.size for record in manifest.folders for file in record.files)


def _entries_text(entries: list[dict[str, Any]], *columns: str) -> str:
    rows = [(*columns, "labels")]
    for entry in entries:
        shown = entry | {"size": size_text(entry["bytes"]), "created": entry["created"][:19] + "Z"}
        labels = " ".join(map("=".join, entry["labels"].items()))
        rows.append((*(shown[column] or "-" for column in columns), labels))
    return _table(rows)
