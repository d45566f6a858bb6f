"""Handing a ref's value between the ref itself and the cotangent of its shadow, as a backward pass goes.

Traced backward rules find the value in the cotangent, and rules that run in Python find it in the ref.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle.core.cells import fetched, from_shadow
from treadle.core.writes import write_ref
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node
from treadle.ir.scope import current
from treadle.ir.trace import Cell
from treadle.rewrites import custom


def _on_the_way_back(value: Node, action: Callable[[Node], Node]) -> Node:
    def backward(_: Sequence[Node], cotangents: Sequence[Node | None]) -> list[Node | None]:
        return [cotangents[0] and action(cotangents[0])]

    return custom.immediate_vjp.apply([value], build_graph([value.type], list), backward, 1)[0]


def storing(shadow: Cell, value: Node) -> Node:
    """The shadow's value, wrapped so that the backward pass writes the ref when it gets here."""

    def store(cotangent: Node) -> Node:
        assert shadow.original is not None
        write_ref(shadow.original, from_shadow(cotangent, shadow.original.type.dtype))
        return cotangent

    return _on_the_way_back(value, store)


@contextmanager
def refs_up_to_date() -> Iterator[None]:
    """A context whose recorded backward rules find each ref's value in the ref, and not in its shadow."""
    trace = current.get().trace
    shadows = {cell: None for outer in (trace.ancestry() if trace else ()) for cell in outer.overlay if cell.original}
    for shadow in shadows:
        shadow.write(_on_the_way_back(shadow.read(), lambda _, shadow=shadow: fetched(shadow)))  # type: ignore[misc]
    yield
    for shadow in shadows:
        shadow.write(storing(shadow, shadow.read()))
