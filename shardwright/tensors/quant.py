"""Number formats, as data. They say nothing of how codes are chosen, or of how they are stored."""

from dataclasses import dataclass
from typing import Literal

WHOLE = 0
"""As a side of a block: all of the matrix's rows, or all of its columns."""

Element = Literal["int4", "int8", "e4m3"]
BITS: dict[Element, int] = {"int4": 4, "int8": 8, "e4m3": 8}
LARGEST: dict[Element, int] = {"int4": 7, "int8": 127, "e4m3": 448}


@dataclass(frozen=True)
class Grid:
    """A value is its code times the scale of its block, which counts rows and then columns."""

    element: Element
    block: tuple[int, int]
    scale: Literal["dtype", "float32"] = "float32"
    """The scales' type. `dtype` is that of the model's floating-point weights."""

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A last block may be short, and still has a scale."""
        sides = zip(shape, self.block, strict=True)
        return tuple(-(-length // step) if step else 1 for length, step in sides)


@dataclass(frozen=True)
class Quant:
    """How a linear layer is rounded. A row of its inputs is a token."""

    weights: Grid
    inputs: Grid | None = None

    @property
    def is_static(self) -> bool:
        """Whether the inputs have a stored scale. Otherwise a server finds theirs as it runs."""
        return self.inputs is not None and self.inputs.block == (WHOLE, WHOLE)


FP8_STATIC = Quant(Grid("e4m3", (WHOLE, WHOLE)), Grid("e4m3", (WHOLE, WHOLE)))
FP8_DYNAMIC = Quant(Grid("e4m3", (1, WHOLE)), Grid("e4m3", (1, WHOLE)))


def weight_only(element: Element, group_size: int = WHOLE) -> Quant:
    return Quant(Grid(element, (1, group_size), "dtype"))
