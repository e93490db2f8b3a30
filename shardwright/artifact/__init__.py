"""What a job publishes, and how consumers open it."""

from shardwright.artifact.artifact import MANIFEST, Artifact, open_artifact
from shardwright.artifact.manifest import (
    Checkpoint,
    Engines,
    EngineSpec,
    FileEntry,
    Limits,
    Manifest,
    Origin,
    QuantizationError,
)
from shardwright.artifact.verification import Verification

__all__ = [
    "MANIFEST",
    "Artifact",
    "Checkpoint",
    "EngineSpec",
    "Engines",
    "FileEntry",
    "Limits",
    "Manifest",
    "Origin",
    "QuantizationError",
    "Verification",
    "open_artifact",
]
