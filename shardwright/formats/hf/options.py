"""Which options the format takes."""

from shardwright.errors import InputError
from shardwright.options import HOW_TO_RUN, Options

APPLICABLE = HOW_TO_RUN | {
    *("format", "dtype", "config", "tokenizer", "lora", "ignore", "quant", "exclude"),
    "gpu",  # The folder suits whichever is named.
}
APPLICABLE_WITH = {
    "group_size": ("int4", "int8"),
    **dict.fromkeys(
        ("calibration", "calibration_tokens", "activation_scales", "fp8_scales"), ("fp8",)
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


def check_options(options: Options) -> None:
    if options.quant in LACKING_SCHEMES:
        raise InputError(
            f"--format hf has no {options.quant}: {LACKING_SCHEMES[options.quant]}, "
            "or --format trtllm"
        )
    if options.device == "cuda" and not options.calibration:
        raise InputError("--format hf uses a GPU only to calibrate; leave out --device cuda")
    for name, value in options.model_dump(exclude_defaults=True, exclude=APPLICABLE).items():
        flag, quants = f"--{name.replace('_', '-')}", APPLICABLE_WITH.get(name)
        if quants and options.quant not in quants:
            raise InputError(
                f"with --format hf, {flag} is only for --quant {' or '.join(quants)}; leave it out"
            )
        if not quants and (name, value) not in HARMLESS:
            reasons = (reason for reason, names in REASONS.items() if name in names)
            raise InputError(
                f"{flag} does not apply to --format hf: "
                f"{next(reasons, 'it is a setting of TensorRT-LLM checkpoints')}. "
                "Leave it out, or use --format trtllm"
            )
