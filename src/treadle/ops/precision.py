"""The dtype in which a product takes its operands."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from treadle.core.array import wrap
from treadle.core.convert import as_node, promote, weak_kind
from treadle.ir.dtypes import DType, accumulator, float32
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import Autocast, Scope, current, entered, here
from treadle.ir.trace import Setting
from treadle.ops.arguments import ArrayLike, DTypeLike, as_dtype
from treadle.ops.datatypes import can_cast


class _AutocastDType(Setting[DType | None]):
    """The dtype of the innermost `autocast` block, if any. It guards the traces that began inside that block."""

    def read(self) -> DType | None:
        scope = current.get()
        block, trace = scope.autocast, scope.trace
        dtype = block.dtype if block else None
        while trace is not None and trace.autocast is block:
            trace.guards[self], trace = dtype, trace.parent
        return dtype


autocast_dtype = _AutocastDType(None).read


def autocast_scope(dtype: DType | None) -> Scope:
    """The current scope, inside one more `autocast` block."""
    outer = current.get()
    return replace(outer, autocast=Autocast(dtype, outer))


def full_precision() -> AbstractContextManager[None]:
    """A context for the library's own products, which `autocast` must leave alone."""
    return entered(autocast_scope(None))


def narrowed(name: str, *values: ArrayLike) -> Sequence[ArrayLike]:
    """The values in the dtype of `autocast`, if it is on and they promote to float32 or less. A None stays None."""
    dtype = autocast_dtype()
    if dtype is None:
        return values
    arrays = list(map(_converted, values))
    if accumulator(promote(name, [x for x in arrays if x is not None])[0].dtype) is not float32:
        return arrays
    return [None if x is None else wrap(as_node(x, dtype)) for x in arrays]


def factors(name: str, values: Sequence[ArrayLike], dtype: DTypeLike = None) -> list[Node]:
    """The operands of a product in one dtype: `dtype` if it is given, and otherwise what `autocast` leaves."""
    if dtype is None:
        return promote(name, narrowed(name, *values))
    arrays, dtype = list(map(_converted, values)), as_dtype(dtype)
    if not can_cast(common := promote(name, arrays)[0].dtype, dtype):
        raise DTypeError(
            f"{name} needs a dtype that holds every {common}, but got {dtype}. "
            f"To round the operands or the result, use astype.{here()}"
        )
    return [as_node(x, dtype) for x in arrays]


def _converted(value: ArrayLike) -> ArrayLike:
    """An array, so that NumPy's data is copied only once. Python's numbers and lists wait for their dtype."""
    return value if value is None or weak_kind(value) or isinstance(value, list | tuple) else wrap(as_node(value))
