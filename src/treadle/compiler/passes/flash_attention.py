"""Recording attention as flash attention. All that is the same for a whole row of scores is worked out beforehand."""

from __future__ import annotations

import math
from functools import reduce
from itertools import compress

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.gemm_operands import narrow_source
from treadle.compiler.routines.attention import Plan, TileSizes, flash_backward, flash_forward
from treadle.compiler.routines.microkernels import MR
from treadle.ir.graph.leaves import Leaf, constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint, product, same
from treadle.primitives.arithmetic import floor_divide, maximum, minimum, mul, sub
from treadle.primitives.elementwise import add, select
from treadle.primitives.indexing import concatenate
from treadle.primitives.logic import eq, ne, not_
from treadle.primitives.reductions import reduce_max, reduce_min, reduce_sum
from treadle.primitives.softmax import softmax_terms
from treadle.primitives.views import broadcast, iota, move_axis, reshape, size_value, slice_
from treadle.rewrites.attention import Tile, arguments_by_modifier, share_of


def suits(tile: Tile, backend: Capabilities) -> bool:
    return flash_forward in backend.routines and not any(same(n, 0) for x in (tile.q, tile.v) for n in x.shape)


def forward(tile: Tile, machine: Machine) -> list[Node]:
    heads, k, v = _Heads(tile, machine), narrow_source(tile.k), narrow_source(tile.v)
    k, v = (k, v) if k.dtype is v.dtype else (tile.k, tile.v)
    operands = [heads.of_queries(tile.q), heads.of_keys(k), heads.of_keys(v), *heads.of_scores()]
    least, tasks = machine.gemm_rows, max(hint(product(heads.batch)), 1)
    parts = min(1 << (machine.enough_rows // tasks).bit_length() >> 1, hint(tile.shape[-1]) // (2 * least))
    if parts > 1 and same(tile.shape[-2], 1):
        output, statistics = _in_parts(operands, heads, parts, least)
    else:
        output, statistics = flash_forward.apply(operands, *heads.plan)
    return [heads.for_queries(output), reshape(statistics, (*tile.shape[:-1], 2))]


def _in_parts(operands: list[Node], heads: _Heads, parts: int, least: int) -> tuple[Node, Node]:
    """Flash decoding: a lone query's keys go in parts of `least` or more, so that a few heads fill the threads."""
    first, end = heads.bounds
    rank, length = len(heads.tile.shape), maximum(add(floor_divide(sub(sub(end, first), 1), parts), 1), least)
    start = add(first, mul(iota(parts, rank), length))
    bounds = [broadcast(x, (parts, *heads.tile.shape)) for x in (start, minimum(add(start, length), end))]
    operands = [broadcast(x, (parts, *x.shape)) for x in operands]
    operands[3:5] = (reshape(x, operands[3].shape) for x in bounds)
    form, last = heads.plan.form, len(operands[0].shape) - 1
    plan = heads.plan._replace(form=form._replace(is_literal=False), sequence_axis=last - 1)
    outputs, statistics = flash_forward.apply(operands, *plan)
    peaks, totals = (slice_.along(statistics, last, position, 1) for position in (0, 1))
    factors, _, peak = softmax_terms(select(eq(totals, 0), -math.inf, peaks), [0])
    weights = mul(factors, totals)
    total = reduce_sum(weights, [0])
    output = mul(reduce_sum(mul(outputs, weights), [0]), share_of(total, form))
    return reshape(output, output.shape[1:]), concatenate([peak, total], last)


def backward(
    tile: Tile, machine: Machine, cotangent: Node, output: Node, statistics: Node, active: tuple[bool, ...]
) -> list[Node]:
    heads, last = _Heads(tile, machine), len(tile.shape) - 1
    peak, total = (slice_.along(statistics, last, position, 1) for position in (0, 1))
    delta = reduce_sum(mul(cotangent, output), [last])
    # A task adds to the cotangents of the keys, so each has its own. How many there are must not depend on the threads.
    blocks = hint(heads.queries) // heads.plan.block
    parts = max(min(machine.enough_rows // hint(product(heads.batch)), blocks // 4), 1)
    operands = [heads.of_queries(tile.q), heads.of_keys(tile.k), heads.of_keys(tile.v), heads.of_queries(cotangent)]
    operands += heads.of_scores(peak, share_of(total, tile.form), delta)
    results = flash_backward.apply(operands, *heads.plan._replace(active=active, parts=parts))
    return [
        finish(x) for finish, x in zip(compress((heads.for_queries, heads.for_keys, heads.for_keys), active), results)
    ]


class _Heads:
    """The routine's view of the operands. The heads that share keys get an axis of their own.

    If there is one query, that axis takes its place, and so the keys are read once for all those heads.
    """

    def __init__(self, tile: Tile, machine: Machine) -> None:
        self.tile, shared, rank = tile, tile.k.shape[:-2], len(tile.shape)
        group, queries = tile.q.shape[-3] // shared[-1] if shared else 1, tile.shape[-2]
        self.batch, self.queries = ((*shared, 1), group) if same(queries, 1) else ((*shared, group), queries)
        self.bounds = _bounds(tile, machine)
        # As a rule the heads were cut from each position's features, and will be joined again.
        has_heads_inside = rank > 3 and not same(queries, 1) and not isinstance(narrow_source(tile.v).op, Leaf)
        self.plan = Plan(tile.form, self._block(machine), rank - 3 if has_heads_inside else len(self.batch))

    def _block(self, machine: Machine) -> int:
        """Tall blocks pack the keys less often, and short ones skip more of them and make more tasks."""
        tallest, queries, window = TileSizes.of(machine).queries, hint(self.queries), self.tile.form.window
        is_bounded = self.bounds[0].shape[-2:-1] not in ((), (1,)) or self.bounds[1].shape[-2:-1] not in ((), (1,))
        seen = min(hint(self.tile.shape[-1]), sum(window) if window else math.inf)
        for_threads = queries * hint(product(self.batch)) // machine.enough_rows
        most = max(int(min(tallest, for_threads, seen / 10 if is_bounded else tallest)), tallest // 4, 1)
        blocks = -(-queries // most)
        return min(MR * -(-queries // (MR * blocks)), tallest)

    def of_queries(self, x: Node) -> Node:
        return reshape(x, (*self.batch, self.queries, x.shape[-1]))

    def of_keys(self, x: Node) -> Node:
        return broadcast(reshape(x, (*self.batch[:-1], 1, *x.shape[-2:])), (*self.batch, *x.shape[-2:]))

    def of_scores(self, *by_query: Node) -> list[Node]:
        """The bounds, these values, the modifiers' arguments, and what dropout needs."""
        tile = self.tile
        operands = [*self.bounds, *by_query, *tile.arguments, *(tile.counters() if tile.seed else ())]
        return [self.of_queries(broadcast(x, tile.shape)) for x in operands]

    def for_queries(self, x: Node) -> Node:
        x = move_axis(x, self.plan.sequence_axis, len(self.batch))
        return reshape(x, (*self.tile.shape[:-1], x.shape[-1]))

    def for_keys(self, x: Node) -> Node:
        """The sum over the parts, and over the heads that share these keys."""
        axis, group = self.plan.sequence_axis, len(self.batch) - 1
        x = reduce_sum(x, [0, 1 + group + (axis <= group)])
        x = move_axis(reshape(x, x.shape[1:]), axis, len(self.batch))
        return reshape(x, (*self.tile.k.shape[:-1], x.shape[-1]))


def _bounds(tile: Tile, machine: Machine) -> tuple[Node, Node]:
    """The first key that each query sees, and the one after its last. A mask may hide more between them."""
    keys, (first, end) = tile.shape[-1], tile.bounds()
    firsts, ends = [size_value(0), *filter(None, [first])], [size_value(keys), *filter(None, [end])]
    for mask in _masks(tile) if machine.gemm_rows <= hint(keys) else ():
        if mask.shape and same(mask.shape[-1], keys) and 2 * hint(product(mask.shape)) <= hint(product(tile.shape)):
            last, positions = [len(mask.shape) - 1], iota(keys)
            firsts.append(reduce_min(select(mask, positions, keys), last))
            ends.append(reduce_max(select(mask, add(positions, 1), 0), last))
    return reduce(maximum, firsts), reduce(minimum, ends)


def _masks(tile: Tile) -> list[Node]:
    """Booleans that are false only where the last modifiers make a score -inf."""
    masks, modifiers = [], tile.form.modifiers
    for (name, position), arguments in reversed(list(zip(modifiers, arguments_by_modifier(modifiers, tile.arguments)))):
        own = [x.inputs[0] if x.op is broadcast else x for x in arguments]
        if name == "add":
            masks.append(ne(own[0], -math.inf))
        elif name == "select" and own[1].op is constant and own[1].attrs[0].value == -math.inf:
            masks.append(own[0] if position == 1 else not_(own[0]))
        else:
            break
    return masks
