"""What all elementwise primitives share, and those that convert or choose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import KIND, DType, Number
from treadle.ir.errors import DTypeError
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import Affine, Expression, NestBuilder
from treadle.ir.loops.scalar import Scalar
from treadle.ir.shapes.sizes import Shape, Size, Symbolic, plain
from treadle.primitives.views import align_batch, broadcast, common_shape, read_broadcast, size_value

#: `(t, out, *operands) -> t * d(out)/d(operand)`. Scaling by a partial derivative is its own
#: transpose, so one function serves tangents and cotangents. None marks a derivative of zero.
Partial = Callable[..., Node] | None

_KIND_NAMES = {"b": "boolean", "i": "integer", "f": "floating-point", "c": "complex"}


def wrong_kind(name: str, kinds: str, found: str, dtype: DType) -> str:
    """Why a function of these kinds refuses operands of this dtype, which are described as `found`."""
    if dtypes.is_complex(dtype) and "c" not in kinds and "f" in kinds:
        return f"{name} needs real numbers, but got {found}. Use td.real, td.imag or abs."
    wanted = " or ".join(word for kind, word in _KIND_NAMES.items() if kind in kinds)
    return f"{name} needs {wanted} operands, but got {found}. Convert with astype."


class Elementwise(Primitive):
    """A function of operands of one dtype, which broadcast against each other."""

    is_fusible = True

    def __init__(
        self,
        name: str,
        numpy: Callable[..., Any],
        scalar: Callable[..., Scalar],
        *partials: Partial,
        kinds: str = "biuf",
        result: DType | None = None,
        cost: int = 1,
        neutral: Number | None = None,
    ) -> None:
        self.name = name
        self.numpy = numpy
        self.scalar = scalar
        self.partials = partials  # one for each operand
        self.kinds = kinds
        self.result = result
        self.cost = cost
        self.neutral = neutral  # a second operand that leaves every first operand exactly as it is

    def __call__(self, *operands: Node | Number | Symbolic) -> Node:
        """Apply to nodes, and to Python numbers and sizes, which take the dtype of the last node."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
        return self.bind([x if isinstance(x, Node) else as_scalar(x, dtype) for x in operands])

    def infer(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        if len(inputs) != len(self.partials):
            raise DTypeError(f"{self.name} takes {len(self.partials)} operands, but got {len(inputs)}.")
        return common_shape(self.name, inputs), self.result_dtype([x.dtype for x in inputs], *attrs)

    def result_dtype(self, operands: Sequence[DType], /, *attrs: Any, **_: Any) -> DType:
        first = operands[0]
        if KIND[first] not in self.kinds or operands.count(first) != len(operands):
            raise DTypeError(wrong_kind(self.name, self.kinds, " and ".join(map(str, operands)), first))
        return first if self.result is None else self.result

    def reference(self, node: Node, /, *arrays: Any, **_: Any) -> Any:
        widened = [array.astype(dtypes.accumulator(array.dtype), copy=False) for array in arrays]
        return np.asarray(self.numpy(*widened, *node.attrs)).astype(node.dtype, copy=False)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        terms = [
            partial(tangent, out, *inputs) for partial, tangent in zip(self.partials, tangents) if partial and tangent
        ]
        return broadcast(reduce(add, terms), out.shape) if terms else None

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        partial = self.partials[position]
        if partial is None:
            return None
        return broadcast.vjp(out, [inputs[position]], partial(cotangent, out, *inputs), 0)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        rank = len(node.shape)
        return self.bind([align_batch(x, rank) if m else x for x, m in zip(inputs, mapped)], *node.attrs)

    def simplify(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> Node | None:
        last = inputs[-1]
        is_neutral = last.op is constant and last.attrs[0].value == self.neutral
        return inputs[0] if is_neutral else None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.apply(self, node.dtype, [read_broadcast(nest, x, at) for x in node.inputs], *node.attrs)


class Select(Elementwise):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if operands[0] is not dtypes.bool_:
            raise DTypeError(f"select needs a boolean condition, but got {operands[0]}.")
        return super().result_dtype(operands[1:])

    def simplify(self, inputs: Sequence[Node]) -> Node | None:
        condition, x, y = inputs
        chosen = x if x is y else (x if condition.attrs[0].value else y) if condition.op is constant else None
        return chosen and broadcast(chosen, common_shape(self.name, inputs))


class Cast(Elementwise):
    attr_names = ("dtype",)

    def to(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.bind((x,), dtype)

    def infer(self, inputs: Sequence[Node], dtype: DType) -> tuple[Shape, DType]:
        (x,) = inputs
        return x.shape, self.result_dtype([x.dtype], dtype)

    def result_dtype(self, operands: Sequence[DType], dtype: DType) -> DType:
        if dtypes.is_complex(operands[0]) and KIND[dtype] not in "bc":
            raise DTypeError(f"Converting {operands[0]} to {dtype} would drop the imaginary part. Use real or abs.")
        return dtype

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        from treadle.primitives.complex import real_part  # imported late: that module imports this one

        dtype = inputs[0].dtype
        return self.to(cotangent if dtypes.is_complex(dtype) else real_part(cotangent), dtype)


class Bitcast(Cast):
    """The same bits as another dtype of the same width."""

    def result_dtype(self, operands: Sequence[DType], dtype: DType) -> DType:
        pair = (operands[0], dtype)
        if dtype.itemsize != pair[0].itemsize or any(KIND[d] in "bc" or dtypes.is_narrow(d) for d in pair):
            raise DTypeError(f"bitcast cannot read {pair[0]} as {dtype}.")
        return dtype


def as_scalar(value: Number | Symbolic, dtype: DType) -> Node:
    return cast.to(size_value(plain(value)), dtype) if isinstance(value, Symbolic) else constant(value, dtype)


def _numpy_cast(x: NDArray, dtype: DType) -> Any:
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return dtypes.ready_to_round(x, dtype).astype(dtype)
    low, high = dtypes.bounds(dtype)
    x = np.nan_to_num(x.astype(np.float64))
    inside = np.where((x > low) & (x < high), x, 0).astype(dtype)
    return np.where(x <= low, dtype.type(low), np.where(x >= high, dtype.type(high), inside))


def _converted(x: Scalar, dtype: DType) -> Scalar:
    if dtype is dtypes.bfloat16 and dtypes.is_integer(x.dtype) and x.dtype.itemsize >= 4:
        x = x.cast(dtypes.float64)  # by way of float32 it would be rounded twice
    return x.cast(dtype)


def _same(t: Node, *_: Node) -> Node:
    return t


add = Elementwise("add", np.add, lambda x, y: x + y, _same, _same, kinds="biufc")
select: Select = Select(
    "select",
    np.where,
    lambda condition, x, y: condition.select(x, y),
    None,
    lambda t, out, condition, x, y: select(condition, t, 0),
    lambda t, out, condition, x, y: select(condition, 0, t),
    kinds="biufc",
)
cast: Cast = Cast("cast", _numpy_cast, _converted, lambda t, out, x: cast.to(t, out.dtype))
bitcast = Bitcast("bitcast", lambda x, dtype: x.view(dtype), lambda x, dtype: x.bitcast(dtype), None, cost=0)
