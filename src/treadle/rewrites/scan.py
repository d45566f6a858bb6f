"""A loop of known length, over the rows of arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from treadle.ir.dtypes import bool_
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.ir.scope import current, entered
from treadle.ir.shapes.sizes import Size, at_most, require
from treadle.primitives.elementwise import add, cast
from treadle.primitives.indexing import gather, scatter
from treadle.primitives.logic import ge, lt
from treadle.primitives.views import empty, move_axis, size_value, with_batch
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.cotangents import ADDITIVE, add_cotangents, empty_sum, is_zero, widened
from treadle.rewrites.derived import Linearized, dependents, or_zeros, scatter_by, types_of, with_tangents
from treadle.rewrites.guarding import with_guard
from treadle.rewrites.nested import Nested, Pullback, Run
from treadle.rewrites.residuals import residuals
from treadle.rewrites.while_loop import (
    Mask,
    grouped,
    interleaved_tangents,
    invariants,
    spread_over_carries,
    ungrouped,
    while_,
)


class Scan(Nested):
    """A loop over rows. The operands are constants, carries and stacks of rows. The results are carries and stacks of
    rows."""

    name = "scan"
    attr_names = ("body", "constants", "carries", "length", "reverse")
    takes_wide_cotangents = True

    def infer_results(
        self, inputs: Sequence[Node], body: Graph, constants: int, carries: int, length: Size, reverse: bool
    ) -> list[Type]:
        def stacked(nodes: Sequence[Node], first: int) -> list[Type]:
            return types_of(nodes[:first]) + [Type((length, *x.shape), x.dtype) for x in nodes[first:]]

        if min(constants, carries) < 0 or constants + carries > len(inputs) or not require(0, length):
            raise ShapeError(f"scan cannot take {length} steps with {constants} constants and {carries} carries.")
        results = stacked(body.outputs, carries)
        fits = stacked(body.inputs, constants + carries) == types_of(inputs)
        if not fits or results[:carries] != types_of(inputs[constants : constants + carries]):
            raise ShapeError("scan needs a body that takes its constants, carries and rows, and returns its carries.")
        return results

    def reference(self, node: Node, run: Run, *operands: NDArray) -> list[NDArray]:
        body, constants, carries, length, reverse = node.attrs
        carried, rows = operands[constants : constants + carries], operands[constants + carries :]
        stacks = [np.zeros((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        for step in reversed(range(length)) if reverse else range(length):
            results = run(body, [*operands[:constants], *carried, *(stack[step, ...] for stack in rows)])
            carried = tuple(results[:carries])
            for stack, row in zip(stacks, results[carries:]):
                stack[step] = row
        return [*carried, *stacks]

    def body_names(self, number: int) -> tuple[str, ...]:
        return "scan", "body"

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        body, constants, *rest = node.attrs
        return self.apply([active, *inputs], with_guard(body, active), constants + 1, *rest)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, constants, carries, *rest = node.attrs
        given, groups = tuple(tangent is not None for tangent in tangents), [constants, carries]
        active = spread_over_carries(given, constants, carries, lambda mask: with_tangents(body, mask)[1])
        graph, nonzero = interleaved_tangents(body, active, groups, carries)
        operands = grouped(inputs, scatter_by(active, or_zeros(tangents, inputs, active)), groups)
        counts = constants + sum(active[:constants]), carries + sum(nonzero[:carries])
        return ungrouped(self.apply(operands, graph, *counts, *rest), nonzero, carries)

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        reversal = _Reversal(node, inputs, active, wanted)
        return reversal.results, reversal.pullback

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        body, constants, carries, *_ = node.attrs
        rows = constants + carries
        settled = spread_over_carries(mapped, constants, carries, lambda mask: batched_graph(body, mask, size)[1])
        forced = settled[constants:rows] + (False,) * (len(body.outputs) - carries)
        graph, results_mapped = batched_graph(body, settled, size, forced)
        operands = [with_batch(x, m, size) if s else x for x, m, s in zip(inputs, mapped, settled)]
        operands[rows:] = [move_axis(x, 0, 1) if m else x for x, m in zip(operands[rows:], mapped[rows:])]
        results = self.apply(operands, graph, *node.attrs[1:])
        return [
            (move_axis(x, 1, 0) if m and position >= carries else x, m)
            for position, (x, m) in enumerate(zip(results, results_mapped))
        ]

    def accumulated(self, node: Node, position: int, total: Node) -> Node | None:
        """Start a carry at `total`, if it starts as zeros and is only ever scattered into."""
        body, constants, carries, *_ = node.attrs
        start, chain = constants + position, [body.outputs[position]]
        while chain[-1].op in ADDITIVE:
            chain.append(chain[-1].inputs[0])
        if position >= carries or chain[-1] is not body.inputs[start] or not is_zero(node.inputs[start]):
            return None
        uses = Counter([operand for x in body.body for operand in x.inputs] + list(body.outputs))
        if any(uses[x] != 1 for x in chain) or total.dtype is not chain[0].dtype:
            return None
        return self.apply([*node.inputs[:start], total, *node.inputs[start + 1 :]], *node.attrs)[position]

    def carried(self, node: Node) -> dict[int, int]:
        return {position: node.attrs[1] + position for position in range(node.attrs[2])}

    def expands(self, attrs: tuple[Any, ...]) -> bool:
        return True

    def expanded(self, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node]:
        """Record the scan as a `while` over a counter, which gathers each row and scatters each result in place."""
        body, constants, carries, length, reverse = attrs
        rows = constants + carries
        stacks = [empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        if length == 0:
            return [*inputs[constants:rows], *stacks]
        fixed = [*inputs[:constants], *inputs[rows:]]

        own = current.get().named(self.name)  # the body's nodes have their full names already

        def step(xs: list[Node]) -> list[Node]:
            _, counter, *carried = xs[len(fixed) :]
            with entered(own):
                row = [gather(stack, [counter]) for stack in xs[constants : len(fixed)]]
            results = replay(body, [*xs[:constants], *carried[:carries], *row])
            with entered(own):
                written = [scatter(stack, y, [counter], True) for stack, y in zip(carried[carries:], results[carries:])]
                following = add(counter, -1 if reverse else 1)
                running = ge(following, 0) if reverse else lt(following, length)
            return [running, following, *results[:carries], *written]

        with entered(own):
            has_steps = constant(True, bool_) if at_most(1, length) else ge(size_value(length), 1)
            first = [has_steps, size_value(length - 1 if reverse else 0)]
            operands = [*fixed, *first, *inputs[constants:rows], *stacks]
            return while_.apply(operands, build_graph(types_of(operands), step), len(fixed), (), length)[2:]


scan = Scan()


class _Reversal:
    """A scan that also stacks what each step's pullback needs, and the scan that runs those backwards."""

    def __init__(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> None:
        body, constants, carries, self.length, self.reverse = node.attrs
        self.inputs, self.constants, self.carries = inputs, constants, carries
        self.active = spread_over_carries(active, constants, carries, lambda mask: dependents(body, mask))
        carried = self.active[constants : constants + carries]

        def feeding(mask: Mask) -> Sequence[bool]:
            return Linearized.of(body, self.active, mask).backward(mask).nonzero[constants:]

        wanted = (*(w and a for w, a in zip(wanted, carried)), *wanted[carries:])
        self.wanted = spread_over_carries(wanted, 0, carries, feeding)
        linearized = Linearized.of(body, self.active, self.wanted)
        self.backward, forward = linearized.backward(self.wanted), linearized.forward

        # What is the same in every step is computed once more outside, and the rest is stacked.
        values = (*forward.inputs, *forward.outputs)
        invariant, rows = invariants(forward, constants), dict(zip(forward.inputs, inputs))
        for x in forward.inputs[: constants + carries]:
            del rows[x]
        self.needed = residuals([values[position] for position in self.backward.saved], {*invariant, *rows})
        saved = self.needed.inputs
        self.is_fixed = [x in invariant for x in saved]
        self.fixed = replay(Graph(forward.inputs[:constants], list(compress(saved, self.is_fixed))), inputs[:constants])
        stacked = [x for x in saved if x not in invariant and x not in rows]
        graph = Graph(forward.inputs, [*forward.outputs[: len(wanted)], *stacked])
        results = scan.apply(inputs, graph, *node.attrs[1:])
        self.results = results[: len(wanted)]
        rows.update(zip(stacked, results[len(wanted) :]))
        self.stacks = [rows[x] for x in saved if x not in invariant]

    def pullback(self, cotangents: Sequence[Node | None]) -> list[Node | None]:
        constants, carries, nonzero = self.constants, self.carries, self.backward.nonzero
        given = or_zeros(cotangents, self.results, self.wanted)
        carried = sum(self.wanted[:carries])
        totals = list(map(empty_sum, compress(self.inputs[:constants], nonzero)))

        def step(xs: list[Node]) -> list[Node]:
            remaining = iter(xs)
            fixed, sums, incoming, rows = (
                [next(remaining) for _ in x] for x in (self.fixed, totals, given, self.stacks)
            )
            saved = [(fixed if is_fixed else rows).pop(0) for is_fixed in self.is_fixed]
            operands = [*map(widened, incoming), *replay(self.needed, saved)]
            found = scatter_by(nonzero, replay(self.backward.graph, operands))
            of_carries = or_zeros(found[constants : constants + carries], self.results[:carries], self.wanted[:carries])
            sums = list(map(add_cotangents, sums, filter(None, found[:constants])))
            first_row = constants + carries
            of_rows = [cast.to(row, x.dtype) for row, x in zip(found[first_row:], self.inputs[first_row:]) if row]
            return [*sums, *map(widened, of_carries), *of_rows]

        whole, sliced = [*self.fixed, *totals, *map(widened, given[:carried])], [*given[carried:], *self.stacks]
        body = build_graph([*types_of(whole), *(Type(x.shape[1:], x.dtype) for x in sliced)], step)
        results = scan.apply(
            [*whole, *sliced], body, len(self.fixed), len(totals) + carried, self.length, not self.reverse
        )
        return scatter_by((*nonzero[:constants], *self.wanted[:carries], *nonzero[constants + carries :]), results)
