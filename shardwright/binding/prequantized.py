"""Hands a quantised source's matrices to a family as floats, with their codes as notes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np

from shardwright.binding.buffers import Expectation, check
from shardwright.binding.config import Config
from shardwright.binding.prequantized_settings import (
    read_method,
    refuse,
    refuse_bitsandbytes,
    unsupported,
)
from shardwright.binding.weights import Weights
from shardwright.errors import InputError
from shardwright.tensors import (
    FLOAT_DTYPES,
    Array,
    Expr,
    Fill,
    Quantized,
    Reader,
    Scaled,
    StoredTensor,
    View,
)
from shardwright.tensors.derived import NIBBLES, Elementwise, Nibbles
from shardwright.tensors.notes import Note, noted
from shardwright.tensors.scales import (
    CACHE_SCALE,
    INPUT_SCALE,
    INTEGERS,
    ROW_SCALES,
    TENSOR_SCALE,
    group_offsets,
    group_scales,
)

FP8 = "float8_e4m3fn"
IN_ORDER = tuple(range(NIBBLES))
AWQ_ORDER = tuple(n // 2 + 4 * (n % 2) for n in IN_ORDER)
PACKED = ("qweight", "weight_packed")
BITSANDBYTES = ("absmax", "SCB")
TELLTALES = {
    "weight_scale_inv": "block FP8",
    "weight_scale_2": "NVFP4 or W4A8",
    "weight_global_scale": "NVFP4",
    "weight_g_idx": "groups in act-order",
    "pre_quant_scale": "ModelOpt's AWQ or SmoothQuant",
}
"""Older exports keep their settings outside config.json, so the tensors have to tell."""
QKV = ("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "Wqkv")
CACHE_SCALES = (
    *("k_scale", "v_scale", "kv_scale"),
    *("k_proj.k_scale", "v_proj.v_scale", "k_proj.output_scale", "v_proj.output_scale"),
)
OVERRIDE = "--config FILE overrides a wrong setting"
ACT_ORDER = f"does not list consecutive groups: {unsupported('GPTQ in act-order')}"
STRAY_BIAS = (
    "is not zero, but the source's settings give that layer no bias. Turn it on with --config "
    "(attention_bias or mlp_bias), or leave the tensor out with --ignore"
)
OFF_CENTRE = (
    "holds other zero points than the source's quantization_config implies by sym: true. With "
    "--config, set its checkpoint_format (gptq stores 7 for symmetric weights, and gptq_v2 stores "
    "8), or sym: false"
)
NOT_SYMMETRIC = (
    "holds zero points, but the source's quantization_config says symmetric: true. Set that to "
    "false with --config, or leave the tensors out with --ignore"
)


def is_prequantized(config: Config, tensors: Mapping[str, StoredTensor]) -> bool:
    suffixes = {name.rpartition(".")[2] for name in tensors}
    is_stated = config.has("quantization_config") or config.has("compression_config")
    is_named = not suffixes.isdisjoint({*PACKED, *TELLTALES, *BITSANDBYTES, "weight_scale"})
    return is_stated or is_named or any(tensor.dtype == FP8 for tensor in tensors.values())


@dataclass(frozen=True, slots=True)
class LoweredZeros(Nibbles):
    """GPTQ's first format takes 0x11111111 from each word, so a zero borrows from its neighbour."""

    def evaluate(self, read: Reader) -> Array:
        return Nibbles.evaluate(self, lambda view: read(view) + np.int32(0x11111111))


