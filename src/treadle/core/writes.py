"""Writing a ref outside any trace, in such a way that a value which fails leaves the old one in place."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, repeat
from operator import attrgetter, is_not
from typing import Any

from treadle.core import backlog, evaluation
from treadle.ir.graph.graph import Graph, build_graph, has_effect, reachable
from treadle.ir.graph.node import Node, Primitive, Type, edges_lock, holds_edges_lock, result
from treadle.ir.interrupts import atomically
from treadle.ir.scope import Scope, Source, current, entered, is_being_staged
from treadle.ir.shapes.sizes import Shape, hint, product
from treadle.ir.trace import Cell
from treadle.rewrites.call import call
from treadle.rewrites.nested import Pairs
from treadle.rewrites.sparsity import Compact, compacted
from treadle.runtime.state import runtime

_LARGE_BYTES = 64 << 10
_value = attrgetter("value")


def note_read(cell: Cell, part: Node) -> None:
    whole = hint(product(cell.type.shape))
    is_small = 2 * hint(product(part.shape)) <= whole and whole * part.dtype.itemsize > _LARGE_BYTES
    if is_small and not is_being_staged():
        reads = runtime.partial_reads.setdefault(cell, [])
        if len(reads) % 256 == 255:
            reads[:] = [reference for reference in reads if (node := reference()) and node.data is None]
        reads.append(weakref.ref(part))


def start_reads(cell: Cell) -> None:
    """Start the pending reads of a ref before a write, which would otherwise have to copy the whole ref."""
    if runtime.partial_reads and (
        parts := [node for reference in runtime.partial_reads.pop(cell, ()) if (node := reference())]
    ):
        evaluation.start(parts)


def write_ref(cell: Cell, value: Node) -> None:
    """Write a pending value to a ref. A value that may fail or print becomes a call, which can roll back."""
    if current.get().trace is not None:
        cell.write(value)
        return
    start_reads(cell)
    with edges_lock:
        if value.data is None and value.op is result and _old_value(value):
            commit([cell], [value], value.inputs[0])  # a call that was recorded inside a transform
            return
        may_fail = _may_fail(value)
    if not may_fail:
        cell.write(value)
        backlog.relieve(value, cell)
        return
    if not holds_edges_lock():  # a wait could lend it, between the caller's read of the cell and this write
        evaluation.start_deferred()
    with edges_lock:
        old = cell.read()
        chain = _update_chain(old, value)
        operands = [x for node in chain for x in node.inputs[1:]] if chain else [value]
        parts = [compacted(x) or (x,) for x in operands]
        inputs = [old, *(x for part in parts for x in part)]
        expansions = tuple(x.shape if len(part) > 1 else None for x, part in zip(operands, parts))
        steps = tuple((node.op, node.attrs, len(node.inputs) - 1) for node in chain)
        body = _update(tuple(x.type for x in inputs), expansions, steps, value.origin)
        record_call(body, inputs, ((0, 0),), [cell])


def record_call(body: Graph, inputs: Sequence[Node], updates: Pairs, cells: Sequence[Cell]) -> list[Node]:
    """Outside any trace, record a call that writes cells. It is sure to run, and rolls them back if it fails.

    This waits for nothing, so the caller may hold the edges lock since it read the cells. It starts earlier work first.
    """
    with edges_lock:
        results = call.apply(inputs, body, updates)
        commit(cells, [results[new] for new, _ in updates], results[0].inputs[0])
    return results


def commit(
    cells: Sequence[Cell], values: Sequence[Node], call: Node | None = None, expected: Sequence[Node] = ()
) -> bool:
    """Write all the cells in one step, and defer the call that computes their values, if there is one.

    Nothing is written, and the result is false, if the cells no longer hold the values that were `expected`.
    """
    if current.get().trace is not None:
        for cell, value in zip(cells, values):
            cell.write(value)
        return True
    old = expected or list(map(_value, cells))  # held, so that no write frees them
    writes = zip(repeat(setattr), cells, repeat("value"), values)
    deferral = [(runtime.deferred.append, (call, threading.current_thread()))] if call and cells else []
    if not atomically([*writes, *deferral], unless=map(is_not, expected, map(_value, cells))):
        return False
    del old
    for cell, value in zip(cells, values):
        cell.note_write(value)
    if call and runtime.is_exiting:
        evaluation.compute(())
        evaluation.raise_unreported()
    return True


def _update_chain(old: Node, value: Node) -> list[Node]:
    """The few operations that lead from the old value to the new, which a call can do in place. Or none."""
    chain: list[Node] = []
    while value is not old:
        if len(chain) == 8 or value.data is not None or not value.inputs or value.op.can_fail or value.op is result:
            return []
        chain.insert(0, value)
        value = value.inputs[0]
    return chain


@lru_cache(256)
def _update(
    types: tuple[Type, ...],
    expansions: tuple[Shape | None, ...],
    steps: tuple[tuple[Primitive, tuple[Any, ...], int], ...],
    origin: Source,
) -> Graph:
    """A graph that applies each (primitive, attributes, operand count) to input 0. With no steps it returns operand 1.

    `expansions` has the shape of each operand that is passed in compact form, and None for the others.
    """

    def body(inputs: list[Node]) -> list[Node]:
        value, rest = inputs[0], iter(inputs[1:])
        others = (Compact(*islice(rest, 3)).expanded(shape) if shape else next(rest) for shape in expansions)
        for op, attrs, count in steps:
            value = op.bind([value, *islice(others, count)], *attrs)
        return [value] if steps else list(others)

    with entered(Scope(source=origin)):
        return build_graph(types, body)


def _may_fail(value: Node) -> bool:
    """Whether computing the value may fail or print. The caller holds the edges lock."""
    for node in reachable([value], lambda node: node.data is None and node not in runtime.risks):
        if node.op is result and (old := _old_value(node)):
            runtime.risks[node] = _is_risky(old)  # a call rolls its refs back
        else:
            runtime.risks[node] = has_effect(node) or any(map(_is_risky, node.inputs))
    return _is_risky(value)


def _old_value(node: Node) -> Node | None:
    bundle = node.inputs[0]
    old = dict(bundle.attrs[1]).get(node.attrs[0]) if bundle.op is call else None
    return None if old is None else bundle.inputs[old]


def _is_risky(node: Node) -> bool:
    if node.data is None:
        return runtime.risks.get(node, True)
    job = node.data.job
    return job is not None and (bool(job.failures) or (not job.is_retired and job.may_fail))
