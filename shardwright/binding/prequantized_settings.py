"""Which `quantization_config` can be read. The rest are refused by name."""

from dataclasses import dataclass
from typing import NoReturn

from shardwright.binding.config import Config
from shardwright.errors import InputError

READABLE = "4-bit GPTQ, AutoAWQ and compressed-tensors, and FP8 per tensor or per channel"


@dataclass(frozen=True)
class Method:
    """What the tensors alone do not tell."""

    name: str = ""
    zero_point_bias: int = 0
    """GPTQ's first format stores each zero point less one."""
    has_fp8_cache: bool = True
    group_sizes: tuple[int, ...] = ()
    is_symmetric: bool | None = None
    """None if the settings do not say, or not the same for all matrices."""
    needs_g_idx: bool = False


def unsupported(variant: str) -> str:
    return (
        f"the source is quantised with {variant}, which is not supported. Give its unquantised "
        f"original as SOURCE; what can be read is {READABLE}"
    )


def refuse(variant: str) -> NoReturn:
    raise InputError(unsupported(variant))


def refuse_bitsandbytes() -> NoReturn:
    raise InputError(
        "the source is quantised with bitsandbytes, which is not supported. Give the 16-bit base "
        "model as SOURCE and any adapter as --lora, or load this one in transformers and save "
        "model.dequantize()"
    )


def read_method(config: Config) -> Method:
    key = config.spelling("quantization_config", "compression_config")
    if not config.has(key):
        return Method()
    settings = config.section(key)
    name = settings.text("quant_method", "modelopt" if settings.has("quant_algo") else "")
    if name == "bitsandbytes" or (not name and settings.has("load_in_4bit")):
        refuse_bitsandbytes()
    if name not in READERS:
        refuse(f"the method {name!r:.40}")
    return READERS[name](settings)


def _gptq(settings: Config) -> Method:
    if (bits := settings.count("bits")) != 4:
        refuse(f"{bits}-bit GPTQ")
    form = settings.text(settings.spelling("checkpoint_format", "format"), "gptq")
    if form not in ("gptq", "gptq_v2") or settings.flag("is_marlin_format", False):
        refuse(f"GPTQ in the {'marlin' if form == 'gptq' else form!r:.40} format")
    return Method(
        "gptq",
        zero_point_bias=int(form == "gptq"),
        group_sizes=_group_sizes(settings),
        is_symmetric=settings.flag("sym", False) or None,
        needs_g_idx=settings.flag("desc_act", False) and not settings.flag("static_groups", False),
    )


def _group_sizes(settings: Config) -> tuple[int, ...]:
    """-1 stands for one group of all inputs."""
    key = settings.spelling("group_size", "q_group_size")
    return (settings.count(key),) if settings.values.get(key) not in (None, -1) else ()


def _awq(settings: Config) -> Method:
    if (bits := settings.count(settings.spelling("bits", "w_bit"), 4)) != 4:
        refuse(f"{bits}-bit AWQ")
    if (form := settings.text(settings.spelling("version", "format"), "gemm")) != "gemm":
        refuse(f"AWQ in the {form!r:.40} format")
    return Method("awq", group_sizes=_group_sizes(settings))


def _fp8(settings: Config) -> Method:
    if settings.has("weight_block_size"):
        refuse("block FP8")
    return Method("fp8")


def _modelopt(settings: Config) -> Method:
    settings = settings.section("quantization") if settings.has("quantization") else settings
    algorithm = settings.text("quant_algo", "fp8")
    if algorithm not in ("fp8", "fp8_per_channel_per_token"):
        refuse("block FP8" if algorithm.startswith("fp8_pb") else f"{algorithm.upper()!r:.40}")
    return Method("fp8", has_fp8_cache=settings.text("kv_cache_quant_algo", "fp8") == "fp8")


def _compressed_tensors(settings: Config) -> Method:
    if settings.values.get("transform_config"):
        refuse("rotations (transform_config)")
    if settings.section("sparsity_config").text("format", "dense") != "dense":
        refuse("compressed sparsity")
    groups = settings.section("config_groups")
    sizes: tuple[int, ...] = ()
    symmetries = set()
    for group in map(groups.section, groups.values):
        weights, inputs = group.section("weights"), group.section("input_activations")
        kind = weights.text("type", "int"), weights.count("num_bits", 8)
        if kind == ("float", 4):
            refuse("MXFP4" if weights.values.get("group_size") == 32 else "NVFP4")
        if kind == ("float", 8) and weights.text("strategy", "tensor") not in ("tensor", "channel"):
            refuse("block FP8")
        if weights.values.get("actorder") in (True, "group", "dynamic"):
            refuse("groups in act-order")
        is_w4a16 = kind == ("int", 4) and not inputs.values
        if weights.values and kind != ("float", 8) and not is_w4a16:
            activations = inputs.count("num_bits", 16)
            refuse(f"compressed-tensors' integer W{kind[1]}A{activations}")
        if is_w4a16:
            sizes += _group_sizes(weights)
            symmetries.add(weights.flag("symmetric", True))
    cache = settings.section("kv_cache_scheme").text("type", "float")
    return Method(
        "compressed-tensors",
        has_fp8_cache=cache == "float",
        group_sizes=sizes,
        is_symmetric=symmetries.pop() if len(symmetries) == 1 else None,
    )


READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
