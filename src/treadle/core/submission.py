"""Handing pending nodes to streams. Each step holds the edges lock.

Reference counts tell which nodes and buffers the user can still reach. A count can only be too high,
which costs a buffer and is never wrong, so long as no local variable is mistaken for the graph's own
reference: the counts are taken first, before any loop names a node.

A signal handler or a finaliser may start a submission of its own in the middle of another (`ir/interrupts.py`).
So a job is prepared without changing anything, and is dropped if some of its work has been submitted meanwhile.
For the same reason any step can be abandoned and begun again, as it is to compile (`runtime/compilation.py`).
"""

from __future__ import annotations

import math
import operator
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, filterfalse

from treadle.core import plans
from treadle.core.executables import executable_for
from treadle.core.residence import is_free, stream_of
from treadle.core.watch import watchers_of
from treadle.ir.dtypes import float32
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph, bodies, build_graph, by_serial, reachable
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Bundle, Node, edges_lock, holds_edges_lock, reapply, result
from treadle.ir.interrupts import Write, atomically
from treadle.ir.scope import Scope, entered
from treadle.primitives.views import identity
from treadle.rewrites import call as calls
from treadle.rewrites.nested import Nested
from treadle.runtime import stream as streams
from treadle.runtime.backend import Executable
from treadle.runtime.buffer import Buffer
from treadle.runtime.compilation import Compilation, Uncompiled, with_edges_lock
from treadle.runtime.job import Failure, Job
from treadle.runtime.references import SOLE_REFERENCE, reference_counts
from treadle.runtime.state import DeferredCall, Watchers, callback_stream, runtime
from treadle.runtime.stream import Stream

#: What a submission itself can raise. Anything else is taken for a signal handler's doing.
SUBMISSION_ERRORS = (MemoryError, TraceError, AssertionError, RuntimeError)


#: Up to this size, an operand of lazy work keeps the copy of it that is made on another device.
_TINY_BYTES = 4096
#: Brief lazy work whose results are smaller runs at once, though that forgoes donation.
_LAZY_DONATION_BYTES = 1 << 18

_DEAD: weakref.ref[Node] = weakref.ref(placeholder((), float32))
_data, _has_run = operator.attrgetter("data"), operator.attrgetter("has_run")


