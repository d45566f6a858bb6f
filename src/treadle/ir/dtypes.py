"""Element types and their promotion.

A dtype is NumPy's own object, and `canonical` makes equal dtypes identical, so `is` compares them.
"""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.ir.errors import DTypeError
from treadle.ir.scope import current

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}
UNSIGNED = {1: uint8, 2: uint16, 4: uint32, 8: uint64}

#: "b" for bool, "i" for signed, "u" for unsigned, "f" for floating, bfloat16 included, and "c" for complex.
KIND: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys(SIGNED.values(), "i"),
    **dict.fromkeys(UNSIGNED.values(), "u"),
    **dict.fromkeys((float16, bfloat16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
}
#: A value may be cast implicitly to a kind of the same or a higher rank.
KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class _Defaults(dict[str, DType]):
    """The entries for "f" and "c" are not stored, since they depend on where they are asked for."""

    #: What `set_default_dtype` chose.
    outside_blocks = float32

    def __missing__(self, kind: str) -> DType:
        if kind not in ("f", "c"):
            raise KeyError(kind)
        return default_float() if kind == "f" else complex_dtype(default_float())


#: What a Python scalar of each kind becomes when no array decides.
DEFAULT = _Defaults(b=bool_, i=int32, u=uint32)

_CANONICAL: dict[Any, DType] = {dtype: dtype for dtype in KIND} | {bool: bool_, int: int32}
#: Unpickling bfloat16 writes the pickle's flags into the one shared object. Those differ before ml_dtypes 0.5.3, and
#: are part of its hash, so no table of dtypes finds it until this is put back.
_BFLOAT16_STATE = bfloat16.__reduce__()[2]


def default_float() -> DType:
    """The default dtype here and now.

    In a rewrite it is always float32. A derivative or a decomposition may be recorded long after its node, and is
    cached, so it must depend on nothing but that node.
    """
    scope = current.get()
    if scope.default_dtype:
        return scope.default_dtype.dtype
    return float32 if scope.source or scope.is_closed else DEFAULT.outside_blocks


def canonical(dtype: Any) -> DType:
    """Treadle's dtype for anything that NumPy takes as one. Python's types mean the defaults."""
    try:
        return _CANONICAL[dtype]
    except (KeyError, TypeError):
        pass
    if dtype is float or dtype is complex:
        return DEFAULT["f" if dtype is float else "c"]
    if dtype is bfloat16:
        bfloat16.__setstate__(_BFLOAT16_STATE)
        return bfloat16
    try:
        return _CANONICAL[np.dtype(object if dtype is None else dtype).newbyteorder("=")]
    except (KeyError, TypeError):
        supported = ", ".join(map(str, KIND))
        raise DTypeError(f"{dtype!r} is not a supported dtype. Use one of {supported}.") from None


def is_float(dtype: DType) -> bool:
    return KIND.get(dtype) == "f"


def is_complex(dtype: DType) -> bool:
    return KIND.get(dtype) == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether the dtype is floating or complex, and so can have a derivative."""
    return KIND.get(dtype) in ("f", "c")


def real_dtype(dtype: DType) -> DType:
    """The dtype of the real part."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The result of promoting this dtype with a complex Python number."""
    part = real_dtype(dtype) if is_inexact(dtype) else default_float()
    return complex128 if part is float64 else complex64


def widest(dtype: DType) -> DType:
    """float64 for a float dtype, complex128 for a complex one, and otherwise the dtype itself."""
    return float64 if is_float(dtype) else complex128 if is_complex(dtype) else dtype


def is_integer(dtype: DType) -> bool:
    return KIND[dtype] in "iu"


def is_narrow(dtype: DType) -> bool:
    """Whether the dtype is a float that is stored in 16 bits and computed in 32."""
    return dtype is float16 or dtype is bfloat16


def accumulator(dtype: DType) -> DType:
    return float32 if is_narrow(dtype) else dtype


@cache
def promote(first: DType, second: DType) -> DType | None:
    """The dtype that two arrays are promoted to, or None if no dtype holds both."""
    if first is second:
        return first
    low, high = sorted((first, second), key=lambda dtype: (KIND_RANK[KIND[dtype]], dtype.itemsize))
    if low is float64 and is_complex(high):
        return complex128
    if KIND_RANK[KIND[low]] < KIND_RANK[KIND[high]]:
        return high
    if is_narrow(high):
        return float32
    if KIND[low] == KIND[high]:
        return high
    signed, unsigned = (low, high) if KIND[low] == "i" else (high, low)
    return SIGNED.get(max(signed.itemsize, 2 * unsigned.itemsize))


def promote_weak(dtype: DType, kind: str) -> DType:
    """The result of promoting an array's dtype with a Python scalar of `kind`."""
    if kind == "c":
        return complex_dtype(dtype)
    return DEFAULT[kind] if KIND_RANK[kind] > KIND_RANK[KIND[dtype]] else dtype


def bounds(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value."""
    if is_integer(dtype):
        info = np.iinfo(dtype)
        return info.min, info.max
    return (False, True) if dtype is bool_ else (-np.inf, np.inf)


def ready_to_round(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The array, prepared so that NumPy's conversion to `dtype` rounds it correctly.

    ml_dtypes before 0.7 takes float64 to bfloat16 through the nearest float32, which may be a tie that the
    value was not. Of the float32s on either side, the odd one never is. Integers go by way of float64.
    """
    if dtype is not bfloat16 or not (array.dtype.type is np.float64 or array.dtype.kind in "iu"):
        return array
    with np.errstate(all="ignore"):
        array = array.astype(float64, copy=False)
        single = array.astype(float32)
        toward_zero = single.view(uint32) - (abs(single) > abs(array))
        return np.asarray(toward_zero | (single != array)).view(float32)


def little_endian(dtype: DType) -> DType:
    return dtype if dtype == bfloat16 else dtype.newbyteorder("<")
