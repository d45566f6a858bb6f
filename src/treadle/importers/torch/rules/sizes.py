"""Python's own operators, on sizes and on an op's several results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from treadle.importers.torch.rules.operands import Ratio
from treadle.importers.torch.rules.registry import rules
from treadle.ir.shapes.sizes import Symbolic, larger, smaller

#: A float with a larger denominator could be rounded when it is multiplied by a size.
MAX_DENOMINATOR = 1024
_OF_RATIOS: dict[Any, Callable[..., Ratio]] = {
    operator.add: lambda a, b, c, d: Ratio(a * d + c * b, b * d),
    operator.sub: lambda a, b, c, d: Ratio(a * d - c * b, b * d),
    operator.mul: lambda a, b, c, d: Ratio(a * c, b * d),
    operator.truediv: lambda a, b, c, d: Ratio(a * d, b * c),
}


def _exact(x: Any) -> tuple[Any, ...]:
    """The numerator and the denominator, if a float holds their quotient exactly, and otherwise nothing."""
    if isinstance(x, float):
        x = Ratio(*x.as_integer_ratio()) if abs(x) < 2**31 else None
    if not isinstance(x, Ratio):
        return (x, 1) if isinstance(x, int | Symbolic) else ()
    is_exact = isinstance(x.denominator, int) and x.denominator > 0 and MAX_DENOMINATOR % x.denominator == 0
    return (x.numerator, x.denominator) if is_exact else ()


def _arithmetic(function: Callable[..., Any], of_sizes: Callable[..., Any] | None) -> Callable[..., Any]:
    """Floats that come from dynamic sizes stay ratios while that is exact. Beyond that, the sizes are pinned."""

    def apply(*operands: Any) -> Any:
        if of_sizes and all(isinstance(x, int | Symbolic) for x in operands):
            return of_sizes(*operands)
        if function in _OF_RATIOS and any(isinstance(x, Symbolic | Ratio) for x in operands):
            first, second = map(_exact, operands)
            if first and second:
                return _OF_RATIOS[function](*first, *second)
        return function(*(float(x) if isinstance(x, Symbolic | Ratio) else x for x in operands))

    return apply


def _floor(x: Any) -> Any:
    return x.numerator // x.denominator if isinstance(x, Ratio) else x if isinstance(x, Symbolic) else math.floor(x)


def _ceil(x: Any) -> int:
    return -_floor(Ratio(-x.numerator, x.denominator) if isinstance(x, Ratio) else -x)


def _trunc(x: Any) -> int:
    return below if (below := _floor(x)) >= 0 else _ceil(x)


_OPERATORS = "add sub mul floordiv mod pow neg pos abs and_ or_ xor lshift rshift eq ne lt le gt ge"
_FUNCTIONS = ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2")
rules({f"operator.{name}": _arithmetic(*[getattr(operator, name)] * 2) for name in _OPERATORS.split()})
rules({f"math.{name} torch._sym_{name} torch.sym_{name}": getattr(math, name) for name in _FUNCTIONS})
rules(
    {
        "operator.getitem": operator.getitem,
        "operator.truediv": _arithmetic(operator.truediv, None),
        "sym_size.int": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: x.size,
        "torch.sym_max": _arithmetic(lambda a, b: float(max(a, b)), larger),
        "torch.sym_min": _arithmetic(lambda a, b: float(min(a, b)), smaller),
        "torch.sym_sum": lambda *terms: sum(terms[0] if isinstance(terms[0], list) else terms),
        "torch.sym_float": lambda x: (
            Ratio(x, 1) if isinstance(x, Symbolic) else x if isinstance(x, Ratio) else float(x)
        ),
        "torch.sym_not": lambda x: not x,
        "torch.sym_ite": lambda condition, a, b: a if condition else b,
        "math.floor": _floor,
        "math.ceil": _ceil,
        "math.trunc torch.sym_int": _trunc,
        "math.pow": math.pow,
        "builtins.round": _arithmetic(round, round),
    }
)
