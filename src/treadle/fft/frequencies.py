"""Which frequency each element of a spectrum has, and putting them in order."""

from __future__ import annotations

from treadle import ops
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, Axes, DTypeLike, Place, as_axes, as_dtype, as_size, sizes_of


def _frequencies(name: str, n: int, d: ArrayLike, dtype: DTypeLike, device: Place, *, is_real: bool) -> Array:
    n, dtype = as_size(name, n), dtypes.DEFAULT["f"] if dtype is None else as_dtype(dtype)
    if n < 1:
        raise ShapeError(f"{name} needs a length of at least 1, but got {n}.{here()}")
    if not dtypes.is_float(dtype):
        raise DTypeError(f"{name} needs a real floating-point dtype, but got {dtype}.{here()}")
    cycles = ops.arange(n // 2 + 1 if is_real else n, dtype=dtypes.float64, device=device)
    if not is_real:
        cycles = ops.where(2 * cycles < n, cycles, cycles - n)
    return (cycles / (n * ops.asarray(d, dtypes.float64))).astype(dtype)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: Place = None) -> Array:
    """The frequencies of `fft`, in cycles per unit, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device, is_real=False)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: Place = None) -> Array:
    """The frequencies of `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, device, is_real=True)


def _shifted(name: str, x: ArrayLike, axes: Axes, direction: int) -> Array:
    node = as_node(x)
    result = wrap(node)
    for axis in as_axes(name, axes, node):
        result = ops.roll(result, direction * (sizes_of(node)[axis] // 2), axis)
    return result


def fftshift(x: ArrayLike, /, axes: Axes = None) -> Array:
    """Move the zero frequency to the middle of these axes, or of all."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, /, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
