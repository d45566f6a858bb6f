"""Choosing one of several graphs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

from treadle.ir.dtypes import int64, is_inexact
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Bundle, NDArray, Node, Type
from treadle.ir.loops.language import StageBuilder
from treadle.ir.scope import closed_scope, current, entered
from treadle.ir.shapes.sizes import Size, hint, product
from treadle.primitives.elementwise import cast, select
from treadle.primitives.indexing import scatter_chain
from treadle.primitives.logic import and_, eq, ge, lt, not_
from treadle.primitives.views import empty, stop_gradient
from treadle.rewrites.batching import Lanes, batch, batched_graph
from treadle.rewrites.collective import collective_in
from treadle.rewrites.cotangents import scattered, widened
from treadle.rewrites.derived import Linearized, or_zeros, scatter_by, types_of, union, with_tangents
from treadle.rewrites.guarding import guarded, scattered_if, with_guard
from treadle.rewrites.nested import Nested, Pairs, Pullback, Run, lineage


class Cond(Nested):
    """Runs `branches[index]` on the other operands. An index out of range takes the last branch.

    `shared` pairs a result with an operand, for state such as the effect token. It does not split by
    lane under `vmap`, but goes through each branch in turn.
    """

    name = "cond"
    attr_names = ("branches", "shared")
    takes_wide_cotangents = True

    def infer_results(self, inputs: Sequence[Node], branches: tuple[Graph, ...], shared: Pairs) -> list[Type]:
        index, *operands = types_of(inputs)
        results = types_of(branches[0].outputs)
        if index != ((), int64) or any(
            (types_of(b.inputs), types_of(b.outputs)) != (operands, results) for b in branches
        ):
            raise ShapeError("cond needs an int64 index, and branches of one type that fit its operands.")
        if any(min(new, old) < 0 or results[new] != operands[old] for new, old in shared):
            raise ShapeError("cond cannot change the shape or dtype of what its branches share.")
        return results

    def reference(self, node: Node, run: Run, index: NDArray, *operands: NDArray) -> list[NDArray]:
        branches = node.attrs[0]
        return run(branches[int(index) if 0 <= index < len(branches) else -1], operands)

    def label(self, node: Node) -> str:
        return f"cond[ branches={len(node.attrs[0])} ]"

    def body_names(self, number: int) -> tuple[str, ...]:
        return "cond", f"branch_{number}_fun"

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        branches, shared = node.attrs
        if any(scatter_chain(branch.outputs[n])[1] for n in _patched(branches) for branch in branches):
            return guarded(_without_branching(node), inputs, active)  # so that what is around it sees the scatters
        moved = tuple((result, operand + 1) for result, operand in shared)
        return self.apply([inputs[0], active, *inputs[1:]], tuple(with_guard(b, active) for b in branches), moved)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        branches, shared = node.attrs
        active = tuple(tangent is not None for tangent in tangents[1:])
        nonzero = union(*(with_tangents(branch, active)[1] for branch in branches))
        graphs = tuple(with_tangents(branch, active, nonzero)[0] for branch in branches)
        results = self.apply([*inputs, *filter(None, tangents)], graphs, shared)
        return results[: len(nonzero)], scatter_by(nonzero, results[len(nonzero) :])

    def linearize(
        self, node: Node, inputs: Sequence[Node], active: tuple[bool, ...], wanted: tuple[bool, ...]
    ) -> tuple[list[Node], Pullback]:
        branches, shared = node.attrs
        index, *operands = inputs
        parts = [Linearized.of(branch, active[1:], wanted) for branch in branches]
        count = len(wanted)

        def forward(chosen: Linearized) -> Graph:
            """One branch's forward pass. It returns the residuals of every branch, and leaves the others'
            uninitialised."""

            def body(xs: list[Node]) -> list[Node]:
                own = replay(chosen.forward, xs)
                blanks = {part: [empty(*x.type) for x in part.forward.outputs[count:]] for part in parts}
                return own[:count] + [x for part in parts for x in (own[count:] if part is chosen else blanks[part])]

            return build_graph(types_of(operands), body)

        results = self.apply(inputs, tuple(map(forward, parts)), shared)
        remaining = iter(results[count:])
        saved = [[*operands, *results[:count], *(next(remaining) for _ in p.forward.outputs[count:])] for p in parts]

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            is_given, given = tuple(x is not None for x in cotangents), list(filter(None, cotangents))
            backwards = [part.backward(is_given) for part in parts]
            needs = [[values[position] for position in b.saved] for b, values in zip(backwards, saved)]
            kept = list(dict.fromkeys(x for need in needs for x in need))
            nonzero = union(*(backward.nonzero for backward in backwards))
            # A cotangent is wide if any branch makes it so.
            choices = zip(operands, *(scatter_by(b.nonzero, b.graph.outputs) for b in backwards))
            dtypes = [max((x.dtype for x in xs if x), key=attrgetter("itemsize")) for xs in compress(choices, nonzero)]

            def transposed(number: int) -> Graph:
                def body(xs: list[Node]) -> list[Node]:
                    values = dict(zip(kept, xs[len(given) :]))
                    arguments = [*map(widened, xs[: len(given)]), *map(values.__getitem__, needs[number])]
                    found = scatter_by(backwards[number].nonzero, replay(backwards[number].graph, arguments))
                    return list(map(cast.to, or_zeros(found, operands, nonzero), dtypes))

                return build_graph(types_of([*given, *kept]), body)

            turned = tuple((sum(nonzero[:o]), sum(is_given[:r])) for r, o in shared if nonzero[o] and is_given[r])
            graphs = tuple(map(transposed, range(len(branches))))
            return [None, *scatter_by(nonzero, self.apply([index, *given, *kept], graphs, turned))]

        return results[:count], pullback

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: tuple[bool, ...], size: Size) -> list[Lanes]:
        branches, shared = node.attrs
        if mapped[0]:
            return batch(_without_branching(node), list(zip(inputs, mapped)), size, "")
        results_mapped = union(*(batched_graph(branch, mapped[1:], size)[1] for branch in branches))
        graphs = tuple(batched_graph(branch, mapped[1:], size, results_mapped)[0] for branch in branches)
        return list(zip(self.apply(inputs, graphs, shared), results_mapped))

    def accumulated(self, node: Node, position: int, total: Node) -> Node | None:
        graphs = []
        for branch in node.attrs[0]:
            if _shared_work(branch, position) > hint(product(total.shape)):
                return None  # doing that twice would cost more than adding all of the result
            with entered(closed_scope()):
                inputs = [placeholder(*x.type) for x in (total, *branch.inputs)]
                output = scattered(inputs[0], replay(branch, inputs[1:])[position])
            if output is None:
                return None
            graphs.append(Graph(inputs, [output]))
        return self.apply([node.inputs[0], total, *node.inputs[1:]], tuple(graphs), ())[0]

    def carried(self, node: Node) -> dict[int, int]:
        """Map each result that some branch passes through, or updates in place, to the position of its operand."""
        pairs: dict[int, int] = {}
        for branch in node.attrs[0]:
            positions = {x: position for position, x in enumerate(branch.inputs, 1)}
            for new, base in enumerate(branch.derive("bases", partial(_bases, branch))):
                if base in positions and positions[base] not in pairs.values():
                    pairs.setdefault(new, positions[base])
        return pairs

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        if any(map(collective_in, attrs[0])):  # another process may use what this one does not
            used = [True] * len(used)
        graphs = tuple(Graph(branch.inputs, list(compress(branch.outputs, used))) for branch in attrs[0])
        return scatter_by(used, self.apply(inputs, graphs, ()))

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.branch(node, node.attrs[0])


cond = Cond()


def _bases(branch: Graph) -> list[Node]:
    return [lineage(output)[0] for output in branch.outputs]


def _shared_work(branch: Graph, position: int) -> int:
    """The number of elements that are computed both for this result and for another."""
    others = [output for n, output in enumerate(branch.outputs) if n != position]
    shared = set(Graph(branch.inputs, others).body).intersection(Graph(branch.inputs, [branch.outputs[position]]).body)
    return sum(hint(product(x.shape)) for x in shared if x.inputs and not (x.op.is_view or isinstance(x, Bundle)))


def _without_branching(node: Node) -> Graph:
    branches, shared = node.attrs
    return build_graph(types_of(node.inputs), lambda xs: _run_every_branch(branches, shared, xs[0], xs[1:]))


def _run_every_branch(branches: Sequence[Graph], shared: Pairs, index: Node, operands: list[Node]) -> list[Node]:
    patched = {result: operands[operand] for result, operand in _patched(branches).items()}
    passed = {operand for _, operand in shared}
    results: list[Node] = []
    for number, branch in enumerate(branches):
        taken = eq(index, number) if number < len(branches) - 1 else not_(and_(ge(index, 0), lt(index, number)))
        # A branch that is not taken may have derivatives of NaN, which must not reach the operands.
        arguments = [
            select(taken, x, stop_gradient(x)) if is_inexact(x.dtype) and position not in passed else x
            for position, x in enumerate(operands)
        ]
        with entered(current.get().named("/".join(cond.body_names(number)))):
            own = guarded(branch, arguments, taken)
        results = [select(taken, new, old) for new, old in zip(own, results)] if number else list(own)
        for n in patched:
            results[n] = patched[n] = scattered_if(taken, patched[n], scatter_chain(own[n])[1])
        for result, operand in shared:
            results[result] = operands[operand] = own[result]
    return results


def _patched(branches: Sequence[Graph]) -> dict[int, int]:
    """Map each result that every branch makes by scatters into one operand to that operand, which can go through the
    branches in turn."""

    def bases(branch: Graph) -> set[tuple[int, int]]:
        positions = {node: position for position, node in enumerate(branch.inputs)}
        found = (scatter_chain(output)[0] for output in branch.outputs)
        return {(result, positions[base]) for result, base in enumerate(found) if base in positions}

    return dict(sorted(set.intersection(*map(bases, branches))))
