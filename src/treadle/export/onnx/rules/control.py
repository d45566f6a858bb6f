"""Branches and loops."""

from __future__ import annotations

from collections import Counter

from onnx import GraphProto

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.views import is_filled_with
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule, translate
from treadle.ir.dtypes import accumulator, bool_, int64
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Bundle, Node, Type
from treadle.ir.shapes.sizes import same
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import scatter
from treadle.primitives.views import size_value
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import types_of
from treadle.rewrites.while_loop import While


@rule(cond)
def _cond(builder: Builder, node: Bundle, index: Tensor, *operands: Tensor) -> list[Tensor]:
    """A balanced tree of `If`s, since a file can only be nested so deep."""
    branches, dtypes = node.attrs[0], [accumulator(dtype) for _, dtype in node.types]
    index = (index < 0).select(len(branches), index)

    def choose(first: int, end: int) -> list[Tensor]:
        if end - first == 1:
            return translate(builder, branches[first], operands)
        middle = (first + end) // 2
        return builder.emit(
            "If", [index < middle], dtypes, then_branch=arm(first, middle), else_branch=arm(middle, end)
        )

    def arm(first: int, end: int) -> GraphProto:
        return builder.subgraph([], node.types, lambda: choose(first, end))

    return choose(0, len(branches))


@rule(While)
def _while(builder: Builder, node: Bundle, *operands: Tensor) -> list[Tensor]:
    """A `Loop`. A stack that is filled row by row is a scan output, since a carry is copied in every step."""
    body, constants, _, trips = node.attrs
    direction = _direction(node)
    stacks = _stacks(node) if direction else []
    carries = [position for position in range(len(node.types)) if position not in stacks]
    results = [body.outputs[0], *(body.outputs[n] for n in carries), *(body.outputs[n].inputs[1] for n in stacks)]

    def step(number: Tensor, running: Tensor, *carried: Tensor) -> list[Tensor]:
        inputs = [*body.inputs[:constants], *(body.inputs[constants + n] for n in carries)]
        return translate(builder, Graph(inputs, results), [*operands[:constants], *carried])

    types = [Type((), int64), Type((), bool_), *(node.types[n] for n in carries)]
    graph = builder.subgraph(types, types_of(results), step)
    firsts = [None, operands[constants], *(operands[constants + n] for n in carries)]
    made = builder.emit("Loop", firsts, [accumulator(y.dtype) for y in results[1:]], body=graph)
    found = dict(zip(carries + stacks, made))
    if direction < 0:
        found |= {n: found[n].along(0, trips - 1, trips, -1) for n in stacks}
    return [found[position] for position in range(len(node.types))]


def _direction(loop: Node) -> int:
    """1 or -1 if the second carry counts up or down through a known number of steps, as a scan's does, or else 0."""
    body, constants, _, trips = loop.attrs
    if trips is None or len(body.outputs) < 2 or not is_filled_with(loop.inputs[constants], True):
        return 0
    first, following = loop.inputs[constants + 1], body.outputs[1]
    if first.shape or following.op is not add or following.inputs[0] is not body.inputs[constants + 1]:
        return 0
    if is_filled_with(following.inputs[1], 1) and is_filled_with(first, 0):
        return 1
    is_last = same(first.attrs[0], trips - 1) if first.op is size_value else is_filled_with(first, trips - 1)
    return -1 if is_last and is_filled_with(following.inputs[1], -1) else 0


def _stacks(loop: Node) -> list[int]:
    """The carries that have a row for each step, which that step writes, and which no step reads."""
    body, constants, _, trips = loop.attrs
    uses = Counter([operand for node in body.body for operand in node.inputs] + list(body.outputs))
    counter = body.inputs[constants + 1]
    return [
        position
        for position, (old, new) in enumerate(zip(body.inputs[constants:], body.outputs))
        if new.op is scatter
        and (new.inputs[0], *new.inputs[2:]) == (old, counter)
        and uses[old] == uses[new] == 1
        and same(old.shape[0], trips)
    ]
