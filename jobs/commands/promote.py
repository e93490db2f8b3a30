"""The `promote` command. Its docstring is its help."""

from typing import Annotated

from cyclopts import Parameter

from shardwright.artifact import open_artifact, promoting
from shardwright.artifact.artifact import MANIFEST_URL
from shardwright.artifact.history import check_not_pulled
from shardwright.artifact.publishing import Publication
from shardwright.errors import InputError
from shardwright.jobs.commands.entries import size_of
from shardwright.jobs.commands.s3_flags import S3Flags, options_of
from shardwright.jobs.progress import log, step
from shardwright.jobs.steps import overlap
from shardwright.jobs.summaries import manifest_text
from shardwright.options import Options, checked
from shardwright.storage import open_destination
from shardwright.storage.locations import place_of


def promote(
    source: Annotated[str, Parameter(name="FROM")],
    dest: Annotated[str, Parameter(name="TO")],
    /,
    *,
    label: list[str] | None = None,
    s3_flags: S3Flags = None,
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
    options, labels = options_of(s3_flags), checked(Options, {"label": label or ()}).labels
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
    with step("copy", size_of(artifact.manifest)) as advance:
        manifest = promoting.promote(artifact, store, publication, labels, advance)
    log.info(f"{location.url} is {'ready' if publication.is_published else 'unchanged'}")
    print(manifest_text(manifest, location.url))
