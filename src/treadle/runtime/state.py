"""The one object that holds the state of evaluation, which all threads share.

Its containers are changed in place and never replaced, so that a write which was prepared earlier still lands.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Thread, current_thread
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.ir.memo import Memo

if TYPE_CHECKING:
    from treadle.ir.graph.node import Bundle, Node
    from treadle.ir.trace import Cell
    from treadle.runtime.backend import Backend
    from treadle.runtime.compilation import Compilation
    from treadle.runtime.job import Failure
    from treadle.runtime.memory import Block
    from treadle.runtime.stream import Device, Stream

#: A call with effects, and the thread that recorded it.
DeferredCall: TypeAlias = "tuple[Bundle, Thread]"
#: A token for each differentiation that needs a node's edges.
Watchers: TypeAlias = frozenset[object]

#: A chain of pending operations is cut at this depth.
MAX_DEPTH = 512


@dataclass(slots=True, eq=False)
class Backlog:
    """The state of `core/backlog.py`, which tracks the pending work that nobody has asked for yet."""

    #: A new value that is deeper than this must be shown to `relieve`. It is 0 while every value must be.
    depth: int = MAX_DEPTH
    #: The least active memory since the backlog's last review reset it.
    floor: int = 0
    #: The bytes of other libraries' memory that arrays have been given since then.
    borrowed: int = 0
    #: The arrays and cells that were given pending values, and how many of them the last review kept.
    holders: list[weakref.ref[Any]] = field(default_factory=list)
    reviewed: int = 0


class RuntimeState:
    __slots__ = (
        "backends",
        "backlog",
        "busy",
        "compilations",
        "default_devices",
        "default_streams",
        "deferred",
        "draining",
        "gpu",
        "is_exiting",
        "loans",
        "partial_reads",
        "residences",
        "risks",
        "shared_blocks",
        "structures",
        "uncut",
        "unreported",
        "watched",
        "watched_arguments",
    )

    def __init__(self) -> None:
        # Devices.
        self.backends: dict[Device, Backend] = {}
        #: None until the GPU is first used. Until then, nothing need ask where an array is.
        self.gpu: Backend | None = None
        self.default_streams: dict[str, Stream] = {}
        #: Each device given to `set_default_device`, paired with the node serial from which it applies.
        self.default_devices: list[tuple[int, Device]] = []

        # Work that has been recorded.
        #: Calls with effects, in program order. Each waits for the next call or evaluation, by when the
        #: handles on its arguments have often gone, so that their buffers can be reused.
        self.deferred: list[DeferredCall] = []
        self.backlog = Backlog()
        #: For pending nodes, the device, or None for those that can be computed on any.
        self.residences: weakref.WeakKeyDictionary[Node, Device | None] = weakref.WeakKeyDictionary()
        #: For pending nodes that have been asked about, whether they may fail or print.
        self.risks: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()
        #: For each large ref, the parts of it that have been read and may not have been computed.
        self.partial_reads: weakref.WeakKeyDictionary[Cell, list[weakref.ref[Node]]] = weakref.WeakKeyDictionary()

        # Evaluated nodes that keep their edges.
        #: The arguments of each differentiation in progress, and the evaluated nodes that depend on them.
        self.watched: dict[Node, Watchers] = {}
        self.watched_arguments: set[Node] = set()
        #: Nodes that were evaluated in the middle of a walk over the graph.
        self.uncut: list[weakref.ref[Node]] = []
        #: A token for each thread that has lent the edges lock in the middle of such a walk, in order to wait.
        self.loans: set[object] = set()

        # Code.
        #: The plans for each structure of lazy work (`core/plans.py`).
        self.structures: Memo[tuple[Any, ...], Any] = Memo(512)
        #: What is being compiled now.
        self.compilations: dict[Hashable, Compilation[Any]] = {}

        # Work that has been submitted.
        #: The streams that hold jobs.
        self.busy: dict[Stream, None] = {}
        #: The threads that are waiting for there to be no job at all.
        self.draining: list[Thread] = []
        #: The failures that nobody has been told of, oldest first, and the thread to report each to.
        self.unreported: dict[Failure, Thread] = {}
        #: The memory that another library can reach, and may write to.
        self.shared_blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        #: Whether the process has begun to end. No thread may start then, and no work may be left for later.
        self.is_exiting = False

    def forget_parent(self) -> None:
        """In a forked child, drop what the parent and its other threads are responsible for."""
        self.loans.clear()
        self.draining.clear()
        self.unreported.clear()
        self.compilations.clear()
        self.deferred[:] = [entry for entry in self.deferred if entry[1] is current_thread()]


runtime = RuntimeState()
#: In a callback, the stream that stands in for the default one, on which its work would wait behind its own caller.
callback_stream: ContextVar[Stream | None] = ContextVar("treadle_callback_stream", default=None)
