"""What a checkpoint will hold, and the id that stands for it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from shardwright.artifact.manifest import Checkpoint, FileEntry, Manifest, Origin
from shardwright.blocks import Model, Split
from shardwright.errors import InputError
from shardwright.formats import FORMATS, Output, Recipe
from shardwright.formats.trtllm import folded
from shardwright.gpus import Gpu
from shardwright.options import HOW_TO_RUN, Options
from shardwright.planning.calibration import REVISION as CALIBRATION_REVISION
from shardwright.planning.calibration import Calibration, needs_calibration
from shardwright.planning.collector import collector_paused
from shardwright.planning.described import Described, origin_of
from shardwright.planning.given_scales import with_given_scales, with_shared_scales
from shardwright.planning.recipe import settle
from shardwright.quantization import GroupWise, projections
from shardwright.sources import Source, read_settings
from shardwright.sources.samples import read_samples
from shardwright.sources.side_files import Copies
from shardwright.sources.tokenizer import is_vocabulary
from shardwright.tensors import StoredTensor
from shardwright.version import __version__

REVISION = 2
"""Raise this whenever a fix changes output bytes, so that stored checkpoints are made again."""


@dataclass(frozen=True)
class Blueprint:
    """`model` is padded as it will be stored."""

    id: str
    origin: Origin
    model: Model
    recipe: Recipe
    output: Output
    copies: Copies
    expected: tuple[FileEntry, ...] = ()
    """Files whose checksums are known beforehand."""
    adapter: Origin | None = None
    config_overrides: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration | None = None
    """If so, `output` has every shape, but can be converted only after `with_scales`."""
    source: Source | None = None

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.id}"

    def with_scales(self, scales: Mapping[str, StoredTensor]) -> "Blueprint":
        """`scales` are what the calibration has fitted."""
        assert self.calibration
        assert self.source
        recipe, fitted = self.recipe, self.calibration.fitted_model(scales)
        model = fitted.padded(recipe.split, recipe.scheme.shape_multiple)
        output = FORMATS[recipe.format](model, recipe, self.source)
        return replace(self, output=output, calibration=None)

    def manifest(self, checkpoint: Checkpoint, options: Options) -> Manifest:
        """For the finished checkpoint, as yet without engines."""
        return Manifest(
            shardwright_version=__version__,
            created=datetime.now(UTC),
            source=self.origin,
            config_overrides=self.config_overrides,
            adapter=self.adapter,
            options=options.model_dump(mode="json", exclude_defaults=True, exclude=HOW_TO_RUN),
            model=self.model,
            checkpoint=checkpoint,
            caveats=self.output.caveats,
        )


@collector_paused()
def draft(described: Described, options: Options, gpu: Gpu | None) -> Blueprint:
    """`gpu` may be None unless `needs_gpu_for_layout`."""
    source, tokenizer, adapter = described.source, described.tokenizer, described.adapter
    files = (*source.files, *(c.file for c in tokenizer), *(adapter.files if adapter else ()))
    recipe = settle(described.model, source.config, options, gpu)
    supplied = None
    if options.fp8_scales:
        supplied = read_settings(options.locate_input(options.fp8_scales), "--fp8-scales")
    whole = with_given_scales(described.model, recipe, source, supplied, bool(options.calibration))
    whole = folded(whole, recipe)
    recipe = replace(recipe, excluded=_still_excluded(described.model, whole, recipe))
    whole = with_shared_scales(whole, recipe)
    inputs = [(file.name, file.size, file.version) for file in files], source.config, options.ignore
    calibration = _calibration(whole, recipe, tokenizer, options, inputs)
    recipe = calibration.recipe if calibration else recipe
    model = whole.padded(recipe.split, recipe.scheme.shape_multiple)
    output = FORMATS[recipe.format](model, recipe, source)
    written = {*output.documents, *(file.name for file in output.tensor_files)}
    copies = tuple(c for c in (*tokenizer, *described.documents) if c.name not in written)
    identity = fingerprint(
        REVISION,
        *inputs,
        supplied,
        _description(model),
        recipe,
        output.documents,
        [(copy.name, copy.file.size, copy.file.version) for copy in copies],
    )
    origin = origin_of(source, copies)
    return Blueprint(
        identity,
        origin,
        model,
        recipe,
        output,
        copies,
        adapter=origin_of(adapter, copies) if adapter else None,
        config_overrides=described.config_overrides,
        calibration=calibration,
        source=source,
    )


def _description(model: Model) -> Any:
    return TypeAdapter(Model).dump_python(model, exclude_defaults=True)


def _still_excluded(before: Model, after: Model, recipe: Recipe) -> tuple[str, ...]:
    """A gate that folding has split off an excluded `fc` is excluded too."""
    known, excluded = {linear.path for linear in projections(before)}, set(recipe.excluded)
    paths = [linear.path for linear in projections(after)]
    origins = (path if path in known else path.removesuffix("gate") + "fc" for path in paths)
    return tuple(path for path, origin in zip(paths, origins, strict=True) if origin in excluded)


def _calibration(
    model: Model, recipe: Recipe, tokenizer: Copies, options: Options, inputs: object
) -> Calibration | None:
    """`inputs` stand for the source, its adapter and its tokenizer."""
    if not needs_calibration(model, recipe, options):
        return None
    tokens = options.calibration_tokens
    samples = tuple(read_samples(options.locate_input(options.calibration or ""), tokens))
    has_text = any(isinstance(sample[0], str | dict) for sample in samples)
    if has_text and not (options.tokenizer or any(is_vocabulary(c.name) for c in tokenizer)):
        raise InputError(
            "the source has no tokenizer for the --calibration text. Give --tokenizer, or JSON "
            'Lines with "input_ids"'
        )
    if isinstance(recipe.scheme, GroupWise):
        # The search needs whole groups.
        model = model.padded(Split(), recipe.scheme.group_size)
    statistics_id = fingerprint(CALIBRATION_REVISION, inputs, _description(model), samples, tokens)
    return Calibration(
        model,
        replace(recipe, calibration=statistics_id),
        samples,
        tokens,
        tokenizer,
        fingerprint(REVISION, recipe.scheme, recipe.kv_cache, recipe.excluded, options.fp8_scales),
    )


def fingerprint(*facts: Any) -> str:
    return hashlib.sha256(to_json(facts)).hexdigest()[:16]
