"""The `kernel` primitive. Every transform of a kernel is another kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.ir.loops.language import StageBuilder
from treadle.ir.shapes.sizes import Size, hint, product
from treadle.primitives.views import with_batch
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.derived import or_zeros, types_of, with_tangents
from treadle.rewrites.grid.expansion import expand
from treadle.rewrites.grid.launch import PROGRAM_ID, Launch, Role, Tiling, index_map, whole
from treadle.rewrites.grid.reversal import Reversal, settled
from treadle.rewrites.guarding import guarded
from treadle.rewrites.nested import Nested, Pullback, Run
from treadle.rewrites.while_loop import Mask

#: Blocks of fewer elements than this underfill SIMD vectors, so `vmap` puts its batch inside the block.
_TINY_BLOCK = 64


class GridCall(Nested):
    name = "kernel"
    attr_names = ("graphs", "roles", "blocks", "grid", "interpret")
    takes_wide_cotangents = True

    def __call__(self, launch: Launch, inputs: Sequence[Node]) -> list[Node]:
        return self.apply(inputs, *launch.attrs)

    def infer_results(
        self,
        inputs: Sequence[Node],
        graphs: tuple[Graph, ...],
        roles: tuple[Role, ...],
        block_shapes: tuple[tuple[Size | None, ...], ...],
        grid: tuple[int, ...],
        interpret: bool,
    ) -> list[Type]:
        if not len(inputs) == len(graphs) - 1 == len(roles) == len(block_shapes) or min(grid, default=0) < 0:
            raise ShapeError("kernel needs a role, a block and an index map for each operand, and a grid of sizes.")
        launch = Launch.of((graphs, roles, block_shapes, grid, interpret))
        ids = [PROGRAM_ID] * len(launch.grid)
        blocks = [Type(tiling.seen, x.dtype) for tiling, x in zip(launch.tilings, inputs, strict=True)]
        signatures = [(launch.body, ids + blocks, [blocks[position] for position in launch.states])]
        signatures += [(t.index_map, ids, [PROGRAM_ID] * len(x.shape)) for t, x in zip(launch.tilings, inputs)]
        ranks_fit = all(len(tiling.block) == len(x.shape) for tiling, x in zip(launch.tilings, inputs))
        if not ranks_fit or any((types_of(g.inputs), types_of(g.outputs)) != (a, b) for g, a, b in signatures):
            raise ShapeError("kernel needs a body and index maps that fit its grid and the blocks of its operands.")
        return [inputs[position].type for position in launch.results]

    def reference(self, node: Node, run: Run, *operands: NDArray) -> list[NDArray]:
        launch = Launch.of(node.attrs)
        arrays = [x.copy() if tiling.is_state else x for tiling, x in zip(launch.tilings, operands)]
        for point in np.ndindex(launch.grid):
            ids = [np.array(number, np.int64) for number in point]
            parts = [_part(x, t.sizes, run(t.index_map, ids)) for t, x in zip(launch.tilings, arrays)]
            blocks = [_filled_out(part, tiling) for part, tiling in zip(parts, launch.tilings)]
            for position, block in zip(launch.states, run(launch.body, [*ids, *blocks])):
                part = parts[position]
                sizes: Any = launch.tilings[position].sizes
                part[...] = block.reshape(sizes)[tuple(map(slice, part.shape))]
        return [arrays[position] for position in launch.results]

    def body_names(self, number: int) -> tuple[str, ...]:
        return ("kernel", "index_map") if number else ("kernel",)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        launch = Launch.of(node.attrs)
        body = build_graph(types_of([*launch.body.inputs, active]), lambda xs: guarded(launch.body, xs[:-1], xs[-1]))
        tilings = (*launch.tilings, whole("in", (), launch.grid))
        return self(launch._replace(body=body, tilings=tilings), [*inputs, active])

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        launch = Launch.of(node.attrs)
        active = settled(
            launch, tuple(t is not None for t in tangents), lambda mask: with_tangents(launch.body, mask)[1]
        )
        forced = tuple([active[position] for position in launch.states])
        body, _ = with_tangents(launch.body, (False,) * len(launch.grid) + active, forced)
        tilings = (*launch.tilings, *compress(launch.tilings, active))
        results = iter(
            self(launch._replace(body=body, tilings=tilings), [*inputs, *or_zeros(tangents, inputs, active)])
        )
        return [next(results) for _ in launch.results], [next(results) if active[p] else None for p in launch.results]

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        reversal = Reversal(self, Launch.of(node.attrs), inputs, active, wanted)
        return reversal.results, reversal.pullback

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        launch = Launch.of(node.attrs)
        lanes = tuple([m or tiling.role in ("out", "scratch") for m, tiling in zip(mapped, launch.tilings)])
        is_tiny = all(hint(product(x.shape)) < _TINY_BLOCK for x in launch.blocks)
        is_shared = any(tiling.role == "shared" for tiling in launch.tilings)
        if isinstance(size, int) and (size == 0 or is_shared or not is_tiny):
            batched = _with_lanes_in_grid(launch, lanes, size)
        else:
            batched = _with_lanes_in_blocks(launch, lanes, size)
        operands = [with_batch(x, m, size) if has_lanes else x for x, m, has_lanes in zip(inputs, mapped, lanes)]
        return [(x, lanes[position]) for x, position in zip(self(batched, operands), launch.results)]

    def expands(self, attrs: tuple[Any, ...]) -> bool:
        return not Launch.of(attrs).interpret

    def expanded(self, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node]:
        return expand(Launch.of(attrs), inputs)

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        return list(self.apply(inputs, *attrs))

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)


kernel = GridCall()


def _part(x: NDArray, sizes: Any, numbers: Sequence[NDArray]) -> NDArray:
    """A view of one block of `x`, cut short at the array's edge."""
    index: Any = (..., *(slice(int(n) * size, (int(n) + 1) * size) for n, size in zip(numbers, sizes)))
    return x[index]


def _filled_out(part: NDArray, tiling: Any) -> NDArray:
    block = np.zeros(tiling.sizes, part.dtype)
    block[tuple(map(slice, part.shape))] = part
    return block.reshape(tiling.seen)


def _with_lanes_in_grid(launch: Launch, lanes: Mask, size: int) -> Launch:
    """The launch batched over a new first grid axis, which the body does not see."""

    def retiled(tiling: Tiling, has_lanes: bool) -> Tiling:
        moved = index_map(1 + len(launch.grid), lambda ids: [*ids[:has_lanes], *replay(tiling.index_map, ids[1:])])
        return Tiling(tiling.role, (None,) * has_lanes + tiling.block, moved)

    body = build_graph([PROGRAM_ID, *types_of(launch.body.inputs)], lambda xs: replay(launch.body, xs[1:]))
    return Launch(body, tuple(map(retiled, launch.tilings, lanes)), (size, *launch.grid), launch.interpret)


def _with_lanes_in_blocks(launch: Launch, lanes: Mask, size: Size) -> Launch:
    """The launch batched inside each block, with a batched body."""

    def retiled(tiling: Tiling, has_lanes: bool) -> Tiling:
        moved = index_map(len(launch.grid), lambda ids: [*[0] * has_lanes, *replay(tiling.index_map, ids)])
        return Tiling(tiling.role, (size,) * has_lanes + tiling.block, moved)

    forced = tuple([lanes[position] for position in launch.states])
    body, _ = batched_graph(launch.body, (False,) * len(launch.grid) + lanes, size, forced)
    return launch._replace(body=body, tilings=tuple(map(retiled, launch.tilings, lanes)))
