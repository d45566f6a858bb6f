"""Reductions.

`axis` is an axis, several, or None for all. `where` marks the elements that take part, and `initial` is one more.
"""

from __future__ import annotations

import functools
import math
from typing import Literal, overload

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, as_written, promote, weak_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import KIND, DType, Number, bool_
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, may_be_empty, simplest
from treadle.ops import elementwise
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, Axes, DTypeLike, as_axes, as_axis, as_dtype, require_order, sizes_of
from treadle.ops.centring import Scaling, centred, root, safe_scale, squared_magnitude, variance_scale
from treadle.ops.datatypes import finfo
from treadle.ops.recipes import by_recipe
from treadle.primitives import views
from treadle.primitives.arithmetic import mul
from treadle.primitives.complex import complex_, real_part
from treadle.primitives.cumulative import cumulative_product
from treadle.primitives.elementwise import cast, select
from treadle.primitives.indexing import concatenate
from treadle.primitives.logic import eq, ne, or_
from treadle.primitives.reductions import Reduction, reduce_max, reduce_min, reduce_sum, starting_value

__all__ = [
    "all",
    "allclose",
    "any",
    "argmax",
    "argmin",
    "array_equal",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanprod",
    "prod",
    "std",
    "sum",
    "var",
]


def _finish(node: Node, axes: tuple[int, ...], keepdims: bool) -> Array:
    if not keepdims:
        node = views.reshape(node, tuple([size for axis, size in enumerate(node.shape) if axis not in axes]))
    return wrap(node)


def total_dtype(own: DType, chosen: DTypeLike, count: Size = 1) -> DType:
    """The dtype of a total. Booleans and short integers get 32 bits, or 64 if `count` of them might overflow."""
    if chosen is not None:
        return as_dtype(chosen)
    if dtypes.is_inexact(own) or own.itemsize >= 4:
        return own
    usual, (low, high) = dtypes.DEFAULT["u" if KIND[own] == "u" else "i"], dtypes.bounds(own)
    fits = count <= int(dtypes.bounds(usual)[1]) // int(-low or high)
    return usual if fits else dtypes.uint64 if KIND[own] == "u" else dtypes.int64


def as_terms(x: ArrayLike, dtype: DTypeLike) -> Node:
    """`x` as the terms of a total in `dtype`. Python numbers go straight to a 64-bit dtype, and so lose nothing."""
    is_plain = isinstance(x, list | tuple | range) or weak_kind(x)
    if is_plain and dtype is not None and as_dtype(dtype) in (dtypes.int64, dtypes.float64, dtypes.complex128):
        return promote("asarray", (x, wrap(views.full((), 0, as_dtype(dtype)))))[0]
    return as_node(x)


def widened(name: str, x: ArrayLike) -> tuple[Array, DType]:
    """`x` as floats of at least 32 bits, and the dtype to give the result."""
    x = x if isinstance(x, Operand) or weak_kind(x) else wrap(as_node(x))
    (node,) = promote(name, (x,), "f")
    is_long = isinstance(x, Operand) and dtypes.is_integer(x.dtype) and x.dtype.itemsize > 2
    # In float32, neighbouring timestamps would not differ.
    return wrap(as_node(x, dtypes.float64) if is_long else cast.to(node, dtypes.accumulator(node.dtype))), node.dtype


def _count(x: Node, axes: tuple[int, ...]) -> int:
    return math.prod(sizes_of(x)[axis] for axis in axes)


def _mask(name: str, where: ArrayLike, x: Node) -> Node:
    mask = as_node(where)
    if mask.dtype is not bool_:
        raise DTypeError(f"{name} needs booleans for where, but got {mask.dtype}. Compare with 0.{here()}")
    if views.broadcast_shapes(mask.shape, x.shape) != x.shape:
        raise ShapeError(f"{name} needs where to broadcast to the shape {x.shape}, but got {mask.shape}.{here()}")
    return views.broadcast(mask, x.shape)


def _masked(name: str, x: Node, where: ArrayLike, neutral: Number) -> Node:
    return x if where is None else select(_mask(name, where, x), x, neutral)


def _initial(name: str, initial: ArrayLike, dtype: DType) -> Node:
    node = as_written(initial, dtype)
    if node.shape:
        raise ShapeError(f"{name} needs a scalar for initial, but got the shape {node.shape}.{here()}")
    return node


def _reduced(
    name: str, reduction: Reduction, x: Node, axes: tuple[int, ...], initial: ArrayLike, where: ArrayLike
) -> Node:
    chosen = _masked(name, x, where, starting_value(reduction.combine, x.dtype))
    if initial is None:
        return reduction(chosen, axes)
    wide = dtypes.accumulator(x.dtype)
    start = cast.to(_initial(name, initial, x.dtype), wide)
    return cast.to(reduction.combine(reduction(cast.to(chosen, wide), axes), start), x.dtype)


