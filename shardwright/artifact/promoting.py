"""Makes an artifact's very bytes current at another destination."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from shardwright.artifact.artifact import Artifact
from shardwright.artifact.copying import copy_folder
from shardwright.artifact.history import contents_of, kept_name, name_of
from shardwright.artifact.leases import Lease
from shardwright.artifact.manifest import Manifest, Promotion
from shardwright.artifact.publishing import Publication, amend
from shardwright.errors import InputError, JobError
from shardwright.storage import Store


def promote(
    artifact: Artifact,
    dest: Store,
    publication: Publication,
    labels: Mapping[str, str],
    progress: Callable[[int], object],
) -> Manifest:
    """Returns the manifest that is now current. `publication` is that of `dest`."""
    source, manifest, contents = artifact.store, artifact.manifest, contents_of(artifact.manifest)
    if current := publication.held_back(lambda rejection: rejection.contents == contents):
        return current
    dest.probe()
    current = publication.current
    # An earlier copy may have had to take other ids.
    named = current if current and contents_of(current) == contents else manifest
    origin = Promotion(url=source.location.url, manifest=name_of(manifest))
    with Lease(source, "use") as reading, Lease(dest, "use") as writing:
        # FROM may be read-only for these credentials. A gc there can then only stop the copy.
        with suppress(InputError, JobError):
            if source.stat(kept := kept_name(origin.manifest)):
                reading.hold(kept, *(record.folder for record in manifest.folders))
        update: dict[str, Any] = {
            "created": datetime.now(UTC),
            "labels": manifest.labels | dict(labels),
            "promoted_from": origin,
        }
        fields = zip(("checkpoint", "engines"), manifest.folders, named.folders, strict=False)
        for field, record, there in fields:
            wanted = record.model_copy(update={"id": there.id})
            update[field] = copy_folder(source, dest, wanted, writing, progress)
        copy = manifest.model_copy(update=update)
        if current and current.holds_same_files(copy) and _is_current(dest, current):
            verification = copy.verification or current.verification
            return amend(
                dest, current, copy.labels, promoted_from=origin, verification=verification
            )
        return publication.publish(copy)


def _is_current(dest: Store, manifest: Manifest) -> bool:
    current = Publication(dest).current
    return current is not None and name_of(current) == name_of(manifest)
