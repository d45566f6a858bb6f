"""Inlining a body that works on blocks so that it works on the arrays themselves, and copies no block.

A block that the body patches is never made: each scatter into it becomes one into the array. Reads become
gathers, which fuse into their readers. Branches and loops are given the array and the block's position.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.ir.graph.graph import Graph, bodies, build_graph, replay
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, reapply, result
from treadle.ir.shapes.sizes import Shape
from treadle.primitives.checks import clamp
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import Scatter, gather, scatter
from treadle.primitives.views import broadcast, common_shape, iota, reshape, slice_
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import types_of
from treadle.rewrites.grid.launch import Tiling
from treadle.rewrites.nested import Nested, lineage
from treadle.rewrites.scan import scan
from treadle.rewrites.while_loop import while_


class View(NamedTuple):
    """The block of `array` that begins at `starts`."""

    array: Node
    starts: Sequence[Node]
    tiling: Tiling

    @property
    def is_ragged(self) -> bool:
        return self.tiling.is_ragged(self.array.shape)

    def positions(self, indices: Sequence[Node] = ()) -> tuple[list[Node], Shape]:
        """Translate indices into the block to indices into the array. Also returns the shape that they select."""
        shape, (block, sizes) = self.array.shape, (self.tiling.block, self.tiling.sizes)
        selected = (common_shape("indexing", indices) if indices else ()) + self.tiling.seen[len(indices) :]
        seen_at = [axis for axis, size in enumerate(block) if size is not None]
        given = dict(zip(seen_at, indices))
        count = len(shape)
        while count > 1 and block[count - 1] == shape[count - 1] and count - 1 not in given:
            count -= 1  # whole axes at the end need no positions
        ramps = [axis for axis in seen_at[len(indices) :] if axis < count]
        given = {axis: reshape(x, x.shape + (1,) * len(ramps)) if x.shape else x for axis, x in given.items()}
        given |= {axis: iota(sizes[axis], len(ramps) - 1 - n) for n, axis in enumerate(ramps)}
        positions = []
        for axis, blocks in enumerate(self.tiling.counts(shape)[:count]):
            if blocks == 1:
                positions.append(given.get(axis) or constant(0, self.starts[axis].dtype))
            else:
                start = clamp.bind([self.starts[axis]], 0, (blocks - 1) * sizes[axis])
                positions.append(add(start, given[axis]) if axis in given else start)
        return positions, selected

    def read(self, indices: Sequence[Node] = ()) -> Node:
        return gather(self.array, self.positions(indices)[0], self.is_ragged)

    def written(self, op: Scatter, updates: Node, indices: Sequence[Node] = (), unique: bool = True) -> View:
        positions, shape = self.positions(indices)
        array = op.bind([self.array, broadcast(updates, shape), *positions], unique, self.is_ragged)
        return self._replace(array=array)


Block = Node | View


def block_of(array: Node, starts: Sequence[Node], tiling: Tiling) -> Block:
    return array if tiling.block == array.shape else View(array, starts, tiling)


def _made(block: Block) -> Node:
    return block.read() if isinstance(block, View) else block


def run_on_views(graph: Graph, arguments: Sequence[Block], updated: dict[int, int]) -> list[Node]:
    """Record the graph on blocks. `updated` maps outputs to arguments. If the argument is a view, the output is its
    whole array."""
    viewed = {output: view for output, position in updated.items() if isinstance(view := arguments[position], View)}
    patched: set[Node] = set()
    for output in viewed:
        base, *steps = lineage(graph.outputs[output])
        if base is graph.inputs[updated[output]] and patched.isdisjoint(steps) and not any(map(_is_padded, steps)):
            patched.update(steps)
    carried = {(node.inputs[0], node.attrs[0]) for node in patched if node.op is result}
    overwritten: set[Node] = set()

    def control(op: Nested, node: Node, operands: list[Block]) -> list[Block]:
        """Record a branch or a loop. A block of an overwritten array is copied out, so that the whole array need not
        be."""
        carries = {new: old for new, old in op.carried(node).items() if (node, new) in carried}
        views = {n: x for n, x in enumerate(operands) if isinstance(x, View)}
        overwritten.update(views[n].array for n in carries.values() if n in views)
        stale = {n for n, view in views.items() if view.array in overwritten and n not in carries.values()}
        return _nested(node, [_made(x) if n in stale else x for n, x in enumerate(operands)], carries)

    def rule(node: Node, operands: list[Block]) -> Any:
        first = operands[0] if operands else None
        op, has_views = node.op, any(isinstance(x, View) for x in operands)
        if isinstance(op, Nested) and op in (cond, scan, while_) and has_views:
            return control(op, node, operands)
        if isinstance(first, View) and node.op is gather and not node.attrs[0]:
            return first.read(list(map(_made, operands[1:])))
        if isinstance(first, View) and node.op is slice_:
            return first.read(_ramps(first.tiling.seen, *node.attrs))
        if isinstance(first, View) and node in patched and isinstance(node.op, Scatter):
            updates, *indices = map(_made, operands[1:])
            overwritten.add(first.array)
            return first.written(node.op, updates, indices, node.attrs[0])
        return reapply(node, list(map(_made, operands)))

    def finished(output: int, value: Block) -> Node:
        if output not in viewed:
            return _made(value)
        view = viewed[output]
        if isinstance(value, View) and value.starts is view.starts:
            return value.array
        return view.written(scatter, _made(value)).array

    return [finished(*pair) for pair in enumerate(replay(graph, arguments, rule))]


def _is_padded(node: Node) -> bool:
    return isinstance(node.op, Scatter) and node.attrs[1]


def _ramps(whole: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> list[Node]:
    return [
        reshape(slice_.along(iota(length), 0, start, size, step), (size,) + (1,) * (len(shape) - 1 - axis))
        for axis, (length, start, step, size) in enumerate(zip(whole, starts, steps, shape))
    ]


def _nested(node: Node, operands: list[Block], carried: dict[int, int]) -> list[Block]:
    """Record a branch or a loop that takes views as they are. Their starts become its first operands."""
    skipped = int(node.op is cond)
    constants = range(skipped, len(operands) if skipped else node.attrs[1])
    views = {n: x for n, x in enumerate(operands) if isinstance(x, View) and (n in constants or n in carried.values())}
    starts = [start for view in views.values() for start in view.starts]
    arrays = [views[n].array if n in views else _made(x) for n, x in enumerate(operands)]
    updated = {new: old - skipped for new, old in carried.items()}

    def rebuilt(body: Graph) -> Graph:
        def run(xs: list[Node]) -> list[Node]:
            own_starts, arguments = iter(xs), list[Block](xs[len(starts) :])
            for n, view in views.items():
                arguments[n - skipped] = View(
                    xs[len(starts) + n - skipped], [next(own_starts) for _ in view.starts], view.tiling
                )
            return run_on_views(body, arguments, updated)

        taken = (views[n].array if n in views else x for n, x in enumerate(body.inputs, skipped))
        return build_graph(types_of([*starts, *taken]), run)

    graphs = tuple(map(rebuilt, bodies(node.attrs)))
    attrs = (graphs, ()) if skipped else (graphs[0], node.attrs[1] + len(starts), *node.attrs[2:])
    results = node.op.apply([*arrays[:skipped], *starts, *arrays[skipped:]], *attrs)  # type: ignore[attr-defined]
    return [views[carried[n]]._replace(array=x) if carried.get(n) in views else x for n, x in enumerate(results)]
