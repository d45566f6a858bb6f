"""The elementwise functions that are composed of several primitives, on nodes of one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes

from treadle.ir import dtypes
from treadle.ir.dtypes import bool_, float64
from treadle.ir.graph.node import Node
from treadle.primitives import arithmetic, complex
from treadle.primitives.arithmetic import abs_, copysign, div, maximum, minimum, mul, neg, sub
from treadle.primitives.complex import complex_
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import and_, eq, gt, lt, ne, or_
from treadle.primitives.transcendental import atan2, exp, hypot, log1p, sin
from treadle.primitives.views import full, zeros_like

Formula = Callable[..., Node]


def in_float32(build: Formula) -> Formula:
    """Run a composition without rounding to a narrow float between its steps."""
    return lambda *xs: cast.to(build(*(cast.to(x, dtypes.accumulator(x.dtype)) for x in xs)), xs[0].dtype)


def rounding(build: Formula) -> Formula:
    return lambda x: build(x) if dtypes.is_inexact(x.dtype) else x


def logical(build: Formula) -> Formula:
    return lambda *xs: build(*(cast.to(x, bool_) for x in xs))


def _parts(z: Node) -> list[Node]:
    return [complex.real(z), complex.imag(z)]


def _predicate(build: Formula, of_parts: Formula, of_integers: bool) -> Formula:
    def predicate(x: Node) -> Node:
        if dtypes.is_complex(x.dtype):
            return of_parts(*map(build, _parts(x)))
        return build(x) if dtypes.is_float(x.dtype) else full(x.shape, of_integers, bool_)

    return predicate


isnan = _predicate(lambda x: ne(x, x), or_, False)
isinf = _predicate(lambda x: eq(abs_(x), math.inf), or_, False)
isfinite = _predicate(lambda x: lt(abs_(x), math.inf), and_, True)


def signbit(x: Node) -> Node:
    return lt(copysign(1, x), 0)


def imag(x: Node) -> Node:
    return complex.imag(x) if dtypes.is_complex(x.dtype) else zeros_like(x)


def angle(x: Node) -> Node:
    return atan2(imag(x), complex.real_part(x))


def magnitude(x: Node) -> Node:
    return hypot(*_parts(x)) if dtypes.is_complex(x.dtype) else abs_(x)


def sign(x: Node) -> Node:
    if not dtypes.is_complex(x.dtype):
        return arithmetic.sign(x)
    is_zero = eq(x, 0)
    length = select(is_zero, 1, magnitude(x))
    return select(is_zero, 0, complex_(*(div(part, length) for part in _parts(x))))


def nearest(x: Node) -> Node:
    return complex_(*map(arithmetic.rint, _parts(x))) if dtypes.is_complex(x.dtype) else arithmetic.rint(x)


def sigmoid(x: Node) -> Node:
    # exp only ever sees the side that cannot overflow, so the derivatives are finite too.
    negative = lt(complex.real_part(x), 0)
    small = exp(select(negative, x, neg(x)))
    return div(select(negative, small, 1), add(small, 1))


def sinc(x: Node) -> Node:
    # Near 0 the quotient's derivatives would cancel, so the Taylor series serves there.
    is_near = lt(magnitude(x), 0.5)
    near, far = select(is_near, x, 0), select(is_near, 1, x)
    square, series = mul(near, near), zeros_like(x)
    for n in reversed(range(12 if dtypes.real_dtype(x.dtype) is float64 else 8)):
        series = add(mul(series, square), (-(math.pi**2)) ** n / math.factorial(2 * n + 1))
    # Whole half turns are taken off before pi is rounded in, so the zeros are exact.
    turns = arithmetic.rint(complex.real_part(far))
    sine = sin(mul(sub(far, cast.to(turns, x.dtype)), math.pi))
    is_even = eq(mul(arithmetic.floor(mul(turns, 0.5)), 2), turns)
    quotient = div(select(is_even, sine, neg(sine)), mul(far, math.pi))
    return select(is_near, series, add(quotient, 0))  # adding 0 turns -0.0 into 0.0


def logaddexp(x: Node, y: Node) -> Node:
    ordered = gt(x, y)
    high, low = select(ordered, x, y), select(ordered, y, x)
    same_infinity = and_(eq(x, y), eq(abs_(x), math.inf))
    return add(high, log1p(exp(select(same_infinity, 0, sub(low, high)))))


def next_after(x: Node, toward: Node) -> Node:
    if not dtypes.is_narrow(x.dtype):
        return arithmetic.next_after(x, toward)
    # A narrow float has no bits of its own in a register. A step of a little over half its spacing rounds to the next.
    info = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    wide = cast.to(x, float64)
    step = maximum(mul(abs_(wide), 0.51 * float(info.eps)), float(info.smallest_subnormal))
    moved = add(wide, copysign(minimum(step, float(info.max)), sub(cast.to(toward, float64), wide)))
    moved = select(isinf(x), copysign(float(info.max), wide), select(eq(moved, 0), copysign(0, wide), moved))
    return select(or_(eq(x, toward), isnan(toward)), toward, cast.to(moved, x.dtype))
