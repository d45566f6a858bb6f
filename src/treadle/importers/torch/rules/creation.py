"""New tensors, copies and casts. A tensor with no set values has zeros."""

from __future__ import annotations

import math
from typing import Any

import treadle as td
from treadle.importers.torch.rules.operands import Sizes, converted, is_integral, scalar
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import DType
from treadle.ir.shapes.sizes import Symbolic


def _full(size: Sizes, value: Any, *, dtype: DType) -> td.Array:
    return td.broadcast_to(scalar(value, dtype), size)


@rule("arange")
def _arange(start: Any, end: Any = None, step: Any = 1, *, dtype: DType) -> td.Array:
    start, end = (0, start) if end is None else (start, end)
    if dtype == td.int64:
        start, end, step = (x if isinstance(x, int | Symbolic) else int(float(x)) for x in (start, end, step))
    if all(isinstance(x, int | Symbolic) for x in (start, end, step)):
        return td.arange(start, end, step, td.int64)
    start, end, step = (x if isinstance(x, int) else float(x) for x in (start, end, step))
    steps = td.arange(math.ceil((end - start) / step), dtype=td.int64)
    return int(start) + steps * int(step) if is_integral(dtype) else start + steps.astype(td.float64) * step


rules(
    {
        "clone _to_copy lift_fresh_copy": lambda x, *, dtype: converted(x, dtype),
        "prims.convert_element_type": lambda x, dtype: scalar(x, dtype),
        "copy": lambda x, source, non_blocking=False: td.broadcast_to(scalar(source, x.dtype), x.shape),
        "full": _full,
        "full_like fill": lambda x, value, *, dtype: _full(x.shape, value, dtype=dtype),
        "scalar_tensor": lambda value, *, dtype: scalar(value, dtype),
        "empty.memory_format _efficientzerotensor": lambda size, *, dtype: td.zeros(size, dtype),
        "empty_strided empty_permuted": lambda size, layout, *, dtype: td.zeros(size, dtype),
        "empty_like": lambda x, *, dtype: td.zeros(x.shape, dtype),
        "new_empty_strided": lambda x, size, stride, *, dtype: td.zeros(size, dtype),
        "prims.iota": lambda length, *, start, step, dtype, requires_grad: (
            start + td.arange(length, dtype=dtype) * step
        ),
        "tril_indices": lambda rows, columns, offset=0, *, dtype: td.stack(td.tril_indices(rows, offset, columns)),
        "triu_indices": lambda rows, columns, offset=0, *, dtype: td.stack(td.triu_indices(rows, offset, columns)),
    }
)
