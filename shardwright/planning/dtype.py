"""The dtype that a checkpoint gets when `--dtype` is not given."""

from collections.abc import Mapping
from typing import Any, cast

from shardwright.gpus import Gpu
from shardwright.kernels.layouts import Layout
from shardwright.models import family_of
from shardwright.weights import FloatDType

FIRST_SM_WITH_BFLOAT16 = 80
LAYOUTS_WITHOUT_BFLOAT16 = ("sm70",)


def default_dtype(
    stored: str, config: Mapping[str, Any], gpu: Gpu | None, layout: Layout | None
) -> FloatDType:
    """A model that was trained in bfloat16 and saved in float32 may overflow float16."""
    sections = config, config.get("text_config"), config.get("decoder")
    declared = (
        str(section.get(key)).removeprefix("torch.")
        for section in sections
        if isinstance(section, Mapping)
        for key in ("dtype", "torch_dtype")
    )
    for dtype in (stored, *declared):
        if dtype in ("float16", "bfloat16"):
            return cast(FloatDType, dtype)
    lacks_bfloat16 = layout in LAYOUTS_WITHOUT_BFLOAT16 or (gpu and gpu.sm < FIRST_SM_WITH_BFLOAT16)
    is_old = family_of(config).fits_float16
    return "float16" if is_old or lacks_bfloat16 else "bfloat16"
