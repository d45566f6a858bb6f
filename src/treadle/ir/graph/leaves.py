"""The nodes that have no operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.dtypes import DType, Number, is_complex, is_integer, ready_to_round
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.scope import current, here, user_source
from treadle.ir.shapes.sizes import Shape

if TYPE_CHECKING:
    from treadle.ir.loops.language import Affine, Expression, NestBuilder


class Leaf(Primitive):
    """A value that comes from outside the graph."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, shape: Shape, dtype: DType) -> Node:
        scope = current.get()
        return Node(self, (), (), shape, dtype, scope, scope.source or user_source(), 0)


#: An argument of a graph.
placeholder = Leaf("input")
#: A graph's stand-in for an array or a ref that the traced function captured.
parameter = Leaf("parameter")
#: An array that was created from data, not computed.
given = Leaf("array")


class Literal:
    """A scalar that compares by its bits, so that 0.0 is not -0.0 and NaN is NaN."""

    __slots__ = ("array", "key")

    def __init__(self, array: NDArray) -> None:
        self.array = array
        self.key = (array.dtype, array.tobytes())

    @classmethod
    def of(cls, value: Number, dtype: DType) -> Literal:
        if isinstance(value, complex) and not is_complex(dtype) and dtype.kind != "b":
            raise DTypeError(f"The complex number {value} does not fit in {dtype}.{here()}")
        try:
            if is_integer(dtype):
                return cls(np.array(value, dtype))
            wide = np.array(value if isinstance(value, complex) else float(value))
            with np.errstate(over="ignore"):
                return cls(ready_to_round(wide, dtype).astype(dtype))
        except OverflowError:
            raise OverflowError(f"The Python number {value} does not fit in {dtype}.{here()}") from None

    @property
    def value(self) -> Any:
        return self.array.item()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.value)


class Constant(Primitive):
    name = "constant"
    attr_names = ("value",)
    is_fusible = True

    def __call__(self, value: Number, dtype: DType) -> Node:
        return self.bind((), Literal.of(value, dtype))

    def infer(self, inputs: Sequence[Node], literal: Literal) -> tuple[Shape, DType]:
        return (), literal.array.dtype

    def reference(self, node: Node) -> NDArray:
        literal: Literal = node.attrs[0]
        return literal.array

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.literal(node.attrs[0])


constant = Constant()
