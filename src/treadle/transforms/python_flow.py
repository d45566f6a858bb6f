"""Control flow as Python's own, for `disable_jit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import wrap
from treadle.core.ref import Ref
from treadle.ir.graph.node import Node
from treadle.primitives.elementwise import cast
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import reshape
from treadle.transforms.agreement import Carry, Leaves
from treadle.transforms.flattening import Mixed, flatten_results, is_numeric


def called(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = Mixed((args, kwargs), lambda leaf: is_numeric(leaf) and not isinstance(leaf, Ref))
    args, kwargs = arguments.rebuilt(arguments.nodes)
    nodes, structure = flatten_results(name, function(*args, **kwargs))
    return tree.unflatten(structure, map(wrap, nodes))


def scanned(carry: Carry, step: Callable[[Any, int], tuple[Any, list[Node]]], order: range) -> tuple[Any, list[Node]]:
    """The last carry, and a stack of each node that the steps give beside it."""
    rows: list[list[Node]] = [[] for _ in order]
    for position in order:
        value, rows[position] = step(carry.arguments(carry.nodes), position)
        carry.advance(Leaves(carry.name, value))
    # A Python number in the carry has its final dtype only from the second step on.
    columns = zip(zip(*rows, strict=True), rows[order[-1]])
    stacks = [concatenate([cast.to(reshape(x, (1, *x.shape)), last.dtype) for x in xs], 0) for xs, last in columns]
    return carry.final(carry.nodes), stacks


def repeated(carry: Carry, holds: Callable[[list[Node]], list[Node]], body: Callable[[Any], Any]) -> Any:
    while wrap(holds(carry.nodes)[0]):
        carry.advance(Leaves(carry.name, body(carry.arguments(carry.nodes))))
    return carry.final(carry.nodes)
