"""Unrolling loops over large arrays, whose number of steps is known.

- Where one carry becomes another, as in `u, before = f(u, before), u`, two steps together copy nothing.
- Several steps of a stencil in one body can go through the cache together (`steps/time_tiling.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.compiler.machine import Machine
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, replay, rewrite
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, reapply_with
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.indexing import Scatter, concatenate
from treadle.primitives.views import pad, slice_
from treadle.rewrites.derived import types_of
from treadle.rewrites.while_loop import while_

#: The steps of a stencil that may go together. The choice is whichever leaves the fewest over.
_TILED_STEPS = range(8, 3, -1)
#: Time tiling gains if L2 holds this many rows.
_ROWS_IN_HAND = 12
#: A body of more nodes than this is not repeated.
_MAX_NODES = 200


def with_unrolled_loops(graph: Graph, machine: Machine) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Any:
        if (factor := _factor(node, machine)) == 1:
            return reapply_with(node.op, inputs, map_bodies(node.attrs, partial(with_unrolled_loops, machine=machine)))
        body, constants, shared, trips = node.attrs

        def steps(count: int, operands: Sequence[Node]) -> list[Node]:
            with entered(Scope()):  # the compiler's graphs have their names in full
                for _ in range(count):
                    operands = [*operands[:constants], *replay(body, operands)]
            return [*operands[constants:]]

        _, *carries = steps(trips % factor, inputs)
        longer = build_graph(types_of(inputs), partial(steps, factor))
        return while_.apply([*inputs[: constants + 1], *carries], longer, constants, shared, trips // factor)

    return rewrite(graph, rule) if any(_factor(node, machine) > 1 for node in graph.nodes()) else graph


def _factor(node: Node, machine: Machine) -> int:
    """How many steps to make one."""
    if node.op is not while_ or machine.is_simt:
        return 1
    body, constants, _, trips = node.attrs
    flag = node.inputs[constants]
    is_counted = isinstance(trips, int) and trips >= min(_TILED_STEPS) and flag.op is constant and flag.attrs[0].value
    if not is_counted or len(body.body) > _MAX_NODES or body.has_effect:
        return 1
    carries = dict(zip(body.inputs[constants:], body.outputs))
    if _is_stencil(body, machine) and machine.max_packed_bytes:  # that is 0 if memory comes first
        return min((count for count in _TILED_STEPS if count <= trips), key=lambda count: trips % count)
    return 1 + any(
        new in carries and new is not old and _nbytes(new) > machine.l1_bytes for old, new in carries.items()
    )


def _is_stencil(body: Graph, machine: Machine) -> bool:
    """Whether the body reads shifted views of a large grid, of which many rows fit the cache, and little else."""
    if not all(
        x.op.is_fusible or isinstance(x.op, Scatter) or (x.op is not concatenate and x.op.unrolls(x)) for x in body.body
    ):
        return False
    shifts = [x for x in body.body if x.op in (slice_, pad) and _nbytes(x) > 2 * machine.cached_bytes]
    is_fixed = all(isinstance(size, int) for x in shifts for size in x.shape)
    return (
        len(shifts) > 1
        and is_fixed
        and _nbytes(shifts[0]) // hint(shifts[0].shape[0]) * _ROWS_IN_HAND <= machine.l2_bytes
    )


def _nbytes(node: Node) -> int:
    return hint(product(node.shape)) * node.dtype.itemsize
