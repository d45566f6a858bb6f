"""Modules, and the refs that hold their state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from treadle.core.array import Array
from treadle.core.convert import as_written
from treadle.core.ref import Ref
from treadle.ir.dtypes import is_float
from treadle.ir.errors import ShapeError
from treadle.ir.node import Node
from treadle.ir.scope import current, entered, here
from treadle.ir.trace import Setting
from treadle.program.signature import Stateful

T = TypeVar("T")


class Parameter(Ref):
    """A ref that a module lists among its `parameters()`."""

    __slots__ = ("_requires_grad",)

    def __init__(self, value: Any, requires_grad: bool = True) -> None:
        super().__init__(value)
        self._requires_grad = Setting(requires_grad and is_float(self.dtype))

    @property
    def requires_grad(self) -> bool:
        """Whether `nn.value_and_grad` differentiates it. Changing this retraces what depends on it."""
        return self._requires_grad.read()

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._requires_grad.write(bool(flag) and is_float(self.dtype))

    def requires_grad_(self, flag: bool = True) -> Self:
        self.requires_grad = flag
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self._requires_grad.value)

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._requires_grad = Setting(self._requires_grad.value)
        return twin


class Guarded(Generic[T]):
    """An attribute of a module that compiled code follows: changing it retraces what depends on it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._slot = f"_{name}"

    def __get__(self, module: object, owner: type | None = None) -> T:
        return self if module is None else getattr(module, self._slot).read()  # type: ignore[return-value]

    def __set__(self, module: object, value: T) -> None:
        vars(module).setdefault(self._slot, Setting(value)).write(value)


class Module(Stateful):
    """A layer or a network. Define `forward`, and keep parameters, refs and other modules as attributes.

    They are also found inside lists, tuples and dicts.
    """

    _training: Setting[bool]
    _revision: Setting[int]  # counts the changes of members, after which old traces are out of date
    _label: str  # its segment of an op's name

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)  # here, so that a subclass need not call __init__
        vars(module).update(_training=Setting(True), _revision=Setting(0))
        module._label = cls.__name__
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Ref) and not isinstance(value, Ref) and hasattr(value, "shape"):
            raise TypeError(
                f"{name} is a {type(old).__name__}, and an array in its place would be neither trained nor saved. "
                f"To change its value, write `module.{name}[...] = value`.{here()}"
            )
        for path, member in _members(name, value):
            if isinstance(member, Module):
                member._label = path
        if value is not old and any(any(_members(name, side)) for side in (old, value)):
            self._revision.value += 1
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._revision.read()
        with entered(current.get().named(self._label)):
            return self.forward(*args, **kwargs)

    def _own_members(self) -> Iterator[tuple[str, Module | Ref]]:
        self._revision.read()
        for name, value in vars(self).items():
            yield from _members(name, value)

    def _walk(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module | Ref]]:
        """Every module and ref below this one, under each of its names. A module's refs come first."""
        for name, member in sorted(self._own_members(), key=lambda item: isinstance(item[1], Module)):
            if not any(member is ancestor for ancestor in (self, *above)):
                yield prefix + name, member
                if isinstance(member, Module):
                    yield from member._walk(f"{prefix}{name}.", (*above, self))

    def _refs(self) -> dict[str, Ref]:
        return {name: member for name, member in self._walk() if isinstance(member, Ref)}

    def _distinct(self, kind: type) -> dict[str, Any]:
        first_names: dict[int, tuple[str, Any]] = {}
        for name, member in self._walk():
            if isinstance(member, kind):
                first_names.setdefault(id(member), (name, member))
        return dict(first_names.values())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and each one below it."""
        return iter([("", self), *self._distinct(Module).items()])

    def parameters(self) -> dict[str, Parameter]:
        """The parameters by dotted name. A shared one appears once."""
        return self._distinct(Parameter)

    def register_buffer(self, name: str, value: Any) -> None:
        """Keep state that is saved but not trained, as a `Ref`."""
        setattr(self, name, value if value is None or type(value) is Ref else Ref(value))

    def state_dict(self) -> dict[str, Array]:
        """The present value of each parameter and buffer, under each of its names."""
        return {name: ref[...] for name, ref in self._refs().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Write these values in place. If anything is wrong with them, nothing is written."""
        load_refs(type(self).__name__, self._refs(), state, strict)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode. Changing this retraces what depends on it."""
        return self._training.read()

    @training.setter
    def training(self, mode: bool) -> None:
        self._training.write(bool(mode))

    def train(self, mode: bool = True) -> Self:
        """Put this module, and all below it, in training mode."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Leave training mode."""
        return self.train(False)

    def requires_grad_(self, flag: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters().values():
            parameter.requires_grad = flag
        return self

    def __repr__(self) -> str:
        lines = [type(self).__name__]
        for name, member in self._walk():
            shown = type(member).__name__ if isinstance(member, Module) else f"{member.dtype} {member.shape}"
            lines.append(f"{'  ' * name.count('.')}  {name}: {shown}")
        return "\n".join(lines)


def _members(name: str, value: Any) -> Iterator[tuple[str, Module | Ref]]:
    if isinstance(value, Module | Ref):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


def load_refs(owner: str, refs: Mapping[str, Ref], state: Mapping[str, Any], strict: bool) -> None:
    """Write values into refs by name, after checking all of them."""
    missing, unexpected = sorted(refs.keys() - state.keys()), sorted(state.keys() - refs.keys())
    if strict and (missing or unexpected):
        raise StateKeyError(f"The state does not fit {owner}: it lacks {missing}, and has {unexpected} too many.")
    values = {name: checked_value(name, ref, state[name]) for name, ref in refs.items() if name in state}
    for name, value in values.items():
        refs[name]._cell.write(value)


def checked_value(name: str, ref: Ref, value: Any) -> Node:
    node = as_written(value, ref.dtype)
    if node.shape != ref.shape:
        raise ShapeError(f"{name} has the shape {ref.shape}, but got a value of shape {node.shape}.{here()}")
    return node


class StateKeyError(KeyError, ValueError):
    """The names in a state are not those that were expected."""

    __str__ = ValueError.__str__
