"""Predicated updates: a choice between an array and an update of it costs the update, not the array.

    select(c, scatter(x, v, i), x)      becomes      scatter(x, select(c, v, gather(x, i)), i)

In a chain of scatters, all but the last are made regardless, and then rolled back where the condition is false.
So whatever reads the array between two of them sees what it did before, and every check fails as it did before.
Old elements are only moved, so they keep their bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.graph.graph import Graph, rewrite
from treadle.ir.graph.node import Node, reapply
from treadle.ir.shapes.sizes import at_most, product, same
from treadle.primitives.elementwise import select
from treadle.primitives.indexing import Scatter, gather, scatter
from treadle.primitives.logic import not_
from treadle.primitives.views import reshape

#: The most scatters to look back through in each arm.
_MAX_CHAIN = 32
#: Updates of one part in this many of an array, or more, are left to the select, which is vectorised.
_DENSE = 4


def with_predicated_updates(graph: Graph) -> Graph:
    """The graph with its updates predicated, ahead of differentiation: a select's derivative would touch the whole
    array."""

    def rule(node: Node, inputs: list[Node]) -> Any:
        return (predicated(*inputs) if node.op is select else None) or reapply(node, inputs)

    has_any = any(node.op is select and _diverging_chains(*node.inputs) for node in graph.body)
    return rewrite(graph, rule) if has_any else graph


def predicated(condition: Node, x: Node, y: Node) -> Node | None:
    """`select(condition, x, y)` as scatters, if the two differ only by a few small ones."""
    chains = _diverging_chains(condition, x, y)
    if chains is None:
        return None
    if_true, if_false = chains
    array = (if_true or if_false)[0].inputs[0]
    arms = [(condition, if_true), (not_(condition), if_false)]
    # Only the first arm starts from the original array, and so can share its links with their other readers.
    for active, chain in sorted(arms, key=lambda arm: -len(arm[1])):
        array = _updated_where(active, array, chain) if chain else array
    return array


def _diverging_chains(condition: Node, x: Node, y: Node) -> tuple[list[Node], list[Node]] | None:
    """The scatters that make `x` and `y` from their latest common ancestor, first to last."""
    first, second = _ancestors(x), _ancestors(y)
    shared = next((node for node in first if node in second), None)
    if shared is None or x is y or not _broadcasts_to(condition, x):
        return None
    chains = first[: first.index(shared)][::-1], second[: second.index(shared)][::-1]
    written = sum(product(link.inputs[1].shape) for chain in chains for link in chain)
    return None if at_most(product(x.shape), _DENSE * written) else chains


def _ancestors(x: Node) -> list[Node]:
    found = [x]
    while isinstance(found[-1].op, Scatter) and len(found) <= _MAX_CHAIN:
        found.append(found[-1].inputs[0])
    return found


def _broadcasts_to(condition: Node, x: Node) -> bool:
    sizes = zip(condition.shape[::-1], x.shape[::-1])
    return len(condition.shape) <= len(x.shape) and all(same(own, 1) or same(own, size) for own, size in sizes)


def _updated_where(condition: Node, x: Node, chain: Sequence[Node]) -> Node:
    """`x`, with the chain's updates at the elements where the condition holds."""
    undo_log = []
    for link in chain:
        assert isinstance(link.op, Scatter)
        (before, updates, *indices), (unique, padded) = link.inputs, link.attrs
        old, combine = gather(x, indices, padded), link.op.combine
        if link is chain[-1] and (unique or not combine):
            new = combine(old, updates) if combine else updates
            x = scatter(x, select(condition_at(condition, link), new, old), indices, unique, padded)
        else:
            undo_log.append((link, old))
            x = link if x is before else link.op.bind([x, updates, *indices], unique, padded)
    for link, old in reversed(undo_log):
        (_, _, *indices), (unique, padded) = link.inputs, link.attrs
        new = gather(x, indices, padded)
        x = scatter(x, select(condition_at(condition, link), new, old), indices, unique, padded)
    return x


def condition_at(condition: Node, link: Node) -> Node:
    """A condition on a scatter's array, read where each update lands. It broadcasts against the updates."""
    indices = link.inputs[2:]
    shape = (1,) * (len(link.shape) - len(condition.shape)) + condition.shape
    indexed, rest = shape[: len(indices)], shape[len(indices) :]
    varying = [(size, index) for size, index in zip(indexed, indices) if not same(size, 1)]
    if not varying:
        return reshape(condition, () if same(product(rest), 1) else rest)
    sizes, positions = zip(*varying)
    return gather(reshape(condition, (*sizes, *rest)), positions)