@by_recipe
@explained
def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The sum. Booleans and short integers are summed in 32 bits, or in 64 if there are enough to need them."""
    node = as_terms(x, dtype)
    axes = as_axes("sum", axis, node)
    node = cast.to(node, total_dtype(node.dtype, dtype, _count(node, axes)))
    return _finish(_reduced("sum", reduce_sum, node, axes, initial, where), axes, keepdims)


@by_recipe
@explained
def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The product."""
    node = as_terms(x, dtype)
    axes, dtype = as_axes("prod", axis, node), total_dtype(node.dtype, dtype)
    node = _masked("prod", cast.to(cast.to(node, dtype), dtypes.accumulator(dtype)), where, 1)
    for a in axes:
        node = _product_by_halves(node, a) if isinstance(simplest(node.shape[a]), int) else _running_product(node, a)
    if initial is not None:
        node = mul(node, cast.to(_initial("prod", initial, dtype), node.dtype))
    return _finish(cast.to(node, dtype), axes, keepdims)


@explained
def nanprod(x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False) -> Array:
    """The product of the elements that are not NaN."""
    factors = wrap(as_terms(x, dtype))
    axes = as_axes("nanprod", axis, factors._node)
    return prod(elementwise.where(elementwise.isnan(factors), True, factors), axes, dtype=dtype, keepdims=keepdims)


def _product_by_halves(x: Node, axis: int) -> Node:
    """A product by repeated halving. It only multiplies, so its derivatives of every order are right at zeros."""
    odd_ones = []
    while size := sizes_of(x)[axis]:
        half = size // 2
        if size % 2:
            odd_ones.append(views.slice_.along(x, axis, size - 1, 1))
        x = mul(views.slice_.along(x, axis, 0, half), views.slice_.along(x, axis, half, half))
    return functools.reduce(mul, odd_ones) if odd_ones else views.full(views.replaced(x.shape, axis, 1), 1, x.dtype)


def _running_product(x: Node, axis: int) -> Node:
    """A product by `cumprod`, for a dynamic axis, whose number of halvings is unknown. Its derivatives never divide."""
    if may_be_empty(x.shape[axis]):
        x = concatenate([views.full(views.replaced(x.shape, axis, 1), 1, x.dtype), x], axis)
    return views.slice_.along(cumulative_product(x, axis), axis, x.shape[axis] - 1, 1)


def require_elements(name: str, x: Node, axes: tuple[int, ...]) -> None:
    """Refuse what has no largest element."""
    require_order(name, x.dtype)
    if _count(x, axes) == 0:
        raise ShapeError(f"{name} has no answer for an empty axis, but got the shape {x.shape}.{here()}")


def _extreme(
    name: str, reduction: Reduction, x: ArrayLike, axis: Axes, keepdims: bool, initial: ArrayLike, where: ArrayLike
) -> Array:
    node = as_node(x)
    axes = as_axes(name, axis, node)
    require_elements(name, node, axes if initial is None else ())
    if where is not None and initial is None:
        raise ValueError(f"{name} has no answer if where leaves no elements. Pass initial too.{here()}")
    return _finish(_reduced(name, reduction, node, axes, initial, where), axes, keepdims)


@by_recipe
@explained
def max(
    x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, initial: ArrayLike = None, where: ArrayLike = None
) -> Array:
    """The largest element, or NaN if there is one. `where` needs `initial`."""
    return _extreme("max", reduce_max, x, axis, keepdims, initial, where)


@by_recipe
@explained
def min(
    x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, initial: ArrayLike = None, where: ArrayLike = None
) -> Array:
    """The smallest element, or NaN if there is one. `where` needs `initial`."""
    return _extreme("min", reduce_min, x, axis, keepdims, initial, where)


@by_recipe
@explained
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None) -> Array:
    """Whether some element is true."""
    node = as_node(x, bool_)
    axes = as_axes("any", axis, node)
    return _finish(reduce_max(_masked("any", node, where, False), axes), axes, keepdims)


@by_recipe
@explained
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None) -> Array:
    """Whether every element is true."""
    node = as_node(x, bool_)
    axes = as_axes("all", axis, node)
    return _finish(reduce_min(_masked("all", node, where, True), axes), axes, keepdims)


