"""Finds a model's TensorRT-LLM class, which its family's file describes."""

from shardwright.binding.trtllm import ModelClass, Target
from shardwright.blocks import Model
from shardwright.formats.output import Recipe
from shardwright.formats.trtllm.quantization import scheme_settings, swaps_blocks
from shardwright.models.families import FAMILIES


def class_of(model: Model) -> ModelClass | None:
    rows = (row for name, row in FAMILIES.items() if model.family in (name, row.alias))
    return next((row.trtllm.for_model(model) for row in rows if row.trtllm), None)


def target_of(recipe: Recipe) -> Target:
    adapted = recipe.runtime_adapters.target_modules if recipe.runtime_adapters else ()
    algorithm = scheme_settings(recipe.scheme)["quant_algo"]
    return Target(recipe.release, recipe.split, adapted, algorithm, swaps_blocks(recipe.scheme))
