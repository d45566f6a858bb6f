"""One call of a function with a custom derivative, and the checks on what its rules return."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, weak_kind
from treadle.core.ref import Ref
from treadle.core.warning import warn
from treadle.ir.dtypes import default_float, is_inexact
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.trace import Cell, stage
from treadle.primitives.views import full
from treadle.transforms.autodiff import PullbackFunction
from treadle.transforms.flattening import Mixed, flatten_results, is_numeric, name_of, spread_prefix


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
    """One call. Its rules cover `nodes`: the array arguments, and then the values of the float ref arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        rules: tuple[Callable[..., Any], ...],
        args: Sequence[Any],
        fixed: Sequence[int],
    ) -> None:
        self.function, self.rules, self.name = function, rules, name_of(function)
        if any(not -len(args) <= number < len(args) for number in fixed):
            raise TypeError(f"{self.name} has nondiff_argnums={fixed}, but got {len(args)} arguments.{here()}")
        self.fixed = {number: args[number] for number in sorted(number % len(args) for number in fixed)}
        varying = tuple(arg for number, arg in enumerate(args) if number not in self.fixed)
        self.arguments = Mixed(varying, lambda leaf: is_numeric(leaf) and not isinstance(leaf, Ref))
        #: The float refs among the arguments, by position in `arguments.others`.
        self.refs = {n: x for n, x in enumerate(self.arguments.others) if isinstance(x, Ref) and is_inexact(x.dtype)}
        self.nodes = [*self.arguments.nodes, *map(as_node, self.refs.values())]
        self.default_dtype = default_float()

    @property
    def signature(self) -> Hashable:
        types = (x.type for x in self.nodes)
        return self.name, self.default_dtype, self.arguments.structure, *self.arguments.weak.items(), *types

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that a trace of the call depends on, besides its signature."""
        return self.function, self.rules, *self.fixed.items(), *self.arguments.others

    def primals(self, nodes: Sequence[Node]) -> Any:
        """The arguments that are not fixed, with these in place of `self.nodes`. A ref stays itself."""
        return self.arguments.rebuilt(nodes[: len(self.arguments.nodes)])

    def tangents(self, nodes: Sequence[Node]) -> Any:
        """As `primals`, but with an array for each float ref, and None for whatever has no node."""
        count = len(self.arguments.nodes)
        of_refs = dict(zip(self.refs, map(wrap, nodes[count:])))
        return self.arguments.rebuilt(nodes[:count], list(map(of_refs.get, range(len(self.arguments.others)))))

    def invoke(self, function: Callable[..., Any], nodes: Sequence[Node]) -> Any:
        """Call something that takes the same arguments as the function."""
        args = list(self.primals(nodes))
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
        what = "The backward rule's cotangent"
        cotangents = self.like(what, tuple(returned), structure, types)
        for position, ref in self.refs.items():
            leaf, expected = spread_prefix(what, tuple(returned), structure)[position], ref._cell.type
            try:
                cotangents.append(self._leaf(what + structure.paths()[position], leaf, expected))
            except (TypeError, ValueError):
                warn(f"The backward rule of {self.name} must give None or {expected} for its ref. It is taken as None.")
                cotangents.append(full(expected.shape, 0, expected.dtype))
        return cotangents
