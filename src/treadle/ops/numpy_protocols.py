"""What NumPy's functions do with arrays: read them, but never drop a derivative in silence."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import tree
from treadle.core.array import Operand
from treadle.core.escapes import escape_message, needs_derivatives
from treadle.core.warning import warn
from treadle.core.watch import is_differentiated
from treadle.ir.dtypes import bfloat16
from treadle.ir.errors import TraceError
from treadle.ir.scope import here, is_being_staged
from treadle.ops import elementwise, products

#: What NumPy's operators call when an array of ours is on their right.
_OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(elementwise, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "divmod"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        *("bitwise_and", "bitwise_or", "bitwise_xor"),
    )
} | {
    "power": elementwise.pow,
    "left_shift": elementwise.bitwise_left_shift,
    "right_shift": elementwise.bitwise_right_shift,
    "matmul": products.matmul,
}


def array_ufunc(self: Operand, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "__call__" and not options and ufunc.__name__ in _OPERATORS:
        return _OPERATORS[ufunc.__name__](*inputs)

    def apply() -> Any:
        args, kwargs = tree.map(lambda x: np.asarray(x) if isinstance(x, Operand) else x, (inputs, options))
        return getattr(ufunc, method)(*args, **kwargs)

    return _by_numpy(ufunc.__name__, apply, (inputs, options))


def array_function(self: Operand, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    implementation = getattr(function, "_implementation", None)
    if implementation is None:
        return NotImplemented
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return _by_numpy(name, lambda: implementation(*args, **kwargs), (args, kwargs))


def _by_numpy(name: str, apply: Callable[[], Any], arguments: Any) -> Any:
    try:
        results = apply()
    except TraceError:
        if not is_being_staged():
            raise
        raise TraceError(f"np.{name} needs values, which a traced array lacks. {_instead(name)}.{here()}") from None
    leaves = tree.leaves(arguments)
    writes_floats = results is None and _has_floats(leaves[:1])  # as `np.copyto` and `np.add.at` do
    if not (writes_floats or _has_floats(tree.leaves(results))):
        return results
    if needs_derivatives() and is_differentiated([x._node for x in leaves if isinstance(x, Operand)]):
        if writes_floats:
            warn(escape_message(f"np.{name}"))
            return None
        raise TraceError(
            f"np.{name} would treat a value that is being differentiated as a constant. {_instead(name)}, "
            f"or call np.asarray on the value first if that is what you mean.{here()}"
        )
    return results


def _has_floats(leaves: list[Any]) -> bool:
    return any(isinstance(x, np.ndarray | np.generic) and (x.dtype.kind in "fc" or x.dtype == bfloat16) for x in leaves)


def _instead(name: str) -> str:
    namespace, _, function = f"treadle.{name}".rpartition(".")
    has_namesake = function in getattr(sys.modules.get(namespace), "__all__", ())
    return f"Use td.{name}" if has_namesake else "Use Treadle's own functions"
