"""Choosing the default dtype, for the process or for a block."""

from __future__ import annotations

from contextlib import ContextDecorator
from dataclasses import replace

from treadle.ir.dtypes import DEFAULT, DType, default_float, float32, float64
from treadle.ir.errors import DTypeError, TraceError
from treadle.ir.scope import DTypeBlock, current, here
from treadle.ops.arguments import DTypeLike, as_dtype


def get_default_dtype() -> DType:
    """The dtype of new floats: float32, unless `set_default_dtype` or a `default_dtype` block says float64."""
    return default_float()


def set_default_dtype(dtype: DTypeLike) -> None:
    """Make float32 or float64 the default in every thread, except inside `default_dtype` blocks.

    It is the dtype of new arrays, draws and layers, of Python floats, and of integers that become floats. Complex
    numbers get the same precision. Arrays that exist keep their dtypes.
    """
    dtype = _checked("set_default_dtype", dtype)
    if trace := current.get().trace:
        raise TraceError(
            f"set_default_dtype cannot be called inside {trace.transform}, which keeps the default that it began "
            f"with. Call it first, or use `with td.default_dtype(td.{dtype}):`.{here()}"
        )
    DEFAULT.outside_blocks = dtype


def default_dtype(dtype: DTypeLike) -> _DefaultDType:
    """As `set_default_dtype`, but for a block, and in this thread alone. Use it as a context or a decorator."""
    return _DefaultDType(_checked("default_dtype", dtype))


def _checked(name: str, dtype: DTypeLike) -> DType:
    if dtype is float:  # it would stand for the present default, and so change nothing
        raise DTypeError(f"{name} needs td.float32 or td.float64, but got Python's float.{here()}")
    chosen = None if dtype is None else as_dtype(dtype)
    if chosen is None or chosen not in (float32, float64):
        raise DTypeError(f"{name} needs td.float32 or td.float64, but got {chosen}.{here()}")
    return chosen


class _DefaultDType(ContextDecorator):
    """It has no state of its own, so that threads and nested blocks may share it."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __enter__(self) -> None:
        outer = current.get()
        current.set(replace(outer, default_dtype=DTypeBlock(self._dtype, outer)))

    def __exit__(self, *_: object) -> None:
        if block := current.get().default_dtype:
            current.set(block.outer)
