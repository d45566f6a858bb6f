"""The trees of a program's arguments and results, as JSON and back. Their leaves are numbers of inputs or outputs."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, Self

from treadle import tree
from treadle.ir.errors import GraphError
from treadle.ir.graph import limits, plain_data
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ops.quantization import QuantizedArray, quantized_from
from treadle.storage.structure import describe_layout, described_layout, record_fields


class Record(tuple[Any, ...]):
    """Stands for a named tuple or a dataclass, whose own class is Python and so is not in the file."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self))

    def _replace(self, **changes: Any) -> Self:
        if unknown := changes.keys() - self._fields:
            raise ValueError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return type(self)(*(self._asdict() | changes).values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={item!r}' for name, item in zip(self._fields, self))})"


@cache
def _record_class(name: str, fields: tuple[str, ...]) -> type[Record]:
    """A `Record` class with these fields. `namedtuple` would make source code of the untrusted names."""
    is_free = [not (f.startswith("__") or (f.startswith("_") and hasattr(Record, f)) or f == "_fields") for f in fields]
    members = {field: property(itemgetter(n)) for n, field in enumerate(fields) if is_free[n]}
    return type(name, (Record,), {**members, "_fields": fields, "__slots__": ()})


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind is int:
        return value
    if kind in (tuple, list):
        return {kind.__name__: list(map(encode, value))}
    if kind in (dict, defaultdict, OrderedDict):
        items = [[plain_data.encode(key), encode(child)] for key, child in value.items()]
        return {"ordered_dict" if kind is OrderedDict else "dict": items}
    if kind is QuantizedArray:
        return {"quantized": [describe_layout(value._layout), *tree.leaves(value)]}
    if (fields := record_fields(value)) is not None:
        return {"record": [kind.__name__, [[field, encode(child)] for field, child in fields.items()]]}
    raise GraphError(f"It takes or gives a {kind.__name__}, which only Python can rebuild. Use a dataclass or a dict.")


def decode(data: Any, count: int, depth: int = 0) -> Any:
    """A tree of numbers below `count`."""
    limits.at_most(limits.MAX_DEPTH, depth, "levels of nesting in a tree")

    def table(items: list[Any]) -> dict[Any, Any]:
        found = {plain_data.decode(key, ShapeEnv()): decode(child, count, depth + 1) for key, child in items}
        if len(found) < len(items):
            raise plain_data.malformed("a table of distinct keys", items)
        return found

    match data:
        case None:
            return None
        case int():
            return plain_data.position(data, count, "leaves")
        case {"list": [*children]} | {"tuple": [*children]}:
            return (list if "list" in data else tuple)(decode(child, count, depth + 1) for child in children)
        case {"dict": [*items]}:
            return table(items)
        case {"ordered_dict": [*items]}:
            return OrderedDict(table(items))
        case {"quantized": [layout, int(codes), int(scales)]}:
            with suppress(ValueError):
                return quantized_from(described_layout(layout), [decode(leaf, count) for leaf in (codes, scales)])
        case {"record": [str(name), [*items]]} if name.isprintable():
            fields = table(items)
            if all(isinstance(field, str) and field.isidentifier() for field in fields):
                return _record_class(name, tuple(fields))(*fields.values())
    raise plain_data.malformed("a tree", data)


def conformed(value: Any, like: Any) -> Any:
    """The value, with anything whose fields or keys match a record in `like` converted to that record."""
    if isinstance(like, Record):
        fields = value if isinstance(value, dict) else record_fields(value)
        if fields is not None and fields.keys() == set(like._fields):
            return type(like)(*(conformed(fields[name], child) for name, child in zip(like._fields, like)))
    elif isinstance(like, dict):
        if isinstance(value, dict) and value.keys() == like.keys():
            return type(like)((key, conformed(value[key], child)) for key, child in like.items())
    elif isinstance(like, tuple | list) and type(value) is type(like) and len(value) == len(like):
        return type(like)(map(conformed, value, like))
    return value
