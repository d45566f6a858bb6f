"""A tree as a flat dict of arrays, and a JSON description of where each belongs.

Files outlive releases: docs/files.md specifies the description, and a change to it needs a new `VERSION`.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from treadle.core.array import wrap
from treadle.core.foreign_arrays import to_numpy
from treadle.ir.dtypes import KIND, is_float
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import Type
from treadle.ir.scope import here
from treadle.ops.quantization import PARTS, QuantizedArray, parts_of, quantized_from
from treadle.primitives.quantized import Layout
from treadle.storage.array_bytes import FormatError, native
from treadle.storage.safetensors_format import METADATA
from treadle.tree import rules_for

#: Version 2 added quantised arrays. A file that has none is written as version 1.
VERSION = 2
#: The description's key in a safetensors file's metadata, and its array's name in an .npz.
STRUCTURE = "treadle.structure"

_MAX_DEPTH = 100
_LONGEST_NAME = 1000
#: What a zip member's name, or UTF-8, cannot hold.
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")

_FLOATS = {dtype.name: dtype for dtype in KIND if is_float(dtype)}

_Path = tuple[Any, ...]


def take_apart(tree: Any) -> tuple[dict[str, Any], str | None]:
    """The arrays by name, and the description, or None if the tree is a flat dict of them."""
    describer = _Describer()
    description = describer.describe(tree, ())
    if description == {"dict": [[name, {"array": name}] for name in describer.arrays]}:
        return describer.arrays, None
    return describer.arrays, json.dumps({"version": describer.version, "tree": description}, separators=(",", ":"))


def as_storable(value: Any, path: _Path = ()) -> Any:
    """An array with one of Treadle's dtypes. A lazy one stays lazy."""
    place = " at " + "".join(f"[{key!r}]" for key in path) if path else ""
    if isinstance(value, np.ma.MaskedArray | type) or not hasattr(value, "__array__"):
        repair = " Save its state_dict()." if hasattr(value, "state_dict") else ""
        raise TypeError(
            "save stores arrays, numbers, strings and None, in dicts, lists and tuples, "
            f"but got {type(value).__name__}{place}.{repair}{here()}"
        )
    array = value if isinstance(getattr(value, "dtype", None), np.dtype) else to_numpy(value)
    if native(array.dtype) is None:
        raise DTypeError(f"save needs one of Treadle's dtypes, but got an array of {array.dtype}{place}.{here()}")
    return array


class _Describer:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.version = 1

    def describe(self, value: Any, path: _Path) -> Any:
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"save got a tree that is more than {_MAX_DEPTH} deep, or contains itself.{here()}")
        if (fields := value if isinstance(value, Mapping) else record_fields(value)) is not None:
            return {"dict": [[_key(key), self._field(child, (*path, key))] for key, child in fields.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self.describe(child, (*path, index)) for index, child in enumerate(value)]}
        if value is None or isinstance(value, str | int | float | complex):
            return _literal(value)
        if isinstance(value, QuantizedArray):
            self.version = 2
            names = [self._add(wrap(node), (*path, part)) for part, node in zip(PARTS, parts_of(value))]
            return {"quantized": [describe_layout(value._layout), *names]}
        return {"array": self._add(as_storable(value, path), path)}

    def _field(self, value: Any, path: _Path) -> Any:
        """Describe a named value. A number is stored as an array, where other libraries will look for it."""
        if isinstance(value, float | complex) or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return {"number": self._add(np.asarray(value), path)}
        return self.describe(value, path)

    def _add(self, array: Any, path: _Path) -> str:
        name = wanted = _UNWRITABLE.sub("_", ".".join(map(str, path)))[:_LONGEST_NAME] if path else "array"
        count = 1
        while name in self.arrays or name in (STRUCTURE, METADATA):
            count += 1
            name = f"{wanted}~{count}"
        self.arrays[name] = array
        return name


def describe_layout(layout: Layout) -> dict[str, Any]:
    return layout._asdict() | {"shape": list(layout.shape), "dtype": layout.dtype.name}


def described_layout(description: Any) -> Layout:
    match description:
        case {"bits": int(bits), "group_size": int(group_size), "shape": [*shape], "dtype": str(name)}:
            if name in _FLOATS and (layout := Layout(bits, group_size, tuple(shape), _FLOATS[name])).is_possible:
                return layout
    raise ValueError(f"no quantised array has the layout {description!r:.80}")


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or a dataclass. A module gives None, since its fields need not hold its weights."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))
    if dataclasses.is_dataclass(type(value)) and rules_for(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _literal(value: str | complex | None) -> Any:
    if isinstance(value, float):
        return {"float": repr(float(value))}  # JSON has no NaN or infinity
    if isinstance(value, complex):
        return {"complex": [repr(float(value.real)), repr(float(value.imag))]}
    return value


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return {"tuple": [_key(part) for part in key]}
    plain = key.item() if isinstance(key, np.generic) else key
    if plain is None or isinstance(plain, str | int | float | complex):
        return _literal(plain)
    raise TypeError(f"save needs dict keys that are strings, numbers, None or tuples, but got {key!r}.{here()}")


def put_together(arrays: Mapping[str, Any], text: str | bytes | None, convert: Callable[[Any], Any]) -> Any:
    """The tree that `take_apart` described, with `convert` applied to each of its NumPy arrays."""
    if text is None:
        return {name: convert(array) for name, array in arrays.items()}
    unused = dict(arrays)
    try:
        tree = _build(_described_tree(text), unused, convert)
    except FormatError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"It is damaged: the description of its structure cannot be read ({error}).") from None
    if unused:
        raise FormatError(f"It is damaged: the array {next(iter(unused))!r} has no place in its structure.")
    return tree


def _described_tree(text: str | bytes) -> Any:
    match json.loads(text):
        case {"version": int(version)} if version > VERSION:
            raise FormatError(
                f"It has the newer format version {version}, and this release reads up to {VERSION}. Upgrade Treadle."
            )
        case {"version": 1 | 2, "tree": description}:
            return description
    raise ValueError("it lacks a version or a tree")


def _build(description: Any, unused: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    """Build the described tree. A recursive closure would hold every array until the next garbage collection."""
    build = partial(_build, unused=unused, convert=convert)
    match description:
        case None | str() | int():
            return description
        case {"array": str(name)} | {"number": str(name)}:
            if name not in unused:
                raise FormatError(f"It is damaged: the array {name!r} is missing.")
            return convert(unused.pop(name)) if "array" in description else unused.pop(name).item()
        case {"quantized": [layout, str(codes), str(scales)]}:
            layout, parts = described_layout(layout), [build({"array": name}) for name in (codes, scales)]
            if not layout.holds(*(Type(part.shape, part.dtype) for part in parts)):
                raise FormatError(f"It is damaged: {codes!r} and {scales!r} do not make the array that it describes.")
            return quantized_from(layout, parts)
        case {"float": str(digits)}:
            return float(digits)
        case {"complex": [str(real), str(imaginary)]}:
            return complex(float(real), float(imaginary))
        case {"dict": [*items]}:
            return {build(key): build(child) for key, child in items}
        case {"list": [*children]}:
            return list(map(build, children))
        case {"tuple": [*children]}:
            return tuple(map(build, children))
    raise ValueError(f"unknown entry {description!r:.60}")
