from contextlib import contextmanager
from pathlib import Path

from safetensors.numpy import load_file, save_file

from shardwright.storage import locate
from shardwright.verification.comparison import compare
from shardwright.verification.gate import Gate
from shardwright.verification.origin import FolderLocation, open_original


def verification_of(artifact, **gate):
    manifest = artifact.manifest
    source, adapter = (
        origin and FolderLocation(locate(origin.url))
        for origin in (manifest.source, manifest.adapter)
    )
    return compare(artifact, open_original(manifest, source, adapter), Gate(**gate))


def rank_path(artifact, rank):
    folder = Path(artifact.location.url, artifact.manifest.checkpoint.folder)
    return folder / f"rank{rank}.safetensors"


@contextmanager
def rewriting(artifact, rank):
    """The rank's tensors, to change."""
    tensors = load_file(rank_path(artifact, rank))
    yield tensors
    save_file(tensors, rank_path(artifact, rank))
