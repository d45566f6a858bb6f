"""The two functions that C calls."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu.llvm.builder import Function, Module
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.planner import capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.memory.arena import ALIGNMENT
from treadle.compiler.pipeline import draft_of
from treadle.compiler.stages.counts import Number, larger, rounded_up
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.regions import Loop, within
from treadle.compiler.stages.stage import Tensor
from treadle.compiler.steps.steps import Place
from treadle.export.native.interface import Interface
from treadle.export.native.measures import Measures
from treadle.export.native.statuses import OK, WRONG_WEIGHTS, Statuses
from treadle.export.native.step_emitter import StepEmitter
from treadle.ir.dtypes import bool_, int64

#: The first two slots, and where those of the inputs and then the outputs begin.
_WEIGHTS, _WORKSPACE, _ARGUMENTS = range(3)


class EntryPoints:
    """Emits the C entry points. The workspace holds per-call reservations, then temporaries, then scratch memory."""

    def __init__(self, interface: Interface, schedule: Schedule, target: Target, machine: Machine) -> None:
        self.interface, self.schedule = interface, schedule
        self.exported = f"{interface.name}_workspace_size", f"{interface.name}_run"
        self.module, self.statuses = Module(target), Statuses()
        self.measures = Measures(self.module, {name: interface.examples[name] for name in interface.sizes})
        for guard in interface.guards:
            self.measures.require(guard, self.statuses.number(f"The sizes break the guard {guard.text}."))
        for tensor in (*schedule.inputs, *schedule.outputs):
            self.measures.of(tensor.nbytes)  # which must not overflow either

        stages = list(within(schedule.stages))
        # Guards on values are checks like any other, but a loop may never end if it comes before one that is broken.
        may_not_end = any(isinstance(stage, Loop) and stage.trips is None for stage in stages)
        predicate = interface.predicate if may_not_end else None
        self.predicate = draft_of(predicate, (), (), True, capabilities(machine)).finished() if predicate else None
        self._reserved: Number = 0
        self._slots = _ARGUMENTS + len(interface.inputs) + len(interface.outputs)
        self.steps = StepEmitter(self.module, self._slots, self.measures, self.statuses, target, machine)
        self._emit_steps()
        planner = self.steps.planner
        self._scratch_at = larger(self._reserved, planner.workspace_bytes)
        self._workspace_bytes = self._scratch_at + planner.scratch_bytes + ALIGNMENT
        self._emit_workspace_size()
        self._emit_run()
        self.measures.finish()

    def texts(self) -> list[str]:
        """The LLVM modules, which are to be linked together."""
        return [str(module) for module in (self.module, *self.steps.modules())]

    def _emit_steps(self) -> None:
        """Emit the steps. Refs are written once nothing can fail: in place if that is late enough, or by a copy."""
        interface, schedule, steps = self.interface, self.schedule, self.steps
        tensors = [*schedule.inputs, *schedule.outputs]
        values = [tensors[place] for place in schedule.results]
        places = {tensor: self._input(position, tensor) for position, tensor in enumerate(schedule.inputs)}
        if self.predicate:
            self._require(self.predicate, list(places.values()))
        results = [Place(slot) for slot in range(_ARGUMENTS + len(interface.inputs), self._slots)]
        for tensor, result in zip(values, results):
            places.setdefault(tensor, result)
        checks = [number for number, kernel in enumerate(schedule.kernels) if kernel.can_fail]
        for slot, tensor in enumerate(schedule.outputs):
            if slot in schedule.donors and schedule.spans[slot][0] > max(checks, default=-1):
                places[tensor] = places[schedule.inputs[schedule.donors[slot]]]
            elif tensor not in places:
                places[tensor] = self._reserve(tensor)

        steps.schedule(schedule, places, Place(_WORKSPACE, self._reserved))
        for tensor, result in zip(values, results):
            steps.copy(result, places[tensor], tensor.nbytes)
        for new, old in interface.updates:
            steps.copy(places[schedule.inputs[old]], places[values[new]], values[new].nbytes)

    def _require(self, predicate: Schedule, inputs: Sequence[Place]) -> None:
        steps, places = self.steps, [*inputs, *map(self._reserve, predicate.outputs)]
        steps.schedule(
            predicate, dict(zip((*predicate.inputs, *predicate.outputs), places)), Place(_WORKSPACE, self._reserved)
        )
        with steps.f.when(~steps.address(places[predicate.results[0]]).pointer(bool_).load()):
            steps.f.ret(self.statuses.number("A value is not what Python saw when it was traced."))

    def _input(self, position: int, tensor: Tensor) -> Place:
        if position in self.interface.offsets:
            return Place(_WEIGHTS, self.interface.offsets[position])
        if position not in self.interface.blanks:
            return Place(_ARGUMENTS + position)
        place = self._reserve(tensor)
        self.steps.clear(place, tensor.nbytes)
        return place

    def _reserve(self, tensor: Tensor) -> Place:
        """Reserve workspace for a tensor, for the whole call."""
        place = Place(_WORKSPACE, self._reserved)
        self._reserved += rounded_up(self.measures.of(tensor.nbytes), ALIGNMENT)
        return place

    def _measure(self, f: Function, sizes: Sequence[Value]) -> tuple[Pointer, Value]:
        """Emit a call of `measure`. Returns the table, with spare words for workspace and scratch, and the status."""
        table = f.array(int64, len(self.measures.slots) + 2)
        return table, f.call(self.measures.function, table, *sizes)

    def _emit_workspace_size(self) -> None:
        f = self.module.function(self.exported[0], len(self.interface.sizes))
        table, status = self._measure(f, f.parameters)
        with f.when(status.eq(OK)):
            f.ret(self.measures.read(table, self._workspace_bytes))

    def _emit_run(self) -> None:
        count, weights = len(self.interface.sizes), self.interface.weights
        f = self.module.function(self.exported[1], self._slots + count)
        blob, workspace, *rest = f.parameters
        if weights.entries:
            with f.when(blob.pointer(int64).load().ne(int.from_bytes(weights.stamp, "little"))):
                f.ret(WRONG_WEIGHTS)
        table, status = self._measure(f, rest[:count])
        with f.when(status.ne(OK)):
            f.ret(status)
        aligned = (workspace + (ALIGNMENT - 1)) & -ALIGNMENT
        scratch = aligned + self.measures.read(table, self._scratch_at)
        f.ret(f.call(self.steps.f, blob, aligned, *rest[count:], scratch, table))
