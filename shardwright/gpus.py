"""The GPUs that can be targeted, by name or by compute capability."""

import re
from dataclasses import dataclass

from shardwright.errors import InputError

SM_BY_NAME = {
    "V100": 70,
    "T4": 75,
    "A100": 80,
    "A30": 80,
    "A10": 86,
    "A10G": 86,
    "A40": 86,
    "RTX3090": 86,
    "L4": 89,
    "L20": 89,
    "L40": 89,
    "L40S": 89,
    "RTX4090": 89,
    "H20": 90,
    "H100": 90,
    "H200": 90,
    "GH200": 90,
    "B200": 100,
    "GB200": 100,
    "B300": 103,
    "GB300": 103,
    "RTX5090": 120,
    "RTXPRO6000": 120,
    "GB10": 121,
}
_NAMES_BY_GB = {
    16: ("V100", "T4"),
    24: ("A30", "A10", "A10G", "RTX3090", "L4", "RTX4090"),
    32: ("RTX5090",),
    40: ("A100",),
    48: ("A40", "L20", "L40", "L40S"),
    80: ("H100",),
    96: ("H20", "GH200", "RTXPRO6000"),
    128: ("GB10",),
    141: ("H200",),
    180: ("B200",),
    186: ("GB200",),
    270: ("B300", "GB300"),
}
"""Memory as NVIDIA states it. A GPU that comes in several sizes has its smallest."""
_OTHER_RAY_NAMES = {
    "RTX3090": "GeForce-RTX-3090",
    "RTX4090": "GeForce-RTX-4090",
    "RTX5090": "GeForce-RTX-5090",
    "RTXPRO6000": "RTX-PRO-6000",
}


@dataclass(frozen=True)
class Gpu:
    """`name` is a model such as `L40S`, or `sm89` for any GPU of that compute capability."""

    name: str
    sm: int

    def admits(self, other: "Gpu") -> bool:
        return self.sm == other.sm and self.name in (other.name, f"sm{self.sm}")


def accelerator_type(name: str) -> str:
    """What Ray calls a GPU of that name when it finds one."""
    return _OTHER_RAY_NAMES.get(name, name)


def find_gpu(text: str) -> Gpu | None:
    """Reads `l40s`, `sm_89`, and names as drivers print them, such as `NVIDIA A100-SXM4-80GB`."""
    words = re.findall(r"[A-Z0-9]+", text.upper())
    for sm in set(SM_BY_NAME.values()):
        if "".join(words) == f"SM{sm}":
            return Gpu(f"sm{sm}", sm)
    runs = ("".join(words[i : i + n]) for n in (3, 2, 1) for i in range(len(words)))
    return next((Gpu(run, SM_BY_NAME[run]) for run in runs if run in SM_BY_NAME), None)


def memory_bytes(text: str) -> int | None:
    """Of the GPU that `text` names. It may say the size, as `A100-80GB` does."""
    name, stated = parse_gpu(text).name, re.search(r"\b(\d{2,3}) ?GB?\b", text.upper())
    usual = (gb for gb, names in _NAMES_BY_GB.items() if name in names)
    gb = int(stated[1]) if stated else next(usual, None)
    return gb and gb * 10**9


def parse_gpu(text: str) -> Gpu:
    if gpu := find_gpu(text):
        return gpu
    capabilities = ", ".join(f"sm{sm}" for sm in sorted(set(SM_BY_NAME.values())))
    raise InputError(
        f"unknown GPU {text!r}. Give --gpu one of {', '.join(SM_BY_NAME)}, "
        f"or a compute capability: {capabilities}"
    )
