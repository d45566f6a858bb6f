"""Attention and its backward pass, as composites. `compiler/passes/attention_tiling.py` chooses how they run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import compress, islice
from typing import Any, NamedTuple

from treadle.ir.dtypes import float32, float64, int64, uint64
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size, product, same_shape
from treadle.primitives.arithmetic import div, minimum, mul, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate
from treadle.primitives.logic import eq, le, lt, shift_right
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.softmax import normalized, softmax_terms
from treadle.primitives.threefry import threefry
from treadle.primitives.transcendental import tanh
from treadle.primitives.views import align_batch, broadcast_shapes, iota, reshape, size_value, stop_gradient, with_batch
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
    #: How many keys a query sees before its own, and how many after, if there is a limit.
    window: tuple[int, int] | None = None
    #: Whether an operand gives the number of valid keys. The last query is then aligned to the last of those.
    has_lengths: bool = False


class Tile(NamedTuple):
    """Attention for some consecutive queries and the first few keys. `Tile.whole` has them all."""

    form: Form
    q: Node
    k: Node
    v: Node
    #: The modifiers' other operands, which broadcast to the scores.
    arguments: Sequence[Node]
    #: The int64 numbers of valid keys, which broadcast to the scores and are the same for all heads and queries.
    lengths: Node | None
    #: With dropout, a Threefry key for each index of the first few axes, which are those that `vmap` has added.
    seed: Node | None
    #: The position of its first query among all, and the numbers of queries and keys in all.
    start: Node
    extent: Shape

    @classmethod
    def whole(cls, inputs: Sequence[Node], form: Form) -> Tile:
        q, k, v, *arguments = inputs
        seed = arguments.pop() if form.dropout else None
        lengths = arguments.pop() if form.has_lengths else None
        return cls(form, q, k, v, arguments, lengths, seed, size_value(0), (q.shape[-2], k.shape[-2]))

    @property
    def shape(self) -> Shape:
        """The shape of the scores."""
        return (*self.q.shape[:-1], self.k.shape[-2])

    def bounds(self) -> tuple[Node | None, Node | None]:
        """The first key that each query may see, and the one after its last, where there is such a limit."""
        form, (queries, keys) = self.form, self.extent
        own = add(add(self.start, iota(self.shape[-2], 1)), sub(self.lengths or size_value(keys), queries))
        after = 0 if form.causal else form.window[1] if form.window else None
        ends = [add(own, after + 1)] if after is not None else []
        ends += filter(None, [self.lengths])
        return sub(own, form.window[0]) if form.window else None, reduce(minimum, ends) if ends else None

    def counters(self) -> tuple[Node, Node]:
        """For dropout: the seed, and the counter of each query's first key, both with the rank of the scores.

        They draw what `nn.dropout` would for all the weights, whatever the tiling.
        """
        assert self.seed is not None
        (queries, keys), lanes = self.extent, self.seed.shape
        heads = self.shape[len(lanes) : -2]
        first_rows = mul(reshape(iota(product(heads)), (*heads, 1, 1)), queries)
        rows = add(first_rows, add(self.start, iota(self.shape[-2], 1)))
        return reshape(self.seed, lanes + (1,) * (len(heads) + 2)), mul(rows, keys)

    def attend(self) -> Attended:
        k, v, keys, (first, end) = self.k, self.v, iota(self.shape[-1]), self.bounds()
        if self.lengths:  # whatever lies past them must not reach a product, even as NaN times zero
            k, v = (select(lt(iota(self.shape[-1], 1), self.lengths), x, 0) for x in (k, v))
        scores = modified(_grouped_matmul(self.q, transposed(k)), self.form.modifiers, self.arguments)
        for is_visible in filter(None, [first and le(first, keys), end and lt(keys, end)]):
            scores = select(is_visible, scores, -math.inf)
        terms, total, peak = softmax_terms(scores, [len(self.shape) - 1])
        statistics = stop_gradient(concatenate([peak, total], len(self.shape) - 1))
        weights = normalized(terms, total) if self.form.is_literal else terms
        if self.seed:
            weights = dropped(weights, self.form.dropout, *self.counters(), keys)
        if self.form.is_literal:
            return Attended(_grouped_matmul(weights, v), statistics, weights)
        share = share_of(total, self.form)
        return Attended(mul(_grouped_matmul(weights, v), share), statistics, mul(weights, share))


class Attended(NamedTuple):
    output: Node
    statistics: Node
    weights: Node


def modified(scores: Node, modifiers: Modifiers, arguments: Sequence[Node]) -> Node:
    for (name, position), own in zip(modifiers, arguments_by_modifier(modifiers, arguments)):
        scores = MODIFIERS[name].bind([*own[:position], scores, *own[position:]])
    return scores


def arguments_by_modifier(modifiers: Modifiers, arguments: Sequence[Node]) -> list[list[Node]]:
    remaining = iter(arguments)
    return [list(islice(remaining, len(MODIFIERS[name].partials) - 1)) for name, _ in modifiers]


def dropped(weights: Node, p: float, seed: Node, counter: Node, key: Node) -> Node:
    words = threefry(seed, cast.to(add(counter, key), uint64))
    is_dropped = lt(cast.to(shift_right(words, 2), int64), int(p * 2.0**62))
    return select(is_dropped, 0, mul(weights, 1 / (1 - p) if p < 1 else 0.0))


def share_of(total: Node, form: Form) -> Node:
    """What a query's terms are multiplied by to make its weights."""
    return div(1, total if form.is_literal else select(eq(total, 0), 1, total))


