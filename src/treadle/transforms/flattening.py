"""The leaves that go into and come out of a transformed function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import Operand, wrap_argument
from treadle.core.convert import as_argument, as_node
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, Operand | int | float | complex | Symbolic) or hasattr(leaf, "__array__")


def name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # a partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def require_callable(transform: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{transform} needs a function, but got {type(function).__name__}. Pass f, not f(x).{here()}")


def numeric_leaves(transform: str, results: Any) -> tuple[list[Any], tree.Structure]:
    leaves, structure = tree.flatten(results)
    for leaf in leaves:
        if not is_numeric(leaf):
            raise DTypeError(
                f"A function under {transform} must return arrays, numbers or trees of them, "
                f"but it returned {type(leaf).__name__}.{here()}"
            )
    return leaves, structure


def flatten_results(transform: str, results: Any) -> tuple[list[Node], tree.Structure]:
    leaves, structure = numeric_leaves(transform, results)
    return list(map(as_node, leaves)), structure


def spread_prefix(what: str, prefix: Any, structure: tree.Structure) -> list[Any]:
    """One of the prefix's leaves, where None is a leaf, for each leaf of the structure below it."""
    values, outline = tree.flatten(prefix, is_leaf=lambda value: value is None)
    counts = _leaves_below(outline, structure)
    if counts is None:
        raise ValueError(
            f"{what} must mirror the structure {structure}, but it is {prefix!r}. "
            f"Give one entry for each part, or one for all.{here()}"
        )
    return [value for value, count in zip(values, counts) for _ in range(count)]


def _leaves_below(prefix: tree.Structure, whole: tree.Structure) -> list[int] | None:
    """How many leaves of the whole each leaf of the prefix stands for. None if it is no prefix."""
    counts, pending = [], [(prefix, whole)]
    while pending:
        part, whole = pending.pop()
        if part.kind is None:
            counts.append(_leaf_count(whole))
            continue
        same_kind = part.kind is whole.kind or {part.kind, whole.kind} == {list, tuple}
        if not same_kind or part.metadata != whole.metadata or len(part.children) != len(whole.children):
            return None
        pending += zip(reversed(part.children), reversed(whole.children))
    return counts


def _leaf_count(structure: tree.Structure) -> int:
    return 1 if structure.kind is None else sum(map(_leaf_count, structure.children))


class Mixed:
    """A tree whose arrays can be swapped for others. Its other leaves, refs among them, stay as they are."""

    def __init__(self, value: Any, is_array: Callable[[Any], bool]) -> None:
        leaves, self.structure = tree.flatten(value)
        pairs = {position: as_argument(leaf) for position, leaf in enumerate(leaves) if is_array(leaf)}
        self.weak = {position: weak for position, (_, weak) in pairs.items()}
        self.nodes = [node for node, _ in pairs.values()]
        self.others = [None if position in pairs else leaf for position, leaf in enumerate(leaves)]

    def rebuilt(self, nodes: Sequence[Node], others: Sequence[Any] | None = None) -> Any:
        leaves = list(self.others if others is None else others)
        for (position, weak), node in zip(self.weak.items(), nodes, strict=True):
            leaves[position] = wrap_argument(node, weak)
        return tree.unflatten(self.structure, leaves)
