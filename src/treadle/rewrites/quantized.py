"""The product with quantised weights, as a composite. `compiler/passes/quantized.py` chooses how it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.dtypes import DType, float32, float64
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Size, product
from treadle.primitives.arithmetic import abs_, div, maximum, mul, rint
from treadle.primitives.elementwise import cast
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.quantized import Layout, decoded
from treadle.primitives.reductions import reduce_max
from treadle.primitives.views import reshape, with_batch
from treadle.rewrites.batching import Lanes
from treadle.rewrites.composite import Composite
from treadle.rewrites.while_loop import Mask

#: The largest code of a rounded input.
INPUT_LEVELS = 127
#: A group of the input is scaled as if its largest element were at least this, so that the factor stays finite.
MIN_PEAK = 2.0**-119


class QuantizedMatmul(Composite):
    """`x @ weights.mT` for `(*batch, m, k)`, and the codes and scales of `(*batch, n, k)`.

    With `rounds`, each group of `x` is first rounded to 8 bits. Derivatives pass straight through that rounding.
    """

    name = "quantized_matmul"
    attr_names = (*Layout._fields, "rounds")

    def __call__(self, x: Node, codes: Node, scales: Node, layout: Layout, rounds: bool) -> Node:
        return self.apply([x, codes, scales], *layout, rounds)[0]

    def infer_results(
        self, inputs: Sequence[Node], bits: int, group_size: int, shape: tuple[int, ...], dtype: DType, rounds: bool
    ) -> list[Type]:
        (x, codes, scales), layout = inputs, Layout(bits, group_size, shape, dtype)
        fits = layout.holds(codes.type, scales.type) and x.dtype in (float32, float64) and len(x.shape) >= 2
        if not fits or (*x.shape[:-2], x.shape[-1]) != (*codes.shape[:-3], shape[-1]):
            raise ShapeError(f"{self.name} cannot combine {x.type}, {codes.type} and {scales.type} as {layout}.")
        return [Type((*x.shape[:-1], layout.rows), x.dtype)]

    def decompose(self, inputs: Sequence[Node], *attrs: Any) -> list[Node]:
        (x, codes, scales), layout = inputs, Layout(*attrs[:-1])
        if attrs[-1]:
            x, layout = _rounded(x, layout.group_size), layout._replace(dtype=float32)
        return [matmul(x, transposed(cast.to(decoded(codes, scales, layout), x.dtype)))]

    def tangents(
        self, inputs: Sequence[Node], results: Sequence[Node], tangents: Sequence[Node | None], *attrs: Any
    ) -> Sequence[Node | None]:
        if tangents[0] and not tangents[2]:
            return self.apply([tangents[0], *inputs[1:]], *attrs[:-1], False)
        return super().tangents(inputs, results, tangents, *attrs[:-1], False)

    def cotangents(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        active: Mask,
        *attrs: Any,
    ) -> Sequence[Node | None]:
        return super().cotangents(inputs, results, cotangents, active, *attrs[:-1], False)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        x, *weights = inputs
        if len(x.shape) == 3 and not any(mapped[1:]) and len(weights[0].shape) == 3:  # the lanes are more rows
            (y,) = self.apply([reshape(x, (product(x.shape[:2]), x.shape[2])), *weights], *node.attrs)
            return [(reshape(y, (*x.shape[:2], y.shape[1])), True)]
        return [(self.apply([with_batch(*pair, size) for pair in zip(inputs, mapped)], *node.attrs)[0], True)]


quantized_matmul = QuantizedMatmul()


def _rounded(x: Node, group_size: int) -> Node:
    """Each element as the nearest multiple of its group's scale. A group that is not finite becomes NaN."""
    groups = reshape(x, (*x.shape[:-1], x.shape[-1] // group_size, group_size))
    peak = maximum(reduce_max(abs_(groups), [len(x.shape)]), MIN_PEAK)
    return reshape(mul(rint(mul(groups, div(INPUT_LEVELS, peak))), div(peak, INPUT_LEVELS)), x.shape)
