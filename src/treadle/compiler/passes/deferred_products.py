"""Summing the thin products of a loop's steps as one product, after the loop.

A recurrence's weights get `x.T @ g` from each step. With a small batch, the time goes in writing that matrix and adding
it to the sum. The factors of all the steps, side by side, give the sum in one product that is as deep as any other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from treadle.ir.graph.graph import Graph, reachable, replay
from treadle.ir.graph.node import Node
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.sizes import Size, hint, product
from treadle.primitives.elementwise import add
from treadle.primitives.matmul import matmul
from treadle.primitives.views import Linear, move_axis, reshape, transpose
from treadle.rewrites.batching import batched_graph
from treadle.rewrites.scan import scan

#: The new stacks may be this many times those that the scan has already, so one that streams keeps its small memory.
_MAX_GROWTH = 2


def expanded_scan(inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node]:
    """Expand a scan, less the carries that only sum thin products. Their sums follow it."""
    body, constants, carries, length, reverse = attrs
    first_row = constants + carries
    rows, written = body.inputs[first_row:], body.outputs[carries:]
    uses = Counter([*(operand for node in body.body for operand in node.inputs), *body.outputs])
    sums: dict[int, _DeferredSum] = {}
    extra: list[Node] = []
    for position, (old, new) in enumerate(zip(body.inputs[constants:first_row], body.outputs)):
        if uses[old] == uses[new] == 1 and (found := _DeferredSum.of(old, new)):
            more = [x for x in found.factors if x not in (*rows, *written, *extra)]
            if _elements([*extra, *more]) <= _MAX_GROWTH * _elements([*rows, *written]):
                sums[position], extra = found, [*extra, *more]
    if not sums:
        return scan.expanded(inputs, attrs)

    kept = [position not in sums for position in range(carries)]
    taken, count = [*[True] * constants, *kept, *[True] * len(rows)], sum(kept)
    rest = Graph(list(compress(body.inputs, taken)), [*compress(body.outputs, kept), *written, *extra])
    results = scan.expanded(list(compress(inputs, taken)), (rest, constants, count, length, reverse))
    stacks = dict(zip((*rows, *written, *extra), (*inputs[first_row:], *results[count:])))
    carried = iter(results)
    finals = [
        next(carried) if is_kept else add(inputs[constants + position], sums[position].total(stacks, length))
        for position, is_kept in enumerate(kept)
    ]
    return [*finals, *results[count : count + len(written)]]


class _DeferredSum:
    """The sum over a loop's steps of a term that is linear in some thin products, and depends on nothing else."""

    def __init__(self, term: Node, products: list[Node]) -> None:
        self._term = Graph(products, [term])
        operands = [operand for node in products for operand in node.inputs]
        #: The values that the loop must stack.
        self.factors = list(dict.fromkeys(map(_stored_form, operands)))
        self._operands = Graph(self.factors, operands)

    @classmethod
    def of(cls, old: Node, new: Node) -> _DeferredSum | None:
        """The sum that a carry makes, if its `new` value is the `old` one plus such a term."""
        if new.op is not add or old not in new.inputs:
            return None
        term = new.inputs[new.inputs[0] is old]
        linear = reachable([term], lambda node: isinstance(node.op, Linear) or node.op is add)
        met = dict.fromkeys([term, *(operand for node in linear for operand in node.inputs)])
        products = [node for node in met if node not in linear]
        return cls(term, products) if products and all(map(_is_thin_product, products)) else None

    def total(self, stacks: Mapping[Node, Node], length: Size) -> Node:
        first = self._term.inputs[0]
        with entered(Scope(first.scope.names, source=first.origin)):
            stacked = batched_graph(self._operands, (True,) * len(self.factors), length)[0]
            operands = replay(stacked, [stacks[factor] for factor in self.factors])
            sums = [matmul(_joined(left, -1), _joined(right, -2)) for left, right in zip(operands[::2], operands[1::2])]
        with entered(Scope()):  # the compiler's graphs have their names in full
            return replay(self._term, sums)[0]


def _elements(nodes: Iterable[Node]) -> int:
    return sum(hint(product(node.shape)) for node in nodes)


def _is_thin_product(node: Node) -> bool:
    """Whether this is a product that is larger than its operands."""
    if node.op is not matmul:
        return False
    rows, inner, columns = map(hint, (*node.inputs[0].shape[-2:], node.shape[-1]))
    return inner * (rows + columns) < rows * columns


def _stored_form(node: Node) -> Node:
    while node.op in (reshape, transpose):
        node = node.inputs[0]
    return node


def _joined(stack: Node, axis: int) -> Node:
    """The items of a stack, concatenated along one of their axes, which is counted from the end."""
    length, *shape = stack.shape
    moved = move_axis(stack, 0, len(shape) + axis)
    shape[axis] *= length
    return reshape(moved, tuple(shape))
