"""Evaluating pending work automatically, so that a loop which never evaluates stays bounded.

Pending work costs in two ways. A long chain of operations takes long to compile, so it is cut by its depth. And any
pending node keeps its operands alive, as `losses.append(f(batch))` keeps every batch. So once memory has grown a
little, each new pending value is noted, and once it has grown a lot, those that keep more than they take are computed.
"""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import Any

from treadle.core.submission import Submission
from treadle.ir.graph.graph import by_serial, reachable
from treadle.ir.graph.node import Bundle, Node, edges_lock, holds_edges_lock, result
from treadle.ir.scope import is_being_staged
from treadle.ir.shapes.sizes import hint, product
from treadle.ir.trace import Cell
from treadle.runtime import stream as streams
from treadle.runtime.memory import allocator
from treadle.runtime.references import SOLE_REFERENCE, reference_counts
from treadle.runtime.state import MAX_DEPTH, Backlog, runtime

#: The growth in memory from which pending values are noted, and that at which they are computed.
SUSPECT_BYTES = 8 << 20
MAX_BYTES = 256 << 20
#: After this many notes, they stop unless pending values explain the growth.
_PATIENCE = 1024


def _growth() -> int:
    return allocator.active - runtime.backlog.floor + runtime.backlog.borrowed


def note_memory() -> None:
    backlog = runtime.backlog
    if allocator.active < backlog.floor:
        backlog.floor = allocator.active
    elif allocator.active + backlog.borrowed > backlog.floor + SUSPECT_BYTES:
        backlog.depth = 0


def note_borrowed(nbytes: int) -> None:
    runtime.backlog.borrowed += nbytes
    note_memory()


def relieve(node: Node, holder: Any) -> None:
    """Track a new value and the array or cell that holds it, and evaluate older work if too much is pending.

    The node itself stays pending: its operand is often about to lose its last name, and can then be donated.
    """
    backlog = runtime.backlog
    if node.depth <= backlog.depth or is_being_staged() or holds_edges_lock():
        return
    if node.depth > MAX_DEPTH:
        _cut_chain(node)
    if not backlog.depth:
        note_memory()
        if _growth() > MAX_BYTES or len(backlog.holders) > _PATIENCE + 2 * backlog.reviewed:
            _review(backlog)
        backlog.holders.append(weakref.ref(holder))


def _review(backlog: Backlog) -> None:
    """Compute the pending values that keep memory alive, if there is too much. Stop tracking if there are none."""
    with edges_lock:
        holders = {_held_by(holder): holder for reference in backlog.holders if (holder := reference()) is not None}
        backlog.holders = [weakref.ref(holder) for node, holder in holders.items() if node.data is None]
        roots, saved = _worth_computing([node for node in holders if node.data is None])
    del holders
    backlog.reviewed = len(backlog.holders)
    explains_growth, is_full = 8 * saved > _growth(), _growth() > MAX_BYTES
    if explains_growth and is_full:
        _compute_in_turn(roots)
    if is_full or not explains_growth:
        backlog.floor, backlog.borrowed = allocator.collect().active, 0
    if not explains_growth:
        backlog.depth, backlog.holders, backlog.reviewed = MAX_DEPTH, [], 0


def _held_by(holder: Any) -> Node:
    return holder.value if isinstance(holder, Cell) else holder._node


def _cut_chain(node: Node) -> None:
    with edges_lock:
        operands = (node.inputs[0] if node.op is result and node.inputs else node).inputs
        deepest = max(operands, key=attrgetter("depth"), default=node)
    if deepest.op.is_view and node.depth <= 2 * MAX_DEPTH:
        return  # storing a view saves nothing
    with suppress(MemoryError):  # it may only ever be read through a reduction or a slice
        Submission().start([deepest])
    node.depth = 1


def _worth_computing(roots: list[Node]) -> tuple[list[Node], float]:
    """The roots that would free more bytes than they take if they were computed, and how many more in all.

    What several pending nodes keep alive is shared out among them.
    """
    pending = reachable(roots, lambda node: node.data is None)
    uses = Counter(operand for node in pending for operand in node.inputs)
    ready = [node for node in uses if node.data is not None]
    counts = reference_counts(ready)  # `uses` holds each once more
    is_held = [count > SOLE_REFERENCE + 1 + uses[node] for node, count in zip(ready, counts)]
    kept: dict[Node, float] = {node: _nbytes(node) for node, held in zip(ready, is_held) if not held}
    for node in pending:
        kept[node] = sum(kept.get(operand, 0) / uses[operand] for operand in node.inputs)
    savings = {root: saved for root in roots if (saved := kept.get(root, 0) - _stored_bytes(root)) > 0}
    return list(savings), sum(savings.values())


def _nbytes(node: Node) -> int:
    return hint(product(node.shape)) * node.dtype.itemsize


def _stored_bytes(node: Node) -> float:
    """The bytes that the node would store. A call's results are stored together, so each counts their mean."""
    call = node.inputs[0] if node.op is result else None
    if not isinstance(call, Bundle):
        return _nbytes(node)
    sizes = [_nbytes(other) for reference in call.results if (other := reference())]
    return sum(sizes) / len(sizes)


def _compute_in_turn(nodes: list[Node]) -> None:
    """Compute the nodes one at a time, so that like ones share a plan. An error is left for a reader to raise."""
    nodes.sort(key=by_serial, reverse=True)
    while nodes:
        with suppress(MemoryError):
            for job in Submission().start([nodes.pop()]):
                streams.wait(job)
    with edges_lock:
        streams.retire()
