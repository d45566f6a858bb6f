"""Functions that run before and after a module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from treadle.ir.scope import here
from treadle.ir.trace import Setting
from treadle.transforms.flattening import name_of

if TYPE_CHECKING:
    from treadle.nn.module import Module


@dataclass(frozen=True, eq=False)
class Hook:
    """One registration of a function. It equals no other, so a function may be registered twice."""

    function: Callable[..., Any]
    is_pre: bool
    with_kwargs: bool

    def arguments(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, after this pre-hook."""
        new = self.function(module, args, kwargs) if self.with_kwargs else self.function(module, args)
        if new is None:
            return args, kwargs
        if not self.with_kwargs:
            return new if isinstance(new, tuple) else (new,), kwargs
        match new:
            case (tuple() | list() as args_after, dict() as kwargs_after):
                return tuple(args_after), kwargs_after
        raise TypeError(f"The pre-hook {name_of(self.function)} must return None or (args, kwargs).{here()}")

    def output(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """The module's output, after this hook."""
        new = self.function(module, args, kwargs, output) if self.with_kwargs else self.function(module, args, output)
        return output if new is None else new


#: A module's hooks, in order. As a setting, they guard each trace that calls it.
Hooks: TypeAlias = Setting[tuple[Hook, ...]]


def call_with_hooks(module: Module, hooks: Hooks, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for hook in hooks.read():
        if hook.is_pre:
            args, kwargs = hook.arguments(module, args, kwargs)
    output = module.forward(*args, **kwargs)
    for hook in hooks.read():
        if not hook.is_pre:
            output = hook.output(module, args, kwargs, output)
    return output


class HookHandle:
    """Removes a hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: Hooks, hook: Hook) -> None:
        self._hooks, self._hook = hooks, hook

    def remove(self) -> None:
        """Remove the hook, if it is still there."""
        self._hooks.write(tuple([hook for hook in self._hooks.read() if hook is not self._hook]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
