"""Counter-based random numbers, from the Threefry cipher.

A key is a uint32 array of shape (2,), and the same key gives the same numbers. With no key, a function
advances a global state. That state is a `Ref`, so it works under `jit`, and lanes differ under `vmap`.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from treadle.core.array import Array, wrap
from treadle.core.cells import lane_salt
from treadle.core.convert import as_node, number_kind, weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import edges_lock
from treadle.ir.scope import here
from treadle.ir.trace import Cell
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    as_axis,
    as_dtype,
    as_shape,
    refusal,
    require_kind,
    sizes_of,
)
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.cumulative import cummax, cumsum
from treadle.ops.indexing import take
from treadle.ops.shapes import broadcast_to, moveaxis, stack
from treadle.ops.sorting import argsort, searchsorted
from treadle.primitives.threefry import threefry
from treadle.primitives.views import broadcast_shapes, iota
from treadle.runtime.buffer import Buffer

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "cauchy",
    "choice",
    "exponential",
    "fold_in",
    "get_state",
    "gumbel",
    "key",
    "laplace",
    "logistic",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "split",
    "truncated_normal",
    "uniform",
]

P = ParamSpec("P")


def _initial_state() -> Ref:
    """The seed, and how many draws have been made from it. It takes none of the allocator's memory."""
    node = given((2,), uint64)
    node.data = Buffer.around(np.array([int.from_bytes(os.urandom(8)), 0], uint64))
    return ref_to(Cell(node, shared=True))


_state = _initial_state()


def _word(name: str, value: ArrayLike) -> Array:
    """An integer as a uint64, wrapping if it is negative."""
    if number_kind(value) == "i":
        return asarray(value % 2**64, uint64)
    array = asarray(value, int64 if weak_kind(value) == "i" else None)
    if array.shape or not dtypes.is_integer(array.dtype):
        raise DTypeError(f"{name} needs one integer, but got {array.dtype} of shape {array.shape}.{here()}")
    return array.astype(uint64)


def _encrypt(word: Array, counters: Array) -> Array:
    return wrap(threefry(as_node(word), as_node(counters)))


def _packed(key: ArrayLike | None) -> Array:
    """A key as one word. With None, the next from the global state."""
    if key is None:
        with edges_lock:
            state = _state[...]
            _state[...] = state + arange(2, dtype=uint64)
        return _encrypt(_encrypt(state[0], state[1]), wrap(lane_salt.read()))
    words = asarray(key)
    if (words.shape, words.dtype) != ((2,), uint32):
        raise DTypeError(
            f"A key is uint32 of shape (2,), but got {words.dtype} of shape {words.shape}. "
            f"Make one with td.random.key(seed), and use vmap for many.{here()}"
        )
    return (words[0].astype(uint64) << 32) | words[1].astype(uint64)


def _unpacked(words: Array) -> Array:
    return stack([words >> 32, words], axis=-1).astype(uint32)


def _keyed_by_name(function: Callable[P, Array]) -> Callable[P, Array]:
    """Refuses a key in the first place, where JAX has it. Here it would pass for a shape, or for two items."""
    name, first, checked = function.__name__, function.__code__.co_varnames[0], explained(function)

    @functools.wraps(function)
    def draw(*args: P.args, **options: P.kwargs) -> Array:
        if args and "key" not in options and type(x := args[0]) is Array and (x.dtype, sizes_of(x)) == (uint32, (2,)):
            raise TypeError(f"{name} takes the key by name, and not first: {name}({first}, key=key).{here()}")
        return checked(*args, **options)

    return draw


def _require_shape_first(name: str, shape: Any, low: Any, high: Any) -> None:
    """Refuses NumPy's order, `(low, high, size)`, where the first two make a range and the last two do not."""
    is_range = number_kind(shape) and number_kind(low) and shape < low
    if is_range and (isinstance(high, tuple) or (number_kind(high) and high <= low)):
        raise ValueError(
            f"{name} takes the shape first, but got the shape {shape}, low={low} and high={high}. "
            f"Write {name}(shape, low, high), with a tuple for the shape.{here()}"
        )


def _sizes(name: str, shape: ShapeLike | None, *parameters: Array) -> tuple[int, ...]:
    """The shape of a draw, to which its parameters must broadcast. None and `()` stand for their own."""
    if isinstance(shape, float):
        raise DTypeError(f"{name} takes the shape first, but got {shape}. Write {name}(shape, ...).{here()}")
    sizes = () if shape is None else as_shape(name, shape)
    common: Any = sizes
    for parameter in parameters:
        common = broadcast_shapes(common, sizes_of(parameter))
        if common is None or (sizes and common != sizes):
            target = f"to the shape {sizes}" if sizes else "together"
            found = " and ".join(str(x.shape) for x in parameters)
            raise ShapeError(f"{name} needs parameters that broadcast {target}, but got {found}.{here()}")
    return sizes or common


