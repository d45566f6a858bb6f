"""Python's operators on arrays and refs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import WIDE, as_node, promote, weak_kind
from treadle.ir.dtypes import KIND_RANK
from treadle.ops.elementwise import raised
from treadle.ops.shortcuts import binary_shortcut, unary_shortcut
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.transcendental import power

Operator = Callable[[Any, Any], Any]


def is_array_like(value: object) -> bool:
    return isinstance(value, Operand | int | float | list | tuple | range) or hasattr(value, "__array__")


def _general(op: Elementwise, least_kind: str, x: Any, y: Any) -> Array:
    kinds = weak_kind(x), weak_kind(y)
    weak = False
    if kinds[0] and kinds[1]:  # as between Python numbers, the result is still one
        weak = True
        least = "i" if least_kind == "b" and op.kinds != "biu" else least_kind
        wide = WIDE[max(kinds[0], kinds[1], least, key=KIND_RANK.__getitem__)]
        operands = [as_node(x, wide), as_node(y, wide)]
    else:
        operands = promote(op.name, (x, y), least_kind)
    return wrap(raised(operands[0], operands[1], y) if op is power else op.bind(operands), weak)


def binary_operator(op: Elementwise, least_kind: str = "b", *, reflected: bool = False) -> Operator:
    def method(self: Operand, other: Any) -> Any:
        if not is_array_like(other):
            return NotImplemented
        return _general(op, least_kind, other, self) if reflected else _general(op, least_kind, self, other)

    return method if op is power else binary_shortcut(op, method, reflected=reflected)


def unary_operator(op: Elementwise) -> Callable[[Operand], Array]:
    def method(self: Operand) -> Array:
        return wrap(op.bind((as_node(self, self._node.dtype),)), self._weak)

    return unary_shortcut(op, method)
