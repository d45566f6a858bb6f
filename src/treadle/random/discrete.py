"""Draws of booleans, of integers, and of the items of an array."""

from __future__ import annotations

import math

from treadle.core.array import Array
from treadle.core.convert import number_kind, weak_kind
from treadle.ir import dtypes
from treadle.ir.dtypes import float64, int32, int64, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import here
from treadle.ops import elementwise as ops
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    as_axis,
    as_shape,
    refusal,
    sizes_of,
)
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.cumulative import cummax, cumsum
from treadle.ops.indexing import take
from treadle.ops.shapes import moveaxis
from treadle.ops.sorting import argsort, searchsorted
from treadle.random.arguments import as_parameter, draw_dtype, draw_shape, keyed_by_name, require_shape_first
from treadle.random.continuous import exponential, gumbel, open_fraction
from treadle.random.keys import encrypt, random_words


@keyed_by_name
def bernoulli(shape: ShapeLike | None = (), p: ArrayLike = 0.5, *, key: ArrayLike | None = None) -> Array:
    """True with probability `p`, which is rounded down to a multiple of 2**-62."""
    p = as_parameter("bernoulli", p, float64)
    words = random_words("bernoulli", draw_shape("bernoulli", shape, p), key)
    return (words >> 2).astype(int64) < (p * 2.0**62).astype(int64)


def _high_product(x: Array, y: Array) -> Array:
    """The upper 64 bits of a product of uint64s."""
    half = 2**32 - 1
    middle = (x >> 32) * (y & half) + ((x & half) * (y & half) >> 32)
    return (x >> 32) * (y >> 32) + (middle >> 32) + (((x & half) * (y >> 32) + (middle & half)) >> 32)


def _below(span: Array, words: Array) -> Array:
    """A uniform integer below `span`, from 128 random bits. With 64, a huge span would favour some values twofold."""
    low = span * words
    carry = low + _high_product(span, encrypt(words, words)) < low
    return _high_product(span, words) + carry.astype(uint64)


@keyed_by_name
def randint(
    shape: ShapeLike | None,
    low: ArrayLike,
    high: ArrayLike,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = int32,
) -> Array:
    """Uniform integers in `[low, high)`."""
    require_shape_first("randint", shape, low, high)
    dtype = draw_dtype("randint", dtype, "iu", "an integer")
    if any(dtypes.is_inexact(asarray(bound).dtype) for bound in (low, high) if weak_kind(bound) != "i"):
        raise DTypeError(f"randint needs integer bounds.{here()}")
    if number_kind(low) and number_kind(high) and low >= high:
        raise ValueError(f"randint needs low < high, but got {low} and {high}.{here()}")
    low, high = (asarray(bound) if isinstance(bound, list | tuple) else bound for bound in (low, high))
    first, last = asarray(low, dtype), asarray(high - 1, dtype)
    words = random_words("randint", draw_shape("randint", shape, first, last), key)
    span = last.astype(uint64) - first.astype(uint64) + 1
    if not (number_kind(low) and number_kind(high)):
        is_unusable = (first != low) | (last != high - 1) | ops.greater_equal(low, high)
        message = f"randint needs low < high, with the range between them within {dtype}."
        span = span + refusal(is_unusable, message).astype(uint64)
    offsets = _below(span, words) if dtype.itemsize == 8 else words % span
    values = first.astype(uint64) + ops.where(span == 0, words, offsets)
    return values.astype(dtype)


@keyed_by_name
def categorical(logits: ArrayLike, axis: int = -1, *, key: ArrayLike | None = None) -> Array:
    """For each row of unnormalised log-probabilities, an index drawn from it, by the Gumbel-max trick."""
    scores = moveaxis(logits, axis, -1)
    return (as_parameter("categorical", scores, float64) + gumbel(scores.shape, key=key, dtype=float64)).argmax(-1)


def _population(name: str, x: ArrayLike, axis: int) -> tuple[Array, int]:
    """What to draw from, where an integer stands for its `arange`, and how many there are."""
    items = asarray(x, int64 if number_kind(x) == "i" else None)
    if not items.shape:
        items = arange(*as_shape(name, (x,)))
    return items, sizes_of(items)[as_axis(name, axis, items._node)]


def _shuffled(count: int, key: ArrayLike | None) -> Array:
    """A uniform permutation. The sort keys never tie: a cipher maps distinct counters to distinct words."""
    return argsort(random_words("permutation", count, key))


@keyed_by_name
def permutation(x: ArrayLike, axis: int = 0, *, key: ArrayLike | None = None) -> Array:
    """The slices of an array along an axis in a random order. An integer stands for its `arange`."""
    items, count = _population("permutation", x, axis)
    return take(items, _shuffled(count, key), axis)


def _weighted(p: Array, sizes: tuple[int, ...], replace: bool, key: ArrayLike | None) -> Array:
    wanted = min(math.prod(sizes), 1) if replace else math.prod(sizes)
    is_unusable = (p < 0).any() | ~ops.isfinite(p.sum()) | ((p > 0).sum(dtype=int64) < wanted)
    zero = refusal(is_unusable, f"choice needs finite weights, none negative, and at least {wanted} above 0.")
    if not replace:  # a race, in which each item arrives after a wait whose rate is its weight
        order = argsort(ops.log(exponential(p.shape, key=key, dtype=float64)) - ops.log(p))
        return order[:wanted].reshape(sizes) + zero
    totals = cumsum(p)
    # A sum that is added up in blocks may change in its last bit across a weight of 0.
    totals = cummax(ops.where(p > 0, totals, 0))
    return searchsorted(totals[:-1] / totals[-1], open_fraction(random_words("choice", sizes, key))) + zero


@keyed_by_name
def choice(
    x: ArrayLike,
    shape: ShapeLike | None = (),
    replace: bool = True,
    p: ArrayLike = None,
    axis: int = 0,
    *,
    key: ArrayLike | None = None,
) -> Array:
    """Slices of an array along an axis, drawn evenly or in proportion to `p`. An integer stands for its `arange`."""
    (items, count), sizes = _population("choice", x, axis), draw_shape("choice", shape)
    wanted = math.prod(sizes)
    if count < (1 if replace else max(wanted, 1)):
        raise ValueError(f"choice cannot draw {wanted} from {count} with replace={replace}.{here()}")
    if p is None:
        chosen = randint(sizes, 0, count, key=key, dtype=int64) if replace else _shuffled(count, key)[:wanted]
        return take(items, chosen.reshape(sizes), axis)
    weights = as_parameter("choice", p, float64)
    if sizes_of(weights) != (count,):
        raise ShapeError(f"choice needs a weight for each of {count} items, but got the shape {weights.shape}.{here()}")
    return take(items, _weighted(weights, sizes, replace, key), axis)
