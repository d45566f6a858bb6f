"""Matrix products."""

from __future__ import annotations

import treadle as td
from treadle.importers.common import Rounding
from treadle.importers.onnx.rules.registry import rule, rules

rules(
    {
        "Einsum": lambda *xs, equation: td.einsum(equation.replace(" ", ""), *xs).astype(xs[0].dtype),
        "Det": lambda x: td.linalg.det(x if x.itemsize > 2 else x.astype(td.float32)).astype(x.dtype),
    }
)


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
    product = _matmul(x.mT if transA and x.ndim > 1 else x, y.T if transB and not isinstance(y, Rounding) else y)
    product = product if alpha == 1 else product * alpha
    return (product if bias is None or beta == 0 else product + (bias if beta == 1 else bias * beta)).astype(x.dtype)
