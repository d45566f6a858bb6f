"""Products and convolutions. Each stays whole, and so does its backward op."""

from __future__ import annotations

from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.common import Rounding, Unsupported
from treadle.importers.torch.rules.operands import Optional, Sizes, per_axis, pulled_back, real_only, scalar
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import accumulator


def _scaled_sum(bias: td.Array, product: td.Array, beta: Any, alpha: Any) -> td.Array:
    """With a `beta` of 0, a NaN in the bias is ignored."""
    product = product if alpha == 1 else product * scalar(alpha, product.dtype)
    return product if beta == 0 else product + (bias if beta == 1 else bias * scalar(beta, product.dtype))


def _product(x: td.Array, y: td.Array) -> td.Array:
    return td.matmul(x, y, dtype=accumulator(x.dtype))


rules(
    {
        "mm.default bmm.default mv dot": lambda x, y: x @ y,
        "_int_mm": lambda x, y: td.matmul(x, y, dtype=td.int32),
        "addmm.default addmv baddbmm.default": lambda bias, x, y, beta=1, alpha=1: _scaled_sum(
            bias, _product(x, y), beta, alpha
        ),
        "addbmm": lambda bias, x, y, beta=1, alpha=1: _scaled_sum(bias, _product(x, y).sum(0), beta, alpha),
    }
)


@rule("_trilinear")
def _trilinear(x: td.Array, y: td.Array, z: td.Array, *dims: Any) -> td.Array:
    """A sum of products. The `dims` are those that each operand lacks, and then those to sum over."""
    rank = x.ndim + len(dims[0])
    *lacked, summed = ({dim % rank for dim in own} for own in dims[:4])
    labels = ([axis for axis in range(rank) if axis not in own] for own in (*lacked, summed))
    return td.einsum(x, next(labels), y, next(labels), z, next(labels), next(labels))


@rule("transformers.grouped_mm_fallback")
def _by_group(x: td.Array, weights: td.Array, ends: td.Array) -> td.Array:
    """Each run of rows times its own matrix, as in a mixture of experts."""
    return td.ragged_dot(x, weights, ends - td.pad(ends[:-1], (1, 0)))


@rule("transformers.grouped_mm_fallback_backward")
def _by_group_backward(x: td.Array, weights: td.Array, ends: td.Array, grad: td.Array) -> list[Any]:
    return pulled_back(lambda x, weights: _by_group(x, weights, ends), grad, (x, weights), (True, True))


@rule("_grouped_mm")
def _grouped_mm(x: td.Array, y: td.Array, offs: Optional = None, bias: Optional = None, out_dtype: Any = None) -> Any:
    """Of two matrices, it is the axis of the sum that is in runs, as for the gradient of the weights."""
    if offs is None or bias is not None or x.ndim != 2:
        raise Unsupported("a bias, or a first operand that is no matrix")
    if y.ndim == 3:
        return _by_group(x, y, offs)
    return _by_group_backward(x.T, td.zeros((offs.size, x.shape[0], y.shape[1]), x.dtype), offs, y)[1]


@rule("linear")
def _linear(x: td.Array, weight: td.Array | Rounding, bias: Optional = None) -> td.Array:
    if isinstance(weight, Rounding):
        return weight.times(x, bias)
    return x @ weight.T if bias is None else _product(x, weight.T) + bias


@rule("convolution")
def _convolution(
    x: td.Array,
    w: td.Array,
    bias: Optional,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> td.Array:
    rank = w.ndim - 2
    stride, padding, dilation, output_padding = (per_axis(n, rank) for n in (stride, padding, dilation, output_padding))
    if transposed:
        return getattr(nn, f"conv_transpose{rank}d")(x, w, bias, stride, padding, output_padding, groups, dilation)
    return getattr(nn, f"conv{rank}d")(x, w, bias, stride, [(n, n) for n in padding], dilation, groups)


@rule("convolution_backward")
def _convolution_backward(grad: td.Array, x: td.Array, w: td.Array, bias_sizes: Any, *rest: Any) -> list[Any]:
    *geometry, wanted = rest
    bias = td.zeros(grad.shape[1], grad.dtype)
    return pulled_back(lambda *operands: _convolution(*operands, *geometry), grad, (real_only(x), w, bias), wanted)
