"""Arrays of 8- or 4-bit weights, and converting to them and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, final

from treadle import tree
from treadle.core import requests
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import DType, bfloat16, float32
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ops import elementwise as ops
from treadle.ops.advice import attribute_advice
from treadle.ops.arguments import ArrayLike, as_dtype, as_int, as_ints, refusal, require_kind, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.datatypes import finfo
from treadle.ops.shapes import stop_gradient
from treadle.primitives.quantized import BITS, Layout, as_words, decoded, in_panels
from treadle.primitives.views import reshape

__all__ = ["QuantizedArray", "dequantize", "quantize"]

#: With 4 bits, a group's largest weight is tried at 7 times its scale, and at this many further eighths.
_FURTHER_SCALES = 12
_ADVICE = "Only nn.linear and nn.embedding take a QuantizedArray. For its values, use td.dequantize."


@final
class QuantizedArray:
    """Weights of 8 or 4 bits, in groups along the last axis that each have a scale. `quantize` and `load` make one.

    `nn.linear` and `nn.embedding` take it as it is, and `dequantize` gives its values. It is a tree of two arrays, so
    it passes through `jit`, and `vmap` and `scan` can go over any axes before its last two.
    """

    __slots__ = ("_codes", "_layout", "_scales")
    _codes: Any
    _scales: Any
    _layout: Layout

    def __init__(self) -> None:
        raise TypeError(f"Make a QuantizedArray with td.quantize(weights).{here()}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights."""
        return (*self._codes.shape[:-3], *self._layout.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """The dtype that `dequantize` gives."""
        return self._layout.dtype

    @property
    def bits(self) -> int:
        """The bits of each weight, without its share of a scale."""
        return self._layout.bits

    @property
    def group_size(self) -> int:
        """How many weights share a scale."""
        return self._layout.group_size

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with its scales."""
        return sum(x.size * x.dtype.itemsize for x in (self._codes, self._scales))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise DTypeError(_ADVICE + here())

    if not TYPE_CHECKING:
        __getattr__ = attribute_advice(dict.fromkeys(("T", "mT", "astype", "numpy", "reshape", "tolist"), _ADVICE))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._codes, self._scales, *self._layout)

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self._codes, "shape") else self._layout.shape  # a tree may have any leaves
        return f"QuantizedArray({shape}, {self.dtype}, bits={self.bits}, group_size={self.group_size})"


def quantized_from(layout: Layout, parts: Sequence[Any]) -> QuantizedArray:
    """The array with these codes and scales, which are not checked."""
    q = object.__new__(QuantizedArray)
    q._layout, (q._codes, q._scales) = layout, parts
    return q


def _restored(
    codes: Any, scales: Any, bits: int, group_size: int, shape: tuple[int, ...], dtype: DType
) -> QuantizedArray:
    return quantized_from(Layout(bits, group_size, shape, as_dtype(dtype)), (codes, scales))


#: The names of the leaves, in files and among a module's buffers.
PARTS = ("codes", "scales")
tree.register(QuantizedArray, lambda q: ((q._codes, q._scales), q._layout), quantized_from)


def parts_of(q: QuantizedArray) -> tuple[Node, Node]:
    """The codes and the scales, checked, with no dynamic size but in the axes of a stack."""
    layout, codes, scales = q._layout, as_node(q._codes), as_node(q._scales)
    if not layout.holds(codes.type, scales.type):
        raise ShapeError(
            f"The codes {codes.type} and the scales {scales.type} do not make quantised weights of {layout.shape}. "
            f"A transform or tree.map may change only the axes before the last two, and no dtype.{here()}"
        )
    stack = codes.shape[:-3]
    return reshape(codes, (*stack, *layout.codes_shape)), reshape(scales, (*stack, *layout.scales_shape))


def matrix_of(q: QuantizedArray) -> tuple[Node, Node, Layout]:
    """The codes, the scales and the layout of weights that have two axes."""
    codes, scales = parts_of(q)
    if len(q._layout.shape) == 2:
        return codes, scales, q._layout
    layout = q._layout._replace(shape=as_ints("quantize", q.shape))  # of rows that were quantised under vmap
    codes, scales = (in_panels(reshape(x, (layout.rows, x.shape[-2])), layout) for x in (codes, scales))
    return codes, scales, layout


def quantize(w: ArrayLike, *, bits: int = 8, group_size: int = 32) -> QuantizedArray:
    """Round finite weights to 8 or 4 bits. Each `group_size` of them along the last axis share a scale.

    A weight moves by at most about 1/254 of the largest in its group, or with 4 bits 1/14. No derivative passes.
    """
    return quantized("w", w, bits, group_size)


def checked_options(bits: int, group_size: int) -> tuple[int, int]:
    bits, group_size = as_int("quantize", bits), as_int("quantize", group_size)
    if bits not in BITS:
        raise ValueError(f"quantize needs bits to be 8 or 4, but got {bits}.{here()}")
    if group_size < 1:
        raise ValueError(f"quantize needs a group_size of at least 1, but got {group_size}.{here()}")
    return bits, group_size


def _layout_for(name: str, w: Array, bits: int, group_size: int) -> Layout:
    require_kind("quantize", "f", w.dtype)
    shape = as_ints("quantize", sizes_of(w)[-2:])
    if not shape or shape[-1] % group_size:
        raise ShapeError(
            f"quantize needs rows whose length is a multiple of group_size={group_size}, "
            f"but {name} has the shape {w.shape}.{here()}"
        )
    return Layout(bits, group_size, shape, w.dtype)


def quantized(name: str, w: ArrayLike, bits: int, group_size: int) -> QuantizedArray:
    """`quantize`, whose errors call the weights by this name. Outside a transform it is computed at once."""
    w = dequantize(w)
    layout = _layout_for(name, w, *checked_options(bits, group_size))
    rows, length = (*sizes_of(w)[: -len(layout.shape)], layout.rows), layout.shape[-1]
    groups = stop_gradient(w).astype(float32).reshape(*rows, length // layout.group_size, layout.group_size)
    peaks = abs(groups).max(-1, keepdims=True)
    message = f"quantize needs weights that are finite in float32, but {name} holds NaN or infinity."
    peaks = peaks + refusal(~ops.isfinite(peaks).all(), message)
    scales = (peaks / 127).astype(bfloat16) if layout.bits == 8 else _best_scales(groups, peaks, layout)
    words = as_words(_levels(groups, scales, layout).reshape(*rows, length)._node, layout)
    parts = [wrap(in_panels(x, layout)) for x in (words, scales[..., 0]._node)]
    if current.get().trace is None:
        requests.eval(parts)
    return quantized_from(layout, parts)


def _levels(groups: Array, scales: Array, layout: Layout) -> Array:
    """The nearest multiples of the scales that a code can hold, and that are finite in the weights' dtype."""
    scales = ops.where(scales == 0, 1, scales.astype(float32))
    largest = min(finfo(dtype).max for dtype in (layout.dtype, float32))
    reach = ops.floor(largest / abs(scales))
    low, high = -ops.minimum(reach, layout.zero_point), ops.minimum(reach, layout.zero_point - 1)
    return ops.clip(ops.round(groups / scales), low, high)


def _best_scales(groups: Array, peaks: Array, layout: Layout) -> Array:
    """For 4 bits: of several scales, that with the least squared error, among those that keep the bound on each weight.

    The codes reach further below zero than above, so a scale has the opposite sign to its group's largest weight.
    """
    extremes = ops.where(groups.max(-1, keepdims=True) == peaks, peaks, -peaks)
    tried = (extremes / -(7 + arange(_FURTHER_SCALES + 1, dtype=float32) / 8)).astype(bfloat16)
    each, scales = groups[..., None, :], tried[..., None].astype(float32)
    errors = (each - _levels(each, scales, layout) * scales) * (1 / ops.maximum(peaks, 2.0**-126))[..., None]
    costs = ops.where(abs(errors) <= 1.004 / 14, errors * errors, 1).sum(-1)
    is_best = costs.argmin(-1, keepdims=True) == arange(_FURTHER_SCALES + 1)
    return ops.where(is_best, tried, 0).sum(-1, keepdims=True)


def dequantize(q: QuantizedArray | ArrayLike) -> Array:
    """The values of quantised weights. A plain array passes through."""
    if not isinstance(q, QuantizedArray):
        return asarray(q)
    codes, scales = parts_of(q)
    return wrap(reshape(decoded(codes, scales, q._layout), (*codes.shape[:-3], *q._layout.shape)))
