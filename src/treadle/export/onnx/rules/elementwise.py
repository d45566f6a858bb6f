"""Elementwise primitives. Most export themselves, by running their scalar definitions on tensors."""

from __future__ import annotations

from typing import Any

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.views import is_filled_with, padded
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import accumulator, is_float, is_narrow
from treadle.ir.graph.leaves import Literal, constant
from treadle.ir.graph.node import Node
from treadle.primitives.arithmetic import maximum, minimum
from treadle.primitives.elementwise import Elementwise, cast, select
from treadle.primitives.logic import le
from treadle.primitives.views import pad


def combined(op: Elementwise, x: Tensor, y: Tensor) -> Tensor:
    """Combine two tensors by a binary primitive. `Max` and `Min` let NaN win, as ours do."""
    made: Any = x.op(op.name.title(), y) if op in (maximum, minimum) and is_float(x.dtype) else op.scalar(x, y)
    return made


@rule(constant)
def _constant(builder: Builder, node: Node) -> Tensor:
    return builder.constant(node.attrs[0].array.astype(accumulator(node.dtype)))


@rule(Elementwise)
def _elementwise(builder: Builder, node: Node, *operands: Tensor) -> Any:
    assert isinstance(node.op, Elementwise)
    made = node.op.scalar(*operands, *node.attrs)
    return made.cast(node.dtype) if is_narrow(node.dtype) and node.op is not cast else made


@rule(maximum, minimum)
def _extreme(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    assert isinstance(node.op, Elementwise)
    return combined(node.op, x, y)


@rule(select)
def _select(builder: Builder, node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if _is_padding(*node.inputs):
        (source,), (starts, shape) = node.inputs[1].inputs, node.inputs[1].attrs
        return padded(builder.values[source], source.shape, starts, shape, y)
    if _is_relu(*node.inputs):  # `Relu` is free to keep -0.0, and to drop NaN
        return abs(y.op("Max", x))
    return condition.select(x, y)


def _is_padding(inside: Node, values: Node, fill: Node) -> bool:
    """Whether these operands of a `select` pad with a value, which is recorded as a choice against zero padding."""
    if not (inside.op is values.op is pad and inside.attrs == values.attrs and not fill.shape):
        return False
    return is_filled_with(inside.inputs[0], True) and inside.inputs[0].shape == values.inputs[0].shape


def _is_relu(condition: Node, zero: Node, x: Node) -> bool:
    if not (is_float(x.dtype) and condition.op is le and condition.inputs == (x, zero)):
        return False
    return zero.op is constant and zero.attrs[0] == Literal.of(0, x.dtype)
