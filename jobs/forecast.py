"""`plan`: what a job would write and need, from the source's headers alone."""

import os
from typing import Any

from shardwright import engines
from shardwright.artifact.manifest import EngineSpec, Limits
from shardwright.artifact.schema import Record
from shardwright.formats import Recipe
from shardwright.gpus import parse_gpu
from shardwright.jobs.drafting import (
    draft_job,
    needs_gpu,
    open_subject,
    stand_in_gpu,
    warn_of_idle_limits,
)
from shardwright.options import Options, checked
from shardwright.planning import Blueprint, Described, Schedule, needs_gpu_for_layout, schedule
from shardwright.sources.side_files import left_out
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


def plan(source: str | os.PathLike[str], **options: Any) -> Plan:
    """What `build` would do. The options are those of the command line, with underscores."""
    return forecast(source, checked(Options, options))


def forecast(source: str | os.PathLike[str], options: Options) -> Plan:
    gpu = parse_gpu(options.gpu) if options.gpu else None
    location = options.locate_input(source)
    subject = open_subject(location, options)
    prompt_samples(options)
    stands_in = gpu is None and needs_gpu(subject, options)
    draft = draft_job(subject, options, stand_in_gpu(subject, options) if stands_in else gpu)
    warn_of_idle_limits(options)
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
    return Plan(
        source=location.url,
        family=blueprint.model.family,
        gpu=gpu.name if gpu else None,
        recipe=blueprint.recipe,
        checkpoint_id=None if is_open else blueprint.id,
        ranks=_ranks(blueprint, work),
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
    )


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
