"""What a job adds to its manifest about itself."""

import json
import os

from shardwright.artifact import Manifest
from shardwright.artifact.history import kept_name
from shardwright.jobs.steps.planning import JobInput
from shardwright.options import Options
from shardwright.planning import SourceModel
from shardwright.storage import open_store


class Provenance:
    """Made as soon as the source is indexed, since a branch on the hub moves on."""

    def __init__(self, job_input: JobInput, options: Options) -> None:
        self._labels = options.labels
        is_model = isinstance(job_input, SourceModel)
        self._revisions = {
            name: open_store(folder.location).revision
            for name in ("source", "adapter")
            if is_model and (folder := getattr(job_input, name))
        }

    def stamped(self, manifest: Manifest) -> Manifest:
        """The job must be connected to Ray."""
        origins = {
            name: getattr(manifest, name).model_copy(update={"revision": revision})
            for name, revision in self._revisions.items()
        }
        own = {"labels": self._labels, "ray_job": _ray_job(), "promoted_from": None}
        return manifest.model_copy(update=origins | own)


def provenance_rows(manifest: Manifest) -> list[tuple[str, str]]:
    origin = manifest.promoted_from
    rows = [
        ("revision", manifest.source.revision),
        *(("label", f"{key}={value}") for key, value in manifest.labels.items()),
        ("Ray job", manifest.ray_job),
        ("promoted", origin and f"from {origin.url}/{kept_name(origin.manifest)}"),
    ]
    return [(heading, text) for heading, text in rows if text]


def _ray_job() -> str:
    """The Jobs API hands its submission id to the driver only in this variable."""
    import ray

    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    submission = config.get("metadata", {}).get("job_submission_id")
    return submission or ray.get_runtime_context().get_job_id()
