"""Trees: tuples, lists, dicts, named tuples, dataclasses and None, nested around leaves."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle.ir.keys import value_key
from treadle.ir.scope import here

__all__ = ["flatten", "leaves", "map", "register", "unflatten"]

_Split = Callable[[Any], tuple[Iterable[Any], Hashable]]
_Join = Callable[[Any, list[Any]], Any]


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable, and prints with a star for each leaf."""

    kind: type | None
    metadata: Hashable
    children: tuple[Structure, ...]

    def paths(self) -> list[str]:
        """How to reach each leaf, such as `['weights'][0]`."""
        if self.kind is None:
            return [""]
        if dataclasses.is_dataclass(self.kind):
            steps = [f".{field.name}" for field in dataclasses.fields(self.kind)]
        elif issubclass(self.kind, dict) and isinstance(self.metadata, tuple):
            steps = [f"[{key!r}]" for key in self.metadata]
        else:
            steps = [f".{name}" for name in getattr(self.kind, "_fields", ())]
        if len(steps) != len(self.children):  # a sequence, or a class with rules of its own
            steps = [f"[{position}]" for position in range(len(self.children))]
        return [step + path for step, child in zip(steps, self.children) for path in child.paths()]

    def details(self) -> tuple[Any, ...]:
        """What equality ignores and code can see: the order and spelling of dicts' keys, and records' attributes."""
        own = (self.metadata.details(),) if isinstance(self.metadata, _Keys | _Attributes) else ()
        return own + tuple([child.details() for child in self.children if child.kind])

    def __repr__(self) -> str:
        if self.kind is None:
            return "*"
        if self.kind is type(None):
            return "None"
        if self.kind is dict and isinstance(self.metadata, _Keys):
            return repr(dict(zip(self.metadata, self.children)))
        inner = ", ".join(builtins.map(repr, self.children))
        brackets: dict[type, str] = {tuple: f"({inner})", list: f"[{inner}]"}
        details = f"[{self.metadata}]" if hasattr(self.metadata, "_fields") else ""
        return brackets.get(self.kind, f"{self.kind.__name__}{details}({inner})")


_LEAF = Structure(None, None, ())


class _Keys(tuple[Any, ...]):
    """A dict's keys in sorted order, so that equal dicts flatten alike. `order` restores its own."""

    order: Sequence[Any]

    def details(self) -> Hashable:
        return repr(self.order)


class _Attributes(tuple[()]):
    """What a dataclass or a named tuple holds beside its fields. It is carried along, and equality ignores it."""

    values: dict[str, Any]

    def details(self) -> Hashable:
        return value_key(self.values)


def _attributes_of(tree: Any, fields: Collection[str]) -> Hashable:
    """A record's attributes beside its fields, without arrays, which may have been computed from the old leaves.

    Reading such an array then raises. Where the class has a value of that name, it would not, so there the array is
    kept.
    """
    own = getattr(tree, "__dict__", None)
    if not own or own.keys() <= set(fields):
        return ()
    kind, attributes = type(tree), _Attributes()
    attributes.values = {
        name: value
        for name, value in own.items()
        if name not in fields
        and not isinstance(getattr(kind, name, None), functools.cached_property)
        and (hasattr(kind, name) or not _holds_arrays(value))
    }
    return attributes if attributes.values else ()


