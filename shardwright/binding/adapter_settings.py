"""`adapter_config.json`: what PEFT's LoRA options mean for a merge, or why they are refused."""

import math
import re
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from shardwright.binding.adapter_tensors import unwrapped
from shardwright.errors import InputError
from shardwright.sources.reading import shown
from shardwright.sources.time_limit import time_limit

KNOWN_RELEASE = (0, 22)
"""The options below are all that this release of PEFT has for LoRA."""
WITHOUT_EFFECT = {
    # These record how the factors were started and trained.
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "velora_config",
    # The outcome of these is in the tensors.
    "bias",
    "modules_to_tie",
    "target_modules_to_tie",
    # PEFT itself overrides this by each layer's class.
    "fan_in_fan_out",
}
ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA", "TRAINABLE_TOKENS"),
    # The other ways subtract from the base weights, which the source does not reflect.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
    "alora_invocation_tokens": (),
    "arrow_config": (),
    "kasa_config": (),
    "layer_replication": (),
    "megatron_config": (),
    "monteclora_config": (),
    "use_bdlora": (),
    "use_qalora": (),
}
"""What each may be, besides off."""
DEFAULT_TARGETS = ("q_proj", "v_proj", "c_attn")
MAX_PATTERNS = 4096
MERGE_IT = "Merge it with PEFT's merge_and_unload, and give the result as SOURCE"

Rank = Annotated[int, Field(gt=0, strict=True)]
Alpha = Annotated[float, Field(strict=True)]
Pattern = Annotated[str, Field(max_length=500)]
Indices = tuple[Annotated[int, Field(ge=0, strict=True)], ...]
Names = Annotated[str, Field(max_length=1 << 16)] | frozenset[str]
"""A regular expression for the whole of a name, or a list of its endings."""


class AdapterSettings(BaseModel, allow_inf_nan=False):
    """The defaults are PEFT's. A module is named as it was in training."""

    peft_version: str = ""
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    rank_pattern: Annotated[dict[Pattern, Rank], Field(max_length=MAX_PATTERNS)] = {}
    alpha_pattern: Annotated[dict[Pattern, Alpha], Field(max_length=MAX_PATTERNS)] = {}
    target_modules: Names | None = None
    exclude_modules: Names = frozenset()
    target_parameters: frozenset[str] = frozenset()
    layers_to_transform: int | frozenset[int] = frozenset()
    layers_pattern: Pattern | Annotated[tuple[Pattern, ...], Field(max_length=MAX_PATTERNS)] = ()
    modules_to_save: frozenset[str] = frozenset()
    trainable_token_indices: Indices | dict[str, Indices] = ()
    ensure_weight_tying: bool = False

    @cached_property
    def release(self) -> tuple[int, ...]:
        """Empty before 0.18, which was the first to record it."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version)
        return tuple(map(int, found.groups())) if found else ()

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def factor(self, module: str) -> float:
        alpha, rank = _for_module(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return is_listed(name, self.target_parameters)

    def targets_module(self, module: str) -> bool:
        targets = self.target_modules or frozenset()
        with time_limit(f"--lora: matching the adapter's targets to {shown(module)}"):
            if _is_named(module, self.exclude_modules):
                return False
            if isinstance(targets, str):
                is_linear = not module.endswith("lm_head")
                return is_linear if targets.lower() == "all-linear" else _is_named(module, targets)
            return module in targets or (is_listed(module, targets) and self._is_in_layers(module))

    def _is_in_layers(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or r"[^.]*"
        if layers == frozenset():
            return True
        for name in [lists] if isinstance(lists, str) else lists:
            if found := _compiled(name, r"(?:^|.*?\.){}\.(?P<layer>\d+)\.").match(module):
                return int(found["layer"]) in ({layers} if isinstance(layers, int) else layers)
        return False


def read_adapter_settings(config: dict[str, Any]) -> AdapterSettings:
    """PEFT ignores a key that it does not know, which is how trainers add their own."""
    for key, allowed in ONLY_VALUES.items():
        if config.get(key) and config[key] not in allowed:
            raise InputError(
                f"--lora: the adapter's option {shown(key)} is {shown(config[key])}, which is not "
                f"supported. {MERGE_IT}"
            )
    given = {key: value for key, value in config.items() if value is not None}
    if given.get("peft_type") == "TRAINABLE_TOKENS":
        given["trainable_token_indices"] = given.pop("token_indices", ())
        given.pop("init_weights", None)
    elif "peft_type" in given and not given.get("target_parameters"):
        given.setdefault("target_modules", DEFAULT_TARGETS)
    try:
        settings = AdapterSettings.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"--lora: the adapter's option {fault['loc'][0]} has {shown(fault['input'])}. "
            f"{fault['msg']}"
        ) from None
    if settings.release[:2] > KNOWN_RELEASE:
        _refuse_new_options(given, settings.peft_version)
    lists = {key: names for key, names in settings if isinstance(names, frozenset)}
    lists.pop("layers_to_transform", None)
    return settings.model_copy(update={k: frozenset(map(unwrapped, v)) for k, v in lists.items()})


def _refuse_new_options(config: dict[str, Any], version: str) -> None:
    known = WITHOUT_EFFECT | ONLY_VALUES.keys() | AdapterSettings.model_fields.keys()
    for key, value in config.items():
        if value and key not in known and not key.startswith("unsloth"):
            raise InputError(
                f"--lora: the adapter's option {shown(key)} may be one of PEFT {shown(version)}, "
                f"which is newer than Shardwright. {MERGE_IT}, or remove the key if it is only "
                "a trainer's record"
            )


def endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def is_listed(name: str, listed: frozenset[str]) -> bool:
    return not listed.isdisjoint(endings(name))


def _is_named(module: str, names: str | frozenset[str]) -> bool:
    if isinstance(names, str):
        return bool(_compiled(names, "{}").fullmatch(module))
    return is_listed(module, names)


def _for_module(patterns: dict[str, Any], module: str, default: float) -> float:
    """The first pattern that matches the end of the name decides."""
    with time_limit(f"--lora: matching the adapter's patterns to {shown(module)}"):
        for pattern, value in patterns.items():
            if _compiled(pattern, r"(.*\.)?({})").fullmatch(module):
                return value
    return default


# Extracted adapters have a pattern for every module, which is more than `re` itself caches.
@lru_cache(4 * MAX_PATTERNS)
def _compiled(pattern: str, around: str) -> re.Pattern[str]:
    try:
        return re.compile(around.format(pattern))
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"--lora: the adapter's pattern {shown(pattern)} is no regular expression: {error}"
        ) from None
