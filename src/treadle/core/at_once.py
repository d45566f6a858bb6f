"""Running a brief call as it is made, since recording and submitting it would take a good part of its time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from treadle.core.array import Array, new_object
from treadle.core.executables import compiled_already
from treadle.core.streams import default_stream
from treadle.ir.dtypes import DEFAULT
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import Node, Type, edges_lock
from treadle.ir.scope import Source, current, user_source
from treadle.runtime.backend import Executable
from treadle.runtime.buffer import Buffer
from treadle.runtime.memory import allocator
from treadle.runtime.state import runtime
from treadle.runtime.stream import run_instantly

#: Takes the positional arguments of a call, and gives its results, or None if the call must go the usual way.
Shortcut: TypeAlias = Callable[[tuple[Any, ...]], "list[Array] | None"]

#: Results of this size are worth waiting for, in case the caller drops an argument whose memory they could have.
_DONATION_BYTES = 1 << 20

_data = operator.attrgetter("data")


def _brief(body: Graph) -> Executable | None:
    """The executable of a call that writes no ref, if it is compiled and could run here and now."""
    scope = current.get()
    if scope.trace or scope.stream or runtime.watched or runtime.busy or runtime.deferred or runtime.gpu:
        return None
    backend = default_stream()._backend
    executable = body.derived.get((backend, ())) or compiled_already(body, (), backend)
    return executable if executable and executable.is_instant and not executable.wants_donors(_DONATION_BYTES) else None


def call_at_once(body: Graph, inputs: Iterable[Node], types: Sequence[Type], origin: Source) -> list[Node] | None:
    """The results of a brief call, if its inputs are ready.

    If a check fails there are none either. The call is then recorded, and fails again as a job, which reports it.
    """
    if (executable := _brief(body)) is None:
        return None
    with edges_lock:
        buffers = [*map(_data, inputs)]
        for position, prologue in executable.prologues:
            buffers.append(buffers[position] and buffers[position].result_of(prologue))
        results = None if None in buffers else run_instantly(executable, buffers)
    if results is None:
        return None
    nodes, scope = [], current.get()
    for (shape, dtype), buffer in zip(types, results):
        node = Node(given, (), (), shape, dtype, scope, origin, 0)
        node.data = buffer
        nodes.append(node)
    return nodes


def shortcut_for(body: Graph, arguments: Sequence[Array], types: Sequence[Type]) -> Shortcut | None:
    """`call_at_once` for arguments of just these types, in just this scope, with all else decided beforehand.

    The body must be a function of its arguments alone, and each result must have a buffer of its own.
    """
    executable, count = _brief(body), len(arguments)
    if not executable or executable.results != [*range(count, count + len(types))]:
        return None
    scope, default, stream = current.get(), DEFAULT.outside_blocks, default_stream()
    streams = runtime.default_streams
    wanted = [(position, x._node.shape, x._node.dtype, x._weak) for position, x in enumerate(arguments)]
    made = [(nbytes, *type_) for nbytes, type_ in zip(executable.output_bytes, types)]
    allocate, run, workspace_bytes = allocator.allocate, executable.run_instantly, executable.workspace_bytes

    def call(args: tuple[Any, ...]) -> list[Array] | None:
        if len(args) != count or current.get() is not scope or DEFAULT.outside_blocks is not default:
            return None
        if runtime.watched or runtime.busy or runtime.deferred or runtime.gpu or streams["cpu"] is not stream:
            return None
        addresses, held, results, origin = [], [], [], user_source(3)
        with edges_lock:
            for position, shape, dtype, is_weak in wanted:
                x = args[position]
                if type(x) is not Array or x._weak is not is_weak:
                    return None
                node = x._node
                buffer = node.data
                if buffer is None or buffer.job or node.shape != shape or node.dtype is not dtype or node.scope.trace:
                    return None
                held.append(buffer)
                addresses.append(buffer.block.address)
            for nbytes, shape, dtype in made:
                block, x = allocate(nbytes), new_object(Array)
                node = x._node = Node(given, (), (), shape, dtype, scope, origin, 0)
                node.data, x._weak, x._owner = Buffer(block), False, None
                addresses.append(block.address)
                results.append(x)
            if workspace_bytes:
                block = allocate(workspace_bytes)
                addresses.append(block.address)
            return results if run(addresses) else None

    return call
