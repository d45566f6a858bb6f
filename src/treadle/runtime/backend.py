"""What a backend provides: executables, and queues that run them."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.ir.graph.graph import Graph, bodies
from treadle.ir.graph.node import Node
from treadle.ir.interrupts import Write
from treadle.rewrites.nested import Pairs
from treadle.runtime.memory import Block, Space
from treadle.runtime.profiler import Profiler

if TYPE_CHECKING:
    from treadle.runtime.job import Job


@dataclass(frozen=True)
class Options:
    """How a graph is to be run."""

    #: Whether a call succeeds or fails as a whole. If not, a failure affects only what depends on it.
    atomic: bool = True
    updates: Pairs = ()
    donatable: Collection[int] = ()
    #: The inputs that are likely to be the same in the next call, so that work on one of them alone is worth keeping.
    constants: Collection[int] = ()
    #: Whether to build sizes into the code, which is a little faster but serves one shape only.
    specialize: bool = True
    #: The values of the graph's named sizes.
    sizes: Mapping[str, int] = field(default_factory=dict)
    profiler: Profiler | None = None
    sublinear: SublinearMemoryConfig | None = None


class Executable:
    """A compiled graph. A call gives it the blocks of its inputs, its outputs and its workspace."""

    input_count: int  # those of the graph that was compiled, and one for each prologue
    #: What makes each of those further inputs: the position of an input, and a function of it alone.
    prologues: Sequence[tuple[int, Executable]] = ()
    options: Options
    output_bytes: list[int]
    results: list[int]  # for each output of the graph, its place among the inputs and then the outputs
    donors: dict[int, int]  # for some outputs, an input whose block they may be given
    first_writes: list[int]  # the first step to touch each output
    workspace_bytes: int = 0
    #: The nodes that can fail, none of which needs a later one.
    checks: Sequence[Node] = ()
    #: Unless a call is atomic: for each output, a mask of the inputs and then the checks whose failure spoils it.
    causes: Sequence[int] = ()
    #: Whether it ends so soon that an interrupt may as well wait for it.
    is_short: bool = True
    #: Whether it runs the user's Python, which may need the edges lock. Nothing that holds that may wait for it.
    calls_back: bool = False
    #: Whether it takes so little time that queueing it would add much.
    is_instant: bool = False

    def wants_donors(self, least: int) -> bool:
        """Whether its results have so many bytes as to be worth a job, which can take the memory of spare inputs."""
        return bool(self.donors) and sum(self.output_bytes) >= least

    @property
    def peak_memory(self) -> int:
        """The bytes that a call allocates if no argument is donated. A ref is as a rule updated in place."""
        refs = {(self.results[new] - self.input_count, old) for new, old in self.options.updates}
        fresh = (size for slot, size in enumerate(self.output_bytes) if (slot, self.donors.get(slot)) not in refs)
        return self.workspace_bytes + sum(fresh)

    def trace_failures(self, graph: Graph, checks: Sequence[Node]) -> None:
        """Set `checks` and `causes`, from the graph that is run."""
        self.checks = checks
        if self.options.atomic:
            return
        masks = {node: 1 << bit for bit, node in enumerate((*graph.inputs, *checks))}
        for node in graph.body:
            nested = (inner for body in bodies(node.attrs) for inner in body.nodes())
            masks[node] = reduce(or_, [masks.get(x, 0) for x in (node, *node.inputs, *nested)])
        by_place = dict(zip(self.results, graph.outputs))
        self.causes = [masks[by_place[self.input_count + slot]] for slot in range(len(self.output_bytes))]

    def at(self, sizes: Mapping[str, int]) -> Executable | None:
        """The same code for other values of the named sizes, if that is far quicker than compiling for them."""
        return None

    def explain(self, code: str | None) -> str:
        raise NotImplementedError

    def run_instantly(self, addresses: list[int]) -> bool:
        """Run on this thread, on the blocks at these addresses, and say if all went well. Hold the edges lock."""
        raise NotImplementedError


class Queue(ABC):
    """Runs jobs in order. A job also waits for its `sources`, wherever they run."""

    @abstractmethod
    def prepare(self, job: Job) -> Write:
        """Do all that can fail, and return the `Write` that queues the job, which need not begin until `start`."""

    @abstractmethod
    def start(self) -> None:
        """Run the queued jobs in the background."""

    @abstractmethod
    def is_done(self, job: Job) -> bool: ...

    @abstractmethod
    def wait(self, job: Job) -> None:
        """Return when the job is done. An interrupt gets through within a fraction of a second."""

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """Ask a job to stop early, unless it is in its commit phase."""

    def copy(self, target: Block, source: Block, nbytes: int) -> None:
        """Copy bytes on behalf of the running job, after all the work that it has done so far."""
        ctypes.memmove(target.address, source.address, nbytes)


class Backend(ABC):
    #: Where its arrays live, unless that is the host's memory.
    space: Space | None = None

    def compile(self, graph: Graph, options: Options) -> Executable:
        executable = self.build(graph, options)
        executable.calls_back = graph.calls_back
        return executable

    @abstractmethod
    def build(self, graph: Graph, options: Options) -> Executable:
        """The backend's own part of `compile`."""

    def load_compiler(self) -> None:  # noqa: B027
        """Import whatever `compile` may come to need."""

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def set_num_threads(self, count: int) -> None:
        """Resize the thread pool. It is called with every queue empty."""

    @abstractmethod
    def pause(self) -> None:
        """End every thread, for a fork or for exit. Called with every queue empty."""

    @abstractmethod
    def resume(self, *, in_child: bool) -> None:
        """Undo `pause` after a fork. Threads start again when they are needed."""
