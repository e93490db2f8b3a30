"""Element types, by the names that configs and manifests use."""

from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
FloatDType = Literal["float16", "bfloat16", "float32"]
FLOAT_DTYPES: tuple[FloatDType, ...] = get_args(FloatDType)

SAFETENSORS_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in SAFETENSORS_CODES
}
