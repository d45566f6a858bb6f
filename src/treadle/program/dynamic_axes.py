"""Which axes of a call's arguments `jit(dynamic=...)` leaves open."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from treadle import tree
from treadle.core.ref import Ref
from treadle.ir.errors import AxisError
from treadle.ir.scope import here
from treadle.ops.arguments import as_ints, as_position
from treadle.program.signature import Arguments, Stateful, Static, both_spellings

#: The position or name of each argument that has open axes, and those axes.
DynamicAxes: TypeAlias = tuple[tuple[int | str, tuple[int, ...]], ...]


def as_dynamic(value: Any) -> bool | DynamicAxes:
    """`jit`'s option, checked and made immutable."""
    if not isinstance(value, Mapping):
        if getattr(value, "ndim", 0) or value not in (False, True):
            raise TypeError(
                f"jit needs dynamic to be True or False, or a dict of each argument's open axes, such as "
                f"{{0: (0, 1), 'mask': 1}}, but got {value!r}."
            )
        return bool(value)
    for key, axes in value.items():
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"jit needs each key of dynamic to be an argument's position or name, but got {key!r}.")
        if isinstance(axes, bool | str | Mapping | None):
            raise TypeError(f"jit needs dynamic[{key!r}] to be an axis or a tuple of axes, but got {axes!r}.")
    return tuple([(key, as_ints(f"dynamic[{key!r}]", axes, as_position)) for key, axes in value.items()])


def open_axes(function: Callable[..., Any], dynamic: bool | DynamicAxes, arguments: Arguments) -> list[Collection[int]]:
    """The dynamic axes of each of `arguments.types`. For a tree, they apply to each leaf that has them."""
    if not isinstance(dynamic, tuple):
        return [range(len(shape) if dynamic else 0) for shape, _ in arguments.types]
    # For each leaf that is an array or a ref, its position among the types.
    arrays = iter(range(len(arguments.nodes)))
    refs = {cell: position for position, cell in enumerate(arguments.cells, len(arguments.nodes))}
    positions = [
        refs[leaf._cell] if isinstance(leaf, Ref) else None if isinstance(leaf, Static | Stateful) else next(arrays)
        for leaf in arguments.leaves
    ]
    args, kwargs = arguments.rebuilt(list(range(len(positions))))
    ranks = [len(shape) for shape, _ in arguments.types]
    chosen: list[set[int]] = [set() for _ in ranks]
    for key, axes in dynamic:
        leaves = tree.leaves(_argument(function, key, args, kwargs))
        found = [position for leaf in leaves if (position := positions[leaf]) is not None]
        for axis in axes if leaves else ():
            having = [position for position in found if -ranks[position] <= axis < ranks[position]]
            if not having:
                shapes = ", ".join(str(arguments.types[position].shape) for position in found)
                what = f"has only the shape {shapes}" if found else "is static or a module"
                raise AxisError(f"jit was told that axis {axis} of argument {key!r} is dynamic, but it {what}.{here()}")
            for position in having:
                chosen[position].add(axis % ranks[position])
    return list(chosen)


def _argument(function: Callable[..., Any], key: int | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The argument, whether it was passed by position or by name, or None if it was left out."""
    numbers, names = both_spellings(function, *split_keys([key]), role="dynamic")
    passed = [args[number] for number in numbers if -len(args) <= number < len(args)]
    return next(iter(passed + [kwargs[name] for name in names if name in kwargs]), None)


def split_keys(keys: Collection[int | str]) -> tuple[list[int], list[str]]:
    return [key for key in keys if isinstance(key, int)], [key for key in keys if isinstance(key, str)]
