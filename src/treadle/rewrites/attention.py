"""Attention and its backward pass, as composites. `compiler/passes/attention_tiling.py` says how they run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

from treadle.ir.dtypes import float32, float64, int64, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size, product, same_shape
from treadle.primitives.arithmetic import div, mul, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import eq, le, lt, shift_right
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.softmax import normalized, softmax_terms
from treadle.primitives.threefry import threefry
from treadle.primitives.transcendental import log, tanh
from treadle.primitives.views import align_batch, iota, reshape, size_value, stop_gradient, with_batch
from treadle.rewrites.batching import Lanes
from treadle.rewrites.composite import Algorithm, Composite, vjp_of
from treadle.rewrites.derived import scatter_by, types_of
from treadle.rewrites.while_loop import Mask

#: The elementwise primitives that may change the scores before the softmax, by name.
MODIFIERS = {op.name: op for op in (mul, div, add, sub, select, tanh)}
#: A chain of modifiers, each with the position of the scores among its operands. `where(mask, scores * scale, fill)` is
#: `(("mul", 0), ("select", 1))`, with the arguments `scale, mask, fill`.
Modifiers = tuple[tuple[str, int], ...]


class Form(NamedTuple):
    """The attributes of an attention node."""

    modifiers: Modifiers
    #: Whether a query sees no later key, with the last query aligned to the last key.
    causal: bool = False
    #: The share of the weights to drop.
    dropout: float = 0.0
    #: If true, it rounds as `softmax(scores) @ v` does, and a query that sees no key gives NaN. If not, the result is
    #: normalised in place of the weights, and such a query gives zeros.
    is_literal: bool = False


class Tile(NamedTuple):
    """Attention for some consecutive queries and the first few keys. `Tile.whole` has them all."""

    form: Form
    q: Node
    k: Node
    v: Node
    #: The modifiers' other operands, which broadcast to the scores.
    arguments: Sequence[Node]
    #: With dropout, a Threefry key for each index of the first few axes, which are those that `vmap` has added.
    seed: Node | None
    #: The position of its first query among all, and the numbers of queries and keys in all.
    start: Node
    extent: Shape

    @classmethod
    def whole(cls, inputs: Sequence[Node], form: Form) -> Tile:
        q, k, v, *arguments = inputs
        seed = arguments.pop() if form.dropout else None
        return cls(form, q, k, v, arguments, seed, size_value(0), (q.shape[-2], k.shape[-2]))

    @property
    def shape(self) -> Shape:
        """The shape of the scores."""
        return (*self.q.shape[:-1], self.k.shape[-2])

    def attend(self) -> Attended:
        scores = _modified(_grouped_matmul(self.q, transposed(self.k)), self.form.modifiers, self.arguments)
        if self.form.causal:
            diagonals = sub(iota(self.shape[-1]), iota(self.shape[-2], 1))
            scores = select(le(diagonals, add(self.start, self.extent[1] - self.extent[0])), scores, -math.inf)
        terms, total, peak = softmax_terms(scores, [len(self.shape) - 1])
        logsumexp = stop_gradient(add(log(total), peak))
        if self.form.is_literal:
            weights = self._dropped(normalized(terms, total))
            return Attended(_grouped_matmul(weights, self.v), logsumexp, weights)
        terms, share = self._dropped(terms), div(1, select(eq(total, 0), 1, total))
        return Attended(mul(_grouped_matmul(terms, self.v), share), logsumexp, mul(terms, share))

    def _dropped(self, weights: Node) -> Node:
        """The weights after dropout. The mask is what `nn.dropout` draws for all the weights, whatever the tiling."""
        if self.seed is None:
            return weights
        p, (queries, keys), lanes = self.form.dropout, self.extent, self.seed.shape
        heads = self.shape[len(lanes) : -2]
        first_rows = mul(reshape(iota(product(heads)), (*heads, 1, 1)), queries)
        rows = add(first_rows, add(self.start, iota(self.shape[-2], 1)))
        counters = cast.to(add(mul(rows, keys), iota(self.shape[-1])), uint64)
        words = threefry(reshape(self.seed, lanes + (1,) * (len(heads) + 2)), counters)
        is_dropped = lt(cast.to(shift_right(words, 2), int64), int(p * 2.0**62))
        return select(is_dropped, 0, mul(weights, 1 / (1 - p) if p < 1 else 0.0))


class Attended(NamedTuple):
    output: Node
    logsumexp: Node
    weights: Node


def _modified(scores: Node, modifiers: Modifiers, arguments: Sequence[Node]) -> Node:
    remaining = iter(arguments)
    for name, position in modifiers:
        operands = list(islice(remaining, len(MODIFIERS[name].partials) - 1))
        operands.insert(position, scores)
        scores = MODIFIERS[name].bind(operands)
    return scores


def _grouped_matmul(left: Node, right: Node) -> Node:
    """A matmul in which each head of `right` serves a group of heads of `left`, whose rows are stacked."""
    if same_shape(left.shape[:-2], right.shape[:-2]):
        return matmul(left, right)
    rows = left.shape[-3] // right.shape[-3] * left.shape[-2]
    stacked = matmul(reshape(left, (*right.shape[:-2], rows, left.shape[-1])), right)
    return reshape(stacked, (*left.shape[:-1], right.shape[-1]))


class Attention(Composite):
    """`softmax(modified(q @ k.mT)) @ v` on `(*batch, seq, dim)`, where `k` and `v` may have fewer heads, on axis -3.

    The operands are `q, k, v`, the modifiers' arguments and, with dropout, the seed. The second result is each query's
    logsumexp, from which a backward pass can recover the weights a tile at a time. It has no derivative.
    """

    name = "attention"
    attr_names = Form._fields

    def infer_results(
        self, inputs: Sequence[Node], modifiers: Modifiers, causal: bool, dropout: float, is_literal: bool
    ) -> list[Type]:
        tile = Tile.whole(inputs, Form(modifiers, causal, dropout, is_literal))
        q, k, v = inputs[:3]
        if q.dtype not in (float32, float64) or not q.dtype is k.dtype is v.dtype:
            raise DTypeError(f"attention needs float32 or float64, but got {q.dtype}, {k.dtype} and {v.dtype}.")
        if not _shapes_fit(q.shape, k.shape, v.shape):
            raise ShapeError(f"attention cannot combine {q.shape}, {k.shape} and {v.shape}.")
        scores = placeholder(tile.shape, q.dtype)
        is_known = all(name in MODIFIERS and 0 <= at < len(MODIFIERS[name].partials) for name, at in modifiers)
        fits = is_known and sum(len(MODIFIERS[name].partials) - 1 for name, _ in modifiers) == len(tile.arguments)
        if not fits or _modified(scores, modifiers, tile.arguments).type != scores.type:
            raise ShapeError(f"attention cannot apply {modifiers} to scores of {scores.type}.")
        seed = tile.seed
        if not 0 <= dropout <= 1 or (seed and seed.type != (q.shape[:-2][: len(seed.shape)], uint64)):
            raise ShapeError("attention needs a dropout between 0 and 1, and a uint64 seed for each lane.")
        return [Type((*q.shape[:-1], size), q.dtype) for size in (v.shape[-1], 1)]

    def decompose(self, inputs: Sequence[Node], *attrs: Any) -> Sequence[Node]:
        return Tile.whole(inputs, Form(*attrs)).attend()[:2]

    def cotangents(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        active: Mask,
        *attrs: Any,
    ) -> Sequence[Node | None]:
        if cotangents[0] is None:
            return [None] * len(inputs)
        return scatter_by(active, attention_backward.apply([*inputs, cotangents[0], *results], *attrs, active))

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        if not all(mapped[:3]):  # the lanes share some of the work
            return super().batch_results(node, inputs, mapped, size)
        return [(x, True) for x in self.apply(_batched(inputs, mapped, size, Form(*node.attrs)), *node.attrs)]


class AttentionBackward(Composite):
    """The cotangents of the `active` operands of attention. It takes those operands, its cotangent and its results.

    The results follow from the operands, so an algorithm may ignore them, and no derivative passes through them.
    """

    name = "attention_backward"
    attr_names = (*Form._fields, "active")

    def infer_results(
        self, inputs: Sequence[Node], modifiers: Modifiers, causal: bool, dropout: float, is_literal: bool, active: Mask
    ) -> list[Type]:
        output, logsumexp = attention.infer_results(inputs[:-3], modifiers, causal, dropout, is_literal)
        if len(active) != len(inputs) - 3 or types_of(inputs[-3:]) != [output, output, logsumexp]:
            raise ShapeError("attention_backward needs the operands of attention, its cotangent and its results.")
        if any(x.dtype is not output.dtype for x in compress(inputs, active)):
            raise DTypeError("attention_backward gives cotangents only to floats.")
        return types_of(compress(inputs, active))

    def decompose(self, inputs: Sequence[Node], *attrs: Any) -> Sequence[Node]:
        return self.reversing(lambda operands: attention.decompose(operands, *attrs[:-1]), inputs, attrs[-1])

    def reversing(self, forward: Algorithm, inputs: Sequence[Node], active: Mask) -> list[Node]:
        """Record the backward pass by differentiating `forward`, an algorithm for attention."""
        return vjp_of.transform(forward, inputs[:-2], active, (True, False))

    def differentiated_operands(self, node: Node) -> slice:
        return slice(-2)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        if not all(mapped[:3]):
            return super().batch_results(node, inputs, mapped, size)
        *form, active = node.attrs
        # Each lane has a cotangent of its own, also for an operand that the lanes share.
        spread = tuple([is_mapped or wanted for is_mapped, wanted in zip(mapped, (*active, True, True, True))])
        inputs = [with_batch(x, m, size) if s else x for x, m, s in zip(inputs, mapped, spread)]
        found = self.apply([*_batched(inputs[:-3], spread, size, Form(*form)), *inputs[-3:]], *node.attrs)
        return [(reshape(x, like.shape), True) for x, like in zip(found, compress(inputs, active))]


attention = Attention()
attention_backward = AttentionBackward()


def _shapes_fit(q: Shape, k: Shape, v: Shape) -> bool:
    if not 2 <= len(q) == len(k) or k[:-1] != v[:-1] or q[-1] != k[-1] or q[:-3] != k[:-3]:
        return False
    return same_shape(q[:-2], k[:-2]) or (k[-3] != 0 and q[-3] // k[-3] * k[-3] == q[-3])


def _batched(inputs: Sequence[Node], mapped: Mask, size: Size, form: Form) -> list[Node]:
    """The operands of attention with the lanes as one more batch axis, given that `q`, `k` and `v` have it."""
    rank, count = len(inputs[0].shape) - 1, len(inputs) - bool(form.dropout)
    aligned = [align_batch(x, rank) if is_mapped else x for x, is_mapped in zip(inputs[:count], mapped)]
    return [*aligned, with_batch(inputs[count], mapped[count], size)] if form.dropout else aligned
