"""Taking complex numbers apart and putting them together.

A pullback is the plain transpose, with no conjugate, as in JAX. So a holomorphic function needs no more
than its derivative, and only these three primitives have rules of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import NDArray, Node
from treadle.primitives.arithmetic import neg
from treadle.primitives.elementwise import Elementwise
from treadle.primitives.views import broadcast, common_shape


class Part(Elementwise):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return dtypes.real_dtype(super().result_dtype(operands))

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return complex_(cotangent, 0) if self is real else complex_(0, neg(cotangent))

    def simplify(self, inputs: Sequence[Node]) -> Node | None:
        (z,) = inputs
        return broadcast(z.inputs[self is imag], common_shape(self.name, z.inputs)) if z.op is complex_ else None


class Complex(Elementwise):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if dtypes.is_narrow(operands[0]):
            raise DTypeError(f"No complex dtype has parts of {operands[0]}.")
        return dtypes.complex_dtype(super().result_dtype(operands))

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return broadcast.vjp(out, [inputs[position]], neg(imag(cotangent)) if position else real(cotangent), 0)


def _numpy_complex(x: NDArray, y: NDArray) -> Any:
    z = np.empty(np.broadcast_shapes(x.shape, y.shape), dtypes.complex_dtype(dtypes.canonical(x.dtype)))
    z.real, z.imag = x, y
    return z


real: Part = Part("real", np.real, lambda z: z.apply("real"), lambda t, out, z: real(t), kinds="c", cost=0)
imag: Part = Part("imag", np.imag, lambda z: z.apply("imag"), lambda t, out, z: imag(t), kinds="c", cost=0)
complex_: Complex = Complex(
    "complex",
    _numpy_complex,
    lambda x, y: x.apply("complex", y),
    lambda t, out, x, y: complex_(t, 0),
    lambda t, out, x, y: complex_(0, t),
    kinds="f",
    cost=0,
)


def real_part(x: Node) -> Node:
    return real(x) if dtypes.is_complex(x.dtype) else x


def conjugate(x: Node) -> Node:
    return complex_(real(x), neg(imag(x))) if dtypes.is_complex(x.dtype) else x