def _holds_arrays(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return (hasattr(value, "__array__") and not isinstance(value, Hashable)) or any(builtins.map(_holds_arrays, items))


def _with_attributes(tree: Any, attributes: Hashable) -> Any:
    if isinstance(attributes, _Attributes):
        vars(tree).update(attributes.values)
    return tree


def _split_dict(tree: dict[Any, Any]) -> tuple[Iterable[Any], Hashable]:
    try:
        keys = _Keys(sorted(tree))
    except TypeError:
        keys = _Keys(sorted(tree, key=repr))
    keys.order = tuple(tree)
    return [tree[key] for key in keys], keys


def _join_dict(keys: _Keys, children: list[Any]) -> dict[Any, Any]:
    tree = dict.fromkeys(keys.order)
    tree.update(zip(keys, children))
    return tree


def _dataclass_rules(kind: type) -> tuple[_Split, _Join]:
    names = [field.name for field in dataclasses.fields(kind)]

    def join(attributes: Hashable, children: list[Any]) -> Any:
        tree: Any = object.__new__(kind)  # __post_init__ has run once, and may not expect other leaves
        for name, child in zip(names, children):
            object.__setattr__(tree, name, child)
        return _with_attributes(tree, attributes)

    return lambda tree: ([getattr(tree, name) for name in names], _attributes_of(tree, names)), join


def _named_tuple_rules(kind: type) -> tuple[_Split, _Join]:
    return lambda tree: (tree, _attributes_of(tree, ())), lambda rest, fields: _with_attributes(kind(*fields), rest)


#: How to take each type apart and put it together. None marks a leaf.
_RULES: dict[type, tuple[_Split, _Join] | None] = {
    tuple: (lambda tree: (tree, None), lambda _, children: tuple(children)),
    list: (lambda tree: (tree, None), lambda _, children: children),
    dict: (_split_dict, _join_dict),
    type(None): (lambda _: ((), None), lambda _, children: None),
    collections.OrderedDict: (
        lambda tree: (tree.values(), tuple(tree)),
        lambda keys, children: collections.OrderedDict(zip(keys, children)),
    ),
    collections.defaultdict: (
        lambda tree: ([dict(tree)], tree.default_factory),
        lambda factory, children: collections.defaultdict(factory, children[0]),
    ),
}


def rules_for(kind: type) -> tuple[_Split, _Join] | None:
    if kind not in _RULES:
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            _RULES[kind] = _named_tuple_rules(kind)
        else:
            _RULES[kind] = _dataclass_rules(kind) if dataclasses.is_dataclass(kind) else None
    return _RULES[kind]


def register(kind: type, flatten: _Split, unflatten: _Join) -> None:
    """Make a class a branch of trees.

    `flatten(x)` gives `(children, metadata)`, with hashable metadata, and
    `unflatten(metadata, children)` puts them together again.
    """
    _RULES[kind] = (flatten, unflatten)


def register_leaf(kind: type) -> None:
    _RULES[kind] = None


def flatten(tree: Any, *, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves, and the structure that `unflatten` needs, which can be compared, hashed and printed."""
    found: list[Any] = []
    return found, _flatten(tree, found, is_leaf)


def _flatten(tree: Any, found: list[Any], is_leaf: Callable[[Any], bool] | None) -> Structure:
    rules = rules_for(type(tree))
    if rules is None or (is_leaf is not None and is_leaf(tree)):
        found.append(tree)
        return _LEAF
    children, metadata = rules[0](tree)
    return Structure(type(tree), metadata, tuple([_flatten(child, found, is_leaf) for child in children]))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    remaining = iter(leaves)
    try:
        tree = _unflatten(structure, remaining)
    except StopIteration:
        raise ValueError(f"unflatten got too few leaves for {structure}.{here()}") from None
    if next(remaining, _LEAF) is not _LEAF:
        raise ValueError(f"unflatten got too many leaves for {structure}.{here()}")
    return tree


def _unflatten(structure: Structure, remaining: Iterator[Any]) -> Any:
    kind, metadata, children = structure
    rules = _RULES[kind] if kind else None
    if rules is None:
        return next(remaining)
    return rules[1](metadata, [_unflatten(child, remaining) for child in children])


def leaves(tree: Any, *, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves in order. Those of a dict come in the order of its sorted keys."""
    return flatten(tree, is_leaf=is_leaf)[0]


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Apply `function` to each leaf, together with the matching leaves of `others`."""
    first, structure = flatten(tree, is_leaf=is_leaf)
    columns = [first]
    for other in others:
        column, other_structure = flatten(other, is_leaf=is_leaf)
        if other_structure != structure:
            raise ValueError(
                f"tree.map needs trees of one structure, but got {structure} and {other_structure}.{here()}"
            )
        columns.append(column)
    return unflatten(structure, [function(*row) for row in zip(*columns)])
