"""`named_scope`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.scope import Scope, current, entered, here
from treadle.transforms.transformed import Transformed

__all__ = ["named_scope"]


def named_scope(name: str) -> _NamedScope:
    """Add a segment to the `op_name` of what is recorded inside. It works as a decorator too."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"named_scope needs a name, but got {name!r}.{here()}")
    return _NamedScope(name)


class _NamedScope:
    def __init__(self, name: str) -> None:
        self._name = name
        self._outer: list[Scope] = []

    def __enter__(self) -> None:
        self._outer.append(current.get())
        current.set(current.get().named(self._name))

    def __exit__(self, *_: object) -> None:
        current.set(self._outer.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _Named(function, self._name)


class _Named(Transformed):
    __slots__ = ("_name",)

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__("named_scope", function)
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with entered(current.get().named(self._name)):
            return self._function(*args, **kwargs)
