"""The table of rules. A rule is a function of its op's inputs, in order, and of its attributes, by name.

An input is an array, unless its annotation asks for another form (`values.py`). A keyword-only `outputs` gets the
number of the node's results, and `opset` the model's. A node that does not fit the signature is refused as the
model is read. An op with no rule runs the function that ONNX defines for it, if there is one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from treadle.importers.common import Unsupported
from treadle.importers.onnx.values import CONVERSIONS, as_array

F = TypeVar("F", bound=Callable[..., Any])


class Rule:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        parameters = self._signature.parameters
        self._forms = [x.annotation for x in parameters.values() if x.kind <= x.VAR_POSITIONAL]
        self._extras = parameters.keys() & {"outputs", "opset"}

    def _form(self, position: int) -> Any:
        return self._forms[min(position, len(self._forms) - 1)] if self._forms else None

    def needs_numbers(self, position: int) -> bool:
        return self._form(position) in CONVERSIONS.keys() - {"Raw"}

    def require_fit(self, inputs: int, attributes: Mapping[str, Any]) -> None:
        try:
            self._signature.bind(*range(inputs), **attributes, **dict.fromkeys(self._extras))
        except TypeError:
            raise Unsupported(f"{inputs} inputs and the attributes {sorted(attributes)}") from None

    def apply(self, operands: Sequence[Any], attributes: Mapping[str, Any], **extras: int) -> Sequence[Any]:
        """The results. A rule gives several as a tuple, since a list is a sequence."""
        converted = [CONVERSIONS.get(self._form(n), as_array)(x) for n, x in enumerate(operands)]
        while converted and operands[len(converted) - 1] is None:
            converted.pop()
        result = self._function(*converted, **attributes, **{name: extras[name] for name in self._extras})
        return result if isinstance(result, tuple) else [result]


RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[F], F]:
    """Register a function under each of some names, which are separated by spaces."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function)
        return function

    return register


def rules(table: Mapping[str, Callable[..., Any]]) -> None:
    for names, function in table.items():
        rule(names)(function)
