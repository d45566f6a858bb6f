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
from treadle.ops.arguments import ArrayLike, sizes_of
from treadle.ops.conversion import asarray
from treadle.primitives.views import broadcast_shapes
from treadle.rewrites import attention as composite

__all__ = ["attention"]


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
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, on arrays of shape `(batch, heads, seq, dim)`.

    `k` and `v` may have fewer heads, each serving a group of query heads. A boolean mask keeps what is
    True, and a float mask is added. `causal` aligns the last query with the last key. A query that may
    see no key gives zeros. `dropout_p` is the share of the weights to drop.
    """
    operands, form, dtype = _checked(q, k, v, mask, causal, scale, dropout_p)
    return wrap(composite.attention.apply(operands, *form)[0]).astype(dtype)


def attention_with_weights(q: Array, k: Array, v: Array, mask: Array | None, dropout_p: float) -> tuple[Array, Array]:
    """Attention and its weights. It records the decomposition, so that the whole matrix is computed only once."""
    operands, form, dtype = _checked(q, k, v, mask, False, None, dropout_p)
    attended = composite.Tile.whole(operands, form).attend()
    return wrap(attended.output).astype(dtype), wrap(attended.weights)


def _checked(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike, causal: bool, scale: float | None, dropout_p: float
) -> tuple[list[Node], composite.Form, DType]:
    """The node's operands and attributes, and the dtype of the result."""
    (q, dtype), (k, _), (v, _) = (widened_real("attention", x) for x in (q, k, v))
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
    if dropout_p:
        operands.append(as_node(random._packed(None)))
    return operands, composite.Form(tuple(modifiers), bool(causal), float(dropout_p)), dtype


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
