"""One call of a function with a custom derivative, and the checks on what its rules return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, weak_kind
from treadle.core.ref import Ref
from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.trace import Cell, stage
from treadle.primitives.views import full
from treadle.transforms.autodiff import PullbackFunction
from treadle.transforms.leaves import Mixed, flatten_results, is_numeric, name_of, spread_prefix


@dataclass
class _TracedPullback:
    """A pullback as a tree, whose leaves are the values that it needs."""

    function: Callable[[Sequence[Array], Any], Any]
    captures: list[Array]

    def __call__(self, cotangent: Any) -> Any:
        return self.function(self.captures, cotangent)


def traceable(leaf: Any) -> Any:
    """A residual that can leave the trace of its forward rule."""
    if not isinstance(leaf, PullbackFunction):
        return leaf
    structures = []

    def body(inputs: list[Node]) -> list[Node]:
        nodes, structure = flatten_results("vjp", leaf(tree.unflatten(leaf._structure, map(wrap, inputs))))
        structures.append(structure)
        return nodes

    def run(captures: Sequence[Array], cotangent: Any) -> Any:
        values: dict[Cell | Node, Node] = dict(zip(closure.captures, map(as_node, captures)))
        values.update({cell: cell.read() for cell in closure.cells})
        arguments = [as_node(x, dtype) for x, (_, dtype) in zip(tree.leaves(cotangent), leaf._types, strict=True)]
        results = closure.inline(arguments, values)
        for position in closure.written:
            closure.cells[position].write(values[closure.cells[position]])
        return tree.unflatten(structures[0], map(wrap, results))

    closure = stage("vjp", (), leaf._types, body)
    return _TracedPullback(run, list(map(wrap, closure.captures)))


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
        if node.shape != expected.shape or is_inexact(node.dtype) != is_inexact(expected.dtype):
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
            types[position] = node.type if is_inexact(node.dtype) else None
        return self.like("The backward rule's cotangent", tuple(returned), structure, types)
