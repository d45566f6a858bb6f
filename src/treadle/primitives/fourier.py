"""Fourier transforms along one axis. NumPy's are their references, and run on a backend that has no routine for them.

Each is linear over the reals. The axis is counted from the end, so `vmap` leaves it as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, complex64, complex128, float32, float64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.shapes.sizes import Shape, Size, require
from treadle.primitives.arithmetic import mul
from treadle.primitives.complex import conjugate
from treadle.primitives.elementwise import select
from treadle.primitives.host import OnHost
from treadle.primitives.logic import eq, or_
from treadle.primitives.views import Linear, iota, replaced

#: For each `norm`, the one that puts the same scale on the transform in the other direction.
OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Transform(OnHost, Linear):
    takes: tuple[DType, ...] = (complex64, complex128)

    def __call__(self, x: Node, axis: int, norm: str, *attrs: Any) -> Node:
        return self.bind((x,), axis, norm, *attrs)

    def infer(self, inputs: Sequence[Node], axis: int, norm: str, /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        (x,) = inputs
        if x.dtype not in self.takes:
            raise DTypeError(f"{self.name} needs {' or '.join(map(str, self.takes))}, but got {x.dtype}.")
        if not -len(x.shape) <= axis < 0 or x.shape[axis] == 0 or norm not in OPPOSITE:
            raise ShapeError(f"{self.name} cannot transform axis {axis} of {x.shape} with the norm {norm!r}.")
        length, dtype = self.result(x.shape[axis], x.dtype, *attrs)
        return replaced(x.shape, len(x.shape) + axis, length), dtype

    def result(self, length: Size, dtype: DType, /, *attrs: Any, **_: Any) -> tuple[Size, DType]:
        return length, dtype

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs, *node.attrs)

    def is_inverse(self, node: Node) -> bool:
        return self is irfft or (self is fft and node.attrs[2])

    def length(self, node: Node) -> Size:
        """The length of the signal."""
        size: Size = (node if self is irfft else node.inputs[0]).shape[node.attrs[0]]
        return size

    def divisor(self, node: Node) -> Size:
        """What the sums are divided by. With the norm "ortho", they are divided by its square root."""
        return 1 if node.attrs[1] == ("forward" if self.is_inverse(node) else "backward") else self.length(node)


class Complex(Transform):
    """The complex FFT. Its matrix is symmetric, so it is its own transpose."""

    name = "fft"
    attr_names = ("axis", "norm", "inverse")

    def compute(self, x: NDArray, axis: int, norm: Any, inverse: bool) -> NDArray:
        return (np.fft.ifft if inverse else np.fft.fft)(x, None, axis, norm)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return self(cotangent, *out.attrs)


class FromReal(Transform):
    """The FFT of a real signal, which gives the frequencies that are not negative."""

    name = "rfft"
    attr_names = ("axis", "norm")
    takes = (float32, float64)

    def result(self, length: Size, dtype: DType) -> tuple[Size, DType]:
        return length // 2 + 1, dtypes.complex_dtype(dtype)

    def compute(self, x: NDArray, axis: int, norm: Any) -> NDArray:
        return np.fft.rfft(x, None, axis, norm)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        axis, norm = out.attrs
        length = inputs[0].shape[axis]
        return irfft(_mirrored(cotangent, axis, length, 0.5), axis, OPPOSITE[norm], length)


class ToReal(Transform):
    """The inverse of `FromReal`. Its operand alone does not say whether the signal's length is odd."""

    name = "irfft"
    attr_names = ("axis", "norm", "odd")

    def __call__(self, x: Node, axis: int, norm: str, length: Size) -> Node:
        return self.bind((x,), axis, norm, length - 2 * (length // 2))

    def infer(self, inputs: Sequence[Node], axis: int, norm: str, odd: Size) -> tuple[Shape, DType]:
        shape, dtype = super().infer(inputs, axis, norm, odd)
        if not (require(0, odd) and require(odd, 1) and require(1, shape[axis])):
            raise ShapeError(f"irfft cannot make {shape[axis]} values from axis {axis} of {inputs[0].shape}.")
        return shape, dtype

    def result(self, length: Size, dtype: DType, odd: Size) -> tuple[Size, DType]:
        return 2 * (length - 1) + odd, dtypes.real_dtype(dtype)

    def compute(self, x: NDArray, axis: int, norm: Any, odd: int) -> NDArray:
        return np.fft.irfft(x, 2 * (x.shape[axis] - 1) + odd, axis, norm)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        axis, norm, _ = out.attrs
        return _mirrored(rfft(cotangent, axis, OPPOSITE[norm]), axis, out.shape[axis], 2)


fft = Complex()
rfft = FromReal()
irfft = ToReal()


def is_own_mirror(spectrum: Node, axis: int, length: Size) -> Node:
    """Whether each frequency of half a spectrum is its own negative, as 0 and the Nyquist frequency are."""
    frequency = iota(spectrum.shape[axis], -1 - axis)
    return or_(eq(frequency, 0), eq(mul(frequency, 2), length))


def _mirrored(spectrum: Node, axis: int, length: Size, weight: float) -> Node:
    """The conjugate, weighted at each frequency that also stands for its negative."""
    return conjugate(select(is_own_mirror(spectrum, axis, length), spectrum, mul(spectrum, weight)))
