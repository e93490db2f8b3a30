"""Matrices in block FP8, NVFP4 and MXFP4. Each evaluates to the floats that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwright.weights.dtypes import Array
from shardwright.weights.expressions import Expr, Reader
from shardwright.weights.view import View


@dataclass(frozen=True, slots=True)
class Fp8Blocks(Expr):
    """`origin` is the place of the first code within its block."""

    codes: Expr
    scales: Expr
    block: tuple[int, int]
    origin: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        step, offset = self.block[axis], self.origin[axis]
        first, within = divmod(offset + start, step)
        scales = self.scales.slice(axis, first, -(-(offset + stop) // step))
        origin = (self.origin[0], within) if axis else (within, self.origin[1])
        return Fp8Blocks(self.codes.slice(axis, start, stop), scales, self.block, origin)

    def views(self) -> Iterator[View]:
        yield from self.codes.views()
        yield from self.scales.views()

    def evaluate(self, read: Reader) -> Array:
        from shardwright import kernels

        codes, scales = self.codes.evaluate(read), self.scales.evaluate(read)
        return kernels.dequantize_fp8_blocks(codes, scales, self.block, origin=self.origin)


@dataclass(frozen=True, slots=True)
class Fp4(Expr):
    """Some `columns` of whole blocks of e2m1 codes: NVFP4 with a global scale, or else MXFP4."""

    codes: Expr
    scales: Expr
    columns: range
    global_scale: Expr | None = None
    divides: bool = False
    """Whether weights are divided by the global scale, as in compressed-tensors."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], len(self.columns)

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def has_whole_blocks(self) -> bool:
        return len(self.columns) == 2 * self.codes.shape[1]

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        if axis == 0:
            codes, scales = (part.slice(0, start, stop) for part in (self.codes, self.scales))
            return replace(self, codes=codes, scales=scales)
        kept, step = self.columns[start:stop], 16 if self.global_scale else 32
        first, last = kept.start // step, -(-kept.stop // step)
        return replace(
            self,
            codes=self.codes.slice(1, first * step // 2, last * step // 2),
            scales=self.scales.slice(1, first, last),
            columns=range(kept.start - first * step, kept.stop - first * step),
        )

    def views(self) -> Iterator[View]:
        for part in filter(None, (self.codes, self.scales, self.global_scale)):
            yield from part.views()

    def evaluate(self, read: Reader) -> Array:
        from shardwright import kernels

        codes, scales = self.codes.evaluate(read), self.scales.evaluate(read)
        if self.global_scale is None:
            values = kernels.dequantize_mxfp4(codes, scales)
        else:
            scale = float(self.global_scale.evaluate(read).item())
            values = kernels.dequantize_nvfp4(
                codes, scales, scale, "compressed-tensors" if self.divides else "modelopt"
            )
        return values[:, self.columns.start : self.columns.stop]
