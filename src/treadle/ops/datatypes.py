"""Questions about dtypes, and about what the namespace supports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from treadle.core.array import Operand
from treadle.core.convert import common_dtype, weak_kind
from treadle.core.streams import cpu, default_device, gpu, is_available
from treadle.ir import dtypes
from treadle.ir.dtypes import KIND, DType
from treadle.ir.errors import DTypeError
from treadle.ir.scope import here
from treadle.ops.arguments import DTypeLike, Place, as_dtype, placed
from treadle.runtime.stream import Device

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

#: The version of the array API standard that the top level follows, and the earlier ones that this includes.
API_VERSION = "2024.12"
API_VERSIONS = ("2021.12", "2022.12", "2023.12", API_VERSION)

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(x: Any) -> DType:
    """The dtype of an array, or the one that is named."""
    return x.dtype if isinstance(x, Operand) else as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these arrays, dtypes and numbers are promoted to."""
    if not arrays_and_dtypes:
        raise DTypeError(f"result_type needs at least one array, dtype or number.{here()}")
    strong = [_dtype_of(x) for x in arrays_and_dtypes if not weak_kind(x)]
    return common_dtype("result_type", strong, list(filter(None, map(weak_kind, arrays_and_dtypes))))


def can_cast(from_: Any, to: DTypeLike, /) -> bool:
    """Whether a dtype, or an array's, promotes to another, by a cast that NumPy calls safe."""
    source, target = _dtype_of(from_), as_dtype(to)
    return dtypes.promote(source, target) is target and bool(np.can_cast(source, target))


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether a dtype is `kind`: a dtype, a name such as "integral" or "real floating", or any of a tuple."""
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise DTypeError(f"isdtype needs a dtype or one of {', '.join(map(repr, _KINDS))}, but got {kind!r}.{here()}")
    return KIND[as_dtype(dtype)] in _KINDS[kind]


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype or array, as Python numbers. For a complex one, those of its parts."""
    dtype = _dtype_of(type)
    if KIND[dtype] not in "fc":
        raise DTypeError(f"finfo needs a floating dtype, but got {dtype}. For integers, use iinfo.{here()}")
    info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, most, least, smallest_normal = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, most, least, smallest_normal, as_dtype(info.dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype or array, as Python numbers."""
    dtype = _dtype_of(type)
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"iinfo needs an integer dtype, but got {dtype}. For floats, use finfo.{here()}")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


class NamespaceInfo:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        """The standard's optional capabilities. Shapes may depend on values only outside `jit` and `vmap`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> list[Device]:
        return list(filter(is_available, (cpu, gpu)))

    def default_dtypes(self, *, device: Place = None) -> dict[str, DType]:
        with placed(device):
            return {
                "real floating": dtypes.DEFAULT["f"],
                "complex floating": dtypes.DEFAULT["c"],
                "integral": dtypes.int32,
                "indexing": dtypes.int64,
            }

    def dtypes(self, *, device: Place = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes, by name. They do not include float16 and bfloat16."""
        with placed(device):
            standard = [dtype for dtype in KIND if not dtypes.is_narrow(dtype)]
            return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
