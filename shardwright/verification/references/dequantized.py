"""The floats that a quantised source stands for, by each tool's own formula."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.tensors import Array
from shardwright.verification.references.contract import Arrays

AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
PLAIN_SHIFTS = tuple(range(0, 32, 4))
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass(frozen=True)
class DequantizedArrays(Arrays):
    """Activations are not rounded, so the reference is the source's weights in floating point."""

    def __contains__(self, name: str) -> bool:
        stem = name.removesuffix("weight")
        return any(n in self.source.tensors for n in (name, f"{stem}qweight", f"{name}_packed"))

    def __getitem__(self, name: str) -> Array:
        stem, tensors = name.removesuffix("weight"), self.source.tensors
        if f"{stem}qweight" in tensors:
            weight = self._inputs_first(stem)
            return weight if self.source.config["model_type"] == "gpt2" else weight.T
        spellings = (f"{name}_scale", f"{name}_scale_inv", f"{stem}scale")
        scales_name = next((n for n in spellings if n in tensors), None)
        if not name.endswith(".weight") or scales_name is None:
            return super().__getitem__(name)
        scales, codes = self[scales_name], f"{name}_packed" if f"{name}_packed" in tensors else name
        if tensors[scales_name].dtype == "uint8":
            scales = np.exp2(scales - 127)
        if tensors[codes].dtype == "int32":
            return self._integers(name, scales.T).T
        if tensors[codes].dtype in ("uint8", "int8"):
            return self._fp4(name, codes, scales)
        values = super().__getitem__(name)
        if scales.ndim < 2 or scales.shape in ((1, 1), (len(values), 1)):
            return values * scales.reshape(-1, 1)
        settings = self.source.config.get("quantization_config", {})
        groups = (group["weights"] for group in settings.get("config_groups", {}).values())
        blocks = (
            g.get("block_structure") or (1, g["group_size"]) for g in groups if _is_blocked(g)
        )
        rows, columns = settings.get("weight_block_size") or next(blocks, (128, 128))
        spread = scales.reshape(len(scales), -1).repeat(rows, 0).repeat(columns, 1)
        return values * spread[: len(values), : values.shape[1]]

    def _integers(self, name: str, scales: Array) -> Array:
        words = self.read(self.source.tensors[f"{name}_packed"].view())
        if f"{name}_shape" in self and self[f"{name}_shape"][1] == 4 * words.shape[1]:
            return _from_groups(words.view(np.uint8).T, np.array(128), scales)
        zeros = np.array(8)
        if f"{name}_zero_point" in self:
            zeros = self._codes(f"{name}_zero_point", 0)[: scales.shape[1]].T
        return _from_groups(self._codes(f"{name}_packed", 1).T, zeros, scales)

    def _fp4(self, name: str, codes: str, scales: Array) -> Array:
        pairs = self.read(self.source.tensors[codes].view()).view(np.uint8)
        if f"{name}_global_scale" in self:
            scales = scales / self[f"{name}_global_scale"]
        if f"{name}_scale_2" in self:
            scales = scales * self[f"{name}_scale_2"]
        values = E2M1[np.stack([pairs % 16, pairs // 16], -1)].reshape(*scales.shape, -1)
        return (values * scales[..., None]).reshape(len(pairs), -1)

    def _inputs_first(self, stem: str) -> Array:
        settings, scales = self.source.config["quantization_config"], self[f"{stem}scales"]
        if settings["quant_method"].lower() == "awq":
            codes, zeros = (self._codes(stem + x, 1, AWQ_SHIFTS) for x in ("qweight", "qzeros"))
            return _from_groups(codes, zeros, scales)
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        zeros = self._codes(f"{stem}qzeros", 1, addend=0x11111111 * (form.lower() == "gptq"))
        codes = self._codes(f"{stem}qweight", 0)
        if f"{stem}g_idx" not in self.source.tensors:
            return _from_groups(codes, zeros, scales)
        group = self[f"{stem}g_idx"].astype(int)
        return (codes - zeros[group]) * scales[group]

    def _codes(
        self, name: str, axis: int, shifts: tuple[int, ...] = PLAIN_SHIFTS, addend: int = 0
    ) -> Array:
        words = self.read(self.source.tensors[name].view()) + np.int32(addend)
        codes = np.stack([(words >> shift & 15).astype(np.int8) for shift in shifts], axis + 1)
        return codes.reshape((-1, words.shape[1]) if axis == 0 else (len(words), -1))


def _is_blocked(weights: dict[str, Any]) -> bool:
    has_blocks = weights.get("block_structure") or weights.get("group_size")
    return bool(has_blocks) and (weights["type"], weights["num_bits"]) == ("float", 8)


def _from_groups(codes: Array, zeros: Array, scales: Array) -> Array:
    """`[inputs, outputs]`, given `[groups, outputs]`."""
    groups = codes.reshape(len(scales), -1, codes.shape[1]).astype(np.float32)
    groups -= np.broadcast_to(zeros, scales.shape)[:, None]
    return (groups * scales[:, None]).reshape(codes.shape)
