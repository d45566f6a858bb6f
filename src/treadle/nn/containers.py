"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import count
from typing import Any, Self

from treadle.ir.scope import here
from treadle.nn.module import Module
from treadle.ops.arguments import as_int

__all__ = ["ModuleDict", "ModuleList", "Sequential"]


class _Container(Module):
    """A module whose items are its attributes. `_names` lists them in order."""

    _names: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Module) or name in self._names:
            self._list(name)

    def add_module(self, name: str, module: Any) -> None:
        if isinstance(module, type) and issubclass(module, Module):
            raise TypeError(f"{type(self).__name__} got a class. Make a module of it: {module.__name__}().{here()}")
        if not callable(module):
            advice = " Pass them one by one, as in Sequential(*layers)." if isinstance(module, list | tuple) else ""
            raise TypeError(f"{type(self).__name__} holds modules, but got {type(module).__name__}.{advice}{here()}")
        super().add_module(name, module)
        self._list(name)

    def _list(self, name: str) -> None:
        self._names = self._names if name in self._names else (*self._names, name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._names = tuple(other for other in self._names if other != name)

    def _items(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def __len__(self) -> int:
        return len(self._items())


class ModuleList(_Container):
    """Modules that are named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def append(self, module: Any) -> Self:
        """Add a module at the end."""
        self.add_module(next(name for name in map(str, count(len(self))) if name not in self._names), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def _renumber(self, modules: list[Any]) -> None:
        for name in self._names:
            delattr(self, name)
        self.extend(modules)

    def insert(self, index: int, module: Any) -> None:
        """Add a module before this position, and number them all afresh."""
        index = as_int("insert", index)
        *modules, last = self.append(module)
        self._renumber([*modules[:index], last, *modules[index:]])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        items = dict(list(self._items().items())[index])
        vars(part).update(items, _names=tuple(items))  # they keep their names, and their labels in this one
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._names[index], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)


class Sequential(ModuleList):
    """Applies modules, or plain functions, one after another. Pass one dict of them to give them names."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(_Container):
    """Modules by name, in the order in which they were added."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add modules, or replace those of the same names."""
        for name, module in dict(modules).items():
            self[name] = module

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._items().keys()

    def values(self) -> ValuesView[Any]:
        """The modules."""
        return self._items().values()

    def items(self) -> ItemsView[str, Any]:
        """The names with their modules."""
        return self._items().items()

    def pop(self, name: str) -> Any:
        """Remove a module, and give it back."""
        module = self[name]
        delattr(self, name)
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __getitem__(self, name: str) -> Any:
        return self._items()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        self.pop(name)
