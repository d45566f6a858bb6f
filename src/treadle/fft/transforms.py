"""The transforms, one axis at a time. Each axis is first cut, or padded with zeros, to its length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir import dtypes
from treadle.ir.errors import AxisError, DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_axes, as_ints, as_shape, as_size, sizes_of
from treadle.primitives import fourier, views
from treadle.primitives.complex import conjugate
from treadle.primitives.elementwise import cast
from treadle.primitives.fourier import OPPOSITE

Ints: TypeAlias = Sequence[int] | None


def _as_norm(name: str, norm: str | None) -> str:
    if norm is not None and not (isinstance(norm, str) and norm in OPPOSITE):
        raise ValueError(f'{name} needs the norm "backward", "ortho" or "forward", but got {norm!r}.{here()}')
    return norm or "backward"


def _lengths(name: str, x: Node, s: Ints, axes: Ints, ends_halved: bool) -> dict[int, int]:
    """The length of the signal along each axis, counted from the end. `ends_halved` if the last holds half."""
    wanted = None if s is None else as_ints(name, s, as_size)
    numbers = as_axes(name, range(-len(wanted), 0) if axes is None and wanted is not None else axes, x)
    if wanted is not None and len(wanted) != len(numbers):
        raise ShapeError(f"{name} needs one length for each of the axes {axes}, but got {s}.{here()}")
    lengths = {}
    for axis, length in zip(numbers, wanted or [-1] * len(numbers)):
        size = sizes_of(x)[axis]
        whole = 2 * (size - 1) if ends_halved and axis == numbers[-1] else size
        lengths[axis - len(x.shape)] = _as_length(name, whole if length == -1 else length, x)
    return lengths


def _as_length(name: str, length: int, x: Node) -> int:
    if length < 1:
        raise ShapeError(f"{name} needs a length of at least 1, but got {length}, for the shape {x.shape}.{here()}")
    return as_shape(name, length)[0]


def _resized(x: Node, axis: int, size: int) -> Node:
    axis += len(x.shape)
    if size <= sizes_of(x)[axis]:
        return views.slice_.along(x, axis, 0, size)
    return views.pad(x, (0,) * len(x.shape), views.replaced(x.shape, axis, size))


def _along_each(x: Node, lengths: dict[int, int], norm: str, inverse: bool) -> Node:
    x = cast.to(x, dtypes.complex_dtype(x.dtype))
    for axis, length in lengths.items():
        x = fourier.fft(_resized(x, axis, length), axis, norm, inverse)
    return x


def _transform(name: str, kind: str, x: ArrayLike, s: Ints, axes: Ints, norm: str | None) -> Array:
    """`kind` is the name of the transform along the last of the axes."""
    (node,) = promote(name, (x,), "f")
    node, norm = cast.to(node, dtypes.accumulator(node.dtype)), _as_norm(name, norm)
    lengths = _lengths(name, node, s, axes, kind in ("irfft", "hfft"))
    if kind in ("fft", "ifft"):
        return wrap(_along_each(node, lengths, norm, kind == "ifft"))
    if not lengths:
        raise AxisError(f"{name} needs at least one axis to transform, but got none of {node.shape}.{here()}")
    axis, length = lengths.popitem()
    if kind in ("irfft", "hfft"):
        if kind == "hfft":
            node, norm = conjugate(node), OPPOSITE[norm]
        half = _along_each(_resized(node, axis, length // 2 + 1), lengths, norm, inverse=True)
        return wrap(fourier.irfft(half, axis, norm, length))
    if dtypes.is_complex(node.dtype):
        raise DTypeError(f"{name} needs real numbers, but got {node.dtype}. Use fft, or take the real part.{here()}")
    half = fourier.rfft(_resized(node, axis, length), axis, OPPOSITE[norm] if kind == "ihfft" else norm)
    return wrap(conjugate(half) if kind == "ihfft" else _along_each(half, lengths, norm, inverse=False))


class AlongAxis(Protocol):
    def __call__(self, x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array: ...


class AlongAxes(Protocol):
    def __call__(self, x: ArrayLike, /, s: Ints = None, axes: Ints = ..., norm: str = "backward") -> Array: ...


def _along_axis(name: str, summary: str) -> AlongAxis:
    def function(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
        s = None if n is None else [_as_length(name, as_size(name, n), as_node(x))]
        return _transform(name, name, x, s, [axis], norm)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _along_axes(name: str, default: Ints = None) -> AlongAxes:
    kind = name[:-1]

    def function(x: ArrayLike, /, s: Ints = None, axes: Ints = default, norm: str = "backward") -> Array:
        return _transform(name, kind, x, s, axes, norm)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{kind}` over several axes, by default {'the last two' if default else 'all'}."
    return function


fft = _along_axis("fft", "The discrete Fourier transform of `n` points.")
ifft = _along_axis("ifft", "The inverse of `fft`.")
rfft = _along_axis("rfft", "The `n // 2 + 1` frequencies of a real signal that are not negative.")
irfft = _along_axis("irfft", "The inverse of `rfft`. The result has the length `n`, which by default is even.")
hfft = _along_axis("hfft", "The real spectrum of a signal with Hermitian symmetry, from its first half.")
ihfft = _along_axis("ihfft", "The inverse of `hfft`.")
fftn = _along_axes("fftn")
ifftn = _along_axes("ifftn")
rfftn = _along_axes("rfftn")
irfftn = _along_axes("irfftn")
fft2 = _along_axes("fft2", (-2, -1))
ifft2 = _along_axes("ifft2", (-2, -1))
rfft2 = _along_axes("rfft2", (-2, -1))
irfft2 = _along_axes("irfft2", (-2, -1))
