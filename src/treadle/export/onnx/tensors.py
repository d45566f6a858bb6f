"""ONNX values that implement the scalar language, so that an elementwise primitive's own definition exports it.

All that ONNX Runtime does differently on single elements is made up for here. As in a CPU register,
a narrow float is held as a float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import helper

from treadle.export.onnx.functions import FUNCTIONS
from treadle.ir import dtypes
from treadle.ir.dtypes import KIND, SIGNED, DType, Number, bool_, float32, float64, int32, int64, uint32, uint64
from treadle.ir.graph.node import NDArray
from treadle.ir.loops.scalar import Scalar
from treadle.ir.shapes.sizes import Size

if TYPE_CHECKING:
    from treadle.export.onnx.builder import Builder

_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_ON_BOOLEANS = {"add": "Or", "mul": "And", "and": "And", "or": "Or", "xor": "Xor", "ne": "Xor"}
_ON_NUMBERS = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "abs", "floor", "ceil", "sqrt", "pow")},
    **{name: name.title() for name in ("exp", "log", "tanh")},
    **{name: f"Bitwise{name.title()}" for name in ("and", "or", "xor")},
    "rint": "Round",
}
_ON_FLOAT32 = {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf"}


class Tensor(Scalar):
    def __init__(self, builder: Builder, name: str, dtype: DType, known: NDArray | None = None) -> None:
        self.builder, self.name, self.dtype = builder, name, dtype
        #: Its value, if it is a constant.
        self.known = known

    def op(self, op: str, *others: Tensor | None, dtype: DType | None = None, **attrs: Any) -> Tensor:
        """An ONNX operator, whose result has this operand's dtype by default."""
        return self.builder.emit(op, [self, *others], [self.dtype if dtype is None else dtype], **attrs)[0]

    def literal(self, value: Number, dtype: DType | None = None) -> Tensor:
        return self.builder.scalar(value, self.dtype if dtype is None else dtype)

    def _operand(self, other: Tensor | Number) -> Tensor:
        return other if isinstance(other, Tensor) else self.literal(other)

    def apply(self, op: str, *others: Tensor | Number) -> Tensor:
        operands = [self._operand(other) for other in others]
        if self.dtype is bool_ and op in _ON_BOOLEANS:
            return self.op(_ON_BOOLEANS[op], *operands)
        if self.dtype is bool_:
            return self.converted(int32).apply(op, *(x.converted(int32) for x in operands)).converted(bool_)
        if op in _COMPARISONS:
            return self.op(_COMPARISONS[op], *operands, dtype=bool_)
        if op in _ON_NUMBERS:
            return self.op(_ON_NUMBERS[op], *operands)
        if op in _ON_FLOAT32 and self.dtype is float32:
            return self.op(op.title())
        return FUNCTIONS[op](self, *operands)

    def __invert__(self) -> Tensor:
        # Not `Not`, which ONNX Runtime would fold into a `Where` by swapping its choices. See `select`.
        return self ^ True if self.dtype is bool_ else self.op("BitwiseNot")

    def select(self, if_true: Tensor | Number, if_false: Tensor | Number) -> Tensor:
        like = next(x for x in (if_true, if_false) if isinstance(x, Tensor))
        x, y = like._operand(if_true), like._operand(if_false)
        if not x._may_be_negative_zero():
            x, y = x.carried(), y.carried()
            return self.op("Where", x, y, dtype=x.dtype).converted(like.dtype)
        # `Where` drops the sign of a zero in its first choice, though not in its second.
        return self.select(1, y) * (~self).select(1, x) if y._may_be_negative_zero() else (~self).select(y, x)

    def iterate(self, step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], limit: int) -> Sequence[Tensor]:
        """A `Loop`, in which the elements that have finished keep their state."""

        def body(number: Tensor, _: Tensor, going: Tensor, *before: Tensor) -> list[Tensor]:
            goes_on, *after = step((number + 1).converted(state[0].dtype), *before)
            still = going & goes_on
            return [still.any(), still, *map(going.select, after, before)]

        dtypes = [bool_, *(x.dtype for x in state)]
        graph = self.builder.shapeless_loop_body(dtypes, body)
        return self.builder.emit(
            "Loop", [self.literal(limit, int64), self.literal(True), self, *state], dtypes, body=graph
        )[1:]

    def _may_be_negative_zero(self) -> bool:
        known = self.known
        return dtypes.is_float(self.dtype) and (known is None or bool(((known == 0) & np.signbit(known)).any()))

    def converted(self, dtype: DType) -> Tensor:
        """Convert by ONNX's `Cast`, which wraps integers, and is undefined for a float beyond an integer's range."""
        if dtype is self.dtype:
            return self
        if self.known is not None and not dtypes.is_float(self.dtype):
            return self.builder.constant(self.known.astype(dtype))
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def carried(self) -> Tensor:
        """The value in a dtype that every operator takes. `converted` undoes it. A uint64 may turn negative."""
        if dtypes.is_float(self.dtype):
            return self
        return self.converted(int64 if self.dtype.itemsize == 8 or self.dtype is uint32 else int32)

    def ordered(self) -> Tensor:
        """As `carried`, but preserving order. `unordered` undoes it."""
        return (self ^ 2**63 if self.dtype is uint64 else self).carried()

    def unordered(self, dtype: DType) -> Tensor:
        return self.converted(dtype) ^ 2**63 if dtype is uint64 else self.converted(dtype)

    def cast(self, dtype: DType) -> Tensor:
        if dtypes.is_narrow(dtype):
            return self._single_rounded_to_odd().converted(dtype).converted(float32)
        if not (dtypes.is_float(self.dtype) and dtypes.is_integer(dtype)):
            return self.converted(dtype)
        low, high = map(int, dtypes.bounds(dtype))
        is_high, is_low = self >= float(high + 1), self <= float(low)
        inside = (is_high | is_low | self.ne(self)).select(0, self).converted(dtype)
        return is_high.select(high, is_low.select(low, inside))

    def _single_rounded_to_odd(self) -> Tensor:
        """A float32 from which a narrow float is rounded just as it would be from this value."""
        if self.dtype is float32 or self.dtype.itemsize < 4:
            return self.converted(float32)
        exact = self.converted(float64)
        single = exact.converted(float32)
        rounded, bits = single.converted(float64), single.bitcast(int32)
        truncated = (abs(rounded) > abs(exact)).select(bits - 1, bits)
        return rounded.eq(exact).select(bits, truncated | 1).bitcast(float32)

    def bitcast(self, dtype: DType) -> Tensor:
        if dtype is self.dtype or "f" not in (KIND[dtype], KIND[self.dtype]):
            return self.converted(dtype)
        if self.known is not None:
            return self.builder.constant(self.known.view(dtype))
        return self.op("BitCast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def bits(self) -> Tensor:
        return self.bitcast(SIGNED[self.dtype.itemsize])

    def reshape(self, shape: Iterable[Size]) -> Tensor:
        return self.op("Reshape", self.builder.sizes(shape), allowzero=1)

    def expand(self, shape: Iterable[Size]) -> Tensor:
        return self.op("Expand", self.builder.sizes(shape))

    def transpose(self, axes: Sequence[int]) -> Tensor:
        return self if list(axes) == sorted(axes) else self.op("Transpose", perm=list(axes))

    def along(self, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
        """`count` elements of an axis."""
        # Backwards, an end of -1 would mean the last element, and not the place before the first.
        end = self.builder.sizes([start + step * (count - 1) + (1 if step > 0 else -1)])
        if step < 0:
            end = (end < 0).select(-(2**62), end)
        return self.op("Slice", self.builder.sizes([start]), end, *map(self.builder.sizes, ([axis], [step])))

    def any(self) -> Tensor:
        """Whether any element is true, as a scalar."""
        return self.converted(int32).op("ReduceMax", keepdims=0) > 0  # the maximum of nothing is negative
