"""Checks the arguments of attention, and records it as one node. Narrow floats are computed in float32."""

from __future__ import annotations

import math

from treadle import random
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, Symbolic, example, is_supposed, larger
from treadle.nn.arguments import widened_real
from treadle.nn.layers import require_probability
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, as_int, as_ints, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.precision import narrowed
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import cast
from treadle.primitives.views import broadcast_shapes, reshape
from treadle.rewrites import attention as composite

__all__ = ["attention"]

#: Further than any two keys are apart, and small enough to add to a position.
_FAR = 1 << 60


@explained
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
    key_lengths: ArrayLike = None,
    window: int | tuple[int, int] | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, on arrays of shape `(batch, heads, seq, dim)`.

    `k` and `v` may have fewer heads, each serving a group of query heads. A boolean mask keeps what is
    True, and a float mask is added. `causal` aligns the last query with the last key. A query that may
    see no key gives zeros. `dropout_p` is the share of the weights to drop.

    `key_lengths` is the number of valid keys, for all or for each row of the batch, as in a KV cache. The others are
    never read, and the last query is aligned with the last valid key. With `window`, a query sees only the keys that
    are fewer than that many places from its own, or with a pair, that many before it and that many after.
    """
    operands, form, dtype = attention_operands(q, k, v, mask, causal, scale, dropout_p, key_lengths)
    form = form._replace(window=_reach(window))
    return wrap(composite.attention.apply(operands, *form)[0]).astype(dtype)


def attention_with_weights(q: Array, k: Array, v: Array, mask: Array | None, dropout_p: float) -> tuple[Array, Array]:
    """Attention and its weights. It records the decomposition, so that the whole matrix is computed only once."""
    operands, form, dtype = attention_operands(q, k, v, mask, False, None, dropout_p)
    attended = composite.Tile.whole(operands, form).attend()
    return wrap(attended.output).astype(dtype), wrap(attended.weights)


def attention_operands(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    key_lengths: ArrayLike = None,
) -> tuple[list[Node], composite.Form, DType]:
    """The node's operands and attributes, and the dtype of the result."""
    (q, dtype), (k, _), (v, _) = (widened_real("attention", x) for x in narrowed("attention", q, k, v))
    of_q, of_k, of_v = map(sizes_of, (q, k, v))
    fits = q.ndim == k.ndim == v.ndim == 4 and of_k[:3] == of_v[:3] and of_q[::3] == of_k[::3]
    if not (fits and _divides(of_k[1], of_q[1])):
        raise ShapeError(
            "attention needs (batch, heads, seq, dim) arrays, where k matches q in dim and v in heads and seq, "
            f"and its heads divide those of q, but got {of_q}, {of_k} and {of_v}.{here()}"
        )
    require_probability("dropout", dropout_p)
    scale = larger(of_q[3], 1) ** -0.5 if scale is None else scale
    operands, modifiers = list(promote("attention", (q, k, v, scale))), [("mul", 0)]
    wide, scores = operands[0].dtype, (*of_q[:3], of_k[2])
    _require_broadcast("scale", operands[3], scores)
    if mask is not None:
        mask = asarray(mask)
        _require_broadcast("mask", mask._node, scores)
        if mask.dtype is dtypes.bool_:
            operands += as_node(mask), constant(-math.inf, wide)
            modifiers.append(("select", 1))
        elif dtypes.is_float(mask.dtype):
            operands.append(as_node(mask, wide))
            modifiers.append(("add", 0))
        else:
            raise DTypeError(f"attention needs a boolean or a float mask, but got {mask.dtype}.{here()}")
    if key_lengths is not None:
        operands.append(_lengths(asarray(key_lengths), of_k[0], of_k[2]))
    if dropout_p:
        operands.append(as_node(random._packed(None)))
    form = composite.Form(tuple(modifiers), bool(causal), float(dropout_p), has_lengths=key_lengths is not None)
    return operands, form, dtype


def _lengths(lengths: Array, batch: Size, keys: Size) -> Node:
    if not dtypes.is_integer(lengths.dtype):
        raise DTypeError(f"attention needs key_lengths that are integers, but got {lengths.dtype}.{here()}")
    if lengths.ndim and sizes_of(lengths) != (batch,):
        raise ShapeError(f"attention needs one of key_lengths, or {batch}, but got the shape {lengths.shape}.{here()}")
    message = "attention needs key_lengths from 0 to the number of keys, but got {}."
    checked = in_range(cast.to(as_node(lengths), dtypes.int64), 0, keys, "value", message)
    return reshape(checked, (*checked.shape, 1, 1, 1))


def _reach(window: int | tuple[int, int] | None) -> tuple[int, int] | None:
    """How many keys a query sees before its own, and how many after."""
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list)
    reach = as_ints("attention", window) if is_pair else (as_int("attention", window) - 1,) * 2
    if len(reach) != 2 or min(reach) < 0:
        raise ValueError(
            f"attention needs a window of at least 1, or a pair that is not negative, but got {window}.{here()}"
        )
    return min(reach[0], _FAR), min(reach[1], _FAR)


def _divides(groups: Size, heads: Size) -> bool:
    """Where both are open, the guard is on their ratio, so that neither is pinned."""
    if heads == groups or groups == 0:
        return heads == groups
    if all(isinstance(size, Symbolic) and not is_supposed(size) for size in (groups, heads)):
        return heads == groups * (example(heads) // example(groups))
    return heads % groups == 0


def _require_broadcast(role: str, x: Node, scores: tuple[int, ...]) -> None:
    if broadcast_shapes(x.shape, scores) != scores:
        raise ShapeError(f"attention needs a {role} that broadcasts to {scores}, but got {x.shape}.{here()}")
