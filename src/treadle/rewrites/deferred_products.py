"""Summing the thin products of a loop's steps as one product, after the loop.

A recurrence's weights get `x.T @ g` from each step. With a small batch, the time goes in writing that matrix and adding
it to the sum. The factors of all the steps, side by side, give the sum in one product that is as deep as any other.
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.ir.dtypes import accumulator
from treadle.ir.graph.graph import Graph, reachable, replay
from treadle.ir.graph.node import Node, reapply
from treadle.ir.shapes.sizes import Size, hint
from treadle.primitives.elementwise import add, cast
from treadle.primitives.matmul import matmul
from treadle.primitives.views import Linear, move_axis, reshape, transpose
from treadle.rewrites.batching import batched_graph


class DeferredSum:
    """The sum over a loop's steps of a value that is linear in some thin products, and depends on nothing else."""

    def __init__(self, value: Node, products: list[Node]) -> None:
        self._value = Graph(products, [value])
        operands = [operand for product in products for operand in product.inputs]
        #: The values that the loop must stack.
        self.factors = list(dict.fromkeys(map(_stored_form, operands)))
        self._operands = Graph(self.factors, operands)

    @classmethod
    def of(cls, value: Node) -> DeferredSum | None:
        linear = reachable([value], lambda node: isinstance(node.op, Linear) or node.op in (add, cast))
        leaves = dict.fromkeys([value, *(operand for node in linear for operand in node.inputs)])
        products = [node for node in leaves if node not in linear]
        return cls(value, products) if products and all(map(_is_thin_product, products)) else None

    def total(self, stacks: Mapping[Node, Node], length: Size) -> Node:
        """The sum, wide, from the stack of each factor."""
        stacked = batched_graph(self._operands, (True,) * len(self.factors), length)[0]
        operands = replay(stacked, [stacks[factor] for factor in self.factors])
        sums = [matmul(_joined(left, -1), _joined(right, -2)) for left, right in zip(operands[::2], operands[1::2])]
        return replay(self._value, sums, _unrounded)[0]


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


def _unrounded(node: Node, inputs: list[Node]) -> Node:
    rounded: Node = cast.to(inputs[0], accumulator(node.dtype)) if node.op is cast else reapply(node, inputs)
    return rounded
