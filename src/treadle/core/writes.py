"""Writing a ref outside any trace, in such a way that a value which fails leaves the old one in place."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any, cast

from treadle.core import evaluation
from treadle.core.submission import deferred
from treadle.ir.graph import Graph, build_graph, can_fail, reachable
from treadle.ir.node import Bundle, Node, Primitive, Type, edges_lock, result
from treadle.ir.scope import current
from treadle.ir.trace import Cell
from treadle.rewrites.call import call

#: For the nodes that have been asked about, whether they may fail.
_risks: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def write_ref(cell: Cell, value: Node) -> None:
    """Most writes just box the pending value. One that may fail becomes a call, which can roll back."""
    if current.get().trace is not None or not _may_fail(value):
        cell.write(value)
        return
    if deferred:
        evaluation.start(())
    with edges_lock:
        old = cell.read()
        if value.data is None and value.inputs[0] is old and old.type == value.type and not value.op.can_fail:
            inputs = list(value.inputs)  # an update of the old value, which the call does in place
            body = _update(tuple(x.type for x in inputs), value.op, value.attrs)
        else:
            inputs, body = [old, value], _update((cell.type, cell.type), None, ())
        (new,) = call.apply(inputs, body, ((0, 0),))
        cell.write(new)
        deferred.append(cast(Bundle, new.inputs[0]))


@lru_cache(256)
def _update(types: tuple[Type, ...], op: Primitive | None, attrs: tuple[Any, ...]) -> Graph:
    return build_graph(types, lambda inputs: [op.bind(inputs, *attrs) if op else inputs[1]])


def _may_fail(value: Node) -> bool:
    with edges_lock:
        for node in reachable([value], lambda node: node.data is None and node not in _risks):
            if node.op is result and (old := _old_value(node)):
                _risks[node] = _is_risky(old)  # a call rolls its refs back
            else:
                _risks[node] = can_fail(node) or any(map(_is_risky, node.inputs))
        return _is_risky(value)


def _old_value(node: Node) -> Node | None:
    bundle = node.inputs[0]
    old = dict(bundle.attrs[1]).get(node.attrs[0]) if bundle.op is call else None
    return None if old is None else bundle.inputs[old]


def _is_risky(node: Node) -> bool:
    if node.data is None:
        return _risks.get(node, True)
    job = node.data.job
    return job is not None and (bool(job.failures) or (not job.is_retired and job.may_fail))
