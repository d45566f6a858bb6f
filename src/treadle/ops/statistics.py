"""Quantiles, weighted averages, differences, and reductions that skip NaN."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, bool_, complex128, float64, int64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import larger
from treadle.ops import elementwise, reductions, shapes
from treadle.ops.arguments import (
    ArrayLike,
    Axes,
    as_axes,
    as_axis,
    as_choice,
    as_int,
    count_of,
    refusal,
    require_kind,
    require_order,
    sizes_of,
)
from treadle.ops.centring import Scaling, centred, root, safe_scale, squared_magnitude, variance_scale
from treadle.ops.elementwise import isfinite, isnan, where
from treadle.ops.recipes import by_recipe
from treadle.ops.reductions import widened
from treadle.ops.sorting import searchsorted, sort
from treadle.primitives.indexing import gather, gather_along
from treadle.primitives.views import broadcast, replaced

__all__ = [
    "average",
    "diff",
    "interp",
    "median",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "percentile",
    "ptp",
    "quantile",
]

#: For each method, where it reads in the sorted values, given the exact position.
_METHODS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda position: position,
    "lower": elementwise.floor,
    "higher": elementwise.ceil,
    "nearest": elementwise.round,
    "midpoint": lambda position: (elementwise.floor(position) + elementwise.ceil(position)) / 2,
}


def losslessly(name: str, *operands: ArrayLike) -> tuple[list[Array], DType]:
    """The operands as floats of one dtype, and the dtype to give the result.

    Long integers go to float64, since in float32 the differences between timestamps would all be lost.
    """
    result = promote(name, operands, "f")[0].dtype
    own = [as_node(x).dtype for x in operands if not isinstance(x, int)]
    is_long = any(dtypes.is_integer(dtype) and dtype.itemsize > 2 for dtype in own)
    widest = complex128 if dtypes.is_complex(result) else float64
    return [wrap(as_node(x, widest if is_long else dtypes.accumulator(result))) for x in operands], result


def _at(x: Array, positions: Array) -> Array:
    """The rows at positions that are clamped into range."""
    return wrap(gather(x._node, [positions._node]))


def _between(low: Array, high: Array, fraction: Array) -> Array:
    """The point that far from `low` to `high`, which is exact at each end, even beside an infinity."""
    is_tame = isfinite(high - low)
    gap = where(is_tame, high - low, 0)
    tame = where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    weight = shapes.stop_gradient(fraction)
    wild = where(weight == 0, low, where(weight == 1, high, low * (1 - weight) + high * weight))
    return where(is_tame, tame, wild)


def _quantile(
    name: str, x: ArrayLike, q: ArrayLike, whole: int, axis: Axes, method: str, keepdims: bool, skips_nan: bool = False
) -> Array:
    """Each quantile lies between two sorted values. One gather reads them all, so the compiler can select them."""
    values, result = widened(name, x)
    axes = as_axes(name, axis, values._node)
    reductions.require_elements(name, values._node, axes)
    length, kept = math.prod(sizes_of(values)[a] for a in axes), [a for a in range(values.ndim) if a not in axes]
    batch = tuple([sizes_of(values)[a] for a in kept])
    lines = values.transpose([*kept, *axes]).reshape((*batch, length))
    count = reductions.sum(~isnan(lines), -1, dtype=int64, keepdims=True) if skips_nan else wrap(as_node(length, int64))

    share = wrap(as_node(q, float64)) / whole
    asked, share = sizes_of(share), shapes.ravel(share)
    zero = refusal(~((share >= 0) & (share <= 1)), f"{name} needs q from 0 to {whole}.")
    last = elementwise.maximum(count - 1, 0)
    position = _METHODS[as_choice(name, "method", method, list(_METHODS))](share * last)
    # The last position is the end of the last interval, so that it has a derivative too.
    below = elementwise.maximum(elementwise.minimum(position.astype(int64), last - 1), 0) + zero
    ranks = shapes.concat([below, elementwise.minimum(below + 1, last)], -1)
    ends = wrap(gather_along(sort(lines)._node, ranks._node, len(batch)))
    ends = ends.reshape((*batch, 2, count_of(share)))
    found = _between(ends[..., 0, :], ends[..., 1, :], (position - below).astype(values.dtype))
    is_undefined = count == 0 if skips_nan else isnan(lines).any(-1, keepdims=True)
    found = shapes.moveaxis(where(is_undefined, math.nan, found), -1, 0).reshape((*asked, *batch))
    return (shapes.expand_dims(found, [len(asked) + a for a in axes]) if keepdims else found).astype(result)


def quantile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """The values below which the fractions `q` of the elements lie. The axes of `q` come first.

    The `method` is NumPy's "linear", "lower", "higher", "nearest" or "midpoint".
    """
    return _quantile("quantile", x, q, 1, axis, method, keepdims)


def percentile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile("percentile", x, q, 100, axis, method, keepdims)


def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two."""
    return _quantile("median", x, 0.5, 1, axis, "linear", keepdims)


