"""Which options and models the format takes, and the scheme that `--quant` means for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from shardwright.blocks import MLP, Linear, Model, Split
from shardwright.errors import InputError
from shardwright.formats.output import Recipe
from shardwright.options import HOW_TO_RUN, Options
from shardwright.quantization import CompressedTensors, Scheme, Unquantized, projections
from shardwright.tensors import FLOAT_DTYPES, FloatDType

APPLICABLE = HOW_TO_RUN | {
    *("format", "dtype", "config", "tokenizer", "lora", "ignore", "quant", "exclude"),
    "gpu",  # The folder suits whichever is named.
}
APPLICABLE_WITH = {
    "group_size": "int4",
    **dict.fromkeys(
        ("calibration", "calibration_tokens", "activation_scales", "fp8_scales"), "fp8"
    ),
}
HARMLESS = (("builder", "none"), ("moe_tp", 1), ("moe_ep", 1))
REASONS = {
    "the folder holds the whole model, and the server splits it as it loads": (
        *("tp", "pp", "moe_tp", "moe_ep", "parallel_embedding", "embedding_sharding_dim"),
    ),
    "the folder is the same for every GPU": ("layout",),
    "no engines are built, and the server sets its own limits": (
        *("builder", "max_batch_size", "max_input_len", "max_seq_len"),
    ),
    "the server chooses the cache's type when it starts": ("kv_cache",),
}
LACKING_SCHEMES = {
    "int4-awq": "compressed-tensors has no place for AWQ's scales of the inputs; use --quant int4",
    "int4-gptq": "it only keeps a quantised source's integers; use --quant int4",
    "smoothquant": "compressed-tensors has no place for its scales of the inputs; use --quant fp8",
}
WITHOUT_A_CLASS = {
    "grok1": "Grok-1",
    "phi3small": "Phi-3-small",
    "santacoder": "the original SantaCoder",
    "fastertransformer_gpt": "a FasterTransformer GPT",
}
GROUP_SIZES: tuple[Literal[64, 128], ...] = (128, 64)


def settle(
    model: Model, options: Options, dtype: FloatDType, exclude: Callable[[Scheme], tuple[str, ...]]
) -> Recipe:
    """`exclude` gives the paths of the projections that a scheme is to leave alone."""
    _check_source(model, options)
    _check_options(options)
    scheme = _scheme(model, options)
    excluded = exclude(scheme)
    if isinstance(scheme, CompressedTensors):
        _check_fused_layers(model, excluded)
        linears = [linear for linear in projections(model) if linear.path not in excluded]
        if scheme.name == "int4-group":
            scheme = replace(scheme, group_size=_group_size(linears, options.group_size))
        for linear in linears:
            _check_quantizable(linear, scheme)
    return Recipe("hf", options.release, Split(), dtype, scheme, excluded=excluded)


def _check_source(model: Model, options: Options) -> None:
    if model.family in WITHOUT_A_CLASS:
        raise InputError(
            f"transformers has no class for {WITHOUT_A_CLASS[model.family]}, so nothing would "
            "load its --format hf folder; use --format trtllm"
        )
    views = (view for linear in projections(model) for view in linear.weight.views())
    if any(view.dtype not in FLOAT_DTYPES for view in views):
        raise InputError(
            "the source is a quantised Hugging Face folder already: serve it as it is, or give "
            "its unquantised original as SOURCE"
        )
    if options.lora and model.has_cross_attention and not model.encoder:
        raise InputError(
            "--format hf holds the vision encoder too, and --lora merges only into the decoder. "
            "Merge the adapter with PEFT first, or use --format trtllm"
        )


def _check_options(options: Options) -> None:
    if options.quant in LACKING_SCHEMES:
        raise InputError(
            f"--format hf has no {options.quant}: {LACKING_SCHEMES[options.quant]}, "
            "or --format trtllm"
        )
    if options.device == "cuda" and not options.calibration:
        raise InputError("--format hf uses a GPU only to calibrate; leave out --device cuda")
    for name, value in options.model_dump(exclude_defaults=True, exclude=APPLICABLE).items():
        flag, quant = f"--{name.replace('_', '-')}", APPLICABLE_WITH.get(name)
        if quant and quant != options.quant:
            raise InputError(f"with --format hf, {flag} is only for --quant {quant}; leave it out")
        if not quant and (name, value) not in HARMLESS:
            reasons = (reason for reason, names in REASONS.items() if name in names)
            raise InputError(
                f"{flag} does not apply to --format hf: "
                f"{next(reasons, 'it is a setting of TensorRT-LLM checkpoints')}. "
                "Leave it out, or use --format trtllm"
            )


def _scheme(model: Model, options: Options) -> Unquantized | CompressedTensors:
    if options.quant in (None, "none"):
        return Unquantized()
    if options.quant != "fp8":
        return CompressedTensors("int8-channel" if options.quant == "int8" else "int4-group")
    is_static = bool(options.calibration or options.fp8_scales)
    if options.activation_scales not in (None, "static" if is_static else "per-token"):
        raise InputError(
            "with --format hf, fp8 is static with --calibration or --fp8-scales, and per-token "
            "without; leave out --activation-scales"
        )
    if is_static and model.has_cross_attention:
        raise InputError(
            "static fp8 takes only decoder-only models; leave out --calibration and --fp8-scales"
        )
    return CompressedTensors("fp8-static" if is_static else "fp8-dynamic")


def _check_fused_layers(model: Model, excluded: Sequence[str]) -> None:
    for mlp in (layer.mlp for layer in model.decoder.layers):
        partner = mlp.gate if isinstance(mlp, MLP) else mlp.proj
        if partner and (partner.path in excluded) != (mlp.fc.path in excluded):
            raise InputError(
                f"servers run {mlp.fc.path} and {partner.path} as one layer, in one scheme; "
                "--exclude both or neither"
            )


def _group_size(linears: Sequence[Linear], asked: int | None) -> Literal[64, 128]:
    fitting = [size for size in GROUP_SIZES if all(x.inputs % size == 0 for x in linears)]
    if chosen := next((size for size in fitting if asked in (None, size)), None):
        return chosen
    size = asked or GROUP_SIZES[-1]
    misfit = next(linear for linear in linears if linear.inputs % size)
    remedy = f"--group-size {fitting[0]}" if fitting else "--quant fp8, or --exclude such layers"
    raise InputError(
        f"groups of {size} do not divide the {misfit.inputs} inputs of {misfit.path}; use {remedy}"
    )


def _check_quantizable(linear: Linear, scheme: CompressedTensors) -> None:
    view = next(linear.weight.views())
    stored = view.tensor
    only_linear = f"compressed-tensors quantises only Linear modules, and {stored.name!r}"
    if not stored.name.endswith(".weight"):
        raise InputError(
            f"{only_linear} holds all of a layer's experts. Keep them in floating point with "
            "--exclude experts, or use --format trtllm"
        )
    if view.strides != stored.strides:
        raise InputError(f"{only_linear} is a Conv1D. Use --quant none, or --format trtllm")
    if linear.inputs % scheme.values_per_element:
        raise InputError(
            f"the {linear.inputs} inputs of {linear.path} do not fill 32-bit words; use --quant fp8"
        )