class Submission:
    """The jobs for one request. `is_nested` says that its thread held the edges lock already.

    It submits the deferred calls of all threads. But one that would have to be compiled is left to its own thread,
    unless the request needs it or is `for_all_threads`. Calls that use the same ref or both have effects depend on each
    other through their operands, so this changes no order that can be seen.
    """

    __slots__ = ("for_all_threads", "is_nested", "jobs", "thread")

    def __init__(self, for_all_threads: bool = False) -> None:
        self.jobs: list[Job] = []
        self.is_nested = holds_edges_lock()
        self.for_all_threads = for_all_threads
        #: The thread that new jobs belong to, while that is not the current one.
        self.thread: threading.Thread | None = None

    def submit(self, roots: Sequence[Node]) -> None:
        """Queue the deferred calls, and then give every root its buffer."""
        if runtime.deferred:
            waiting = runtime.deferred.copy()
            if own := callback_stream.get():
                waiting = [entry for entry in waiting if entry[0].scope.stream is own]
            while waiting:
                self._deferred_call(waiting.pop(0), roots)
        if roots:
            with_edges_lock(self._nodes, roots)
        if runtime.uncut and not self.is_nested:
            _cut_edges()
        while runtime.draining and self._prolongs_a_drain():
            time.sleep(1e-3)

    def _prolongs_a_drain(self) -> bool:
        """A drain lends the edges lock while a callback is queued, so it would never end if more kept coming."""
        is_needed = self.is_nested or callback_stream.get() or threading.current_thread() in runtime.draining
        return not is_needed and any(job.executable.calls_back for job in self.jobs)

    def start(self, roots: Sequence[Node]) -> list[Job]:
        """Submit, and have the streams' workers begin."""
        try:
            self.submit(roots)
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            for job in self.jobs:
                streams.start(job)
        return self.jobs

    def abandon(self, error: BaseException) -> None:
        """Stop the long work that was queued, if a signal handler has raised: between waits, or in a compilation."""
        if not isinstance(error, SUBMISSION_ERRORS) and any(job.undo for job in self.jobs):
            streams.stop_long_work()

    def _deferred_call(self, entry: DeferredCall, roots: Sequence[Node]) -> None:
        call, thread = entry
        try:
            if self.for_all_threads:
                thread = threading.current_thread()
            if thread is threading.current_thread():
                with_edges_lock(self._call, call)
            else:
                with_edges_lock(partial(self._call_for_thread, thread, roots), call)
                if not call.has_run:
                    return
        except SUBMISSION_ERRORS as error:  # it will never start, and must not hold up all that follows
            with edges_lock:
                if not call.has_run:
                    _revoke(call, call.results)
                if entry in runtime.deferred:  # or another thread has met the same error
                    Failure(error, thread)
                    _forget(entry)
        else:
            _forget(entry)

    def _call_for_thread(self, thread: threading.Thread, roots: Sequence[Node], call: Bundle) -> None:
        """Submit another thread's call, whose errors and interrupts stay that thread's."""
        self.thread = thread
        try:
            self._call(call)
        except Uncompiled as uncompiled:
            is_in_hand = thread.is_alive() or uncompiled.compilation.has_begun
            if not is_in_hand or call in reachable(roots, lambda node: node.data is None):
                raise
        finally:
            self.thread = None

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
            while pending := [*filterfalse(_data, group)]:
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
            else:
                self._call(node)

    def _segment(self, roots: list[Node], stream: Stream) -> bool:
        """Submit the roots as one fused program, or some of their work. False if they have prerequisites."""
        nodes, is_pending, key = plans.walk(roots, stream)
        counts = reference_counts(nodes)
        structure = plans.structure_of(nodes, is_pending, key) if key else None
        if structure is None:
            return False
        held = tuple(map(operator.gt, counts, structure.references))
        if runtime.gpu and (guests := _held_elsewhere(compress(nodes, held), stream)):
            self._nodes(guests)
            return True
        watchers = watchers_of(nodes) if runtime.watched else None
        if watchers:  # the backward pass will want these, and they are too costly to recompute
            held = tuple([is_held or (x in watchers and not x.op.is_fusible) for x, is_held in zip(nodes, held)])
        plan = structure.plans.get(held)
        if plan is None:
            planner = plans.planner(nodes, is_pending, len(roots), held, stream)
            plan = Compilation(structure.plans, held, planner).demand()

        buffers = [*map(_data, map(nodes.__getitem__, plan.inputs))]
        executable = plan.executable
        donates = (
            executable.wants_donors(_LAZY_DONATION_BYTES)
            if executable.is_instant and not runtime.busy
            else executable.donors
        )
        spare = _spare(buffers, plan.unreachable) if donates and not watchers else None
        outputs: list[Node | None] = [*map(nodes.__getitem__, plan.outputs)]
        if runtime.gpu:
            spare = _bring(buffers, spare, stream, _TINY_BYTES)
        writes = self._writes(stream, executable, buffers, spare, outputs, watchers)
        atomically(writes, unless=map(_data, compress(nodes, is_pending)))
        return True

    def _call(self, call: Bundle) -> None:
        if not call.has_run:
            if not all(map(_data, call.inputs)):
                self._nodes(call.inputs)
            self._ready_call(call)

    def _ready_call(self, call: Bundle) -> None:
        counts = reference_counts(call.inputs)
        stream = stream_of(call)
        body, updates = call.attrs if call.op is calls.call else (_graph_of(call), ())
        executable = body.derived.get((stream._backend, updates))
        if executable is None:
            executable = executable_for(body, updates, stream, Compilation.demand)
        outputs = list(map(operator.call, call.results))
        watchers = watchers_of([call, *filter(None, outputs)]) if runtime.watched else None

        buffers = [*map(_data, call.inputs)]
        spare = None
        if SOLE_REFERENCE in counts and not watchers:
            spare = _spare(buffers, [count == SOLE_REFERENCE for count in counts])
        if runtime.gpu:
            spare = _bring(buffers, spare, stream, math.inf)
        for position, prologue in executable.prologues:
            weights = buffers[position]
            buffers.append(weights.result_of(prologue) or self._prologue(stream, prologue, weights))
        writes = self._writes(stream, executable, buffers, spare, outputs, watchers)
        atomically([(setattr, call, "has_run", True), *writes], unless=map(_has_run, (call,)))

    def _prologue(self, stream: Stream, prologue: Executable, weights: Buffer) -> Buffer:
        """Queue a prologue. Its result stays with the weights, unless another library could change them."""
        job, (packed,), writes = streams.prepare(stream, prologue, [weights], None)
        atomically([*writes, (self.jobs.append, job)])
        weights.packed = prologue, packed
        if weights.block in runtime.shared_blocks:
            weights.packed = None
        return packed

    def _writes(
        self,
        stream: Stream,
        executable: Executable,
        buffers: list[Buffer],
        spare: list[bool] | None,
        outputs: list[Node | None],
        watchers: Mapping[Node, Watchers] | None,
    ) -> list[Write]:
        """The `Write`s that queue the executable's job, if it needs one, and give the outputs their buffers."""
        results: list[Buffer] | None = None
        writes: list[Write] = []
        if executable.is_instant and spare is None and not runtime.busy:
            results = streams.run_instantly(executable, buffers)
        if results is None:
            job, results, writes = streams.prepare(stream, executable, buffers, spare)
            if self.thread:
                job.thread = self.thread
            if streams.may_be_interrupted(job):
                job.undo = _undoing(outputs)
            writes.append((self.jobs.append, job))
        cuts: list[Write] = []  # which come last, since they free nodes
        for node, buffer in zip(outputs, results):
            if node is not None:
                writes += (setattr, node, "data", buffer), (setattr, node, "depth", 0)
                if watchers and node in watchers:
                    writes.append((operator.setitem, runtime.watched, node, watchers[node]))
                elif self.is_nested or runtime.loans:
                    writes.append((runtime.uncut.append, weakref.ref(node)))
                else:
                    cuts.append((setattr, node, "inputs", ()))
        return writes + cuts


