"""Running totals. ONNX has an operator for sums, and the others are a `Scan` along the axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.elementwise import combined
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import Number, widest
from treadle.ir.graph.node import Node, Type
from treadle.primitives.cumulative import Cumulative, cumulative_sum, recurrence
from treadle.primitives.reductions import starting_value


@rule(cumulative_sum)
def _sum(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x.converted(widest(x.dtype)).carried().op("CumSum", builder.size(*node.attrs)).converted(x.dtype)


@rule(Cumulative)
def _cumulative(builder: Builder, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, Cumulative)
    combine = node.op.combine
    return _running(builder, node, [x], starting_value(combine, x.dtype), partial(combined, combine))


@rule(recurrence)
def _recurrence(builder: Builder, node: Node, *operands: Tensor) -> Tensor:
    def step(before: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (before.eq(0) | scale.eq(0)).select(shift, scale * before + shift)

    return _running(builder, node, operands, 0, step)


def _running(builder: Builder, node: Node, xs: Sequence[Tensor], start: Number, step: Callable[..., Tensor]) -> Tensor:
    (axis,), count = node.attrs, len(xs)
    row = Type(node.shape[:axis] + node.shape[axis + 1 :], node.dtype)
    body = builder.subgraph([row] * (1 + count), [row] * 2, lambda *operands: [step(*operands)] * 2)
    first = builder.scalar(start, node.dtype).expand(row.shape)
    axes = {"scan_input_axes": [axis] * count, "scan_output_axes": [axis]}
    return builder.emit("Scan", [first, *xs], [node.dtype] * 2, body=body, num_scan_inputs=count, **axes)[1]
