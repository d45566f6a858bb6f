"""Covariances and correlations. Narrow floats are computed in float32."""

from __future__ import annotations

from treadle.core.array import Array, wrap
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ops import elementwise, shapes
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.ops.centring import Scaling, centred, safe_scale, variance_scale
from treadle.ops.diagonals import diagonal
from treadle.ops.precision import full_precision
from treadle.ops.statistics import losslessly
from treadle.primitives.complex import complex_

__all__ = ["corrcoef", "cov"]


def _scatter_matrix(
    name: str, x: ArrayLike, y: ArrayLike, rowvar: bool, scaling: Scaling
) -> tuple[Array, Array, int, DType]:
    """The summed products of the scaled deviations, a column of scales, the number of observations, and the dtype."""
    given, dtype = losslessly(name, x) if y is None else losslessly(name, x, y)
    rows = [part.reshape(1, part.size) if part.ndim < 2 else part if rowvar else part.T for part in given]
    if any(part.ndim != 2 or sizes_of(part)[1] != sizes_of(rows[0])[1] for part in rows):
        raise ShapeError(
            f"{name} needs vectors or matrices with equally many observations, but got "
            f"{[part.shape for part in given]}. With rowvar=False, the variables are the columns.{here()}"
        )
    variables = shapes.concat(rows)
    _, deviations, _, scale = centred(variables, (1,), scaling)
    with full_precision():
        return deviations @ elementwise.conj(deviations).T, scale, sizes_of(variables)[1], dtype


def cov(
    x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, bias: bool = False, ddof: float | None = None
) -> Array:
    """The covariances of the variables in `x` and then `y`: the rows, or with `rowvar=False` the columns.

    The divisor is the number of observations less `ddof`, which by default is 1, or 0 with `bias`.
    """
    products, scale, count, dtype = _scatter_matrix("cov", x, y, rowvar, variance_scale)
    freedom = count - ((0 if bias else 1) if ddof is None else ddof)
    return (products / (freedom if freedom > 0 else float("nan")) / (scale * scale.T)).squeeze().astype(dtype)


def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True) -> Array:
    """Pearson's correlations of the same variables as in `cov`. Those of a constant are NaN."""
    products, _, _, dtype = _scatter_matrix("corrcoef", x, y, rowvar, safe_scale)
    spread = elementwise.sqrt(diagonal(products).real)
    ratios = products / spread[:, None] / spread
    if dtypes.is_complex(dtype):
        ratios = wrap(complex_(*(elementwise.clip(part, -1, 1)._node for part in (ratios.real, ratios.imag))))
    else:
        ratios = elementwise.clip(ratios, -1, 1)
    return ratios.squeeze().astype(dtype)
