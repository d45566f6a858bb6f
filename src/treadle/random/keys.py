"""Keys, the global state, and the random bits that every draw starts from."""

from __future__ import annotations

import math
import os

import numpy as np

from treadle.core.array import Array, wrap
from treadle.core.cells import lane_salt
from treadle.core.convert import as_node, number_kind, weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.ir import dtypes
from treadle.ir.dtypes import int64, uint32, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import edges_lock
from treadle.ir.scope import here
from treadle.ir.trace import Cell
from treadle.ops.advice import explained
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
)
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.shapes import stack
from treadle.primitives.threefry import threefry
from treadle.primitives.views import iota
from treadle.random.arguments import draw_dtype, draw_shape, keyed_by_name
from treadle.runtime.buffer import Buffer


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


def encrypt(word: Array, counters: Array) -> Array:
    return wrap(threefry(as_node(word), as_node(counters)))


def _packed(key: ArrayLike | None) -> Array:
    """A key as one word. With None, the next from the global state."""
    if key is None:
        with edges_lock:
            state = _state[...]
            _state[...] = state + arange(2, dtype=uint64)
        return encrypt(encrypt(state[0], state[1]), wrap(lane_salt.read()))
    words = asarray(key)
    if (words.shape, words.dtype) != ((2,), uint32):
        raise DTypeError(
            f"A key is uint32 of shape (2,), but got {words.dtype} of shape {words.shape}. "
            f"Make one with td.random.key(seed), and use vmap for many.{here()}"
        )
    return (words[0].astype(uint64) << 32) | words[1].astype(uint64)


def _unpacked(words: Array) -> Array:
    return stack([words >> 32, words], axis=-1).astype(uint32)


def random_words(name: str, shape: ShapeLike | None, key: ArrayLike | None) -> Array:
    """64 random bits for each element."""
    sizes = draw_shape(name, shape)
    return encrypt(_packed(key), wrap(iota(math.prod(sizes))).astype(uint64).reshape(sizes))


def key(seed: ArrayLike) -> Array:
    """The key for an integer."""
    return _unpacked(_word("key", seed))


@explained
def split(key: ArrayLike, n: int = 2) -> Array:
    """`n` new keys, stacked."""
    return _unpacked(random_words("split", n, asarray(key)))


def fold_in(key: ArrayLike, i: ArrayLike) -> Array:
    """A new key for each integer `i`."""
    return _unpacked(encrypt(_packed(asarray(key)), _word("fold_in", i)))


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


@keyed_by_name
def bits(shape: ShapeLike | None = (), *, key: ArrayLike | None = None, dtype: DTypeLike = uint32) -> Array:
    """Uniformly random unsigned integers."""
    dtype = draw_dtype("bits", dtype, "u", "an unsigned")
    words = random_words("bits", shape, key)
    return words if dtype is uint64 else (words ^ (words >> 32)).astype(dtype)
