"""Choosing the microkernel for a product with quantised weights.

quantized_matmul(x, w)                becomes   a GEMM that decodes the weights as it reads them
quantized_matmul(x, w, rounds=True)   becomes   a GEMM in integers on round_rows(x), which products of one x share
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.routines.microkernels import Microkernel, integer_microkernel
from treadle.compiler.routines.quantized import Encoding, quantized_product, round_rows
from treadle.ir.dtypes import float32, is_narrow
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import product, same
from treadle.primitives.quantized import PANEL_ROWS, Layout
from treadle.primitives.views import pad, reshape
from treadle.rewrites.quantized import quantized_matmul

#: The sum of a longer group's products might not fit in 32 bits.
_MAX_GROUP = 1 << 17


@chooser(quantized_matmul)
def _choose(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Sequence[Node]:
    (x, *weights), layout, rounds = inputs, Layout(*attrs[:-1]), attrs[-1]
    is_empty = any(same(size, 0) for size in (*x.shape, layout.rows))
    has_whole_words = layout.group_size % 8 == 0 and layout.group_size <= _MAX_GROUP
    if quantized_product not in backend.routines or x.dtype is not float32 or is_empty or not has_whole_words:
        return quantized_matmul.decompose(inputs, *attrs)
    if rounds:
        encoding = Encoding(integer_microkernel(backend.machine, layout.bits), layout.bits, layout.group_size)
        x = round_rows.bind([x], encoding)
    else:
        dtype = layout.dtype if is_narrow(layout.dtype) else float32
        encoding = Encoding(Microkernel(float32, float32), layout.bits, layout.group_size, dtype)
    return [quantized_product.bind([x, *map(_whole_panels, weights)], encoding, layout.rows, layout.shape[-1])]


def _whole_panels(x: Node) -> Node:
    """The codes or the scales, with each matrix as one axis."""
    shape = (*x.shape[:-1], PANEL_ROWS)
    return reshape(pad(x, [0] * len(shape), shape), (*shape[:-3], product(shape[-3:])))
