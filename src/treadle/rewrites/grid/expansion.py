"""A kernel as loops: one over the steps that are independent, around one over those that must go in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import bool_, int64
from treadle.ir.graph.graph import build_graph, reachable, replay
from treadle.ir.graph.leaves import Literal, constant
from treadle.ir.graph.node import Node, reapply
from treadle.ir.shapes.sizes import product
from treadle.primitives.arithmetic import floor_divide, mul, remainder
from treadle.primitives.elementwise import Elementwise, add
from treadle.primitives.logic import lt
from treadle.primitives.views import empty
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import types_of
from treadle.rewrites.grid.block_views import Block, block_of, run_on_views
from treadle.rewrites.grid.index_maps import survey
from treadle.rewrites.grid.launch import Launch
from treadle.rewrites.while_loop import While, independent_steps, while_

_Ids = dict[int, Node]
_Arrays = dict[int, Node]


def expand(launch: Launch, inputs: Sequence[Node]) -> list[Node]:
    """The kernel's results."""
    if 0 in launch.grid:
        return [inputs[position] for position in launch.results]
    axes = [axis for axis, size in enumerate(launch.grid) if size > 1]
    parallel, private = _plan(launch, axes)
    arrays = {
        position: empty(*x.type) if _is_overwritten(launch, axes, position, x) else x
        for position, x in enumerate(inputs)
        if position not in private
    }

    def step(ids: _Ids, arrays: _Arrays) -> _Arrays:
        every_id = [ids.get(axis) or constant(0, int64) for axis in range(len(launch.grid))]
        blocks: list[Block] = []
        for position, tiling in enumerate(launch.tilings):
            starts = list(map(mul, replay(tiling.index_map, every_id), tiling.sizes))
            blocks.append(arrays[position] if position in private else block_of(arrays[position], starts, tiling))
        updated = {output: len(every_id) + position for output, position in enumerate(launch.states)}
        return dict(zip(launch.states, run_on_views(launch.body, [*every_id, *blocks], updated)))

    def in_order(ids: _Ids, arrays: _Arrays) -> _Arrays:
        own = {position: empty(*launch.blocks[position].type) for position in private}
        return _over(while_, launch, [axis for axis in axes if axis not in parallel], ids, arrays | own, step)

    final = _over(independent_steps, launch, parallel, {}, arrays, in_order)
    return [final[position] for position in launch.results]


def _over(
    loop: While,
    launch: Launch,
    axes: Sequence[int],
    ids: _Ids,
    arrays: _Arrays,
    step: Callable[[_Ids, _Arrays], _Arrays],
) -> _Arrays:
    """Loop over these axes of the grid, running `step` at each point. Returns the final states."""
    if not axes:
        return step(ids, arrays)
    trips = math.prod(launch.grid[axis] for axis in axes)
    states = [position for position in launch.states if position in arrays]
    read = [position for position in arrays if position not in states]
    constants = len(ids) + len(read)

    def body(xs: list[Node]) -> list[Node]:
        counter = rest = xs[constants + 1]
        own_ids = dict(zip(ids, xs))
        for axis in reversed(axes[1:]):
            rest, own_ids[axis] = floor_divide(rest, launch.grid[axis]), remainder(rest, launch.grid[axis])
        own_arrays = dict(zip((*read, *states), (*xs[len(ids) : constants], *xs[constants + 2 :])))
        after, following = step(own_ids | {axes[0]: rest}, own_arrays), add(counter, 1)
        return [lt(following, trips), following, *map(after.__getitem__, states)]

    operands = [*ids.values(), *map(arrays.__getitem__, read), constant(True, bool_), constant(0, int64)]
    operands += map(arrays.__getitem__, states)
    return dict(zip(states, loop.apply(operands, build_graph(types_of(operands), body), constants, (), trips)[2:]))


def _plan(launch: Launch, axes: list[int]) -> tuple[list[int], set[int]]:
    """The grid axes whose steps are independent, and the scratch operands that can be private to each such step."""
    surveys = {position: survey(launch.tilings[position].index_map, launch.grid) for position in launch.states}
    scratch = {position for position in launch.states if not launch.tilings[position].is_result}

    def separating(positions: Collection[int]) -> list[int]:
        return [axis for axis in axes if all(axis in surveys[position].separating for position in positions)]

    plans: list[tuple[list[int], set[int]]] = [(separating(surveys), set())]
    # Scratch passes from each step to the next, unless the steps after some leading axes begin by overwriting it.
    for count in range(len(axes) + 1 if scratch else 0):
        leading = axes[:count]
        is_still = all(surveys[position].used.issubset(leading) for position in scratch)
        if is_still and leading == separating(launch.results)[:count] and _forgets(launch, axes[count:], scratch):
            plans.append((leading, scratch))
    return max(reversed(plans), key=lambda plan: math.prod(launch.grid[axis] for axis in plan[0]))


def _is_overwritten(launch: Launch, axes: list[int], position: int, x: Node) -> bool:
    """Whether no part of a state's first value is ever read or kept."""
    tiling = launch.tilings[position]
    if not tiling.is_state:
        return False
    found = survey(tiling.index_map, launch.grid)
    is_covered = found.used == found.separating and found.visited == product(tiling.counts(x.shape))
    return is_covered and _forgets(launch, [axis for axis in axes if axis not in found.used], [position])


def _forgets(launch: Launch, axes: Collection[int], states: Collection[int]) -> bool:
    """Whether a step that is the first along these axes makes no use of what those states held."""

    def folded(node: Node, inputs: list[Node]) -> Any:
        if node.op is cond and inputs[0].op is constant:
            branches, index = node.attrs[0], inputs[0].attrs[0].value
            return replay(branches[index if 0 <= index < len(branches) else -1], inputs[1:], folded)
        if isinstance(node.op, Elementwise) and all(x.op is constant for x in inputs):
            with np.errstate(all="ignore"):
                return constant.bind((), Literal(node.op.reference(node, *(x.attrs[0].array for x in inputs))))
        value = reapply(node, inputs)
        return (isinstance(node.op, Elementwise) and node.op.simplify(inputs, *node.attrs)) or value

    def first_step(xs: list[Node]) -> list[Node]:
        ids = [constant(0, int64) if n in axes or size == 1 else xs[n] for n, size in enumerate(launch.grid)]
        return replay(launch.body, [*ids, *xs[len(ids) :]], folded)

    graph = build_graph(types_of(launch.body.inputs), first_step)
    needed = set(reachable(graph.outputs, lambda node: True))
    return not any(graph.inputs[len(launch.grid) + position] in needed for position in states)
