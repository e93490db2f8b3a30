"""The floats that a quantised source stands for, by each tool's own formula."""

from dataclasses import dataclass

import numpy as np

from shardwright.tensors import Array
from shardwright.verification.references.contract import Arrays

AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
PLAIN_SHIFTS = tuple(range(0, 32, 4))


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
        if f"{name}_packed" in tensors:
            scales, zeros = self[f"{name}_scale"].T, np.array(8)
            if f"{name}_zero_point" in tensors:
                zeros = self._codes(f"{name}_zero_point", 0)[: scales.shape[1]].T
            return _from_groups(self._codes(f"{name}_packed", 1).T, zeros, scales).T
        values = super().__getitem__(name)
        if name.endswith(".weight") and f"{name}_scale" in tensors:
            return values * self[f"{name}_scale"].reshape(-1, 1)
        return values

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


def _from_groups(codes: Array, zeros: Array, scales: Array) -> Array:
    """`[inputs, outputs]`, given `[groups, outputs]`."""
    groups = codes.reshape(len(scales), -1, codes.shape[1]).astype(np.float32)
    groups -= np.broadcast_to(zeros, scales.shape)[:, None]
    return (groups * scales[:, None]).reshape(codes.shape)
