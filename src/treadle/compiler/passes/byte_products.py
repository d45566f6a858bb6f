"""Bringing integer products into the form that the processor's dot product of bytes takes.

    matmul(x - zero_point, w)   becomes   matmul(x, w) - matmul(a row of zero_point, w)

Adding 128 to both `x` and its zero point gives them the other sign, where the instruction wants that. Integers wrap, so
the result is the same to the bit.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.gemm_operands import narrow_source, views_of
from treadle.compiler.routines.gemm import mixed_matmul
from treadle.compiler.routines.microkernels import FEW_ROWS, OTHER_SIGN, microkernel_for
from treadle.ir.dtypes import DType, bounds, int16, int32, uint8
from treadle.ir.graph.graph import Graph, bodies, map_bodies, rewrite
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, reapply, reapply_with
from treadle.ir.shapes.sizes import hint
from treadle.primitives.arithmetic import sub
from treadle.primitives.elementwise import cast
from treadle.primitives.logic import xor
from treadle.primitives.matmul import matmul
from treadle.primitives.views import broadcast
from treadle.rewrites.grid.primitive import kernel


def with_byte_products(graph: Graph, backend: Capabilities) -> Graph:
    if mixed_matmul not in backend.routines:
        return graph
    within = partial(with_byte_products, backend=backend)
    attrs = {
        node: map_bodies(node.attrs, within) for node in graph.body if bodies(node.attrs) and node.op is not kernel
    }
    changed = {node for node in attrs if bodies(attrs[node]) != bodies(node.attrs)}
    wanted = {node: dtype for node in graph.body if (dtype := _wanted(node, backend.machine))}

    def rule(node: Node, inputs: list[Node]) -> Any:
        if node in wanted:
            return _in_bytes(inputs[0], inputs[1], wanted[node])
        return reapply_with(node.op, inputs, attrs[node]) if node in changed else reapply(node, inputs)

    return rewrite(graph, rule) if wanted or changed else graph


def _wanted(node: Node, machine: Machine) -> DType | None:
    """The bytes to make of a product's left operand, if it has rows enough to repay the one that is added."""
    if node.op is not matmul or node.dtype is not int32 or hint(node.shape[-2]) <= FEW_ROWS:
        return None
    left, right = map(narrow_source, node.inputs)
    if microkernel_for(machine, int32, left.dtype, right.dtype).depth == 4 or not _parts(views_of(left)[-1]):
        return None
    return next((x for x in OTHER_SIGN if microkernel_for(machine, int32, x, right.dtype).depth == 4), None)


def _parts(x: Node) -> tuple[Node, Node | int] | None:
    """`x` as bytes less a zero point, which is one byte of the same sign."""
    if x.dtype in OTHER_SIGN:
        return x, 0
    if x.op is not sub or x.dtype not in (int16, int32):
        return None
    values, zero_point = map(narrow_source, x.inputs)
    if values.dtype not in OTHER_SIGN or zero_point.shape:
        return None
    if zero_point.op is constant:
        (low, high), number = bounds(values.dtype), zero_point.attrs[0].value
        return (values, number) if low <= number <= high else None
    return (values, zero_point) if zero_point.dtype is values.dtype else None


def _in_bytes(left: Node, right: Node, dtype: DType) -> Node:
    *views, base = views_of(narrow_source(left))
    parts = _parts(base)
    assert parts
    x, zero_point = parts
    if isinstance(zero_point, int):
        zero_point = constant(zero_point, x.dtype)
    if x.dtype is not dtype:
        x, zero_point = (xor(cast.to(z, dtype), 128 if dtype is uint8 else -128) for z in (x, zero_point))
    for view in reversed(views):
        x = reapply(view, [x])
    row = broadcast(cast.to(zero_point, int32), (*left.shape[:-2], 1, left.shape[-1]))
    shift = matmul(row, right)  # first, so that the subtraction can be the other product's epilogue
    return sub(matmul(cast.to(x, int32), right), shift)
