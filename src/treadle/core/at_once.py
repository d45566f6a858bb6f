"""Running a brief call as it is made, since recording and submitting it would take a good part of its time."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from treadle.core.executables import compiled_already
from treadle.core.streams import default_stream
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import Node, Type, edges_lock
from treadle.ir.scope import Source, current
from treadle.runtime.state import runtime
from treadle.runtime.stream import run_instantly

#: Results of this size are worth waiting for, in case the caller drops an argument whose memory they could have.
_DONATED_BYTES = 1 << 20

_data = operator.attrgetter("data")


def call_at_once(body: Graph, inputs: Iterable[Node], types: Sequence[Type], origin: Source) -> list[Node] | None:
    """The results of a call that writes no ref, if it is compiled and its inputs are ready.

    If a check fails there are none either. The call is then recorded, and fails again as a job, which reports it.
    """
    scope = current.get()
    if scope.trace or scope.stream or runtime.watched or runtime.busy or runtime.deferred or runtime.gpu:
        return None
    backend = default_stream()._backend
    executable = body.derived.get((backend, ())) or compiled_already(body, (), backend)
    if executable is None or not executable.is_instant:
        return None
    if executable.donors and sum(executable.output_bytes) >= _DONATED_BYTES:
        return None
    with edges_lock:
        buffers = [*map(_data, inputs)]
        for position, prologue in executable.prologues:
            buffers.append(buffers[position] and buffers[position].result_of(prologue))
        results = None if None in buffers else run_instantly(executable, buffers)
    if results is None:
        return None
    nodes = []
    for (shape, dtype), buffer in zip(types, results):
        node = Node(given, (), (), shape, dtype, scope, origin, 0)
        node.data = buffer
        nodes.append(node)
    return nodes
