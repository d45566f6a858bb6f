"""Handing pending nodes to streams, with the edges lock held.

Reference counts tell which nodes and buffers the user can still reach. A count can only be too high,
which costs a buffer and is never wrong, so long as no local variable is mistaken for the graph's own
reference: the counts are taken first, before any loop names a node.

A signal handler or a finaliser may start a submission of its own in the middle of another (`ir/interrupts.py`).
So a job is prepared without changing anything, and is dropped if some of its work has been submitted meanwhile.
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
from treadle.ir.graph.graph import Graph, bodies, build_graph, by_serial, reachable
from treadle.ir.graph.instances import Instance
from treadle.ir.graph.leaves import given, placeholder
from treadle.ir.graph.node import Bundle, Node, Type, edges_lock, holds_edges_lock, reapply, result
from treadle.ir.interrupts import Write, atomically
from treadle.ir.scope import Scope, Source, current, entered
from treadle.primitives.views import identity
from treadle.rewrites import call as calls
from treadle.rewrites.nested import Nested, Pairs
from treadle.runtime import stream as streams
from treadle.runtime.backend import Backend, Executable, Options
from treadle.runtime.buffer import Buffer
from treadle.runtime.job import Failure, Job
from treadle.runtime.profiler import Profiler
from treadle.runtime.stream import Stream
from treadle.runtime.variants import Sizes, Variants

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

#: Nodes that were evaluated in the middle of a walk over the graph, and so still have their edges.
_uncut: list[weakref.ref[Node]] = []

_DEAD: weakref.ref[Node] = weakref.ref(placeholder((), float32))
_data, _has_run = operator.attrgetter("data"), operator.attrgetter("has_run")


class Submission:
    """The jobs for one request. It `is_nested` if its thread held the edges lock already."""

    __slots__ = ("is_nested", "jobs")

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.is_nested = holds_edges_lock()

    def submit(self, roots: Sequence[Node]) -> None:
        """Queue the deferred calls, and then give every root its buffer."""
        with edges_lock:
            while deferred:
                self._deferred_call(deferred[0])
            self._nodes(roots)
            if _uncut and not self.is_nested:
                _cut_edges()

    def start(self, roots: Sequence[Node]) -> list[Job]:
        """Submit, and have the streams' workers begin."""
        try:
            self.submit(roots)
        finally:
            for job in self.jobs:
                streams.start(job)
        return self.jobs

    def _deferred_call(self, call: Bundle) -> None:
        try:
            if not call.has_run:
                self._call(call)
        except (MemoryError, TraceError, AssertionError, RuntimeError) as error:
            # It will never start, and must not hold up all that follows. Anything else is a signal's doing.
            if not call.has_run:
                _revoke(call, call.results)
            Failure(error, threading.current_thread())
        if deferred and deferred[0] is call:
            del deferred[0]

    def _nodes(self, roots: Sequence[Node]) -> None:
        groups: dict[Stream, dict[Node, None]] = {}
        for root in roots:
            if root.data is None:
                call = root.inputs[0] if root.op is result else None
                if isinstance(call, Bundle) and call.op.is_opaque and all(map(_data, call.inputs)):
                    self._ready_call(call)
                else:
                    groups.setdefault(stream_of(root), {})[root] = None
        for stream, group in groups.items():
            while pending := [root for root in group if root.data is None]:
                if not self._segment(pending, stream):
                    self._prerequisites(pending)

    def _prerequisites(self, roots: list[Node]) -> None:
        """Submit the calls that the roots need, and the values that cross from one stream to another.

        They go oldest first, so each finds those before it done, and this never nests.
        """
        remaining = sorted(_boundaries(roots), key=by_serial, reverse=True)
        while remaining:
            node = remaining.pop()
            if not isinstance(node, Bundle):
                self._nodes([node])
            elif not node.has_run:
                self._call(node)

    def _segment(self, roots: list[Node], stream: Stream) -> bool:
        """Submit the roots as one fused program, or some of their work. False if they have prerequisites."""
        nodes, is_pending, key = plans.walk(roots, stream)
        counts = list(map(getrefcount, nodes))
        structure = plans.structure_of(nodes, is_pending, key) if key else None
        if structure is None:
            return False
        held = tuple(map(operator.gt, counts, structure.references))
        if gpu_in_use and (guests := _held_elsewhere(compress(nodes, held), stream)):
            self._nodes(guests)
            return True
        watchers = watchers_of(nodes) if watched else None
        if watchers:  # the backward pass will want these, and they are too dear to compute again
            held = tuple([is_held or (x in watchers and not x.op.is_fusible) for x, is_held in zip(nodes, held)])
        plan = structure.plans.get(held)
        if plan is None:
            plan = structure.plans.store(held, plans.make_plan(nodes, is_pending, len(roots), held, stream))

        buffers = [nodes[position].data for position in plan.inputs]
        spare = _spare(buffers, plan.unreachable) if plan.executable.donors and not watchers else None
        outputs: list[Node | None] = [nodes[position] for position in plan.outputs]
        if gpu_in_use:
            spare = _bring(buffers, spare, stream, _TINY_BYTES)
        writes = self._writes(stream, plan.executable, buffers, spare, outputs, watchers)
        atomically(writes, unless=map(_data, compress(nodes, is_pending)))
        return True

    def _call(self, call: Bundle) -> None:
        if not all(map(_data, call.inputs)):
            self._nodes(call.inputs)
        self._ready_call(call)

    def _ready_call(self, call: Bundle) -> None:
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
        writes = self._writes(stream, executable, buffers, spare, outputs, watchers)
        atomically([(setattr, call, "has_run", True), *writes], unless=map(_has_run, (call,)))

    def _writes(
        self,
        stream: Stream,
        executable: Executable,
        buffers: list[Buffer],
        spare: list[bool] | None,
        outputs: list[Node | None],
        watchers: Mapping[Node, Watchers] | None,
    ) -> list[Write]:
        """Those that queue the executable's job, if it needs one, and give the outputs their buffers."""
        results: list[Buffer] | None = None
        writes: list[Write] = []
        if executable.is_instant and spare is None and not streams.busy:
            results = streams.run_instantly(executable, buffers)
        if results is None:
            job, results, writes = streams.prepare(stream, executable, buffers, spare)
            if streams.may_be_interrupted(job):
                job.undo = _undoing(outputs)
            writes.append((self.jobs.append, job))
        cuts: list[Write] = []  # which come last, since they free nodes
        for node, buffer in zip(outputs, results):
            if node is not None:
                writes += (setattr, node, "data", buffer), (setattr, node, "depth", 0)
                if watchers and node in watchers:
                    writes.append((operator.setitem, watched, node, watchers[node]))
                elif self.is_nested:
                    writes.append((_uncut.append, weakref.ref(node)))
                else:
                    cuts.append((setattr, node, "inputs", ()))
        return writes + cuts


