"""A program's arguments, from the command line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle import tree
from treadle.core.array import Array
from treadle.core.ref import Ref
from treadle.ir.dtypes import KIND, DType
from treadle.ir.graph.node import NDArray, Type
from treadle.ir.shapes.sizes import resolve
from treadle.ops.creation import ones
from treadle.ops.quantization import PARTS, QuantizedArray
from treadle.program.program import Program
from treadle.program.signature import Slot
from treadle.storage.files import load


class Argument(NamedTuple):
    #: Its position or keyword, and then the way to it in a tree, such as `0.images`.
    name: str
    type: Type
    slot: Slot

    def __str__(self) -> str:
        return f"{'a ref of ' * (self.slot.ref is not None)}{self.type}{', as a Python number' * self.slot.is_weak}"


def dotted(value: Any, path: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The leaves of a tree by name."""
    if isinstance(value, QuantizedArray):
        value = dict(zip(PARTS, tree.leaves(value)))
    if not isinstance(value, tuple | list | dict):
        return {} if value is None else {".".join(map(str, path or [0])): value}
    items = value.items() if isinstance(value, dict) else zip(getattr(value, "_fields", range(len(value))), value)
    return {name: leaf for key, child in items for name, leaf in dotted(child, (*path, key)).items()}


def _call_with(program: Program, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    structure = program._traced.form.structure
    return (tuple(leaves), {}) if structure is None else tree.unflatten(structure, leaves)


def arguments_of(program: Program) -> dict[int, Argument]:
    """The program's arguments by leaf number, in the order in which a call is written."""
    slots: Sequence[Any] = program._traced.form.leaves
    inputs = program._closure.graph.inputs
    arrays = iter(inputs)
    types = [(next(arrays) if slot.ref is None else inputs[program._arrays + slot.ref]).type for slot in slots]
    args, kwargs = _call_with(program, range(len(slots)))
    return {n: Argument(name, types[n], slots[n]) for name, n in (dotted(args) | dotted(kwargs)).items()}


def from_files(program: Program, inputs: Sequence[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments from files and numbers. Arrays in an .npz are matched by name, and the rest are taken in order."""
    arguments, named, unnamed = arguments_of(program), dict[str, Any](), list[Any]()
    names = [argument.name for argument in arguments.values()]
    for text in inputs:
        value = _read(text)
        found = dotted(value) if isinstance(value, tuple | list | dict | QuantizedArray) else {"": value}
        if found.keys() <= set(names) - named.keys():
            named |= found
        elif any(name in names for name in found):
            raise ValueError(f"{text} holds {', '.join(found)}, but the program takes {', '.join(names)}, once each.")
        else:
            unnamed += found.values()
    if len(named) + len(unnamed) != len(arguments):
        wanted = "; ".join(f"{argument.name}: {argument}" for argument in arguments.values())
        raise ValueError(f"The program takes {len(arguments)} inputs ({wanted}), but got {len(named) + len(unnamed)}.")
    remaining = iter(unnamed)
    return _passed(program, {n: named[x.name] if x.name in named else next(remaining) for n, x in arguments.items()})


def sizes_from(settings: Sequence[str], names: list[str]) -> dict[str, int]:
    sizes = {}
    for setting in settings:
        name, _, size = setting.partition("=")
        if name not in names or not size.isdecimal():
            raise ValueError(f"--size needs NAME=N, with a name among {names}, but got {setting!r}.")
        sizes[name] = int(size)
    return sizes


def made_up(program: Program, settings: Sequence[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments filled with ones, at the sizes that `NAME=N` settings give."""
    shape_env = program._traced.shape_env
    names = list(shape_env.examples) if shape_env else []
    sizes = sizes_from(settings, names)
    if missing := [name for name in names if name not in sizes]:
        raise ValueError(
            f"The program's sizes are dynamic. Give inputs, or {' '.join(f'--size {n}=N' for n in missing)}."
        )
    types = {n: argument.type for n, argument in arguments_of(program).items()}
    return _passed(
        program, {n: ones([resolve(size, sizes) for size in shape], dtype=dtype) for n, (shape, dtype) in types.items()}
    )


def _read(text: str) -> Any:
    for parse in () if os.path.exists(text) else (int, float, complex):
        try:
            return parse(text)
        except ValueError:
            continue
    return load(text)


def _passed(program: Program, values: dict[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    leaves, refs = {}, dict[int, Ref]()
    for n, argument in arguments_of(program).items():
        value = _converted(values[n], argument)
        leaves[n] = value if argument.slot.ref is None else refs.setdefault(argument.slot.ref, Ref(value))
    return _call_with(program, [leaves[n] for n in sorted(leaves)])


def _holds(dtype: DType, number: NDArray) -> bool:
    """Whether a dtype holds a number: exactly if it is an integer's, and otherwise after rounding."""
    if number.ndim or number.dtype not in KIND:
        return False
    if KIND[number.dtype] == "c":
        return KIND[dtype] == "c"
    with np.errstate(invalid="ignore"):
        return KIND[dtype] in "fc" or bool(number.astype(dtype) == number)


def _converted(value: Any, argument: Argument) -> Any:
    """The value as the argument's dtype. An array must have it already, and a number must fit in it."""
    dtype, is_number = argument.type.dtype, argument.slot.is_weak or not isinstance(value, Array)
    array = np.asarray(value)
    fits = _holds(dtype, array) if is_number else array.dtype == dtype
    if not fits or array.ndim != argument.slot.rank:
        raise ValueError(f"Input {argument.name} must be {argument}, but is {Type(array.shape, array.dtype)}.")
    if not is_number:
        return value
    return array.astype(dtype).item() if argument.slot.is_weak else array.astype(dtype)
