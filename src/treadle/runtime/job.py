"""One call of an executable, and what becomes of its outputs when it fails."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from treadle.ir.graph.node import Node
from treadle.runtime.backend import Executable
from treadle.runtime.memory import Block
from treadle.runtime.state import runtime

if TYPE_CHECKING:
    from treadle.runtime.stream import Stream


def _without_traceback(error: BaseException) -> BaseException:
    try:
        return copy.copy(error)
    except TypeError:  # its class cannot be called with its `args`
        return RuntimeError(f"{type(error).__name__}: {error}")


class Failure:
    """An error that may be raised many times, once for each read of an output that it made fail."""

    def __init__(self, error: BaseException, owed_to: threading.Thread | None) -> None:
        """If no read raises the error, it is reported to `owed_to`, the thread that asked for the work."""
        self._error = _without_traceback(error)
        if owed_to is not None:
            runtime.unreported[self] = owed_to

    def report(self) -> BaseException:
        """A new exception, since a kept one would keep the frames of its traceback too."""
        runtime.unreported.pop(self, None)
        return copy.copy(self._error)


INTERRUPTED = Failure(RuntimeError("The work that was computing this array was interrupted."), None)


class Job:
    def __init__(self, executable: Executable, stream: Stream) -> None:
        self.executable = executable
        self.stream = stream
        self.thread = threading.current_thread()
        #: The blocks of the inputs, of the outputs and, if there is one, of the workspace.
        self.blocks: list[Block] = []
        #: (input position, job, its output) for each input that may not be ready, or may have failed.
        self.sources: list[tuple[int, Job, int]] = []
        self.record: Any = None  # the queue's own

    #: The cause of each output that failed. This is final once the job is done.
    failures: Mapping[int, Failure] | None = None
    #: Why its refs kept their old values, if they did.
    rolled_back_by: Failure | None = None
    #: Makes the results pending again. It is called if an interrupt stops the job with its inputs intact.
    undo: Callable[[], None] | None = None
    can_undo = False
    may_fail = False
    is_retired = False

    def failed_inputs(self) -> dict[int, Failure]:
        """The failure of each input that failed, by position. It is valid once the sources are done."""
        return {
            position: job.failures[slot]
            for position, job, slot in self.sources
            if job.failures and slot in job.failures
        }

    def settle(self, faults: Mapping[Node, int], steps_begun: int, interrupted: bool = False) -> None:
        """Decide which outputs fail, after a fault or an interrupt. `faults` has each failed check's culprit."""
        inputs = self.failed_inputs()
        checks = {node: Failure(node.op.failure(node, culprit), None) for node, culprit in faults.items()}
        stop = INTERRUPTED if interrupted else None
        cause = next(iter((*inputs.values(), *checks.values())), stop)
        if not self.executable.options.atomic:
            self.failures = self._spread(inputs, checks, stop)
        elif cause:
            self.failures = self._roll_back(cause, inputs, steps_begun)
        causes = {self.rolled_back_by, *(self.failures or {}).values()}
        runtime.unreported.update({failure: self.thread for failure in checks.values() if failure in causes})
        if interrupted:
            self.can_undo = all(self.executable.first_writes[slot] >= steps_begun for slot in self._donated())

    def _donated(self) -> list[int]:
        """The outputs that are written over an input."""
        outputs = self.blocks[self.executable.input_count :]
        return [slot for slot, donor in self.executable.donors.items() if outputs[slot] is self.blocks[donor]]

    def abandon(self, error: BaseException, steps_begun: int) -> None:
        """Fail as a whole, on an error from Python."""
        cause = Failure(error, self.thread)
        self.failures = self._roll_back(cause, self.failed_inputs(), steps_begun)

    def lose(self, error: Exception) -> None:
        """Fail as a whole, with no way to keep even the old values of refs."""
        self.failures = dict.fromkeys(range(len(self.executable.output_bytes)), Failure(error, self.thread))

    def _spread(
        self, inputs: dict[int, Failure], checks: dict[Node, Failure], stop: Failure | None
    ) -> dict[int, Failure]:
        executable = self.executable
        bits = enumerate(executable.checks, executable.input_count)
        failed = inputs | {bit: checks[node] for bit, node in bits if node in checks}
        causes = (next((x for bit, x in failed.items() if mask >> bit & 1), stop) for mask in executable.causes)
        return {slot: cause for slot, cause in enumerate(causes) if cause}

    def _roll_back(self, cause: Failure, inputs: dict[int, Failure], steps_begun: int) -> dict[int, Failure]:
        """Every output fails, except that a ref which has not been overwritten keeps its old value."""
        executable = self.executable
        self.rolled_back_by = cause
        failures = dict.fromkeys(range(len(executable.output_bytes)), cause)
        for new, old in executable.options.updates:
            place = executable.results[new]
            slot = place - executable.input_count
            before, after = self.blocks[old], self.blocks[place]
            if old in inputs:
                failures[slot] = inputs[old]
            elif before is not after:
                self.stream._queue.copy(after, before, executable.output_bytes[slot])
                del failures[slot]
            elif executable.first_writes[slot] >= steps_begun:
                del failures[slot]
        return failures