def _grouped_matmul(left: Node, right: Node) -> Node:
    """A matmul in which each head of `right` serves a group of heads of `left`, whose rows are stacked."""
    if same_shape(left.shape[:-2], right.shape[:-2]):
        return matmul(left, right)
    rows = left.shape[-3] // right.shape[-3] * left.shape[-2]
    stacked = matmul(reshape(left, (*right.shape[:-2], rows, left.shape[-1])), right)
    return reshape(stacked, (*left.shape[:-1], right.shape[-1]))


class Attention(Composite):
    """`softmax(modified(q @ k.mT)) @ v` on `(*batch, seq, dim)`, where `k` and `v` may have fewer heads, on axis -3.

    The operands are `q, k, v`, the modifiers' arguments, any lengths and, with dropout, the seed. The second result has
    each query's peak and total (see `softmax_terms`), from which a backward pass can recover the weights a tile at a
    time. It has no derivative. Their logsumexp would not do, since it loses the total beside a mask of -1e9.
    """

    name = "attention"
    attr_names = Form._fields

    def infer_results(
        self,
        inputs: Sequence[Node],
        modifiers: Modifiers,
        causal: bool,
        dropout: float,
        is_literal: bool,
        window: tuple[int, int] | None,
        has_lengths: bool,
    ) -> list[Type]:
        tile = Tile.whole(inputs, Form(modifiers, causal, dropout, is_literal, window, has_lengths))
        q, k, v = inputs[:3]
        if q.dtype not in (float32, float64) or not q.dtype is k.dtype is v.dtype:
            raise DTypeError(f"attention needs float32 or float64, but got {q.dtype}, {k.dtype} and {v.dtype}.")
        if not _shapes_fit(q.shape, k.shape, v.shape):
            raise ShapeError(f"attention cannot combine {q.shape}, {k.shape} and {v.shape}.")
        scores = placeholder(tile.shape, q.dtype)
        is_known = all(name in MODIFIERS and 0 <= at < len(MODIFIERS[name].partials) for name, at in modifiers)
        fits = is_known and sum(len(MODIFIERS[name].partials) - 1 for name, _ in modifiers) == len(tile.arguments)
        if not fits or modified(scores, modifiers, tile.arguments).type != scores.type:
            raise ShapeError(f"attention cannot apply {modifiers} to scores of {scores.type}.")
        seed, batch = tile.seed, (*q.shape[:-3], 1, 1, 1)[-len(q.shape) :]
        if not 0 <= dropout <= 1 or (seed and seed.type != (q.shape[:-2][: len(seed.shape)], uint64)):
            raise ShapeError("attention needs a dropout between 0 and 1, and a uint64 seed for each lane.")
        if tile.lengths and (tile.lengths.dtype is not int64 or broadcast_shapes(tile.lengths.shape, batch) != batch):
            raise ShapeError(f"attention needs int64 lengths that broadcast to {batch}, but got {tile.lengths.type}.")
        return [Type((*q.shape[:-1], size), q.dtype) for size in (v.shape[-1], 2)]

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
        self,
        inputs: Sequence[Node],
        modifiers: Modifiers,
        causal: bool,
        dropout: float,
        is_literal: bool,
        window: tuple[int, int] | None,
        has_lengths: bool,
        active: Mask,
    ) -> list[Type]:
        form = modifiers, causal, dropout, is_literal, window, has_lengths
        output, statistics = attention.infer_results(inputs[:-3], *form)
        if len(active) != len(inputs) - 3 or types_of(inputs[-3:]) != [output, output, statistics]:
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
