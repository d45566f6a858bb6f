"""Python's operators on arrays and refs."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from typing import Any

from treadle.core.array import Array, Operand, new_object, wrap
from treadle.core.convert import WIDE, as_node, promote, scalar_node, scalars, weak_kind
from treadle.core.evaluation import backlog, relieve
from treadle.ir.dtypes import KIND_RANK, bool_, float32, float64
from treadle.ir.node import Node
from treadle.ir.scope import PACKAGE, current, user_source
from treadle.ops.elementwise import raised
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
    """The method for one operator.

    A lazy op has a budget of a few microseconds, so the commonest case is written out here: floats
    outside any trace, with another array of the same type or a Python number. It records exactly what
    the general path would.
    """
    takes_floats = "f" in op.kinds and op is not power
    is_comparison = op.result is bool_

    def general(self: Operand, other: Any) -> Any:
        if not is_array_like(other):
            return NotImplemented
        return _general(op, least_kind, other, self) if reflected else _general(op, least_kind, self, other)

    def method(self: Operand, other: Any) -> Any:
        x = self._node
        dtype = x.dtype
        if (dtype is not float32 and (dtype is not float64 or self._weak)) or x.scope.trace is not None:
            return general(self, other)
        kind = type(other)
        if kind is Array:
            y = other._node
            if y.dtype is not dtype or (y.shape != x.shape and y.shape) or y.scope.trace is not None:
                return general(self, other)
            depth = (x.depth if x.depth > y.depth else y.depth) + 1
        elif kind is float or kind is int:
            y = scalars.get((other, dtype)) or scalar_node(other, dtype)
            depth = x.depth + 1
        else:
            return general(self, other)
        scope, frame = current.get(), _getframe(1)
        code = frame.f_code
        origin = user_source() if code.co_filename.startswith(PACKAGE) else (code, frame.f_lasti)
        array = new_object(Array)
        array._node = Node(
            op,
            (y, x) if reflected else (x, y),
            (),
            x.shape,
            bool_ if is_comparison else dtype,
            scope,
            origin,
            depth,
        )
        array._weak = False
        array._owner = scope.trace
        if depth > backlog.depth:
            relieve(array._node)
        return array

    return method if takes_floats else general


def unary_operator(op: Elementwise) -> Callable[[Operand], Array]:
    def method(self: Operand) -> Array:
        return wrap(op.bind((as_node(self, self._node.dtype),)), self._weak)

    return method
