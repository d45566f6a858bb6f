"""Handing pending nodes to streams. Everything here runs with the edges lock held.

Reference counts tell which nodes and buffers the user can still reach. A count can only be too high,
which costs a buffer and is never wrong, so long as no local variable is mistaken for the graph's own
reference: the counts are taken first, before any loop names a node.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Sequence
from operator import attrgetter, gt
from sys import getrefcount

from treadle.core import plans
from treadle.core.plans import SOLE_REFERENCE
from treadle.core.streams import default_stream
from treadle.core.watch import watched, watchers_of
from treadle.ir.graph import Graph, by_serial, reachable
from treadle.ir.leaves import placeholder
from treadle.ir.node import Bundle, Node, result
from treadle.primitives.views import identity
from treadle.rewrites.call import Updates
from treadle.runtime import stream as streams
from treadle.runtime.backend import Backend, Executable, Options
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import Job
from treadle.runtime.stream import Stream

#: Calls with effects, in program order. Each waits for the next call or evaluation, by when the
#: handles on its arguments have often gone, so that their buffers can be reused.
deferred: deque[Bundle] = deque()

#: Where to count the compilations of a graph, for those whose owners care.
compile_counters: weakref.WeakKeyDictionary[Graph, Counter[str]] = weakref.WeakKeyDictionary()

_data = attrgetter("data")


def stream_of(node: Node) -> Stream:
    return node.scope.stream or default_stream()


def submit_deferred(jobs: list[Job]) -> None:
    while deferred:
        call = deferred[0]
        try:
            if call.data is None:
                _submit_call(call, jobs)
        except Exception:
            _revoke(deferred.popleft())
            raise
        deferred.popleft()


def _revoke(call: Bundle) -> None:
    """Leave the refs as they were, when the call that was to write them cannot even start."""
    for new, old in call.attrs[1]:
        if node := call.results[new]():
            node.op, node.inputs, node.attrs = identity, (call.inputs[old],), ()
            call.results[new] = weakref.ref(identity(node))  # already dead


def submit(roots: Sequence[Node], jobs: list[Job]) -> None:
    """Give every root its buffer, and add the jobs that will fill them to `jobs`."""
    groups: dict[Stream, dict[Node, None]] = {}
    for root in roots:
        if root.data is None:
            call = root.inputs[0] if root.op is result else None
            if isinstance(call, Bundle) and all(map(_data, call.inputs)):
                _run_call(call, jobs)
            else:
                groups.setdefault(stream_of(root), {})[root] = None
    for stream, group in groups.items():
        if not _run_segment([root for root in group if root.data is None], stream, jobs):
            _submit_prerequisites(list(group), jobs)
            _run_segment([root for root in group if root.data is None], stream, jobs)


def _submit_prerequisites(roots: list[Node], jobs: list[Job]) -> None:
    """Submit the calls that the roots need, and the values that cross from one stream to another.

    They go oldest first, so each finds those before it done, and this never nests.
    """
    remaining = sorted(_boundaries(roots), key=by_serial, reverse=True)
    while remaining:
        node = remaining.pop()
        if node.data is None:
            _submit_call(node, jobs) if isinstance(node, Bundle) else submit([node], jobs)


def _boundaries(roots: list[Node]) -> set[Node]:
    pending = reachable(roots, lambda node: node.data is None)
    plans.require_values(pending)
    found: set[Node] = {node for node in pending if isinstance(node, Bundle)}
    for node in pending:
        stream = stream_of(node)
        found.update(x for x in node.inputs if x.data is None and x.inputs and stream_of(x) is not stream)
    return found


def _submit_call(call: Bundle, jobs: list[Job]) -> None:
    if not all(map(_data, call.inputs)):
        submit(call.inputs, jobs)
    _run_call(call, jobs)


def _run_segment(roots: list[Node], stream: Stream, jobs: list[Job]) -> bool:
    """Submit the roots as one fused program, unless they need a call or another stream first."""
    if not roots:
        return True
    nodes, key = plans.walk(roots, stream)
    counts = list(map(getrefcount, nodes))
    structure = plans.structure_of(nodes, key) if key else None
    if structure is None:
        return False
    held = tuple(map(gt, counts, structure.references))
    watchers = watchers_of(nodes) if watched else {}
    if watchers:  # the backward pass will want these, and they are too dear to compute again
        held = tuple([is_held or (x in watchers and not x.op.is_fusible) for x, is_held in zip(nodes, held)])
    plan = structure.plans.get(held) or structure.plans.store(
        held, plans.make_plan(nodes, len(roots), held, stream)
    )

    buffers = [nodes[position].data for position in plan.inputs]
    spare = _spare(buffers, plan.unreachable) if plan.executable.donors and not watchers else None
    job, results = streams.prepare(stream, plan.executable, buffers, spare)
    _launch(job, [nodes[position] for position in plan.outputs], results, watchers)
    jobs.append(job)
    return True


def _run_call(call: Bundle, jobs: list[Job]) -> None:
    unreachable = list(map(SOLE_REFERENCE.__eq__, map(getrefcount, call.inputs)))
    stream = call.scope.stream or default_stream()
    body, updates = call.attrs
    executable = executable_for(body, updates, stream._backend)
    outputs = [reference() for reference in call.results]
    watchers = watchers_of([call, *filter(None, outputs)]) if watched else {}

    buffers = list(map(_data, call.inputs))
    spare = _spare(buffers, unreachable) if executable.donors and not watchers else None
    job, results = streams.prepare(stream, executable, buffers, spare)
    outputs.append(call)
    _launch(job, outputs, [*results, True], watchers)
    jobs.append(job)


def executable_for(body: Graph, updates: Updates, backend: Backend) -> Executable:
    def compile_body() -> Executable:
        donatable = [position for position, node in enumerate(body.inputs) if node.op is placeholder]
        executable = backend.compile(body, Options(updates=updates, donatable=donatable))
        compile_counters.get(body, Counter())["compiles"] += 1
        return executable

    return body.derive((backend, updates), compile_body)


def _spare(buffers: list[Buffer], unreachable: list[bool]) -> list[bool]:
    """Which buffers are held by nothing but this list and a node that is about to go."""
    counts = list(map(getrefcount, buffers))
    return [goes and count == SOLE_REFERENCE + 1 for goes, count in zip(unreachable, counts)]


def _launch(
    job: Job, nodes: Sequence[Node | None], results: Sequence[object], watchers: dict[Node, frozenset[object]]
) -> None:
    """Push the job and attach its results. Half of that would lose values, so an interrupt must wait."""
    try:
        _attach(job, nodes, results, watchers)
    except KeyboardInterrupt:
        _attach(job, nodes, results, watchers)
        raise


def _attach(
    job: Job, nodes: Sequence[Node | None], results: Sequence[object], watchers: dict[Node, frozenset[object]]
) -> None:
    for node, buffer in zip(nodes, results):
        if node is not None:
            node.data = buffer
            node.depth = 0
            if node in watchers:
                watched[node] = watchers[node]
            else:
                node.inputs = ()
    streams.push(job)
