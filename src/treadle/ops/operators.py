"""Python's operators on arrays and refs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import WIDE, as_node, number_kind, promote, weak_kind
from treadle.ir.dtypes import KIND_RANK, bool_, float64, int64
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Symbolic
from treadle.ops.compositions import magnitude
from treadle.ops.elementwise import raised
from treadle.ops.recipes import by_recipe
from treadle.ops.shortcuts import binary_shortcut, unary_shortcut
from treadle.primitives.arithmetic import abs_, mul
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import Elementwise, add, cast
from treadle.primitives.logic import and_, ge, lt, not_, or_, shift_left, xor
from treadle.primitives.transcendental import power

Operator = Callable[[Any, Any], Any]


def is_array_like(value: object) -> bool:
    return isinstance(value, Operand | int | float | complex | Symbolic | list | tuple | range) or hasattr(
        value, "__array__"
    )


def _general(op: Elementwise, least_kind: str, x: Any, y: Any) -> Array:
    kinds = weak_kind(x), weak_kind(y)
    if not (kinds[0] and kinds[1]):
        operands = promote(op.name, (x, y), least_kind, compares=op.result is bool_)
        return wrap(raised(operands[0], operands[1], y) if op is power else op.bind(operands))
    # As between Python numbers, the result is still one.
    if op is power and number_kind(y) and y.real < 0:
        least_kind = "f"
    least = "i" if least_kind == "b" and op not in (and_, or_, xor) else least_kind
    wide = WIDE[max(kinds[0], kinds[1], least, key=KIND_RANK.__getitem__)]
    first, second = as_node(x, wide), as_node(y, wide)
    if wide is int64 and op in (mul, power, shift_left):
        second = _without_overflow(op, first, second)
    return wrap(raised(first, second, None) if op is power else op(first, second), weak=True)


def _without_overflow(op: Elementwise, first: Node, second: Node) -> Node:
    """The second operand, checked to give what Python's unbounded integers would."""
    x, y = cast.to(first, float64), cast.to(second, float64)
    size = abs_(mul(x, power(2, y)) if op is shift_left else op(x, y))
    fits = lt(size, 2.0**63) if op is mul else and_(lt(size, 2.0**63), ge(second, 0))
    message = f"{op.name} of two traced Python ints has no 64-bit integer result. Make one of them a float."
    return add(second, in_range(cast.to(not_(fits), int64), 0, 0, "overflow", message))


def binary_operator(op: Elementwise, least_kind: str = "b", *, reflected: bool = False) -> Operator:
    def general(self: Operand, other: Any) -> Any:
        return _general(op, least_kind, other, self) if reflected else _general(op, least_kind, self, other)

    def method(self: Operand, other: Any) -> Any:
        return recorded(self, other) if is_array_like(other) else NotImplemented

    recorded = by_recipe(general)

    return method if op is power else binary_shortcut(op, method, reflected=reflected)


def unary_operator(op: Elementwise) -> Callable[[Operand], Array]:
    def method(self: Operand) -> Array:
        x = as_node(self, self._node.dtype)
        return wrap(magnitude(x) if op is abs_ else op(x), self._weak)

    return unary_shortcut(op, method)
