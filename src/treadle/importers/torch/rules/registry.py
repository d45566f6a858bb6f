"""The table of rules. A rule is a function with its op's arguments, where tensors are arrays and dtypes are Treadle's.

Its key is an op, such as "add", or one overload, such as "add.Tensor". Its results are converted to the dtypes that
PyTorch gives them. A call that does not fit the signature is left to PyTorch or refused, as is one for which the rule
raises `Unsupported`. These keyword-only parameters are filled in:

- `dtype`: that of the first result.
- `common`: the dtype that PyTorch promotes the first two operands to.
- `key`: the key to draw with.
- `order` and `offset`: the order of the first operand's axes in PyTorch's memory, and where it starts there. An operand
  with gaps or overlaps is refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
#: With "result", the array operands are first converted to the dtype of the result. Narrow floats become float32, so
#: that they are rounded only once.
Promotion = Literal["result"] | None


class Rule(NamedTuple):
    function: Callable[..., Any]
    promotes: Promotion
    #: Its keyword-only parameters.
    keywords: frozenset[str]

    @property
    def is_random(self) -> bool:
        return "key" in self.keywords


RULES: dict[str, Rule] = {}


def rule(names: str, promotes: Promotion = None) -> Callable[[F], F]:
    """Register a function under each of some names, which are separated by spaces."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function, promotes, keywords)
        return function

    return register


def rules(table: Mapping[str, Callable[..., Any]], promotes: Promotion = None) -> None:
    for names, function in table.items():
        rule(names, promotes)(function)
