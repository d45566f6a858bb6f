"""Products, convolutions, norms and pooling."""

from __future__ import annotations

import treadle as td
from treadle.importers.common import Rounding
from treadle.importers.onnx.rules.registry import rule


@rule("MatMul")
def _matmul(x: td.Array, y: td.Array | Rounding) -> td.Array:
    return y.times(x) if isinstance(y, Rounding) else x @ y


@rule("Gemm")
def _gemm(
    x: td.Array,
    y: td.Array | Rounding,
    bias: td.Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> td.Array:
    product = _matmul(x.T if transA else x, y.T if transB and not isinstance(y, Rounding) else y)
    product = product if alpha == 1 else product * alpha
    return (product if bias is None or beta == 0 else product + (bias if beta == 1 else bias * beta)).astype(x.dtype)
