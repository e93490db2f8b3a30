"""Which options the format takes."""

from shardwright.errors import InputError
from shardwright.options import HOW_TO_RUN, Options

APPLICABLE = HOW_TO_RUN | {
    *("format", "dtype", "config", "tokenizer", "lora", "ignore", "quant", "exclude"),
    *("server", "gpu", "tp", "moe_tp", "moe_ep"),
}
APPLICABLE_WITH = {
    "group_size": ("int4", "int8", "int4-gptq"),
    "method": ("nvfp4", "mxfp4"),
    **dict.fromkeys(("activation_scales", "kv_cache"), ("fp8", "nvfp4")),
    "fp8_scales": ("fp8",),
    **dict.fromkeys(("calibration", "calibration_tokens"), ("fp8", "nvfp4", "int4-gptq")),
}
ONLY_IN_FOLDERS = ("mxfp4", "fp8-block")
HARMLESS = (("builder", "none"),)
REASONS = {
    "the folder holds the whole model, and the server splits it as it loads": (
        *("pp", "parallel_embedding", "embedding_sharding_dim"),
    ),
    "the folder is the same for every GPU": ("layout",),
    "no engines are built, and the server sets its own limits": (
        *("builder", "max_batch_size", "max_input_len", "max_seq_len"),
    ),
}
LACKING_SCHEMES = {
    "int4-awq": "compressed-tensors has no place for AWQ's scales of the inputs; use --quant int4 "
    "or int4-gptq",
    "smoothquant": "compressed-tensors has no place for its scales of the inputs; use --quant fp8",
}


def refuse_for_ranks(options: Options) -> None:
    """Rank files have none of what only a folder takes."""
    for flag, is_given in {
        f"--quant {options.quant}": options.quant in ONLY_IN_FOLDERS or "=" in str(options.quant),
        f"--server {options.server}": options.server != "vllm",
        f"--method {options.method}": options.method is not None,
    }.items():
        if is_given:
            raise InputError(f"{flag} is only for --format hf")
    if options.group_size == 32:
        raise InputError("--group-size 32 is only for --format hf; rank files take 64 or 128")


def check_options(options: Options) -> None:
    asked = set(options.quant_by_role.values())
    for quant in sorted(asked & LACKING_SCHEMES.keys()):
        raise InputError(
            f"--format hf has no {quant}: {LACKING_SCHEMES[quant]}, or --format trtllm"
        )
    if len(asked - {"none"}) > 1 and (options.calibration or options.fp8_scales):
        raise InputError(
            "a calibrated scheme or static fp8 goes with no other format; give every role the "
            "same one or none, or leave out the scales or text"
        )
    if "int4-gptq" in asked and not options.calibration:
        raise InputError(
            "--quant int4-gptq needs --calibration, a file of text like the prompts that the model "
            "will see. --quant int4 needs none, and keeps a 4-bit source's integers"
        )
    has_static_scales = options.activation_scales or options.kv_cache
    if options.calibration and options.method == "nearest" and not has_static_scales:
        raise InputError(
            "--calibration does nothing with --method nearest, unless --activation-scales is "
            "static; leave one of them out"
        )
    if "fp8" not in asked and options.activation_scales == "per-token":
        raise InputError("--activation-scales per-token is only for --quant fp8; leave it out")
    moe_tp, moe_ep = options.moe_tp, options.moe_ep
    if options.tp % (moe_tp or moe_ep or 1) or (
        moe_tp and moe_ep and moe_tp * moe_ep != options.tp
    ):
        raise InputError("--moe-tp times --moe-ep should be --tp; give either, and let it divide")
    if options.device == "cuda" and not options.calibration:
        raise InputError("--format hf uses a GPU only to calibrate; leave out --device cuda")
    for name, value in options.model_dump(exclude_defaults=True, exclude=APPLICABLE).items():
        flag, quants = f"--{name.replace('_', '-')}", APPLICABLE_WITH.get(name)
        if quants and asked.isdisjoint(quants):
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
    if options.kv_cache == "int8":
        raise InputError("a folder has no scales for an int8 cache; use --kv-cache fp8")
    if options.kv_cache and not options.calibration:
        raise InputError(
            "--kv-cache fp8 needs --calibration, a file of text like the prompts that the model "
            "will see"
        )
