"""One call of a function with a custom derivative, and the checks on what its rules return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap, wrap_argument
from treadle.core.convert import as_argument, as_node, weak_kind
from treadle.core.ref import Ref
from treadle.ir.dtypes import is_float
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.node import Node, Type
from treadle.ir.scope import here
from treadle.primitives.views import full
from treadle.transforms.leaves import is_numeric, name_of, spread_prefix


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


def residuals_of(value: Any) -> Mixed:
    return Mixed(value, lambda leaf: isinstance(leaf, Array))


class CustomCall:
    def __init__(self, function: Callable[..., Any], args: Sequence[Any], fixed: Sequence[int]) -> None:
        self.function, self.name = function, name_of(function)
        if any(not 0 <= number < len(args) for number in fixed):
            raise TypeError(f"{self.name} has nondiff_argnums={fixed}, but got {len(args)} arguments.{here()}")
        self.fixed = {number: args[number] for number in fixed}
        varying = tuple(arg for number, arg in enumerate(args) if number not in self.fixed)
        self.arguments = Mixed(varying, lambda leaf: is_numeric(leaf) and not isinstance(leaf, Ref))
        self.nodes = self.arguments.nodes

    def invoke(self, function: Callable[..., Any], nodes: Sequence[Node]) -> Any:
        """Call something that takes the same arguments as the function."""
        args = list(self.arguments.rebuilt(nodes))
        for number, value in self.fixed.items():
            args.insert(number, value)
        return function(*args)

    def pair(self, rule: str, returned: Any, expected: str) -> tuple[Any, Any]:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"The {rule} of {self.name} must return {expected}.{here()}")
        return returned[0], returned[1]

    def like(self, what: str, value: Any, structure: tree.Structure, types: Sequence[Type | None]) -> list[Node]:
        """The leaves of what a rule returned, for each type that is not None. A None returned is zero."""
        try:
            leaves = spread_prefix(what, value, structure)
        except ValueError:
            found = tree.flatten(value)[1]
            raise ShapeError(
                f"{what} of {self.name} must have the structure {structure}, not {found}.{here()}"
            ) from None
        rows = zip(structure.paths(), leaves, types)
        return [self._leaf(what + path, leaf, expected) for path, leaf, expected in rows if expected]

    def _leaf(self, what: str, leaf: Any, expected: Type) -> Node:
        if leaf is None:
            return full(expected.shape, 0, expected.dtype)
        node = as_node(leaf, expected.dtype if weak_kind(leaf) else None)
        if node.shape != expected.shape or is_float(node.dtype) != is_float(expected.dtype):
            error = ShapeError if node.shape != expected.shape else DTypeError
            raise error(f"{what} of {self.name} must be {expected}, but it is {node.type}.{here()}")
        return as_node(wrap(node), expected.dtype)

    def argument_cotangents(self, returned: Any) -> list[Node]:
        """From what a backward rule returned, the cotangent of each float argument."""
        structure = self.arguments.structure
        if not isinstance(returned, tuple | list) or len(returned) != len(structure.children):
            raise TypeError(
                f"The backward rule of {self.name} must return a tuple of {len(structure.children)} cotangents, "
                f"one for each argument, with None for any that has none.{here()}"
            )
        types: list[Type | None] = [None] * len(self.arguments.others)
        for position, node in zip(self.arguments.weak, self.nodes):
            types[position] = node.type if is_float(node.dtype) else None
        return self.like("The backward rule's cotangent", tuple(returned), structure, types)
