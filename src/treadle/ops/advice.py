"""Saying what to write instead, where Python's own error would not, or where there would be no error at all."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

from treadle.ir.scope import here
from treadle.ops import foreign

P = ParamSpec("P")
T = TypeVar("T")

_NAMESPACES = (
    "treadle",
    *(f"treadle.{name}" for name in ("nn", "random", "linalg", "fft", "special", "optim", "nn.init")),
)


def _public_name(name: str) -> str | None:
    """How users spell something of this name, such as `td.nn.relu`, if there is any."""
    for namespace in _NAMESPACES:
        if name in getattr(sys.modules.get(namespace), "__all__", ()):
            return f"td{namespace.removeprefix('treadle')}.{name}"
    return None


def _missing(owner: str, name: str, advice: str) -> AttributeError:
    # Given a name, Python would add a guess of its own.
    return AttributeError(f"{owner} has no attribute {name!r}. {advice}{here()}", name=None)


def attribute_advice(table: Mapping[str, str], *, has_functions: bool = False) -> Callable[[Any, str], Any]:
    """A class's `__getattr__`. With `has_functions`, a function of the name may do what the method would."""

    def __getattr__(self: Any, name: str) -> Any:
        advice = table.get(name)
        if not advice and has_functions and name[:1] != "_" and (function := _public_name(name)):
            advice = f"It is a function here: {function}(x)."
        if advice and not hasattr(type(self), name):
            raise _missing(type(self).__name__, name, advice)
        return object.__getattribute__(self, name)  # which raises Python's error, or again that of a property

    return __getattr__


def advise_on_names(*namespaces: str) -> None:
    """Give each module a `__getattr__`. A type checker does not see it, and so goes on reporting what is missing."""

    def missing(namespace: str, name: str) -> Any:
        table = foreign.SPECIAL if namespace == "treadle.special" and name in foreign.SPECIAL else foreign.NAMESPACE
        advice = table.get(name) or ((found := _public_name(name)) and f"It is {found}.")
        if advice:
            raise _missing(f"td{namespace.removeprefix('treadle')}", name, advice)
        raise AttributeError(f"module {namespace!r} has no attribute {name!r}")

    for namespace in namespaces:
        vars(sys.modules[namespace])["__getattr__"] = functools.partial(missing, namespace)


def explained(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function whose namesakes in other libraries take other arguments, to give advice on a bad call."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it was raised inside
                raise
            cause = str(error).replace(".__init__()", "").rstrip(".?")
            raise TypeError(f"{cause}. {_repair(function, len(args), options)}{here()}") from None

    return call


def _repair(function: Callable[..., Any], count: int, options: Collection[str]) -> str:
    parameters = inspect.signature(function).parameters
    advice = [foreign.REQUIRED.get(name) for name in list(parameters)[count:] if name not in options]
    for option in options:
        if option not in parameters:
            names = [name for name in foreign.RENAMED_OPTIONS.get(option, ()) if name in parameters]
            advice.append(f"Write {names[0]}= for {option}=." if names else foreign.OPTIONS.get(option))
    bare = [parameter.replace(annotation=parameter.empty) for name, parameter in parameters.items() if name != "self"]
    return " ".join(dict.fromkeys(filter(None, advice))) or f"It takes {inspect.Signature(bare)}."
