"""What traced functions need from outside, as the operands and results of one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.core import evaluation
from treadle.core.writes import record_call, start_reads
from treadle.ir.graph.graph import build_graph, interned, map_bodies
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, is_being_staged
from treadle.ir.trace import Cell, Closure
from treadle.rewrites.derived import types_of
from treadle.rewrites.nested import Nested


class Environment:
    """The cells and captured values of some closures. Those that are only read come first."""

    def __init__(self, *closures: Closure) -> None:
        written = dict.fromkeys(c.cells[position] for c in closures for position in c.written)
        needed = dict.fromkeys(x for closure in closures for x in closure.needs)
        self.written = list(written)
        self.constants: list[Cell | Node] = [x for x in needed if x not in written]

    def read(self) -> tuple[list[Node], list[Node]]:
        """The present values of the constants, and of the cells that are written."""
        return [x.read() if isinstance(x, Cell) else x for x in self.constants], [c.read() for c in self.written]

    def run(
        self, closure: Closure, arguments: Sequence[Node], constants: Sequence[Node], state: Sequence[Node]
    ) -> tuple[list[Node], list[Node]]:
        """Inline one of the closures. Gives its results, and the state afterwards."""
        values: dict[Cell | Node, Node] = dict(zip((*self.constants, *self.written), (*constants, *state), strict=True))
        results = closure.inline(arguments, values)
        return results, [values[cell] for cell in self.written]

    def apply(self, op: Nested, inputs: Sequence[Node], attrs: Sequence[Any], old: int, new: int) -> list[Node]:
        """Record a node whose state is at operand `old` and result `new`. Gives its other results."""
        count = len(self.written)
        if not is_being_staged():  # each call is traced anew, but need not be compiled anew
            attrs = map_bodies(tuple(attrs), interned)
        if count and current.get().trace is None:
            body = interned(build_graph(types_of(inputs), lambda xs: op.apply(xs, *attrs)))
            evaluation.start_deferred()
            for cell in self.written:
                start_reads(cell)
            results = record_call(body, inputs, tuple((new + n, old + n) for n in range(count)), self.written)
        else:
            results = op.apply(inputs, *attrs)
            for cell, value in zip(self.written, results[new : new + count]):
                Cell.write(cell, value)  # whatever the cell does to a write was done inside
        return results[:new] + results[new + count :]
