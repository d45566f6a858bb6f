"""Reverse mode. The pullback of a kernel is another, which runs the grid backwards on the cotangents."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress

from treadle.ir.dtypes import DType, accumulator, is_narrow
from treadle.ir.graph.graph import Graph, build_graph, reachable, replay
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.arithmetic import sub
from treadle.primitives.elementwise import cast
from treadle.primitives.views import empty, zeros_like
from treadle.rewrites.cotangents import add_cotangents, widened
from treadle.rewrites.derived import Linearized, dependents, scatter_by, types_of
from treadle.rewrites.grid.index_maps import survey
from treadle.rewrites.grid.launch import Launch, Role, Tiling, index_map
from treadle.rewrites.guarding import muted
from treadle.rewrites.while_loop import Mask

Apply = Callable[[Launch, Sequence[Node]], list[Node]]


def settled(launch: Launch, marked: Mask, outputs_of: Callable[[Mask], Sequence[bool]]) -> Mask:
    """Propagate marks from the body's inputs to the states that they reach, to a fixed point."""
    while True:
        reached = set(compress(launch.states, outputs_of((False,) * len(launch.grid) + marked)))
        if all(marked[position] for position in reached):
            return marked
        marked = tuple([is_marked or position in reached for position, is_marked in enumerate(marked)])


class Reversal:
    """A kernel's forward and backward launches. Each backward step recomputes its forward step from saved states."""

    def __init__(self, apply: Apply, launch: Launch, inputs: Sequence[Node], active: Mask, wanted: Mask) -> None:
        self.apply, self.launch, self.inputs, self.active = apply, launch, inputs, active
        rank = len(launch.grid)
        reached = settled(launch, active, lambda mask: dependents(launch.body, mask))

        def linearized(mask: Mask) -> tuple[Linearized, Mask]:
            outputs = tuple([mask[rank + position] and reached[position] for position in launch.states])
            return Linearized.of(launch.body, (False,) * rank + reached, outputs), outputs

        def feeding(mask: Mask) -> list[bool]:
            split, outputs = linearized(mask)
            return [split.backward(outputs).nonzero[rank + position] for position in launch.states]

        first = set(compress(launch.results, wanted))
        fed = settled(launch, tuple(position in first for position in range(len(inputs))), feeding)
        split, outputs = linearized((False,) * rank + fed)
        #: The states that have cotangents.
        self.carried = list(compress(launch.states, outputs))
        self.forward, self.backward = split.forward, split.backward(outputs)
        values = (*self.forward.inputs, *self.forward.outputs)
        self.residuals = [values[position] for position in self.backward.saved]
        self.saved = self._to_save()

        tilings = [self._one_for_each_step(x) for x in self.saved]
        stacks = [empty(launch.grid + x.shape, x.dtype) for x in self.saved]

        def saving(xs: list[Node]) -> list[Node]:
            graph = Graph(self.forward.inputs, [*self.forward.outputs[: len(outputs)], *self.saved])
            return replay(graph, xs[: len(graph.inputs)])

        body = self.forward.derive("saving", lambda: build_graph(types_of([*self.forward.inputs, *self.saved]), saving))
        results = apply(launch._replace(body=body, tilings=(*launch.tilings, *tilings)), [*inputs, *stacks])
        self.results, self.stacks = results[: len(wanted)], results[len(wanted) :]

    def _to_save(self) -> list[Node]:
        """The residuals that depend on states, or else those states, whichever are smaller."""
        states = [self.forward.inputs[len(self.launch.grid) + position] for position in self.launch.states]
        dependent = set(states)
        for node in self.forward.body:
            if not dependent.isdisjoint(node.inputs):
                dependent.add(node)
        needed = set(reachable(self.residuals, lambda node: True))
        choices = [x for x in states if x in needed], [x for x in dict.fromkeys(self.residuals) if x in dependent]
        return min(choices, key=lambda nodes: sum(hint(product(x.shape)) * x.dtype.itemsize for x in nodes))

    def _one_for_each_step(self, x: Node) -> Tiling:
        rank = len(self.launch.grid)
        return Tiling("out", (None,) * rank + x.shape, index_map(rank, lambda ids: [*ids, *[0] * len(x.shape)]))

    def _cotangent_dtype(self, position: int) -> DType:
        """The dtype of an operand's cotangent: wide if several steps add to one block of it."""
        dtype, grid = self.inputs[position].dtype, self.launch.grid
        if not is_narrow(dtype) or 0 in grid:
            return dtype
        is_revisited = survey(self.launch.tilings[position].index_map, grid).visited < math.prod(grid)
        return accumulator(dtype) if is_revisited else dtype

    def pullback(self, cotangents: Sequence[Node | None]) -> list[Node | None]:
        launch, rank = self.launch, len(self.launch.grid)
        read = [position for position, tiling in enumerate(launch.tilings) if not tiling.is_state]
        summed = [position for position in read if self.backward.nonzero[rank + position]]
        dtypes = {position: self._cotangent_dtype(position) for position in (*self.carried, *summed)}
        inputs = [
            *self.forward.inputs[:rank],
            *(self.forward.inputs[rank + position] for position in read),
            *self.saved,
        ]

        def backwards(ids: Sequence[Node]) -> list[Node]:
            return [sub(size - 1, x) if size > 1 else x for size, x in zip(launch.grid, ids)]

        def step(xs: list[Node]) -> list[Node]:
            residuals = replay(muted(Graph(inputs, self.residuals)), [*backwards(xs), *xs[rank : len(inputs)]])
            incoming, totals = xs[len(inputs) : len(xs) - len(summed)], xs[len(xs) - len(summed) :]
            arguments = [*map(widened, incoming), *residuals]
            found = scatter_by(self.backward.nonzero, replay(self.backward.graph, arguments))[rank:]
            outgoing = [found[position] or zeros_like(x) for position, x in zip(self.carried, incoming)]
            outgoing += map(add_cotangents, totals, filter(None, map(found.__getitem__, summed)))
            return list(map(cast.to, outgoing, dtypes.values()))

        def turned(tiling: Tiling, role: Role) -> Tiling:
            own = tiling.index_map
            reverse = own.derive(
                ("backwards", launch.grid), lambda: index_map(rank, lambda ids: replay(own, backwards(ids)))
            )
            return tiling._replace(role=role, index_map=reverse)

        tilings = [turned(launch.tilings[position], "in") for position in read]
        tilings += [turned(self._one_for_each_step(x), "in") for x in self.saved]
        for position in dtypes:
            tiling = launch.tilings[position]
            role: Role = "shared" if tiling.role == "shared" else "out" if self.active[position] else "scratch"
            tilings.append(turned(tiling, role))
        given = dict(zip(launch.results, cotangents))
        operands = [*(self.inputs[position] for position in read), *self.stacks]
        operands += [cast.to(given.get(p) or zeros_like(self.inputs[p]), dtype) for p, dtype in dtypes.items()]
        types = types_of(inputs) + [Type(launch.blocks[p].shape, dtype) for p, dtype in dtypes.items()]
        body = self.backward.graph.derive(("kernel", *dtypes.values()), lambda: build_graph(types, step))
        results = self.apply(launch._replace(body=body, tilings=tuple(tilings)), operands)
        positions = [p for p, tiling in zip(dtypes, tilings[len(inputs) - rank :]) if tiling.is_result]
        return list(map(dict(zip(positions, results)).get, range(len(self.inputs))))