def _real(name: str, x: ArrayLike, dtype: DType) -> Array:
    """A parameter of a distribution. Python numbers go straight to the dtype."""
    if weak_kind(x) in (None, "c") and not isinstance(x, list | tuple):
        require_kind(name, "biuf", asarray(x).dtype)
    return asarray(x, dtype)


def _draw(name: str, shape: ShapeLike | None, key: ArrayLike | None) -> Array:
    """64 random bits for each element."""
    sizes = _sizes(name, shape)
    return _encrypt(_packed(key), wrap(iota(math.prod(sizes))).astype(uint64).reshape(sizes))


def key(seed: ArrayLike) -> Array:
    """The key for an integer."""
    return _unpacked(_word("key", seed))


@explained
def split(key: ArrayLike, n: int = 2) -> Array:
    """`n` new keys, stacked."""
    return _unpacked(_draw("split", n, asarray(key)))


def fold_in(key: ArrayLike, i: ArrayLike) -> Array:
    """A new key for each integer `i`."""
    return _unpacked(_encrypt(_packed(asarray(key)), _word("fold_in", i)))


def seed(n: ArrayLike) -> None:
    """Start the global state afresh from an integer."""
    _state[...] = _word("seed", n) * arange(1, -1, -1, dtype=uint64)


def get_state() -> Array:
    """The global state, for `set_state`."""
    return _state[...]


def set_state(state: ArrayLike) -> None:
    """Restore what `get_state` gave."""
    array = asarray(state)
    if (array.shape, array.dtype) != (_state.shape, _state.dtype):
        raise ShapeError(f"set_state needs what get_state gives, but got {array.dtype} of {array.shape}.{here()}")
    _state[...] = array


def _dtype(name: str, dtype: DTypeLike, kinds: str, description: str) -> DType:
    """The checked dtype of a draw. None stands for the default dtype of the first of the `kinds`."""
    chosen = dtypes.DEFAULT[kinds[0]] if dtype is None else as_dtype(dtype)
    if dtypes.KIND[chosen] not in kinds:
        raise DTypeError(f"{name} needs {description} dtype, but got {chosen}.{here()}")
    return chosen


@_keyed_by_name
def bits(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = uint32) -> Array:
    """Uniformly random unsigned integers."""
    dtype = _dtype("bits", dtype, "u", "an unsigned")
    words = _draw("bits", shape, key)
    return words if dtype is uint64 else (words ^ (words >> 32)).astype(dtype)


def _fraction(words: Array, dtype: DType) -> Array:
    """A float in [0, 1), from as many of the top bits as the dtype holds exactly."""
    precision = {dtypes.bfloat16: 8, dtypes.float16: 11, float32: 24, float64: 53}[dtype]
    top = (words >> (64 - precision)).astype(int64 if dtype is float64 else int32)
    return top.astype(dtypes.accumulator(dtype)) * 2.0**-precision


@_keyed_by_name
def uniform(
    shape: ShapeLike | None = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = None,
) -> Array:
    """Uniform in `[low, high)`."""
    _require_shape_first("uniform", shape, low, high)
    dtype = _dtype("uniform", dtype, "f", "a floating-point")
    low, high = _real("uniform", low, dtype), _real("uniform", high, dtype)
    fraction = _fraction(_draw("uniform", _sizes("uniform", shape, low, high), key), dtype)
    low, high = broadcast_to(low, fraction.shape), broadcast_to(high, fraction.shape)
    value = ops.maximum(low * (1 - fraction) + high * fraction, ops.minimum(low, high)).astype(dtype)
    return ops.where((value >= high) & (low <= high), low, value)  # rounding can reach the end that is left out


