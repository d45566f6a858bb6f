"""Python's own operators, on sizes and on an op's several results, and control flow."""

from __future__ import annotations

import operator

import treadle as td
from treadle.importers.torch.rules.registry import rules

_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "and_", "or_")
rules({f"operator.{name}": getattr(operator, name) for name in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge")})
rules(
    {
        "sym_size": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: x.size,
        "torch.sym_max": lambda a, b: max(a, b),
        "torch.sym_min": lambda a, b: min(a, b),
        "torch.sym_sum": lambda terms: sum(terms),
        "_assert_tensor_metadata": lambda *args, **kwargs: None,
        "higher_order.cond": lambda pred, then, otherwise, operands: td.cond(
            td.asarray(pred).reshape(()), lambda: then(*operands), lambda: otherwise(*operands)
        ),
    }
)
