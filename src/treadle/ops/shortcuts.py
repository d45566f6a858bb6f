"""The commonest elementwise calls, recorded without going through promotion and shape inference.

A lazy op has a budget of a few microseconds, so these are written out flat. They take float32 or
float64 arrays outside any trace, and record exactly the node that the `general` path would.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import _getframe
from typing import Any

from treadle.core import backlog
from treadle.core.array import Array, new_object
from treadle.core.convert import scalar_node, scalars
from treadle.ir.dtypes import DType, float32, float64
from treadle.ir.graph.node import Node
from treadle.ir.scope import PACKAGE, current, user_source
from treadle.primitives.elementwise import Elementwise
from treadle.runtime.state import runtime


def _recorded(op: Elementwise, inputs: tuple[Node, ...], like: Node, dtype: DType, depth: int) -> Array:
    scope, frame = current.get(), _getframe(2)
    code = frame.f_code
    origin = user_source(3) if code.co_filename.startswith(PACKAGE) else (code, frame.f_lasti)
    array = new_object(Array)
    array._node = Node(op, inputs, (), like.shape, dtype, scope, origin, depth + 1)
    array._weak = False
    array._owner = scope.trace
    if depth >= runtime.backlog.depth:
        backlog.relieve(array._node, array)
    return array


def unary_shortcut(op: object, general: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(op, Elementwise) or "f" not in op.kinds:
        return general

    def function(x: Any, /, **options: Any) -> Any:
        if type(x) is Array and not options:
            node = x._node
            dtype = node.dtype
            if (dtype is float32 or (dtype is float64 and not x._weak)) and node.scope.trace is None:
                return _recorded(op, (node,), node, dtype, node.depth)
        return general(x, **options)

    return functools.wraps(general)(function)


def binary_shortcut(op: object, general: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    """A fast path for a binary op, on arrays of one shape, or on an array and a scalar or a Python number."""
    if not isinstance(op, Elementwise) or "f" not in op.kinds:
        return general
    result = op.result

    def function(x: Any, y: Any, /, **options: Any) -> Any:
        if type(x) is not Array or options:
            return general(x, y, **options)
        first = like = x._node
        dtype, depth, kind = first.dtype, first.depth, type(y)
        if (dtype is not float32 and (dtype is not float64 or x._weak)) or first.scope.trace is not None:
            return general(x, y)
        if kind is Array:
            second = y._node
            if second.dtype is not dtype or second.scope.trace is not None:
                return general(x, y)
            if not first.shape:
                like = second
            elif second.shape and second.shape != first.shape:
                return general(x, y)
            if second.depth > depth:
                depth = second.depth
        elif kind is float or kind is int:
            second = scalars.get((y, dtype)) or scalar_node(y, dtype)
        else:
            return general(x, y)
        inputs = (second, first) if reflected else (first, second)
        return _recorded(op, inputs, like, dtype if result is None else result, depth)

    return functools.wraps(general)(function)
