"""Tells, before a job needs Ray, whether a rollback rejected what it would make."""

from collections.abc import Callable

from shardwright import engines
from shardwright.artifact import EngineSpec, Manifest, Origin
from shardwright.artifact.history import Inputs, Rejection
from shardwright.artifact.publishing import Publication
from shardwright.jobs.steps.planning import JobPlan
from shardwright.options import HOW_TO_RUN, Options
from shardwright.planning import CheckpointPlan
from shardwright.sources.folder import find_file
from shardwright.storage import open_store


def held_back(
    publication: Publication,
    job_plan: JobPlan,
    options: Options,
    engines_folder: Callable[[CheckpointPlan, EngineSpec], str],
) -> Manifest | None:
    """The current manifest, if it did."""
    checkpoint_plan, spec = job_plan.checkpoint_plan, job_plan.engine_spec

    def is_meant(rejection: Rejection) -> bool:
        if bool(spec) != bool(rejection.engines):
            return False
        if rejection.inputs and _are_same(rejection.inputs, checkpoint_plan, options):
            return True
        if spec is None or rejection.checkpoint != checkpoint_plan.id:
            return rejection.checkpoint == checkpoint_plan.id
        version = engines.installed_version(spec) or rejection.builder_version
        built = spec.model_copy(update={"builder_version": version})
        return engines_folder(checkpoint_plan, built) == f"engines/{rejection.engines}"

    return publication.held_back(is_meant)


def _are_same(inputs: Inputs, checkpoint_plan: CheckpointPlan, options: Options) -> bool:
    given = options.model_dump(mode="json", exclude_defaults=True, exclude=HOW_TO_RUN)
    if not (
        (inputs.options, inputs.config_overrides) == (given, checkpoint_plan.config_overrides)
        and _is_same(inputs.source, checkpoint_plan.origin, options)
        and _is_same(inputs.adapter, checkpoint_plan.adapter, options)
    ):
        return False
    # The manifest has no versions of these files, so their times must tell.
    urls = filter(None, (options.calibration, options.fp8_scales))
    named = filter(None, (find_file(options.locate_input(url)) for url in urls))
    files = [*(copy.file for copy in checkpoint_plan.copies), *(file for _, file in named)]
    return all(file.modified <= inputs.created.timestamp() for file in files)


def _is_same(earlier: Origin | None, origin: Origin | None, options: Options) -> bool:
    if earlier is None or origin is None:
        return earlier is origin
    store = open_store(options.locate_input(origin.url))
    versions = {file.name: file.version for file in origin.files}
    return all(store.is_same_file(f.version, versions.get(f.name, "")) for f in earlier.files)
