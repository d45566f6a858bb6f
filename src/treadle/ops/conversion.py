"""Arrays from what users and other libraries hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node
from treadle.core.residence import moved
from treadle.core.streams import cpu
from treadle.ir.dtypes import DType, int64, uint64
from treadle.ir.errors import DTypeError
from treadle.ir.graph.leaves import constant
from treadle.ir.scope import current, here, is_being_staged
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, DTypeLike, Place, as_dtype, placed
from treadle.ops.dlpack import copy_reason, to_host
from treadle.ops.sharing import borrowed, detached, obstacle
from treadle.primitives.views import identity
from treadle.runtime.stream import Device

__all__ = ["array", "asarray", "astype", "copy", "from_dlpack"]

_USUAL = (Operand, np.ndarray, np.generic, int, float, complex, list, tuple, range)


def _opened(value: Any, copy: bool | None) -> Any:
    """A NumPy view of what offers its memory by DLPack or the buffer protocol. Anything else is left as it is."""
    if isinstance(value, _USUAL):
        return value
    if hasattr(value, "__dlpack__"):
        if copy is False and (reason := copy_reason(value)):
            raise ValueError(_needs_copy("asarray", reason))
        return to_host(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return value


def _without_copy(value: Any, dtype: DType | None, device: Device | None) -> Array:
    if not isinstance(value, Operand | np.ndarray) or isinstance(value, np.ma.MaskedArray):
        reason: str | None = f"{type(value).__name__} has no memory to share"
    elif dtype is not None and dtype != value.dtype:
        reason = f"it must be converted from {value.dtype} to {dtype}"
    elif device not in (None, value.device if isinstance(value, Operand) else cpu) and not is_being_staged():
        reason = f"it must be moved to {device}"
    elif isinstance(value, Operand):
        return value if isinstance(value, Array) and not value._weak else wrap(as_node(value))
    elif not (reason := obstacle(value)):
        return wrap(borrowed(value))
    raise ValueError(_needs_copy("asarray", reason))


def _needs_copy(name: str, reason: str | None) -> str:
    return f"{name} cannot avoid a copy, because {reason}. Leave out copy=False.{here()}"


@explained
def asarray(
    value: ArrayLike,
    /,
    dtype: DTypeLike = None,
    *,
    device: Place = None,
    copy: bool | None = None,
    stream: Place = None,
) -> Array:
    """An array of this value. Another library's data keeps its dtype, and is copied unless `copy=False`.

    `copy=False` gives an `Array` itself, shares the memory of anything else, or raises `ValueError`.
    `copy=True` gives an array that no write to shared memory can change. A lone Python int that is too
    large for int32 takes 64 bits.
    """
    value, dtype = _opened(value, copy), None if dtype is None else as_dtype(dtype)
    if dtype is None and type(value) is int and not -(2**31) <= value < 2**31:
        dtype = int64 if value < 2**63 else uint64
    with placed(device, stream):
        target = None if device is None and stream is None else current.get().stream
        if copy is False:
            return _without_copy(value, dtype, target and target.device)
        node = detached(as_node(value, dtype)) if copy else as_node(value, dtype)
        # A function that captures an array takes it as a parameter, but would fold a bare constant in.
        node = identity(node) if node.op is constant else node
        return wrap(node if target is None else moved(node, target))


@explained
def array(
    value: ArrayLike,
    /,
    dtype: DTypeLike = None,
    *,
    device: Place = None,
    copy: bool | None = True,
    stream: Place = None,
) -> Array:
    """`asarray`, with `copy=True`."""
    return asarray(value, dtype, device=device, copy=copy, stream=stream)


def copy(x: ArrayLike, /) -> Array:
    """A separate array of the same value. It costs nothing unless `x` depends on shared memory."""
    return asarray(x, copy=True)


def astype(
    x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Place = None, stream: Place = None
) -> Array:
    """Convert. On the way to an integer, floats are truncated and saturate, and NaN becomes 0.

    With `copy=False`, an array that has this dtype already is itself the result.
    """
    dtype = as_dtype(dtype)
    keeps_dtype = isinstance(x, Operand) and x.dtype is dtype
    return asarray(x, dtype, device=device, copy=copy if keeps_dtype else None, stream=stream)


def from_dlpack(x: Any, /, *, device: Place = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of another library's, or a copy if that is not contiguous or not on the CPU.

    Treadle never writes to that memory. What the other library writes shows in the array, and may show in
    results that were recorded from it and have not been evaluated.
    """
    if isinstance(x, Operand):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"from_dlpack needs an object with __dlpack__, but got {type(x).__name__}.{here()}")
    if copy is False and (reason := copy_reason(x)):
        raise BufferError(_needs_copy("from_dlpack", reason))
    view = to_host(x)
    reason = "it has a mask" if isinstance(view, np.ma.MaskedArray) else obstacle(view)
    if reason and copy is False:
        raise BufferError(_needs_copy("from_dlpack", reason))
    return asarray(view, device=device, copy=bool(copy or reason))