def _forget(entry: DeferredCall) -> None:
    try:  # noqa: SIM105  # `suppress` would slow every call that writes a ref
        runtime.deferred.remove(entry)
    except ValueError:  # another submission has taken it
        pass


def _cut_edges() -> None:
    with edges_lock:
        references = [] if runtime.loans else runtime.uncut.copy()
        del runtime.uncut[: len(references)]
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


def _graph_of(bundle: Bundle) -> Graph:
    """A branch or a loop as a program of its own."""
    if isinstance(bundle.op, Nested) and (body := bundle.op.inlined(bundle.attrs)):
        return body  # keeping a custom function's rules with its body would keep their arrays, in a cycle
    types = tuple(x.type for x in bundle.inputs)

    def build() -> Graph:
        with entered(Scope(source=bundle.origin)):
            return build_graph(types, partial(reapply, bundle))

    return bodies(bundle.attrs)[0].derive((bundle.op, types, bundle.attrs), build)


def _spare(buffers: list[Buffer], unreachable: list[bool]) -> list[bool] | None:
    """Which buffers can be donated: those that only this list, and a node that is about to be freed, hold."""
    counts = reference_counts(buffers)
    spare = [goes and count == SOLE_REFERENCE + 1 for goes, count in zip(unreachable, counts)]
    return spare if True in spare else None


def _bring(buffers: list[Buffer], spare: list[bool] | None, stream: Stream, most_kept: float) -> list[bool] | None:
    """Put the stream's own copies in place of the buffers that are on the other device. Those are never spare."""
    for position, buffer in enumerate(buffers):
        buffers[position] = streams.brought_to(stream, buffer, buffer.block.nbytes <= most_kept)
        if spare and buffers[position] is not buffer:
            spare[position] = False
    return spare