def _position(name: str, reduction: Reduction, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    node = as_node(x)
    axes = as_axes(name, None, node) if axis is None else (as_axis(name, axis, node),)
    require_elements(name, node, axes)
    count = _count(node, axes)
    numbers = views.reshape(views.iota(count), tuple([n if a in axes else 1 for a, n in enumerate(node.shape)]))
    found = or_(eq(node, reduction(node, axes)), ne(node, node))
    return _finish(reduce_min(select(found, numbers, count - 1), axes), axes, keepdims)


@by_recipe
@explained
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first position of the largest element, or of NaN."""
    return _position("argmax", reduce_max, x, axis, keepdims)


@by_recipe
@explained
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first position of the smallest element, or of NaN."""
    return _position("argmin", reduce_min, x, axis, keepdims)


@by_recipe
@explained
def mean(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False, where: ArrayLike = None
) -> Array:
    """The average, which is NaN for no elements. An integer `dtype` truncates the elements, and then their average."""
    x = x if dtype is None else wrap(as_node(x, as_dtype(dtype)))
    if dtype is not None and not dtypes.is_inexact(x.dtype):
        return mean(x, axis, dtype=dtypes.float64, keepdims=keepdims, where=where).astype(x.dtype)
    wide, result = widened("mean", x)
    axes = as_axes("mean", axis, wide._node)
    mask = None if where is None else wrap(_mask("mean", where, wide._node))
    total = sum(wide, axes, keepdims=keepdims, where=mask)
    count = _count(wide._node, axes) if mask is None else sum(mask, axes, dtype=dtypes.int64, keepdims=keepdims)
    if dtypes.is_complex(result):  # part by part, so that a NaN or an infinity in one stays out of the other
        return wrap(complex_((total.real / count)._node, (total.imag / count)._node))
    return (total / count).astype(result)


def _scaled_variance(
    name: str, x: ArrayLike, axis: Axes, correction: float, ddof: float, scaling: Scaling
) -> tuple[Array, Array, tuple[int, ...], DType]:
    """The variance of `x` times a scale, that scale, the axes, which both keep, and the dtype to give the result."""
    if correction and ddof:
        raise ValueError(f"correction and ddof are one option, but got {correction} and {ddof}. Pass one.{here()}")
    wide, result = widened(name, x)
    axes = as_axes(name, axis, wide._node)
    (_, deviations, _, scale), count = centred(wide, axes, scaling), _count(wide._node, axes)
    variance = squared_magnitude(deviations).mean(axes, keepdims=True)
    if lost := correction or ddof:
        variance = variance * count / (count - lost if count - lost > 0 else math.nan)
    return variance, scale, axes, dtypes.real_dtype(result)


@by_recipe
@explained
def var(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    """The variance. `correction`, or `ddof` as NumPy calls it, is taken from the count. If none is left, NaN."""
    variance, scale, axes, dtype = _scaled_variance("var", x, axis, correction, ddof, variance_scale)
    return _finish(cast.to((variance / (scale * scale))._node, dtype), axes, keepdims)


@by_recipe
@explained
def std(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    """The standard deviation, even where the variance would overflow or underflow."""
    variance, scale, axes, dtype = _scaled_variance("std", x, axis, correction, ddof, safe_scale)
    return _finish(cast.to((root(variance) / scale)._node, dtype), axes, keepdims)


def finite_peak(x: Array, axes: tuple[int, ...]) -> Array:
    """What to subtract before `exp`: the largest element if that is finite, as a constant."""
    peak = wrap(reduce_max(views.stop_gradient(real_part(x._node)), axes))
    return elementwise.where(elementwise.isfinite(peak), peak, 0)


def _weighted_exponentials(x: Array, weights: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """`weights * exp(x - peak)`, and the peak. A term of weight 0 is 0, and has no say in the peak."""
    counts = weights != 0
    peak = finite_peak(elementwise.where(counts, x, -math.inf), axes)
    # Such a term keeps its exponent unless that would overflow, since the derivative by its weight needs it.
    fits = (x - peak).real < math.log(finfo(x.dtype).max / 2)
    return weights * elementwise.exp(elementwise.where(counts | fits, x - peak, -math.inf)), peak


@overload
def logsumexp(
    x: ArrayLike,
    /,
    axis: Axes = None,
    b: ArrayLike = None,
    *,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
) -> Array: ...
@overload
def logsumexp(
    x: ArrayLike, /, axis: Axes = None, b: ArrayLike = None, *, keepdims: bool = False, return_sign: Literal[True]
) -> tuple[Array, Array]: ...
@by_recipe
@explained
def logsumexp(
    x: ArrayLike, /, axis: Axes = None, b: ArrayLike = None, *, keepdims: bool = False, return_sign: bool = False
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(x)))`, without overflow. The weights `b` broadcast with `x`, and are 1 by default.

    A negative sum gives NaN. With `return_sign`, the result is the logarithm of the sum's size, and its sign.
    """
    if b is not None:
        pair = promote("logsumexp", (x, b), "f")
        if views.broadcast_shapes(*(node.shape for node in pair)) is None:
            raise ShapeError(f"logsumexp needs b to broadcast with {pair[0].shape}, but got {pair[1].shape}.{here()}")
        x, b = (wrap(views.broadcast(node, views.common_shape("logsumexp", pair))) for node in pair)
    wide, result = widened("logsumexp", x)
    axes = as_axes("logsumexp", axis, wide._node)
    if b is None:
        peak = finite_peak(wide, axes)
        terms = elementwise.exp(wide - peak)
    else:
        terms, peak = _weighted_exponentials(wide, b, axes)
    total = sum(terms, axes, keepdims=True)
    if not return_sign:
        return _finish(as_node(elementwise.log(total) + peak, result), axes, keepdims)
    size = as_node(elementwise.log(abs(total)) + peak, dtypes.real_dtype(result))
    return _finish(size, axes, keepdims), _finish(as_node(elementwise.sign(total), result), axes, keepdims)


def allclose(x: ArrayLike, y: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere."""
    return all(elementwise.isclose(x, y, rtol, atol, equal_nan))


def array_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Whether the shapes and all the elements are equal."""
    first, second = promote("array_equal", (x, y), compares=True)
    return all(wrap(eq(first, second)) if first.shape == second.shape else False)
