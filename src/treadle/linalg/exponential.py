"""The matrix exponential, by scaling and squaring.

See Higham, "The scaling and squaring method for the matrix exponential revisited" (2005).

Scaling can leave a diagonal element so near 1 that the squares would magnify its rounding. So the power is held as
`diag(ones) + rest`, where `ones` marks the elements that have not yet moved far from 1.
"""

from __future__ import annotations

import math

from treadle import ops
from treadle.core.array import Array
from treadle.ir import dtypes
from treadle.linalg.arguments import as_matrices, identity_like
from treadle.linalg.solving import solved
from treadle.ops.arguments import ArrayLike, count_of
from treadle.ops.precision import full_precision
from treadle.transforms.control_flow import while_loop

_DEGREE = 13
#: Up to this 1-norm, the Padé approximant's backward error is below the rounding of float64.
_MAX_NORM = 5.37
_COEFFICIENTS = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]


def _pade(a: Array, ones: Array) -> Array:
    """`(even + odd) / (even - odd) - diag(ones)`, with six products."""
    second = a @ a
    fourth = second @ second
    sixth = fourth @ second

    def polynomial(c: list[float]) -> Array:
        high = sixth @ (c[6] * sixth + c[5] * fourth + c[4] * second)
        return high + c[3] * sixth + c[2] * fourth + c[1] * second + c[0] * identity_like(a)

    even, odd = polynomial(_COEFFICIENTS[::2]), a @ polynomial(_COEFFICIENTS[1::2])
    return solved(None, even - odd, odd + ops.where(ones, odd, even))


def expm(x: ArrayLike, /) -> Array:
    """The matrix exponential. That of a matrix which is not finite is NaN."""
    a, dtype = as_matrices("expm", x, square=True)
    if count_of(a) == 0:
        return a.astype(dtype)
    a = a.astype(dtypes.widest(a.dtype))
    norm = ops.stop_gradient((abs(a) / _MAX_NORM).sum(-2, keepdims=True).max(-1, keepdims=True))
    halvings = ops.where(ops.isfinite(norm), ops.ceil(ops.log2(ops.maximum(norm, 1))), math.nan)

    def diagonal(x: Array) -> Array:
        return ops.diagonal(x, axis1=-2, axis2=-1)[..., None, :]

    def square(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, ones, left = state
        factor = ops.where(left > 0, rest, 0)  # a square that is not needed must not overflow into a derivative
        rest = ops.where(left > 0, factor @ factor + factor * (ones.astype(a.dtype) + ones.mT), rest)
        has_moved = ones & (abs(diagonal(rest)) > 0.5)
        return rest + identity_like(a) * has_moved, ones & ~has_moved, left - 1

    scaled = a * 0.5**halvings
    with full_precision():
        ones = abs(diagonal(scaled)) < 0.5
        rest, ones, _ = while_loop(lambda state: (state[2] > 0).any(), square, (_pade(scaled, ones), ones, halvings))
    return (rest + identity_like(a) * ones).astype(dtype)
