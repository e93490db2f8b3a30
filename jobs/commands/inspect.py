"""The `inspect` command. Its docstring is its help."""

from shardwright.artifact import open_artifact
from shardwright.jobs.commands.flags import Json
from shardwright.jobs.commands.s3_flags import S3Flags, options_of
from shardwright.jobs.summaries import manifest_text


def inspect(dest: str, *, as_json: Json = False, s3_flags: S3Flags = None) -> None:
    """Describe a published artifact.

    Parameters
    ----------
    dest
        The artifact's folder or URL, one of its earlier manifests, or a folder made by pull.
    as_json
        Print the whole manifest.
    """
    artifact = open_artifact(named := options_of(s3_flags).locate_dest(dest))
    manifest, url = artifact.manifest, artifact.location.url
    print(
        manifest.model_dump_json(indent=2) if as_json else manifest_text(manifest, url, named.url)
    )
