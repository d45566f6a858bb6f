"""DLPack. NumPy makes and opens the capsules, and bfloat16, which it lacks, goes through it as uint16."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.core.array import Array, Operand
from treadle.core.streams import cpu
from treadle.ir.dtypes import bfloat16, uint16
from treadle.ir.node import NDArray
from treadle.ir.scope import current, here
from treadle.ops.sharing import lent

#: DLPack's device type and number.
HOST = (1, 0)
_PINNED_HOST = 3
_UNSIGNED, _BRAIN_FLOAT = 1, 4
#: Where the `DLTensor` is in each kind of capsule, and where its type code is in that.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_CODE_OFFSET = 20
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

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
    """Evaluate, and give the memory to another library. What is not an array on the CPU gives a copy."""
    if stream is not None:
        raise ValueError(f"DLPack has no streams on the CPU, but got stream={stream!r}.{here()}")
    if dl_device is not None and tuple(dl_device) != HOST:
        raise BufferError(f"An array can be exported only to the CPU, {HOST}, but got dl_device={dl_device}.{here()}")
    if not copy and isinstance(self, Array) and not self._weak and current.get().trace is None and self.device == cpu:
        view = lent(self)
    elif copy is False:
        raise BufferError(f"With copy=False, only an array on the CPU can be exported, outside any transform.{here()}")
    else:
        view = self.numpy()
    options: dict[str, Any] = {"max_version": max_version} if _NUMPY_HAS_VERSIONS else {}
    if view.dtype != bfloat16:
        return view.__dlpack__(**options)
    capsule = view.view(uint16).__dlpack__(**options)
    _relabel(capsule, _UNSIGNED, _BRAIN_FLOAT)
    return capsule


@dataclass
class _Relay:
    """A producer as NumPy should see it."""

    producer: Any
    is_bfloat16: bool = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BRAIN_FLOAT, _UNSIGNED)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def view_of(producer: Any) -> NDArray:
    """The memory of another library's array."""
    if isinstance(producer, np.ndarray):
        return producer
    device = producer.__dlpack_device__()
    if device[0] not in (HOST[0], _PINNED_HOST):
        raise BufferError(f"Only CPU memory can be imported, but this is on {device}. Move it to the CPU.{here()}")
    relay: Any = _Relay(producer)
    view = np.from_dlpack(relay)
    return view.view(bfloat16) if relay.is_bfloat16 else view
