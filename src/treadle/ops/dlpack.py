"""DLPack. NumPy makes and opens the capsules, and bfloat16, which it lacks, goes through it as uint16."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.core.array import Array, Operand
from treadle.core.escapes import check_escape
from treadle.core.foreign_arrays import is_lazy_view, resolved
from treadle.core.streams import cpu
from treadle.ir.dtypes import bfloat16, uint16
from treadle.ir.graph.node import NDArray
from treadle.ir.scope import current, here
from treadle.ops.sharing import lent

#: DLPack's device type and number.
HOST = (1, 0)
_PINNED_HOST = 3
_UNSIGNED, _BRAIN_FLOAT = 1, 4
#: Where the `DLTensor` is in each kind of capsule, and where its type code is in that.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_CODE_OFFSET = 20

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Change the type code in a capsule that has not been opened, if it is `old`."""
    name = _name_of(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError(f"An unused DLPack capsule is needed here, but got one named {name!r}.{here()}")
    code = ctypes.c_uint8.from_address(_address_in(capsule, name) + _TENSOR_OFFSETS[name] + _CODE_OFFSET)
    if code.value != old:
        return False
    code.value = new
    return True


def to_capsule(
    self: Operand,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Evaluate, and give the memory to another library. Anything but an array on the CPU is copied."""
    if stream is not None:
        raise ValueError(f"DLPack has no streams on the CPU, but got stream={stream!r}.{here()}")
    if dl_device is not None and tuple(dl_device) != HOST:
        raise BufferError(f"An array can be exported only to the CPU, {HOST}, but got dl_device={dl_device}.{here()}")
    if not copy and isinstance(self, Array) and not self._weak and current.get().trace is None and self.device == cpu:
        view, copy = lent(self), False
    elif copy is False:
        raise BufferError(f"With copy=False, only an array on the CPU can be exported, outside any transform.{here()}")
    else:
        view, copy = np.asarray(self), True  # NumPy makes the copy, and flags the capsule as one
        check_escape(self._node, sys._getframe(1), "array")
    options: dict[str, Any] = {"max_version": max_version, "copy": copy}
    if view.dtype != bfloat16:
        return view.__dlpack__(**options)
    capsule = view.view(uint16).__dlpack__(**options)
    _relabel(capsule, _UNSIGNED, _BRAIN_FLOAT)
    return capsule


@dataclass
class _Relay:
    """A producer as NumPy should see it."""

    producer: Any
    #: What to ask of it, beside NumPy's own options.
    request: dict[str, Any]
    is_bfloat16: bool = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options | self.request)
        self.is_bfloat16 = _relabel(capsule, _BRAIN_FLOAT, _UNSIGNED)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def copy_reason(producer: Any) -> str | None:
    """Why `to_host` can give only a copy of another library's array, if so."""
    if not _is_on_host(producer):
        return f"it is on the DLPack device {_device(producer)}, and not the CPU"
    return "it is a lazy view, whose memory does not hold its value" if is_lazy_view(producer) else None


def to_host(producer: Any) -> NDArray:
    """The value of another library's array: its own memory, unless there is a `copy_reason`."""
    if isinstance(producer, np.ndarray):
        return producer
    if _is_on_host(producer):
        return _imported(resolved(producer))
    try:
        return _imported(resolved(producer), dl_device=HOST, copy=True)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:  # libraries differ in how they decline
        raise BufferError(
            f"This array is on the DLPack device {_device(producer)}, and its library gave no copy on the CPU "
            f"({error}). Move it to the CPU first.{here()}"
        ) from error


def _device(producer: Any) -> tuple[int, ...]:
    return tuple(map(int, producer.__dlpack_device__()))


def _is_on_host(producer: Any) -> bool:
    return _device(producer)[0] in (HOST[0], _PINNED_HOST)


def _imported(producer: Any, **request: Any) -> NDArray:
    relay: Any = _Relay(producer, request)
    view = np.from_dlpack(relay)
    return view.view(bfloat16) if relay.is_bfloat16 else view
