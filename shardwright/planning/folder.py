"""The plan for a Hugging Face folder: the table of weights, quantised and written."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright import models
from shardwright.blocks import Split, parameters
from shardwright.errors import InputError
from shardwright.formats import Output, Recipe
from shardwright.formats.hf import checkpoint, choices
from shardwright.formats.hf.caveats import caveats
from shardwright.formats.hf.options import check_options
from shardwright.formats.hf.ties import settle_ties
from shardwright.gpus import Gpu
from shardwright.options import Options
from shardwright.planning.blueprint import Blueprint, blueprint_of
from shardwright.planning.calibration_plans import static_scales
from shardwright.planning.collector import collector_paused
from shardwright.planning.described import Described
from shardwright.planning.dtype import default_dtype
from shardwright.planning.ranks import supplied_scales
from shardwright.quantization import Unquantized
from shardwright.tensors.weight import PROJECTIONS, Weight

TIE = "tie_word_embeddings"


def has_folder(described: Described) -> bool:
    """The original SantaCoder has GPT-2's `model_type`, and other tensors."""
    family = models.family_of(described.source.config)
    return family.has_folder and described.outline.family != "santacoder"


@collector_paused()
def draft_folder(described: Described, options: Options, gpu: Gpu | None) -> Blueprint:
    source, name = described.source, described.outline.family
    if not has_folder(described):
        raise InputError(
            f"transformers has no class for {name}, so nothing would load its --format hf folder; "
            "use --format trtllm"
        )
    check_options(options)
    table, config = _tied(described, models.table_of(source))
    dtype = options.dtype or default_dtype(checkpoint.main_dtype(table), config, gpu, None)
    recipe = Recipe("hf", options.release, Split(), dtype, Unquantized())
    if options.quant not in (None, "none"):
        recipe, table = _quantized(described, table, recipe, options)
    elif options.exclude:
        raise InputError("--exclude does nothing without --quant; leave it out")

    def output(weights: Sequence[Weight]) -> Output:
        written = checkpoint.output(weights, config, dtype)
        documents = dict(written.documents)
        if source.generation_config:
            documents["generation_config.json"] = json.dumps(source.generation_config, indent=2)
        return replace(written, documents=documents, caveats=tuple(caveats(name, weights)))

    if recipe.scheme.name != "fp8-static":
        blueprint = blueprint_of(described, recipe, output(table), None)
        return replace(blueprint, in_floats=choices.left_in_floats(table))
    supplied = supplied_scales(options)
    table, calibration = static_scales(described, table, options, supplied)
    recipe = replace(recipe, calibration=calibration.id if calibration else None)
    blueprint = blueprint_of(described, recipe, output(table), None, supplied)
    in_floats = choices.left_in_floats(table)
    return replace(blueprint, calibration=calibration, fitted_output=output, in_floats=in_floats)


def _tied(described: Described, table: list[Weight]) -> tuple[list[Weight], dict[str, Any]]:
    """With the settings that say what the folder holds."""
    config = {k: v for k, v in described.source.config.items() if k != "transformers_weights"}
    if not described.code:
        config.pop("auto_map", None)
    key = next((key for key in ("text_config", "decoder") if isinstance(config.get(key), dict)), "")
    stated = config.get(TIE, config[key].get(TIE) if key else None)
    stated = config[key].get(TIE) if key == "decoder" else stated
    table, is_tied = settle_ties(table, stated)
    if is_tied != stated:
        config[TIE] = is_tied
        config |= {key: config[key] | {TIE: is_tied}} if key else {}
    return table, config


def _quantized(
    described: Described, table: list[Weight], recipe: Recipe, options: Options
) -> tuple[Recipe, list[Weight]]:
    paths = {
        view.tensor.name: parameter.path
        for parameter in parameters(described.blocks if options.exclude else None)
        for view in parameter.weight.views()
    }
    excluded = choices.excluded_units(table, options.exclude, paths)
    projections = [weight for weight in table if weight.role in PROJECTIONS]
    chosen = [weight for weight in projections if choices.unit(weight) not in excluded]
    scheme = choices.choose_scheme(chosen, models.family_of(described.source.config), options)
    names = (
        choices.unit(weight) if weight.role == "experts" else weight.module
        for weight in projections
        if choices.unit(weight) in excluded
    )
    recipe = replace(recipe, scheme=scheme, excluded=tuple(dict.fromkeys(names)))
    return recipe, choices.quantized(table, scheme.quant, excluded)
