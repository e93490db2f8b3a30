"""`plan`: what a job would write and need, from the source's headers alone."""

import os

from shardwright import engines
from shardwright.artifact.manifest import EngineSpec, Limits
from shardwright.artifact.schema import Record
from shardwright.formats import Recipe
from shardwright.gpus import Gpu, parse_gpu
from shardwright.jobs.drafting import (
    Draft,
    Subject,
    draft_job,
    needs_gpu,
    open_subject,
    stand_in_gpu,
    warn_of_idle_limits,
)
from shardwright.jobs.durations import Step, expected_seconds
from shardwright.jobs.gpu_fit import GpuFit, gpu_fit
from shardwright.options import Options
from shardwright.planning import Blueprint, Described, Schedule, needs_gpu_for_layout, schedule
from shardwright.sources.side_files import left_out
from shardwright.storage import Location
from shardwright.storage.store import S3_MIN_PART_BYTES
from shardwright.verification.gate import prompt_samples


class RankPlan(Record):
    rank: int
    tp_rank: int
    pp_rank: int
    layers: dict[str, tuple[int, ...]]
    """By stack: `decoder`, and `encoder` if there is one."""
    write_bytes: int


class EnginePlan(Record):
    builder: str
    limits: Limits
    memory_bytes: int
    """The predicted peak of one build."""


class Changes(Record):
    dest: str
    steps: tuple[Step, ...]
    """Empty if `build` would leave DEST as it is."""
    reasons: tuple[str, ...]


class Plan(Record):
    source: str
    family: str
    gpu: str | None
    recipe: Recipe
    checkpoint_id: str | None
    """None if it waits for a GPU. The recipe and the engines are then as for an L40S."""
    ranks: tuple[RankPlan, ...]
    files: dict[str, int]
    """The tensor files' sizes."""
    read_bytes: int
    write_bytes: int
    units: int
    convert_memory_bytes: int
    """The predicted peak of one converting actor."""
    calibrate_memory_bytes: int | None
    """That of the calibrating actor, if the scheme or the cache needs one."""
    engines: EnginePlan | None
    ignored: dict[str, str]
    """The source tensors that are left out, with the reasons."""
    in_floats: dict[str, str]
    """The matrices that `--quant` leaves in floating point unasked, with the reasons."""
    carried: tuple[str, ...]
    """The files that are copied into the checkpoint, by their names there."""
    left_out: dict[str, str]
    """The source's files that are neither read nor carried, with the reasons.

    A name that ends in a slash is a subfolder. An adapter's files have `--lora: ` before them.
    """
    caveats: tuple[str, ...]
    changes: Changes | None
    """What is left to do at DEST, if one is given."""
    expected_seconds: float
    step_seconds: dict[str, float]
    gpu_fit: GpuFit | None
    """None unless the GPU has a name."""


def forecast(source: str | os.PathLike[str], options: Options) -> Plan:
    gpu = parse_gpu(options.gpu) if options.gpu else None
    location = options.locate_input(source)
    subject = open_subject(location, options)
    prompt_samples(options)
    stands_in = gpu is None and needs_gpu(subject, options)
    draft = draft_job(subject, options, stand_in_gpu(subject, options) if stands_in else gpu)
    warn_of_idle_limits(options)
    return plan_of(location, subject, draft, gpu, options)


def plan_of(
    location: Location,
    subject: Subject,
    draft: Draft,
    gpu: Gpu | None,
    options: Options,
    changes: Changes | None = None,
) -> Plan:
    stands_in = gpu is None and needs_gpu(subject, options)
    blueprint, spec = draft.blueprint, draft.engine_spec
    work = schedule(blueprint.output.tensor_files, S3_MIN_PART_BYTES)
    sizes = {file.name: file.size for file in work.files}
    blocks = subject.blocks if isinstance(subject, Described) else None
    is_open = stands_in and (blocks is None or needs_gpu_for_layout(blocks, options))
    ignored = subject.ignored if isinstance(subject, Described) else {}
    origins = filter(None, (blueprint.origin, blueprint.adapter))
    on_purpose = {name: "--ignore" for origin in origins for name in origin.ignored_tensors}
    written = {name for file in work.files for name in file.offsets}
    calibration = blueprint.calibration
    ranks, steps = _ranks(blueprint, work), changes.steps if changes else _steps(draft, options)
    seconds = expected_seconds(steps, subject, draft, work, options)
    rank_bytes = [rank.write_bytes for rank in ranks]
    return Plan(
        source=location.url,
        family=blueprint.model.family,
        gpu=gpu.name if gpu else None,
        recipe=blueprint.recipe,
        checkpoint_id=None if is_open else blueprint.id,
        ranks=ranks,
        files=sizes,
        read_bytes=sum(unit.read_bytes for unit in work.units),
        write_bytes=sum(sizes.values()),
        units=len(work.units),
        convert_memory_bytes=work.memory_bytes_on(options.device),
        calibrate_memory_bytes=calibration.measuring_bytes if calibration else None,
        engines=_engine_plan(spec, max(sizes.values())) if spec else None,
        ignored={name: reason for name, reason in ignored.items() if name not in written}
        | on_purpose,
        in_floats=blueprint.in_floats,
        carried=tuple(copy.name for copy in blueprint.copies),
        left_out=_left_out(subject, blueprint) if isinstance(subject, Described) else {},
        caveats=blueprint.output.caveats,
        changes=changes,
        expected_seconds=round(sum(seconds.values()), 1),
        step_seconds=seconds,
        gpu_fit=gpu_fit(options.gpu or gpu.name, draft, rank_bytes, options) if gpu else None,
    )


def _steps(draft: Draft, options: Options) -> tuple[Step, ...]:
    """Those of a job whose DEST is empty."""
    needed: dict[Step, object] = {
        "calibrate": draft.blueprint.calibration,
        "convert": True,
        "build": draft.engine_spec,
        "verify": options.verify,
    }
    return tuple(step for step, is_needed in needed.items() if is_needed)


def _left_out(described: Described, blueprint: Blueprint) -> dict[str, str]:
    source, adapter = described.source, described.adapter
    reasons = left_out(source, blueprint.copies)
    if adapter is None:
        return reasons
    if adapter.location == source.location:
        read = {file.name for file in adapter.files}
        return {name: reason for name, reason in reasons.items() if name not in read}
    return reasons | {f"--lora: {n}": why for n, why in left_out(adapter, blueprint.copies).items()}


def _engine_plan(spec: EngineSpec, largest_rank_bytes: int) -> EnginePlan:
    memory_bytes = engines.predicted_build_bytes(spec, largest_rank_bytes)
    return EnginePlan(builder=spec.builder, limits=spec.limits, memory_bytes=memory_bytes)


def _ranks(blueprint: Blueprint, work: Schedule) -> tuple[RankPlan, ...]:
    stacks = blueprint.model.layers
    return tuple(
        RankPlan(
            rank=rank.index,
            tp_rank=rank.tp_rank,
            pp_rank=rank.pp_rank,
            layers={role: tuple(rank.layers(count)) for role, count in stacks.items()},
            write_bytes=sum(file.size for file in work.files if file.rank in (rank.index, None)),
        )
        for rank in blueprint.recipe.split.ranks()
    )
