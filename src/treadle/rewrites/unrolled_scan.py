"""A scan of which each pass takes several steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.graph.graph import build_graph, replay
from treadle.ir.graph.node import Node, Type
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import reshape, slice_
from treadle.rewrites.derived import types_of
from treadle.rewrites.scan import scan


def unrolled(inputs: Sequence[Node], attrs: tuple[Any, ...], steps: int) -> list[Node]:
    """Record the scan with these operands and attributes. The steps that fill no pass come after the loop."""
    body, constants, carries, length, reverse = attrs
    first_row, (passes, rest), direction = constants + carries, divmod(length, steps), -1 if reverse else 1

    def stepped(xs: Sequence[Node], count: int) -> list[Node]:
        carried, found = xs[constants:first_row], []
        for position in range(count)[::direction]:
            rows = [reshape(slice_.along(x, 0, position, 1), x.shape[1:]) for x in xs[first_row:]]
            results = replay(body, [*xs[:constants], *carried, *rows])
            carried = results[:carries]
            found.append([reshape(y, (1, *y.shape)) for y in results[carries:]])
        return [*carried, *(concatenate(column[::direction], 0) for column in zip(*found))]

    def part(start: int, *shape: int) -> list[Node]:
        size = passes * steps if len(shape) > 1 else rest
        return [reshape(slice_.along(x, 0, start, size), (*shape, *x.shape[1:])) for x in inputs[first_row:]]

    groups = part(rest if reverse else 0, passes, steps)
    types = [*types_of(inputs[:first_row]), *(Type(x.shape[1:], x.dtype) for x in groups)]
    graph = build_graph(types, lambda xs: stepped(xs, steps))
    results = scan.apply([*inputs[:first_row], *groups], graph, constants, carries, passes, reverse)
    stacks = [reshape(y, (passes * steps, *y.shape[2:])) for y in results[carries:]]
    if not rest:
        return [*results[:carries], *stacks]
    last = stepped([*inputs[:constants], *results[:carries], *part(0 if reverse else passes * steps, rest)], rest)
    return [*last[:carries], *(concatenate(pair[::direction], 0) for pair in zip(stacks, last[carries:]))]
