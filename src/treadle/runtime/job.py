"""One call of an executable, and what becomes of its outputs when it fails."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle.ir.node import Node
from treadle.runtime.backend import Executable
from treadle.runtime.memory import Block

if TYPE_CHECKING:
    from treadle.runtime.stream import Stream


class Failure:
    """An error that may be raised many times, once for each read of something that it spoiled."""

    def __init__(self, error: BaseException, *, reported: bool = False) -> None:
        self._kind, self._arguments = type(error), error.args
        if not reported:
            unreported[self] = None

    def report(self) -> BaseException:
        """A new exception, since a kept one would keep the frames of its traceback too."""
        unreported.pop(self, None)
        return self._kind(*self._arguments)


#: The failures that nobody has been told of, oldest first.
unreported: dict[Failure, None] = {}


class Job:
    __slots__ = ("blocks", "executable", "failures", "is_retired", "record", "sources", "stream")

    def __init__(self, executable: Executable, stream: Stream) -> None:
        self.executable = executable
        self.stream = stream
        #: Those of the inputs, of the outputs and, if there is one, of the workspace.
        self.blocks: list[Block] = []
        #: (input position, job, its output) for each input that may not be ready, or may have failed.
        self.sources: list[tuple[int, Job, int]] = []
        #: For each spoiled output, why. This is final once the job is done.
        self.failures: Mapping[int, Failure] | None = None
        self.is_retired = False
        self.record: Any = None  # the queue's own

    def failed_inputs(self) -> dict[int, Failure]:
        """Valid once the sources are done."""
        return {
            position: job.failures[slot]
            for position, job, slot in self.sources
            if job.failures and slot in job.failures
        }

    def settle(self, faults: Mapping[Node, int], steps_done: int, interrupted: bool = False) -> None:
        """Decide the outputs of a job that may have met trouble. `faults` has each failed check's culprit."""
        inputs = self.failed_inputs()
        checks = {node: Failure(node.op.failure(node, culprit)) for node, culprit in faults.items()}
        for later in list(checks.values())[1:]:
            unreported.pop(later, None)
        stop = None
        if interrupted:
            stop = Failure(
                RuntimeError("The work that was computing this array was interrupted."), reported=True
            )
        if not self.executable.options.atomic:
            self.failures = self._spread(inputs, checks, stop, steps_done)
        elif cause := next(iter((*inputs.values(), *checks.values())), stop):
            self.failures = self._roll_back(cause, inputs, steps_done)

    def abandon(self, cause: Failure) -> None:
        """Fail without having written anything."""
        self.failures = self._roll_back(cause, self.failed_inputs(), 0)

    def _spread(
        self, inputs: dict[int, Failure], checks: dict[Node, Failure], stop: Failure | None, steps_done: int
    ) -> dict[int, Failure]:
        executable = self.executable
        graph = executable.graph
        spoiled = {graph.inputs[position]: failure for position, failure in inputs.items()}
        for node in graph.body:
            if cause := next((spoiled[x] for x in node.inputs if x in spoiled), checks.get(node)):
                spoiled[node] = cause
        failures = {
            slot: stop for slot, (_, last) in enumerate(executable.spans) if stop and last >= steps_done
        }
        for node, place in zip(graph.outputs, executable.results):
            if node in spoiled and place >= len(graph.inputs):
                failures[place - len(graph.inputs)] = spoiled[node]
        return failures

    def _roll_back(self, cause: Failure, inputs: dict[int, Failure], steps_done: int) -> dict[int, Failure]:
        """Every output fails, except that a ref which has not been overwritten keeps its old value."""
        executable = self.executable
        failures = dict.fromkeys(range(len(executable.output_bytes)), cause)
        for new, old in executable.options.updates:
            place = executable.results[new]
            slot = place - len(executable.graph.inputs)
            before, after = self.blocks[old], self.blocks[place]
            if old in inputs:
                failures[slot] = inputs[old]
            elif before is not after:
                ctypes.memmove(after.address, before.address, executable.output_bytes[slot])
                del failures[slot]
            elif executable.spans[slot][0] >= steps_done:
                del failures[slot]
        return failures
