"""Handing pending nodes to streams, with the edges lock held.

Reference counts tell which nodes and buffers the user can still reach. A count can only be too high,
which costs a buffer and is never wrong, so long as no local variable is mistaken for the graph's own
reference: the counts are taken first, before any loop names a node.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from sys import getrefcount
from typing import cast

from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.core import plans
from treadle.core.plans import SOLE_REFERENCE
from treadle.core.residence import is_free, stream_of
from treadle.core.streams import default_stream, gpu_in_use
from treadle.core.watch import Watchers, watched, watchers_of
from treadle.ir.dtypes import float32
from treadle.ir.errors import TraceError
from treadle.ir.graph import Graph, bodies, build_graph, by_serial, reachable
from treadle.ir.instances import Instance
from treadle.ir.leaves import given, placeholder
from treadle.ir.node import Bundle, Node, Type, edges_lock, reapply, result
from treadle.ir.scope import Scope, Source, current, entered
from treadle.primitives.views import identity
from treadle.rewrites import call as calls
from treadle.rewrites.nested import Pairs
from treadle.runtime import stream as streams
from treadle.runtime.backend import Executable, Options
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import Failure, Job
from treadle.runtime.profiler import Profiler
from treadle.runtime.stream import Stream

#: Calls with effects, in program order. Each waits for the next call or evaluation, by when the
#: handles on its arguments have often gone, so that their buffers can be reused.
deferred: deque[Bundle] = deque()


@dataclass(eq=False)
class Owner:
    """What a jitted function wants to know of the code for its graphs."""

    profiler: Profiler | None = None
    sublinear: SublinearMemoryConfig | None = None
    compiles: int = 0


owners: weakref.WeakKeyDictionary[Graph, Owner] = weakref.WeakKeyDictionary()

#: Results up to this size are not worth waiting for a donation for.
_TINY_BYTES = 4096

_DEAD: weakref.ref[Node] = weakref.ref(placeholder((), float32))
_data = operator.attrgetter("data")


def submit_deferred(jobs: list[Job]) -> None:
    while deferred:
        call = deferred[0]
        try:
            if not call.has_run:
                _submit_call(call, jobs)
        except (MemoryError, TraceError, AssertionError, RuntimeError) as error:
            # It will never start, and must not hold up all that follows. Anything else is a signal's doing.
            _revoke(call, call.results)
            Failure(error, threading.current_thread())
        deferred.popleft()


def _revoke(call: Bundle, results: Sequence[weakref.ref[Node]]) -> None:
    """Give the refs that a call was to write their old values. Any other result is left to fail."""
    for new, old in call.attrs[1]:
        if node := results[new]():
            node.op, node.inputs, node.attrs, node.data = identity, (call.inputs[old],), (), None
            call.results[new] = _DEAD


def _undoing(nodes: list[Node | None]) -> Callable[[], None]:
    """A function that makes the nodes pending again, as they are now. It keeps what they need alive."""
    edges = [(weakref.ref(node), list(node.inputs)) for node in nodes if node]
    call = next((node.inputs[0] for node in nodes if node and node.op is result), None)
    if isinstance(call, Bundle) and call.op is calls.call and call.attrs[1]:
        return partial(_revoke, call, list(call.results))

    def undo() -> None:
        for reference, inputs in edges:
            if node := reference():
                node.inputs, node.data = tuple(inputs), None

    return undo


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
        if not isinstance(node, Bundle):
            submit([node], jobs)
        elif not node.has_run:
            _submit_call(node, jobs)


def _boundaries(roots: list[Node]) -> set[Node]:
    pending = reachable(roots, lambda node: node.data is None)
    plans.require_values(pending)
    found: set[Node] = {node for node in pending if isinstance(node, Bundle)}
    for node in pending:
        stream = stream_of(node)
        crossing = (x for x in node.inputs if x.data is None and x.inputs and stream_of(x) is not stream)
        found.update(x for x in crossing if not is_free(x))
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
    held = tuple(map(operator.gt, counts, structure.references))
    if gpu_in_use and (guests := _held_elsewhere(compress(nodes, held), stream)):
        submit(guests, jobs)
        del nodes, guests
        return _run_segment([root for root in roots if root.data is None], stream, jobs)
    watchers = watchers_of(nodes) if watched else None
    if watchers:  # the backward pass will want these, and they are too dear to compute again
        held = tuple([is_held or (x in watchers and not x.op.is_fusible) for x, is_held in zip(nodes, held)])
    plan = structure.plans.get(held) or structure.plans.store(held, plans.make_plan(nodes, len(roots), held, stream))

    buffers = [nodes[position].data for position in plan.inputs]
    spare = _spare(buffers, plan.unreachable) if plan.executable.donors and not watchers else None
    outputs: list[Node | None] = [nodes[position] for position in plan.outputs]
    if gpu_in_use:
        spare = _bring(buffers, spare, stream, _TINY_BYTES)
    _run(stream, plan.executable, buffers, spare, outputs, watchers, jobs)
    return True


def _held_elsewhere(held: Iterable[Node], stream: Stream) -> list[Node]:
    """Free values that would be stored on this device, though the user has them on the other."""
    guests = []
    for node in held:
        while node.data is None and node.op.is_view:
            node = node.inputs[0]
        if node.data is None and node.inputs and is_free(node) and stream_of(node).device != stream.device:
            guests.append(node)
    return guests


def _run_call(call: Bundle, jobs: list[Job]) -> None:
    counts = list(map(getrefcount, call.inputs))
    stream = stream_of(call)
    body, updates = call.attrs if call.op is calls.call else (_graph_of(call), ())
    executable = body.derived.get((stream._backend, updates)) or executable_for(body, updates, stream)
    outputs = list(map(operator.call, call.results))
    watchers = watchers_of([call, *filter(None, outputs)]) if watched else None

    buffers = list(map(_data, call.inputs))
    spare = None
    if SOLE_REFERENCE in counts and not watchers:
        spare = _spare(buffers, [count == SOLE_REFERENCE for count in counts])
    if gpu_in_use:
        spare = _bring(buffers, spare, stream, math.inf)
    _run(stream, executable, buffers, spare, outputs, watchers, jobs)


def call_at_once(body: Graph, inputs: Sequence[Node], types: Sequence[Type], origin: Source) -> list[Node] | None:
    """The results of a pure call, if it is compiled, ready to run and so tiny that recording it would cost more."""
    scope = current.get()
    if scope.trace or scope.stream or watched or streams.busy or gpu_in_use:
        return None
    executable = body.derived.get((default_stream()._backend, ()))
    if executable is None or not executable.is_instant or sum(executable.output_bytes) > _TINY_BYTES:
        return None
    buffers = list(map(_data, inputs))
    with edges_lock:
        results = None if None in buffers else streams.run_instantly(executable, buffers)
    if results is None:
        return None
    nodes = []
    for (shape, dtype), buffer in zip(types, results):
        node = Node(given, (), (), shape, dtype, scope, origin, 0)
        node.data = buffer
        nodes.append(node)
    return nodes


def _graph_of(bundle: Bundle) -> Graph:
    """A branch or a loop as a program of its own."""
    types = tuple(x.type for x in bundle.inputs)

    def build() -> Graph:
        with entered(Scope(source=bundle.origin)):
            return build_graph(types, partial(reapply, bundle))

    return bodies(bundle.attrs)[0].derive((bundle.op, types, bundle.attrs), build)


def executable_for(body: Graph, updates: Pairs, stream: Stream) -> Executable:
    backend = stream._backend
    if found := body.derived.get((backend, updates)):
        return found
    graph, sizes = (body.template, body.sizes) if isinstance(body, Instance) else (body, {})
    owner = owners.get(graph) or Owner()
    if owner.sublinear:  # what to compute again depends on the very sizes
        graph, sizes = body, {}
    donatable = tuple([position for position, node in enumerate(graph.inputs) if node.op is placeholder])
    options = Options(True, updates, donatable, True, cast(Mapping[str, int], sizes), owner.profiler, owner.sublinear)
    executable = backend.compile(graph, options)
    if (backend, "is compiled") not in graph.derived:  # other sizes need only other tables
        owner.compiles += graph.derived.store((backend, "is compiled"), 1)
    return body.derived.store((backend, updates), executable)


def _spare(buffers: list[Buffer], unreachable: list[bool]) -> list[bool] | None:
    """Which buffers are held by nothing but this list and a node that is about to go."""
    counts = list(map(getrefcount, buffers))
    spare = [goes and count == SOLE_REFERENCE + 1 for goes, count in zip(unreachable, counts)]
    return spare if True in spare else None


def _bring(buffers: list[Buffer], spare: list[bool] | None, stream: Stream, most_kept: float) -> list[bool] | None:
    """Put the stream's own copies in place of the buffers that are on the other device. Those are never spare."""
    for position, buffer in enumerate(buffers):
        buffers[position] = streams.brought_to(stream, buffer, buffer.block.nbytes <= most_kept)
        if spare and buffers[position] is not buffer:
            spare[position] = False
    return spare


def _run(
    stream: Stream,
    executable: Executable,
    buffers: list[Buffer],
    spare: list[bool] | None,
    outputs: list[Node | None],
    watchers: Mapping[Node, Watchers] | None,
    jobs: list[Job],
) -> None:
    job = results = None
    if executable.is_instant and spare is None and not streams.busy:
        results = streams.run_instantly(executable, buffers)
    if results is None:
        job, results = streams.prepare(stream, executable, buffers, spare)
        if streams.may_be_interrupted(job):
            job.undo = _undoing(outputs)
        jobs.append(job)
    _attach(outputs, results, watchers, job)


def _attach(
    nodes: list[Node | None], results: list[Buffer], watchers: Mapping[Node, Watchers] | None, job: Job | None
) -> None:
    """Give the nodes their buffers and push the job. Half of that would lose values, so an interrupt waits."""
    try:
        for node, buffer in zip(nodes, results):
            if node is not None:
                node.data = buffer
                node.depth = 0
                if watchers and node in watchers:
                    watched[node] = watchers[node]
                else:
                    node.inputs = ()
        if job is not None:
            streams.push(job)
    except BaseException:  # whatever a signal handler raised
        _attach(nodes, results, watchers, job)
        raise
