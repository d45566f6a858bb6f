"""The table of rules. A rule is a function of its op's inputs, in order, and of its attributes, by name.

An input is an array, unless its annotation asks for another form (`values.py`). A keyword-only `outputs` gets the
number of the node's results, and `opset` the model's. A node that does not fit the signature, or has an attribute
outside its `Literal` annotation, is refused as the model is read, as is one beyond the op's `limit`. An op with no
rule runs the function that ONNX defines for it, if there is one.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from treadle.importers.common import Unsupported
from treadle.importers.onnx.values import CONVERSIONS, as_array

F = TypeVar("F", bound=Callable[..., Any])


class Form(NamedTuple):
    """What is known of a node before it runs. Only some of its operands have a declared rank."""

    attributes: Mapping[str, Any]
    #: An operand that is left out has no name.
    inputs: Sequence[str]
    ranks: Sequence[int | None]
    outputs: int


class Rule:
    def __init__(self, function: Callable[..., Any], options: Callable[..., Any] | None = None) -> None:
        """The parameters of `options` are the attributes that the function's `**` stands for."""
        parameters = [x for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD]
        if options:
            parameters += inspect.signature(options).parameters.values()
        self._function, self._signature = function, inspect.Signature(parameters)
        self._forms = [x.annotation for x in parameters if x.kind <= x.VAR_POSITIONAL]
        self._extras = self._signature.parameters.keys() & {"outputs", "opset"}
        self.limit: Callable[[Form], str | None] = lambda form: None
        self._choices = {
            x.name: ast.literal_eval(x.annotation.removeprefix("Literal"))
            for x in parameters
            if str(x.annotation).startswith("Literal[")
        }

    def _form(self, position: int) -> Any:
        return self._forms[min(position, len(self._forms) - 1)] if self._forms else None

    def needs_numbers(self, position: int) -> bool:
        return self._form(position) in CONVERSIONS.keys() - {"Raw"}

    def require_fit(self, form: Form) -> None:
        inputs, attributes = len(form.inputs), form.attributes
        try:
            self._signature.bind(*range(inputs), **attributes, **dict.fromkeys(self._extras))
        except TypeError:
            raise Unsupported(f"{inputs} inputs and the attributes {sorted(attributes)}") from None
        for name, choices in self._choices.items():
            if name in attributes and attributes[name] not in choices:
                raise Unsupported(f"{name}={attributes[name]!r}")
        if lack := self.limit(form):
            raise Unsupported(lack)

    def apply(self, operands: Sequence[Any], attributes: Mapping[str, Any], **extras: int) -> Sequence[Any]:
        """The results. A rule gives several as a tuple, since a list is a sequence."""
        converted = [CONVERSIONS.get(self._form(n), as_array)(x) for n, x in enumerate(operands)]
        result = self._function(*converted, **attributes, **{name: extras[name] for name in self._extras})
        return result if isinstance(result, tuple) else [result]


RULES: dict[str, Rule] = {}


def rule(names: str, options: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Register a function under each of some names, which are separated by spaces."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function, options)
        return function

    return register


def limit(names: str, lack: Callable[[Form], str | None]) -> None:
    """Register a function that describes a form of these ops that their rules cannot take, or gives None."""
    for name in names.split():
        RULES[name].limit = lack


def rules(table: Mapping[str, Callable[..., Any]]) -> None:
    for names, function in table.items():
        rule(names)(function)
