"""Checks. Each makes the run fail, and feeds its result, so that no optimiser drops it."""

from __future__ import annotations

from typing import Any

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.rules.indexing import clamped
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import rule
from treadle.ir.dtypes import int64
from treadle.ir.graph.node import Node
from treadle.primitives.checks import InRange, clamp
from treadle.primitives.effects import After, Check

#: What stands in a message for the value that failed.
_UNKNOWN: Any = "?"


def following(x: Tensor, token: Tensor) -> Tensor:
    """`x`, with a data dependency on the token, whose value is always zero."""
    return x.op("Reshape", x.op("Shape", dtype=int64) + token.converted(int64), allowzero=1)


@rule(clamp)
def _clamp(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return clamped(x, *node.attrs)


@rule(InRange)
def _in_range(builder: Builder, node: Node, x: Tensor) -> Tensor:
    inside = clamped(x, *node.attrs[:2])
    return inside + builder.alarm(inside.ne(x).any(), str(node.op.failure(node, _UNKNOWN))).converted(int64)


@rule(Check)
def _check(builder: Builder, node: Node, token: Tensor, holds: Tensor) -> Tensor:
    return token + builder.alarm(~holds, node.attrs[0] + node.place())


@rule(After)
def _after(builder: Builder, node: Node, x: Tensor, token: Tensor) -> Tensor:
    return following(x, token)
