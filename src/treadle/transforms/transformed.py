"""What a transform returns: an object that acts as a function, and is copied and pickled by its parts."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from treadle.transforms.flattening import name_of, require_callable


class Transformed:
    """A transformed function. It has the wrapped one's name, docstring and signature, and binds as a method.

    A closure would do as much. But `deepcopy` shares closures, so a copied module would call the original's layers,
    and `pickle` refuses them.

    The parts are in slots, since `functools.wraps` copies one function's `__dict__` over another's.
    """

    __slots__ = ("__dict__", "__weakref__", "_function", "_transform")

    __name__: str
    __qualname__: str

    def __init__(self, transform: str, function: Callable[..., Any]) -> None:
        require_callable(transform, function)
        self.__name__ = self.__qualname__ = name_of(function)  # for a callable that has no name of its own
        functools.update_wrapper(self, function, updated=())
        self._transform, self._function = transform, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(self._transform)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{self._transform}({name_of(self._function)})>"

    def __getstate__(self) -> dict[str, Any]:
        """Its parts, its names and a user's attributes. Annotations are left out, since they may be anything."""
        slots = [name for kind in type(self).__mro__ for name in vars(kind).get("__slots__", ()) if name[1] != "_"]
        own = {name: x for name, x in vars(self).items() if name not in ("__annotations__", "_marker", "_parts")}
        return own | {name: getattr(self, name) for name in slots}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by parts, unless it has taken its function's name, as a decorator's result does.

        It must then go wherever a function of that name would: `pickle` and `copy` keep only the name, while
        cloudpickle sends all of what a script defines. Neither says which it will do. So both are given
        two plain functions, `_marker` and `_parts`, which are named as attributes of this object.
        """
        if _find(self.__module__, self.__qualname__) is not self:
            return _revive, (type(self),), self.__getstate__()
        vars(self).pop("_parts", None)  # they may have changed
        return _revive, (type(self), self._marker), self._parts

    def __setstate__(self, state: dict[str, Any] | Callable[[], dict[str, Any]]) -> None:
        if not hasattr(self, "_function"):  # else it was found by name
            self._restore(state() if callable(state) else state)

    def _restore(self, parts: dict[str, Any]) -> None:
        for name, value in parts.items():
            setattr(self, name, value)

    @functools.cached_property
    def _marker(self) -> Callable[[], None]:
        return self._as_attribute("_marker", lambda: None)

    @functools.cached_property
    def _parts(self) -> Callable[[], dict[str, Any]]:
        parts = self.__getstate__()
        return self._as_attribute("_parts", lambda: parts)

    def _as_attribute(self, name: str, function: Callable[[], Any]) -> Callable[[], Any]:
        function.__module__, function.__qualname__ = self.__module__, f"{self.__qualname__}.{name}"
        return function


def _find(module: str, name: str) -> object:
    """What has this dotted name in a module that is loaded, or None."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _revive(kind: type[Transformed], marker: Callable[[], None] | None = None) -> object:
    """The object whose marker this is, if that came by name. Otherwise a blank one. Pickles name this function."""
    if marker is not None and _find(marker.__module__, marker.__qualname__) is marker:
        return _find(marker.__module__, marker.__qualname__.rpartition(".")[0])
    return object.__new__(kind)