def _cut_edges() -> None:
    references = _uncut.copy()
    del _uncut[: len(references)]
    for reference in references:
        if (node := reference()) and node.data is not None:
            node.inputs = ()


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
        if isinstance(call, Bundle):
            call.has_run = False
        for reference, inputs in edges:
            if node := reference():
                node.inputs, node.data = tuple(inputs), None

    return undo


def _boundaries(roots: list[Node]) -> set[Node]:
    pending = reachable(roots, lambda node: node.data is None)
    plans.require_values(pending)
    found: set[Node] = {node for node in pending if node.op.is_opaque}
    for node in pending:
        stream = stream_of(node)
        crossing = (x for x in node.inputs if x.data is None and x.inputs and stream_of(x) is not stream)
        found.update(x for x in crossing if not is_free(x))
    return found


def _held_elsewhere(held: Iterable[Node], stream: Stream) -> list[Node]:
    """Free values that would be stored on this device, though the user has them on the other."""
    guests = []
    for node in held:
        while node.data is None and node.op.is_view:
            node = node.inputs[0]
        if node.data is None and node.inputs and is_free(node) and stream_of(node).device != stream.device:
            guests.append(node)
    return guests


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
    if isinstance(bundle.op, Nested) and (body := bundle.op.inlined(bundle.attrs)):
        return body  # keeping a custom function's rules with its body would keep their arrays, in a cycle
    types = tuple(x.type for x in bundle.inputs)

    def build() -> Graph:
        with entered(Scope(source=bundle.origin)):
            return build_graph(types, partial(reapply, bundle))

    return bodies(bundle.attrs)[0].derive((bundle.op, types, bundle.attrs), build)


def executable_for(body: Graph, updates: Pairs, stream: Stream) -> Executable:
    backend = stream._backend
    if found := body.derived.get((backend, updates)):
        return found
    graph = body.template if isinstance(body, Instance) else body
    if not isinstance(body, Instance) or (graph in owners and owners[graph].sublinear):
        # What to compute again depends on the very sizes.
        executable = _compiled(graph, backend, body, _options(graph, updates))
    elif (variants := graph.derived.get((backend, updates, Variants))) is not None:
        executable = variants.at(cast(Sizes, body.sizes))
    else:
        variants = Variants(graph, _options(graph, updates), partial(_compiled, graph, backend))
        executable = graph.derived.store((backend, updates, Variants), variants).at(cast(Sizes, body.sizes))
    return body.derived.store((backend, updates), executable)


def _options(graph: Graph, updates: Pairs) -> Options:
    owner = owners.get(graph) or Owner()
    donatable = tuple([position for position, node in enumerate(graph.inputs) if node.op is placeholder])
    return Options(True, updates, donatable, profiler=owner.profiler, sublinear=owner.sublinear)


def _compiled(traced: Graph, backend: Backend, graph: Graph, options: Options) -> Executable:
    """`graph` is the one that was `traced`, or that at certain sizes. Its owner counts each trace once."""
    executable = backend.compile(graph, options)
    if (backend, "is compiled") not in traced.derived and traced in owners:
        owners[traced].compiles += traced.derived.store((backend, "is compiled"), 1)
    return executable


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
