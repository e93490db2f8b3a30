"""The actor that holds an artifact against its source."""

from shardwright.actors.worker import Worker
from shardwright.artifact import Artifact, Verification
from shardwright.verification.gate import Gate
from shardwright.verification.origin import FolderLocation, open_original


class VerifierActor(Worker):
    def verify(
        self, task: tuple[Artifact, FolderLocation, FolderLocation | None, Gate]
    ) -> Verification:
        from shardwright.verification.comparison import compare

        artifact, source, adapter, gate = task
        return compare(artifact, open_original(artifact.manifest, source, adapter), gate)