class PrequantizedWeights(Weights):
    """A module that the quantiser skipped is read as in any other source."""

    def __init__(self, config: Config, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(tensors)
        suffixes = {name.rpartition(".")[2] for name in tensors}
        if not suffixes.isdisjoint(BITSANDBYTES):
            refuse_bitsandbytes()
        self._method = read_method(config)
        self._packed_modules: set[str] = set()
        self._expected: list[Expectation] = []
        for suffix in suffixes & TELLTALES.keys():
            refuse(TELLTALES[suffix])

    def has(self, name: str) -> bool:
        stem = name.removesuffix("weight")
        return any(map(super().has, (name, *(stem + suffix for suffix in PACKED))))

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOAT_DTYPES) -> View:
        """A quantised source takes no adapter, so every tensor is as it was stored."""
        return cast(View, super().tensor(name, *shape, dtypes=dtypes))

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Expr:
        if f"{module}.qweight" in self._tensors:
            return self._auto_packed(module, outputs, inputs)
        if f"{module}.weight_packed" in self._tensors:
            return self._compressed(module, outputs, inputs)
        if self.has(f"{module}.weight_scale"):
            return self._fp8(module, outputs, inputs, transposed)
        if (stored := self._stored.get(f"{module}.weight")) and stored.dtype == FP8:
            raise InputError(
                f"the tensor {stored.name!r} is FP8, but has no weight_scale beside it, so its "
                "values are unknown. Export the model again with its scales, or give its "
                "unquantised original as SOURCE"
            )
        return noted(super().matrix(module, outputs, inputs, transposed), self._cache_note(module))

    def check_all_used(self) -> None:
        for module in self._packed_modules:
            if bias := self._set_aside(f"{module}.bias", "zeros, in a layer that has no bias"):
                self._expected.append(Expectation(bias, _is_zero, STRAY_BIAS))
        for pattern in ("*.q_scale", "*.prob_scale", "*.output_scale", "*.[kv]_scale"):
            self.ignore(pattern, "a scale of activations that are not rounded here")
        super().check_all_used()
        check(self._expected)

    def _auto_packed(self, module: str, outputs: int, inputs: int) -> Expr:
        """GPTQ packs along the inputs, and AutoAWQ along the outputs. Both store inputs first."""
        method = self._method
        if method.name not in ("gptq", "awq"):
            raise InputError(
                f"the tensor '{module}.qweight' is packed, but config.json does not say how. Give "
                '--config a file with {"quantization_config": ...}, holding what the source\'s '
                'quantize_config.json or quant_config.json does and "quant_method": "gptq" or "awq"'
            )
        groups = self._groups(f"{module}.scales", 0, inputs)
        scales = self.tensor(f"{module}.scales", groups, outputs).transpose()
        order = AWQ_ORDER if method.name == "awq" else IN_ORDER
        words = self._words(f"{module}.qzeros", groups, _words_for(outputs)).transpose()
        zeros = (LoweredZeros if method.zero_point_bias else Nibbles)(words, 0, order, outputs)
        if method.name == "awq":
            words = self._words(f"{module}.qweight", inputs, _words_for(outputs)).transpose()
            return _grouped(Nibbles(words, 0, order, outputs), scales, zeros)
        self._packed_modules.add(module)
        if g_idx := self._set_aside(f"{module}.g_idx", "its groups are consecutive"):
            self._expected.append(Expectation(g_idx, partial(_in_runs, inputs, groups), ACT_ORDER))
        elif method.needs_g_idx and groups > 1:
            refuse("GPTQ in act-order (desc_act)")
        if method.is_symmetric:
            # The first group shows a wrong format, and the others are followed as they are stored.
            is_middle = partial(_is_filled, 8 - method.zero_point_bias)
            self._expected.append(Expectation(words.transpose().select(0), is_middle, OFF_CENTRE))
        words = self._words(f"{module}.qweight", _words_for(inputs), outputs).transpose()
        return _grouped(Nibbles(words, 1, order, inputs), scales, zeros)

    def _compressed(self, module: str, outputs: int, inputs: int) -> Expr:
        groups = self._groups(f"{module}.weight_scale", -1, inputs)
        scales = self.tensor(f"{module}.weight_scale", outputs, groups)
        if shape := self._set_aside(f"{module}.weight_shape", "the settings give the same shape"):
            fits = partial(np.array_equal, (outputs, inputs))
            otherwise = f"does not hold {[outputs, inputs]}, as the source's settings call for"
            self._expected.append(Expectation(shape, fits, f"{otherwise}. {OVERRIDE}"))
        zeros: Expr = Fill(scales.shape)
        if self.has(name := f"{module}.weight_zero_point"):
            points = self._words(name, _words_for(outputs), groups)
            zeros = Nibbles(points, 0, IN_ORDER, outputs)
            if self._method.is_symmetric:
                is_middle = partial(_is_filled, 8)
                self._expected.append(Expectation(points.select(0), is_middle, NOT_SYMMETRIC))
        elif self._method.is_symmetric is False:
            raise InputError(
                f"the source's quantization_config says symmetric: false, but it lacks {name!r}. "
                f"Export the model again with its zero points. {OVERRIDE}"
            )
        words = self._words(f"{module}.weight_packed", outputs, _words_for(inputs))
        return _grouped(Nibbles(words, 1, IN_ORDER, inputs), scales, zeros)

    def _fp8(self, module: str, outputs: int, inputs: int, transposed: bool) -> Expr:
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        codes = self.tensor(f"{module}.weight", *shape, dtypes=(FP8,))
        notes, name = self._cache_note(module), f"{module}.weight_scale"
        if self._tensors[name].shape in ((outputs,), (outputs, 1)) and not transposed:
            stored = self.tensor(name, *self._tensors[name].shape)
            scales = View(stored.tensor, 0, (outputs, 1), (stored.strides[0], 0))
        else:
            notes[TENSOR_SCALE] = number = self._number(name)
            scales = View(number.tensor, 0, (outputs, 1), (0, 0))
        if self.has(f"{module}.input_scale"):
            notes[INPUT_SCALE] = self._number(f"{module}.input_scale")
        matrix = Quantized(codes.transpose() if transposed else codes, scales)
        return noted(matrix, notes | {ROW_SCALES: scales})

    def _cache_note(self, module: str) -> dict[Note, Expr]:
        attention, _, projection = module.rpartition(".")
        names = [name for end in CACHE_SCALES if self.has(name := f"{attention}.{end}")]
        if projection not in QKV or not names or not self._method.has_fp8_cache:
            return {}
        scales: list[Expr] = [self._number(name) for name in names]
        return {CACHE_SCALE: reduce(partial(Elementwise, "maximum"), scales)}

    def _set_aside(self, name: str, reason: str) -> View | None:
        """`ignore` for one name, which need not search them all."""
        if name not in self._unused:
            return None
        del self._unused[name]
        self.ignored[name] = reason
        return self._stored[name].view()

    def _number(self, name: str) -> View:
        """Writers save it with any number of axes."""
        stored = self.tensor(name, *[1] * len(self._tensors[name].shape))
        return View(stored.tensor, 0, (1, 1), (0, 0))

    def _words(self, name: str, *shape: int) -> View:
        return self.tensor(name, *shape, dtypes=("int32",))

    def _groups(self, name: str, axis: int, inputs: int) -> int:
        shape = self._tensors[name].shape if name in self._tensors else ()
        groups = max(shape[axis], 1) if shape else 1
        if inputs % groups:
            refuse(f"{groups} groups that do not divide the {inputs} inputs, in {name!r}")
        sizes = self._method.group_sizes
        is_ragged = any(groups == -(-inputs // size) for size in sizes)
        if is_ragged and groups > 1 and inputs // groups not in sizes:
            refuse(f"a group_size that does not divide the {inputs} inputs, in {name!r}")
        return groups


def _is_zero(values: Array) -> bool:
    return not values.any()


def _is_filled(code: int, words: Array) -> bool:
    return bool((words.view(np.uint32) == code * 0x11111111).all())


def _in_runs(inputs: int, groups: int, g_idx: Array) -> bool:
    return np.array_equal(g_idx, np.arange(inputs) // (inputs // groups))


def _words_for(values: int) -> int:
    return -(-values // NIBBLES)


def _grouped(integers: Expr, scales: Expr, zeros: Expr) -> Expr:
    """A weight is its integer less its group's zero, times its group's scale."""
    size = integers.shape[1] // scales.shape[1]
    offsets = Scaled(Elementwise("multiply", zeros, scales), -1)
    spread = Quantized(Fill(integers.shape, 1), offsets)
    notes = {INTEGERS: integers, group_scales(size): scales, group_offsets(size): offsets}
    return noted(Elementwise("add", Quantized(integers, scales), spread), notes)