@_keyed_by_name
def normal(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Normal with mean 0 and variance 1, by the Box-Muller transform."""
    dtype = _dtype("normal", dtype, "f", "a floating-point")
    wide, words = dtypes.accumulator(dtype), _draw("normal", shape, key)
    more = _encrypt(words, words) if wide is float64 else words << 32
    chance = 1 - _fraction(words, wide)  # that the radius is larger
    if wide is float32:  # 24 bits would end the tails at 5.8, so the 16 that go unused divide the last step
        high, low = (words >> 32).astype(int32), words.astype(int32)
        spare = ((high & 0xFF) << 8) | (low & 0xFF)
        chance = ops.where(chance == 2.0**-24, (spare + 1).astype(float32) * 2.0**-40, chance)
    radius = ops.sqrt(-2 * ops.log(chance))
    return (radius * ops.cos(2 * math.pi * _fraction(more, wide))).astype(dtype)


def _open_fraction(name: str, shape: ShapeLike | None, key: ArrayLike | None) -> Array:
    """A float64 in (0, 1), which is as likely to be `u` as `1 - u`."""
    return ((_draw(name, shape, key) >> 12).astype(int64).astype(float64) + 0.5) * 2.0**-52


def _from_quantiles(
    name: str, shape: ShapeLike | None, key: ArrayLike | None, dtype: DTypeLike, quantile: Callable[[Array], Array]
) -> Array:
    """Sample by the inverse CDF, in float64 whatever the dtype, so that the tails reach as far as they should."""
    dtype = _dtype(name, dtype, "f", "a floating-point")
    return quantile(_open_fraction(name, shape, key)).astype(dtype)


@_keyed_by_name
def exponential(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Exponential, with the density `exp(-x)` above 0."""
    return _from_quantiles("exponential", shape, key, dtype, lambda u: -ops.log(u))


@_keyed_by_name
def gumbel(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Gumbel, with the distribution function `exp(-exp(-x))`."""
    return _from_quantiles("gumbel", shape, key, dtype, lambda u: -ops.log(-ops.log(u)))


@_keyed_by_name
def laplace(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Laplace, with the density `exp(-abs(x)) / 2`."""
    return _from_quantiles("laplace", shape, key, dtype, lambda u: ops.sign(0.5 - u) * ops.log1p(-abs(2 * u - 1)))


@_keyed_by_name
def logistic(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Logistic, with the distribution function `sigmoid(x)`."""
    return _from_quantiles("logistic", shape, key, dtype, lambda u: ops.log(u / (1 - u)))


@_keyed_by_name
def cauchy(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = None) -> Array:
    """Cauchy, with the density `1 / (pi * (1 + x * x))`."""
    return _from_quantiles("cauchy", shape, key, dtype, lambda u: -ops.cos(math.pi * u) / ops.sin(math.pi * u))


def _log_density(x: Array) -> Array:
    return -0.5 * (x * x + math.log(2 * math.pi))


def _log_tail(x: Array) -> Array:
    """The logarithm of the chance that a normal draw is above `x`."""
    near, far = ops.minimum(x, 4), ops.clip(x, 4, 1e12)
    numerator, denominator = far, asarray(1, float64)
    for term in range(20, 0, -1):  # the density over the tail is x + 1 / (x + 2 / (x + ...))
        numerator, denominator = far * numerator + term * denominator, numerator
    by_fraction = _log_density(far) - ops.log(numerator / denominator)
    return ops.where(x < 4, ops.log(0.5 - 0.5 * ops.erf(near * math.sqrt(0.5))), by_fraction)


def _from_log_tail(log_tail: Array) -> Array:
    """The inverse of `_log_tail` for a chance of at most a half, by Newton's method."""
    t = ops.sqrt(-2 * log_tail)
    x = t - (2.30753 + 0.27061 * t) / (1 + 0.99229 * t + 0.04481 * t * t)  # Hastings's estimate
    for _ in range(3):
        reached = _log_tail(x)
        x = x + (reached - log_tail) * ops.exp(reached - _log_density(x))
    return x


@_keyed_by_name
def truncated_normal(
    shape: ShapeLike | None = (),
    low: ArrayLike = -2.0,
    high: ArrayLike = 2.0,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = None,
) -> Array:
    """`normal`, given that it lies in `[low, high]`. Either bound may be infinite, or far out in a tail."""
    if number_kind(low) and number_kind(high) and not low <= high:
        raise ValueError(f"truncated_normal needs low <= high, but got {low} and {high}.{here()}")
    low, high = _real("truncated_normal", low, float64), _real("truncated_normal", high, float64)

    def quantile(u: Array) -> Array:
        above, below = (
            ops.logaddexp(ops.log1p(-u) + _log_tail(sign * low), ops.log(u) + _log_tail(sign * high))
            for sign in (1, -1)
        )
        size = _from_log_tail(ops.where(above < below, above, below))
        value = ops.clip(ops.where(above < below, size, -size), low, high)
        return ops.where(low <= high, value, math.nan)

    return _from_quantiles("truncated_normal", _sizes("truncated_normal", shape, low, high), key, dtype, quantile)


@_keyed_by_name
def bernoulli(shape: ShapeLike | None = (), p: ArrayLike = 0.5, *, key: ArrayLike | None = None) -> Array:
    """True with probability `p`, which is rounded down to a multiple of 2**-62."""
    p = _real("bernoulli", p, float64)
    words = _draw("bernoulli", _sizes("bernoulli", shape, p), key)
    return (words >> 2).astype(int64) < (p * 2.0**62).astype(int64)


def _high_product(x: Array, y: Array) -> Array:
    """The upper 64 bits of a product of uint64s."""
    half = 2**32 - 1
    middle = (x >> 32) * (y & half) + ((x & half) * (y & half) >> 32)
    return (x >> 32) * (y >> 32) + (middle >> 32) + (((x & half) * (y >> 32) + (middle & half)) >> 32)


def _below(span: Array, words: Array) -> Array:
    """A uniform integer below `span`, from 128 random bits. With 64, a huge span would favour some values twofold."""
    low = span * words
    carry = low + _high_product(span, _encrypt(words, words)) < low
    return _high_product(span, words) + carry.astype(uint64)


@_keyed_by_name
def randint(
    shape: ShapeLike | None,
    low: ArrayLike,
    high: ArrayLike,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = int32,
) -> Array:
    """Uniform integers in `[low, high)`."""
    _require_shape_first("randint", shape, low, high)
    dtype = _dtype("randint", dtype, "iu", "an integer")
    if any(dtypes.is_inexact(asarray(bound).dtype) for bound in (low, high) if weak_kind(bound) != "i"):
        raise DTypeError(f"randint needs integer bounds.{here()}")
    if number_kind(low) and number_kind(high) and low >= high:
        raise ValueError(f"randint needs low < high, but got {low} and {high}.{here()}")
    low, high = (asarray(bound) if isinstance(bound, list | tuple) else bound for bound in (low, high))
    first, last = asarray(low, dtype), asarray(high - 1, dtype)
    words = _draw("randint", _sizes("randint", shape, first, last), key)
    span = last.astype(uint64) - first.astype(uint64) + 1
    if not (number_kind(low) and number_kind(high)):
        is_unusable = (first != low) | (last != high - 1) | ops.greater_equal(low, high)
        message = f"randint needs low < high, with the range between them within {dtype}."
        span = span + refusal(is_unusable, message).astype(uint64)
    offsets = _below(span, words) if dtype.itemsize == 8 else words % span
    values = first.astype(uint64) + ops.where(span == 0, words, offsets)
    return values.astype(dtype)


@_keyed_by_name
def categorical(logits: ArrayLike, axis: int = -1, *, key: ArrayLike | None = None) -> Array:
    """For each row of unnormalised log-probabilities, an index drawn from it, by the Gumbel-max trick."""
    scores = moveaxis(logits, axis, -1)
    return (_real("categorical", scores, float64) + gumbel(scores.shape, key=key, dtype=float64)).argmax(-1)


def _population(name: str, x: ArrayLike, axis: int) -> tuple[Array, int]:
    """What to draw from, where an integer stands for its `arange`, and how many there are."""
    items = asarray(x, int64 if number_kind(x) == "i" else None)
    if not items.shape:
        items = arange(*as_shape(name, (x,)))
    return items, sizes_of(items)[as_axis(name, axis, items._node)]


def _shuffled(count: int, key: ArrayLike | None) -> Array:
    """A uniform permutation. The sort keys never tie: a cipher maps distinct counters to distinct words."""
    return argsort(_draw("permutation", count, key))


@_keyed_by_name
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
    return searchsorted(totals[:-1] / totals[-1], _open_fraction("choice", sizes, key)) + zero


@_keyed_by_name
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
    (items, count), sizes = _population("choice", x, axis), _sizes("choice", shape)
    wanted = math.prod(sizes)
    if count < (1 if replace else max(wanted, 1)):
        raise ValueError(f"choice cannot draw {wanted} from {count} with replace={replace}.{here()}")
    if p is None:
        chosen = randint(sizes, 0, count, key=key, dtype=int64) if replace else _shuffled(count, key)[:wanted]
        return take(items, chosen.reshape(sizes), axis)
    weights = _real("choice", p, float64)
    if sizes_of(weights) != (count,):
        raise ShapeError(f"choice needs a weight for each of {count} items, but got the shape {weights.shape}.{here()}")
    return take(items, _weighted(weights, sizes, replace, key), axis)
