"""Counter-based random numbers, from the Threefry cipher.

A key is a uint32 array of shape (2,), and the same key gives the same numbers. With no key, a function
advances a global state. That state is a `Ref`, so it works under `jit`, and lanes differ under `vmap`.
"""

from __future__ import annotations

import math
import os

import numpy as np

from treadle.core.array import Array, wrap
from treadle.core.cells import lane_salt
from treadle.core.convert import as_node, number_kind, weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.ir import dtypes
from treadle.ir.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.leaves import given
from treadle.ir.node import edges_lock
from treadle.ir.scope import here
from treadle.ir.trace import Cell
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, DTypeLike, ShapeLike, as_dtype, as_shape
from treadle.ops.creation import arange, asarray
from treadle.ops.shapes import broadcast_to, moveaxis, stack
from treadle.primitives.checks import in_range
from treadle.primitives.threefry import threefry
from treadle.primitives.views import iota
from treadle.runtime.buffer import Buffer

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "get_state",
    "key",
    "normal",
    "randint",
    "seed",
    "set_state",
    "split",
    "uniform",
]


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


def _draw(name: str, shape: ShapeLike, key: ArrayLike | None) -> Array:
    """64 random bits for each element."""
    if isinstance(shape, Array) and (shape.shape, shape.dtype) == ((2,), uint32):
        raise TypeError(f"{name} takes the shape first, and the key by name: {name}(shape, key=key).{here()}")
    sizes = as_shape(name, shape)
    return _encrypt(_packed(key), wrap(iota(math.prod(sizes))).astype(uint64).reshape(sizes))


def key(seed: ArrayLike) -> Array:
    """The key for an integer."""
    return _unpacked(_word("key", seed))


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
    chosen = as_dtype(dtype)
    if dtypes.KIND[chosen] not in kinds:
        raise DTypeError(f"{name} needs {description} dtype, but got {chosen}.{here()}")
    return chosen


def bits(shape: ShapeLike = (), *, key: ArrayLike | None = None, dtype: DTypeLike = uint32) -> Array:
    """Uniformly random unsigned integers."""
    dtype = _dtype("bits", dtype, "u", "an unsigned")
    words = _draw("bits", shape, key)
    return words if dtype is uint64 else (words ^ (words >> 32)).astype(dtype)


def _fraction(words: Array, dtype: DType) -> Array:
    """In [0, 1), from as many of the top bits as the dtype holds exactly."""
    precision = {dtypes.bfloat16: 8, dtypes.float16: 11, float32: 24, float64: 53}[dtype]
    top = (words >> (64 - precision)).astype(int64 if dtype is float64 else int32)
    return top.astype(dtypes.accumulator(dtype)) * 2.0**-precision


def uniform(
    shape: ShapeLike = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = float32,
) -> Array:
    """Uniform in `[low, high)`."""
    dtype = _dtype("uniform", dtype, "f", "a floating-point")
    fraction = _fraction(_draw("uniform", shape, key), dtype)
    low, high = (broadcast_to(asarray(bound, dtype), fraction.shape) for bound in (low, high))
    value = ops.maximum(low * (1 - fraction) + high * fraction, ops.minimum(low, high)).astype(dtype)
    return ops.where((value >= high) & (low <= high), low, value)  # rounding can reach the end that is left out


def normal(shape: ShapeLike = (), *, key: ArrayLike | None = None, dtype: DTypeLike = float32) -> Array:
    """Normal with mean 0 and variance 1, by the Box-Muller transform."""
    dtype = _dtype("normal", dtype, "f", "a floating-point")
    wide, words = dtypes.accumulator(dtype), _draw("normal", shape, key)
    more = _encrypt(words, words) if wide is float64 else words << 32
    radius = ops.sqrt(-2 * ops.log(1 - _fraction(words, wide)))
    return (radius * ops.cos(2 * math.pi * _fraction(more, wide))).astype(dtype)


def bernoulli(shape: ShapeLike = (), p: ArrayLike = 0.5, *, key: ArrayLike | None = None) -> Array:
    """True with probability `p`."""
    fraction = _fraction(_draw("bernoulli", shape, key), float32)
    return fraction < broadcast_to(p, fraction.shape)


def randint(
    shape: ShapeLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    key: ArrayLike | None = None,
    dtype: DTypeLike = int32,
) -> Array:
    """Uniform integers in `[low, high)`."""
    dtype = _dtype("randint", dtype, "iu", "an integer")
    if any(dtypes.is_float(asarray(bound).dtype) for bound in (low, high) if weak_kind(bound) != "i"):
        raise DTypeError(f"randint needs integer bounds.{here()}")
    if number_kind(low) and number_kind(high) and low >= high:
        raise ValueError(f"randint needs low < high, but got {low} and {high}.{here()}")
    first, last = asarray(low, dtype), asarray(high - 1, dtype)
    words, span = _draw("randint", shape, key), last.astype(uint64) - first.astype(uint64) + 1
    if not (number_kind(low) and number_kind(high)):
        is_unusable = (first != low) | (last != high - 1) | ops.greater_equal(low, high)
        message = f"randint needs low < high, with the range between them within {dtype}."
        span = span + wrap(in_range(as_node(is_unusable, int64), 0, 0, "value", message)).astype(uint64)
    values = first.astype(uint64) + ops.where(span == 0, words, words % span)
    return broadcast_to(values, words.shape).astype(dtype)


def categorical(logits: ArrayLike, axis: int = -1, *, key: ArrayLike | None = None) -> Array:
    """For each row of unnormalised log-probabilities, an index drawn from it, by the Gumbel-max trick."""
    scores = moveaxis(logits, axis, -1)
    fraction = _fraction(_draw("categorical", scores.shape, key), float64) + 2.0**-54
    return (scores.astype(float64) - ops.log(-ops.log(ops.minimum(fraction, 1 - 2.0**-53)))).argmax(-1)
