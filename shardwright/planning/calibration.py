"""What calibration has to find out for a recipe, and how its results reach the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from shardwright.blocks import Layer, Linear, Model, Norm, Parameter, map_parameters, parameters
from shardwright.errors import InputError
from shardwright.formats import Recipe
from shardwright.options import Options
from shardwright.quantization import Fitted, projections
from shardwright.quantization.kv_cache import fit_cache
from shardwright.quantization.statistics import Statistics
from shardwright.sources.samples import Sample
from shardwright.sources.side_files import Copies
from shardwright.tensors import Reader, Stacked, StoredTensor
from shardwright.tensors.notes import matrices, noted
from shardwright.tensors.scales import CACHE_SCALE

REVISION = 2
"""Raise this whenever a fix changes the statistics."""
SEQUENCE_TOKENS = 512
BATCH_TOKENS = 2048
LIBRARY_BYTES = 1 << 30


@dataclass(frozen=True)
class Calibration:
    """`model` is whole and unpadded. `scales_id` stands for what is fitted to the statistics."""

    model: Model
    recipe: Recipe
    samples: tuple[Sample, ...]
    tokens: int
    tokenizer: Copies
    scales_id: str

    @property
    def statistics_folder(self) -> str:
        return f"calibration/{self.recipe.calibration}/statistics"

    @property
    def scales_folder(self) -> str:
        return f"calibration/{self.recipe.calibration}/scales/{self.scales_id}"

    @property
    def measuring_bytes(self) -> int:
        """The largest piece in float32 and as it is read, and every token's hidden state."""
        stack = self.model.decoder
        pieces = (stack.embedding, *stack.layers)
        largest = max(sum(prod(p.weight.shape) for p in parameters(piece)) for piece in pieces)
        in_flight = (
            BATCH_TOKENS
            * 8
            * max(stack.hidden_size, *(block.width for block in stack.feed_forwards))
        )
        return LIBRARY_BYTES + 6 * largest + 4 * (self.tokens * stack.hidden_size + in_flight)

    @property
    def fitting_bytes(self) -> int:
        linears = projections(self.model.decoder.layers)
        return LIBRARY_BYTES // 2 + 8 * max(x.outputs * x.inputs for x in linears)

    def fit(self, index: int, statistics: Statistics, read: Reader) -> Fitted:
        layer, recipe, fitted = self.model.decoder.layers[index], self.recipe, Fitted()
        if linears := unscaled(layer, recipe):
            fitted |= recipe.scheme.fit(layer, linears, statistics, read)
        if recipe.kv_cache and lacks_cache_scale(layer, recipe):
            fitted |= fit_cache(recipe.kv_cache, layer.attention.qkv, statistics)
        return fitted

    def fitted_model(self, scales: Mapping[str, StoredTensor]) -> Model:
        """With what `fit` gave for every layer, as notes on weights and as new norms."""

        def with_scales(parameter: Parameter, path: str) -> Parameter:
            if isinstance(parameter, Norm):
                stored = {name: scales.get(f"{path}.{name}") for name in ("weight", "bias")}
                weight, bias = (tensor.view() if tensor else None for tensor in stored.values())
                return replace(parameter, weight=weight, bias=bias) if weight else parameter
            known = (*self.recipe.scheme.notes, CACHE_SCALE)
            notes = {n: t.view() for n in known if (t := scales.get(f"{path}.{n.name}"))}
            each = tuple(
                noted(matrix, {note: view.select(expert) for note, view in notes.items()})
                for expert, matrix in enumerate(matrices(parameter.weight))
            )
            is_stacked = isinstance(parameter.weight, Stacked)
            return replace(parameter, weight=Stacked(each) if is_stacked else each[0])

        return map_parameters(self.model, with_scales)


def needs_calibration(model: Model, recipe: Recipe, options: Options) -> bool:
    """Refuses a job that needs it and has no text, or has text and does not need it."""
    layers, asked = model.decoder.layers, []
    if any(unscaled(layer, recipe) for layer in layers):
        asked.append(f"--quant {recipe.scheme.name}")
    if any(lacks_cache_scale(layer, recipe) for layer in layers):
        asked.append(f"--kv-cache {recipe.kv_cache}")
    if asked and model.has_cross_attention:
        raise InputError(
            f"{asked[0]} needs calibration, which takes only decoder-only models. Use --quant "
            "int8 or int4, with the cache in floating point"
        )
    if asked and not options.calibration:
        other = ", or --activation-scales per-token" if asked == ["--quant fp8"] else ""
        raise InputError(
            f"{asked[0]} needs --calibration, a file of text like the prompts that "
            f"the model will see{other}"
        )
    if options.calibration and not asked:
        raise InputError(
            f"--calibration does nothing here: {recipe.scheme.name} has every scale that it needs. "
            "Leave it out, or choose a --quant or --kv-cache that is calibrated"
        )
    if not asked and "calibration_tokens" in options.model_dump(exclude_defaults=True):
        raise InputError("--calibration-tokens does nothing without --calibration; leave it out")
    return bool(asked)


def unscaled(layer: Layer, recipe: Recipe) -> list[Linear]:
    """The layer's projections that lack a note which their scheme needs."""
    return [
        linear
        for linear in projections(layer)
        if not all(note.is_on(linear.weight) for note in recipe.scheme_of(linear).notes)
    ]


def lacks_cache_scale(layer: Layer, recipe: Recipe) -> bool:
    return bool(recipe.kv_cache) and not CACHE_SCALE.is_on(layer.attention.qkv.weight)
