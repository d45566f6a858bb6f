"""From a graph to an `Assembly`. Only a program that is not in the cache imports this, and the compiler with it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from treadle.backends.compiled import CompiledExecutable
from treadle.backends.cpu.assembler import Assembler
from treadle.backends.cpu.assembly import Assembly
from treadle.backends.cpu.code import Code, module_for
from treadle.backends.cpu.llvm.linker import Linker
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.planner import CpuPlanner, capabilities
from treadle.backends.cpu.runtime import records
from treadle.backends.cpu.runtime.table import Callee, Table
from treadle.backends.scheduled import ScheduledExecutable, Scheduler, explained
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.choosers import CHOOSERS
from treadle.compiler.schedule.costs import summarize
from treadle.compiler.stages.counts import Measure, SizeProgram, largest
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.steps.planner import Planner
from treadle.ir.graph.catalogue import declared
from treadle.ir.graph.graph import Graph
from treadle.runtime.backend import Options


@dataclass(frozen=True)
class CpuScheduler(Scheduler):
    machine: Machine

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.machine)

    def trial_planner(self, measure: Measure) -> Planner:
        return CpuPlanner(self.machine, measure, is_trial=True)

    def plan(self, graph: Graph, options: Options) -> Plan:
        return Plan(self.schedule(graph, options), options, self)


class Plan(ScheduledExecutable):
    """A schedule's steps, which are planned once for all sizes, and their table."""

    def __init__(self, schedule: Schedule, options: Options, scheduler: CpuScheduler) -> None:
        super().__init__(schedule, options)
        self._callees: dict[Code, Callee] = {}
        #: The counters of each kernel, if it is profiled.
        self.meters: dict[int, array[int]] = {}

        size_program = SizeProgram(options.sizes)
        planner = CpuPlanner(scheduler.machine, size_program.measure, specialize=options.specialize)
        self.steps = self.planned(planner)
        self._kernels = list(planner.kernels)
        self.trace_failures(schedule.graph, list(planner.checks))

        table = Table(size_program)
        faults_at = records.faults_at(self.input_count + len(schedule.outputs))
        assembler = Assembler(table, self._callee, self._meter, faults_at)
        program, starts = assembler.program(self.steps, self.last_phase)
        cycles = sum(size_program.measure(stage.cycles) for stage in schedule.stages)
        summary = [program, cycles, largest([0, *assembler.parallel]), planner.workspace_bytes]
        summary += [size_program.measure(tensor.nbytes) for tensor in schedule.outputs]
        host_steps = [
            (number, step.kernel, table.record([word for place in step.operands for word in place[:2]]))
            for number, step in assembler.hosted.items()
        ]
        bounds = table.record(summary), len(table.words)
        packers = {body: number for number, body in enumerate(dict.fromkeys(x for _, x in schedule.prologues))}
        self._packers = [scheduler.plan(body, Options(specialize=False)) for body in packers]
        self._assembly = Assembly(
            image=table.finished(),
            functions=(),
            summary=bounds,
            commit=starts[self.last_phase],
            input_count=self.input_count,
            results=self.results,
            offers=self.offers,
            first_writes=[starts[first] for first, _ in schedule.spans],
            causes=self.causes,
            checks=self.checks,
            host_steps=host_steps,
            host_nodes=[self._kernels[step.kernel].stages[0].nodes[0] for step in assembler.hosted.values()],
            prologues=[(position, packers[body]) for position, body in schedule.prologues],
            packers=(),
        )
        for _, kernel, _ in host_steps:
            self._meter(kernel)

    def _callee(self, code: Code) -> Callee:
        return self._callees.setdefault(code, Callee(len(self._callees)))

    def _meter(self, kernel: int) -> int:
        """The address of a kernel's counters, or 0."""
        if self.options.profiler is None:
            return 0
        if kernel not in self.meters:
            self.meters[kernel] = self.options.profiler.meter(summarize(self._kernels[kernel], self.value))
        return self.meters[kernel].buffer_info()[0]

    @property
    def codes(self) -> list[Code]:
        """Its own, and those of its prologues."""
        return [*self._callees, *(code for packer in self._packers for code in packer.codes)]

    @property
    def is_all_ours(self) -> bool:
        """Whether no code from outside Treadle, which may be edited unseen, has had a part in it."""
        foreign = [op for op, chooser in CHOOSERS.items() if not _is_ours(chooser)]
        foreign += [op for op, routine in capabilities(Machine()).routines.items() if not _is_ours(routine)]
        return all(map(_is_ours, self.codes)) and not (foreign and declared().keys() & foreign)

    def assembly(self, names: dict[Code, str]) -> Assembly:
        """`names` are those of the object code of its `codes`."""
        functions = [names[code] for code in self._callees]
        return self._assembly._replace(functions=functions, packers=[x.assembly(names) for x in self._packers])

    def report(self, executable: CompiledExecutable, code: str | None, linker: Linker) -> str:
        parts = [explained(self.schedule, executable)]
        for number, function in enumerate(self._callees if code else ()):
            parts += [f"\n; function {number}", linker.shown(text_of(function, linker.target), code == "assembly")]
        return "\n".join(parts)


def text_of(code: Code, target: Target) -> str:
    return str(module_for(code, target))


def _is_ours(thing: object) -> bool:
    return getattr(thing, "func", thing).__module__.startswith("treadle.")