def nanquantile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile` of the elements that are not NaN, or NaN if there are none."""
    return _quantile("nanquantile", x, q, 1, axis, method, keepdims, skips_nan=True)


def nanpercentile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`nanquantile`, with `q` from 0 to 100."""
    return _quantile("nanpercentile", x, q, 100, axis, method, keepdims, skips_nan=True)


def nanmedian(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`median` of the elements that are not NaN, or NaN if there are none."""
    return _quantile("nanmedian", x, 0.5, 1, axis, "linear", keepdims, skips_nan=True)


def ptp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    node = as_node(x)
    require_kind("ptp", "iuf", node.dtype)
    reductions.require_elements("ptp", node, as_axes("ptp", axis, node))
    return wrap(node).max(axis, keepdims=keepdims) - wrap(node).min(axis, keepdims=keepdims)


def average(x: ArrayLike, /, axis: Axes = None, weights: ArrayLike = None, *, keepdims: bool = False) -> Array:
    """The weighted mean. The weights have the shape of `x`, or that of the axes to be averaged."""
    if weights is None:
        return reductions.mean(x, axis, keepdims=keepdims)
    (values, result), (shares, _) = (widened("average", wrap(node)) for node in promote("average", (x, weights)))
    axes = as_axes("average", axis, values._node)
    if sizes_of(shares) != sizes_of(values):
        expected = tuple([sizes_of(values)[a] for a in axes])
        if sizes_of(shares) != expected:
            raise ShapeError(f"average needs weights of the shape {expected}, but got {shares.shape}.{here()}")
        shares = shapes.moveaxis(shares.reshape(expected + (1,) * (values.ndim - len(axes))), range(len(axes)), axes)
    return ((values * shares).sum(axes, keepdims=keepdims) / shares.sum(axes, keepdims=keepdims)).astype(result)


@by_recipe
def diff(x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Array:
    """The differences of neighbours, taken `n` times, after joining values to either end."""
    node = as_node(x)
    axis, n = as_axis("diff", axis, node), as_int("diff", n)
    if n < 0:
        raise ValueError(f"diff needs an order that is not negative, but got {n}.{here()}")
    parts = promote("diff", [part for part in (prepend, wrap(node), append) if part is not None])
    result = shapes.concat([wrap(broadcast(part, part.shape or replaced(node.shape, axis, 1))) for part in parts], axis)
    before = (slice(None),) * axis
    for _ in range(min(n, sizes_of(result)[axis])):
        later, earlier = result[(*before, slice(1, None))], result[(*before, slice(-1))]
        result = later != earlier if result.dtype is bool_ else later - earlier
    return result


def interp(x: ArrayLike, /, xp: ArrayLike, fp: ArrayLike, left: ArrayLike = None, right: ArrayLike = None) -> Array:
    """The line through the points `(xp, fp)`, at `x`. `xp` must increase. Beyond it, `left` and `right`."""
    (at, knots, heights), result = losslessly("interp", x, xp, fp)
    if knots.ndim != 1 or sizes_of(knots) != sizes_of(heights) or not count_of(knots):
        raise ShapeError(
            f"interp needs xp and fp to be vectors of one length, but got {knots.shape} and {heights.shape}.{here()}"
        )
    at, knots = elementwise.real(at), elementwise.real(knots)
    below = elementwise.clip(searchsorted(knots, at, side="right") - 1, 0, larger(sizes_of(knots)[0] - 2, 0))
    start, width = _at(knots, below), _at(knots, below + 1) - _at(knots, below)
    is_before, is_after = at < knots[0], at > knots[-1]
    fraction = where(width == 0, 1, where(is_before | is_after, 0, at - start) / where(width == 0, 1, width))
    inside = _between(_at(heights, below), _at(heights, below + 1), fraction)
    inside = where(is_before, heights[0] if left is None else left, inside)
    return where(is_after, heights[-1] if right is None else right, inside).astype(result)


def nansum(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The sum of the elements that are not NaN."""
    return reductions.sum(where(isnan(x), False, x), axis, keepdims=keepdims)


def nanmean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean of the elements that are not NaN, or NaN if there are none."""
    values, result = widened("nanmean", x)
    count = reductions.sum(~isnan(values), axis, dtype=int64, keepdims=keepdims)
    return (nansum(values, axis, keepdims=keepdims) / count).astype(result)


def _nanvar(
    name: str, x: ArrayLike, axis: Axes, ddof: float, keepdims: bool, scaling: Scaling
) -> tuple[Array, Array, DType]:
    """The variance of `x` times a scale, that scale, and the dtype to give the result."""
    (values,), result = losslessly(name, x)
    is_known, axes = ~isnan(values), as_axes(name, axis, values._node)
    _, deviations, _, scale = centred(values, axes, scaling, is_known)
    squares = squared_magnitude(deviations).sum(axes, keepdims=keepdims)
    freedom = reductions.sum(is_known, axes, dtype=int64, keepdims=keepdims).astype(squares.dtype) - ddof
    variance = where(freedom > 0, squares / where(freedom > 0, freedom, 1), math.nan)
    return variance, scale.reshape(variance.shape), dtypes.real_dtype(result)


def nanvar(x: ArrayLike, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The variance of the elements that are not NaN, or NaN if there are no more than `ddof`."""
    variance, scale, dtype = _nanvar("nanvar", x, axis, ddof, keepdims, variance_scale)
    return (variance / (scale * scale)).astype(dtype)


def nanstd(x: ArrayLike, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The square root of `nanvar`."""
    variance, scale, dtype = _nanvar("nanstd", x, axis, ddof, keepdims, safe_scale)
    return (root(variance) / scale).astype(dtype)


def _without_nan(reduce: Callable[..., Array], worst: float, x: ArrayLike, axis: Axes, keepdims: bool) -> Array:
    values = wrap(as_node(x))
    require_order(f"nan{reduce.__name__}", values.dtype)
    if not dtypes.is_float(values.dtype):
        return reduce(values, axis, keepdims=keepdims)
    best = reduce(where(isnan(values), worst, values), axis, keepdims=keepdims)
    return where(isnan(values).all(axis, keepdims=keepdims), math.nan, best)


def nanmax(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element that is not NaN, or NaN if there is none."""
    return _without_nan(reductions.max, -math.inf, x, axis, keepdims)


def nanmin(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element that is not NaN, or NaN if there is none."""
    return _without_nan(reductions.min, math.inf, x, axis, keepdims)
