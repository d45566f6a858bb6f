"""Saving memory in the gradient of a `scan`, by keeping only the carries with which each chunk of steps begins.

It looks for a scan that stacks values for nothing but another, which runs the opposite way. The second then
makes each chunk's stacks again just before it needs them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.ir.dtypes import int64
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, replay, rewrite
from treadle.ir.graph.node import Node, Type, reapply_with, result
from treadle.ir.scope import RECOMPUTED, current, entered
from treadle.primitives.arithmetic import mul
from treadle.primitives.checks import clamp
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import gather, scatter
from treadle.primitives.views import empty, inverse_permutation, iota, size_value, transpose
from treadle.rewrites.collective import collective_of
from treadle.rewrites.derived import types_of
from treadle.rewrites.guarding import muted
from treadle.rewrites.scan import scan

#: A shorter scan has next to nothing to gain.
_SHORTEST = 6


class _Scan(NamedTuple):
    body: Graph
    constants: list[Node]
    carries: list[Node]
    rows: list[Any]
    reverse: bool

    @classmethod
    def of(cls, node: Node, inputs: Sequence[Any]) -> _Scan:
        body, constants, carries, _, reverse = node.attrs
        first, second = constants, constants + carries
        return cls(body, [*inputs[:first]], [*inputs[first:second]], [*inputs[second:]], reverse)

    def run(self, length: int) -> list[Node]:
        counts = len(self.constants), len(self.carries)
        return scan.apply([*self.constants, *self.carries, *self.rows], self.body, *counts, length, self.reverse)

    def giving(self, outputs: Sequence[int]) -> _Scan:
        """The scan with only these stacked outputs, besides its carries."""
        kept = [*self.body.outputs[: len(self.carries)], *(self.body.outputs[n] for n in outputs)]
        return self._replace(body=Graph(self.body.inputs, kept))


def has_reversed_scans(graph: Graph) -> bool:
    return any(_pairs(body) for body in graph.graphs())


def in_chunks(graph: Graph, levels: int) -> Graph:
    """Checkpoint the scans of a graph that has no calls. A scan of T steps keeps about T ** (1 / (levels + 1)) carries
    a level."""
    pairs = _pairs(graph)
    forward_of = {backward: forward for forward, (backward, _) in pairs.items()}
    saved: dict[Node, tuple[_Scan, list[Node]]] = {}

    def rule(node: Node, inputs: list[Any]) -> Any:
        if node in forward_of:
            forward = forward_of[node]
            return _backward(_Scan.of(node, inputs), *saved[forward], pairs[forward][1], node.attrs[3], levels)
        if node in pairs:
            own, dropped = _Scan.of(node, inputs), pairs[node][1].values()
            kept = [n for n in range(len(own.carries), len(own.body.outputs)) if n not in dropped]
            carries, stacks, starts = _forward(own.giving(kept), node.attrs[3], levels)
            saved[node] = own, starts
            return [*carries, *map(dict(zip(kept, stacks)).get, range(len(carries), len(own.body.outputs)))]
        if None in inputs:
            return None  # a view of a stack that is no longer made
        return reapply_with(node.op, inputs, map_bodies(node.attrs, lambda body: in_chunks(body, levels)))

    return rewrite(graph, rule) if has_reversed_scans(graph) else graph


def _pairs(graph: Graph) -> dict[Node, tuple[Node, dict[int, int]]]:
    """Map each forward scan to its backward scan, and to the stacks that only that reads: {operand: forward result}.

    A scan with a collective is left whole: each process has its own plan, and all must repeat the same steps.
    """
    users: defaultdict[Node, set[Node | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    for node in graph.body:
        for operand in node.inputs:
            users[operand].add(node)
    pairs: dict[Node, tuple[Node, dict[int, int]]] = {}
    taken: set[Node] = set()
    for node in graph.body:
        if node.op is not scan or not isinstance(node.attrs[3], int) or node.attrs[3] < _SHORTEST:
            continue
        first, stacks = node.attrs[1] + node.attrs[2], defaultdict[Node, dict[int, int]](dict)
        for position, x in enumerate(node.inputs[first:]):
            path = [x, x.inputs[0], x.inputs[0].inputs[0]] if _is_undone_transpose(x) else [x]
            is_private = x not in node.inputs[:first] and all(len(users[step]) == 1 for step in path)
            if is_private and path[-1].op is result:
                source, number = path[-1].inputs[0], path[-1].attrs[0]
                if source.op is scan and number >= source.attrs[2] and source.attrs[4] != node.attrs[4]:
                    stacks[source][position] = number
        if forward := next((source for source in stacks if source not in taken and not collective_of(source)), None):
            pairs[forward] = node, stacks[forward]
            taken.update((forward, node))
    return pairs


def _is_undone_transpose(x: Node) -> bool:
    """Whether `x` is a transpose of the inverse transpose, as `vmap` leaves between two scans."""
    return x.op is transpose is x.inputs[0].op and inverse_permutation(x.attrs[0]) == list(x.inputs[0].attrs[0])


def _chunk_size(length: int, levels: int) -> int:
    return min(math.ceil(length ** (levels / (levels + 1))), length // 2)


_Piece = Callable[[list[Node], list[Node], Node, Node, int], list[Node]]


def _over_chunks(
    constants: list[Node], carries: list[Node], length: int, levels: int, reverse: bool, piece: _Piece
) -> list[Node]:
    """Run `piece(constants, carries, the chunk's number, its positions, its size)` on each chunk."""
    size = _chunk_size(length, levels)
    whole, rest = divmod(length, size)

    def step(xs: list[Node]) -> list[Node]:
        positions = add(clamp.bind([mul(xs[-1], size)], 0, (whole - 1) * size), iota(size))
        return piece(xs[: len(constants)], xs[len(constants) : -1], xs[-1], positions, size)

    def whole_chunks(carries: list[Node]) -> list[Node]:
        body = build_graph([*types_of([*constants, *carries]), Type((), int64)], step)
        return scan.apply([*constants, *carries, iota(whole)], body, len(constants), len(carries), whole, reverse)

    def last_chunk(carries: list[Node]) -> list[Node]:
        return piece(constants, carries, size_value(whole), add(iota(rest), whole * size), rest) if rest else carries

    return whole_chunks(last_chunk(carries)) if reverse else last_chunk(whole_chunks(carries))


def _blank_stacks(own: _Scan, length: int) -> list[Node]:
    return [empty((length, *y.shape), y.dtype) for y in own.body.outputs[len(own.carries) :]]


def _on_chunk(own: _Scan, constants: Sequence[Node], carries: Sequence[Node], positions: Node) -> _Scan:
    """The scan over one chunk's rows. `constants` has the scan's own constants, and then its whole stacks of rows."""
    rows = [gather(x, [positions]) for x in constants[len(own.constants) :]]
    return own._replace(constants=[*constants[: len(own.constants)]], carries=[*carries], rows=rows)


def _forward(own: _Scan, length: int, levels: int) -> tuple[list[Node], list[Node], list[Node]]:
    """The last carries, the stacks, and for each carry its value at the start of each chunk."""
    count, stacks = len(own.carries), _blank_stacks(own, length)
    starts = [empty((-(-length // _chunk_size(length, levels)), *x.shape), x.dtype) for x in own.carries]

    def piece(constants: list[Node], carries: list[Node], number: Node, positions: Node, size: int) -> list[Node]:
        results = _on_chunk(own, constants, carries[:count], positions).run(size)
        written = [scatter(stack, y, [positions], True) for stack, y in zip(carries[count:], results[count:])]
        noted = [scatter(stack, x, [number], True) for stack, x in zip(carries[count + len(written) :], carries)]
        return [*results[:count], *written, *noted]

    results = _over_chunks(
        [*own.constants, *own.rows], [*own.carries, *stacks, *starts], length, levels, own.reverse, piece
    )
    return results[:count], results[count : count + len(stacks)], results[count + len(stacks) :]


def _backward(
    own: _Scan, forward: _Scan, starts: list[Node], made: dict[int, int], length: int, levels: int
) -> list[Node]:
    again = forward.giving(list(made.values()))
    again = again._replace(body=muted(again.body))
    given = [position for position in range(len(own.rows)) if position not in made]
    first = len(starts) + len(forward.constants) + len(forward.rows)

    def chunk(xs: list[Node], size: int) -> list[Node]:
        positions, number, carries, constants = xs[0], xs[1], xs[2 : 2 + len(own.carries)], xs[2 + len(own.carries) :]
        state = [gather(stack, [number]) for stack in constants[: len(starts)]]
        with entered(current.get().named(RECOMPUTED)):
            stacks = _on_chunk(again, constants[len(starts) : first], state, positions).run(size)[len(state) :]
        part = _on_chunk(own, constants[first:], carries, positions)
        rows = dict(zip((*given, *made), (*part.rows, *stacks)))
        return part._replace(rows=[rows[position] for position in range(len(rows))]).run(size)

    def piece(constants: list[Node], carries: list[Node], number: Node, positions: Node, size: int) -> list[Node]:
        count = len(own.carries)
        operands = [positions, number, *carries[:count], *constants]
        graph = build_graph(types_of(operands), lambda xs: chunk(xs, size))
        results = replay(in_chunks(graph, levels - 1) if levels > 1 else graph, operands)
        written = (scatter(stack, y, [positions], True) for stack, y in zip(carries[count:], results[count:]))
        return [*results[:count], *written]

    constants = [
        *starts,
        *forward.constants,
        *forward.rows,
        *own.constants,
        *(own.rows[position] for position in given),
    ]
    return _over_chunks(constants, [*own.carries, *_blank_stacks(own, length)], length, levels, own.reverse, piece)
