"""The FFT's entry point, which takes each group of lines from memory through a buffer and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Function
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.batches import batch_words, located
from treadle.backends.cpu.routines.fft import spectra
from treadle.backends.cpu.routines.fft.moves import Move, emit_move
from treadle.backends.cpu.routines.fft.passes import emit_passes
from treadle.backends.cpu.routines.fft.planning import Roots, emit_planner, emit_roots
from treadle.backends.cpu.routines.fft.records import PASSES, POINTS, READY, Buffer, Plan, Sizes, sizes_at
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.fft import Fft
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import complex_dtype, float64, int64, real_dtype


@dataclass(frozen=True)
class FftCode(RoutineCode, routine=Fft):
    """Its one dtype is that of the real numbers, as which it addresses both sides."""

    lanes: int

    @classmethod
    def describe(
        cls, stage: Fft, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[Self, Sequence[Number]]:
        lines, dtype = stage.lines, real_dtype(stage.target.dtype)
        in_reals = stage.in_reals()
        target, source = (at.strides for _, at in in_reals.accesses[:2])
        sizes = Sizes(
            lines.length,
            int(lines.is_real),
            int(lines.inverse),
            lines.divisor,
            int(lines.takes_root),
            lines.twist,
            lines.fold,
            stage.extents[-2],
            stage.groups,
            target[-2],
            target[-1],
            source[-2],
            source[-1],
            int(stage.has_kept_plan),
            stage.scratch_bytes(machine),
            machine.l1_bytes // (2 * lines.lanes * dtype.itemsize),
        )
        return cls((dtype,), lines.lanes), [*map(measure, (*sizes, *stage.layout)), *batch_words(in_reals, measure)]

    def emit(self, entry: Entry) -> None:
        f, (dtype,), lanes = entry.f, self.dtypes, self.lanes
        roots, passes = emit_roots(f.module, dtype), emit_passes(f.module, dtype, lanes)
        load, store = (emit_move(f.module, dtype, lanes, is_store=is_store) for is_store in (False, True))
        size, layout = sizes_at(entry.sizes)
        work = (layout.work_bytes <= size.scratch_bytes).select(
            entry.scratch, entry.operands[3] + entry.begin * layout.work_bytes
        )
        is_kept = size.has_kept_plan.ne(0)
        address = f.chosen(is_kept, lambda: entry.operands[2].pointer(int64).load(), lambda: work + layout.own_plan)
        plan, buffer = Plan(entry.sizes.address(), address, dtype), Buffer(work.pointer(dtype), lanes)
        with f.when(entry.begin >= entry.end):
            f.ret()
        with f.when(~is_kept | (plan.header + READY).atomic_load().eq(0), rarely=True):
            f.call(emit_planner(f.module, dtype, lanes, roots, passes), *plan.arguments, work)
        scale, divisor = f.array(dtype, 1), size.divisor.cast(float64)
        scale[0] = (1 / size.takes_root.ne(0).select(divisor.apply("sqrt"), divisor)).cast(dtype)

        with f.loop(entry.begin, entry.end) as row:
            batch, line = row // size.groups, row % size.groups * lanes
            target, source, *_ = located(entry, entry.sizes + (len(size) + len(layout)), [dtype] * 4, batch)
            group = _Group(plan, buffer, line)
            group.move(load, source, size.source_line, size.source_point, plan.order, is_load=True)
            group.transform(passes, Buffer((work + layout.second_buffer).pointer(dtype), lanes))
            with f.when(size.twist.ne(0)):
                group.twist(roots, (work + layout.own_twists).pointer(complex_dtype(dtype)))
            group.move(store, target, size.target_line, size.target_point, scale, is_load=False)


@dataclass(frozen=True)
class _Group:
    plan: Plan
    buffer: Buffer
    #: The number of its first line.
    line: Value

    def move(
        self, mover: Function, memory: Pointer, line_stride: Value, stride: Value, detail: Pointer, *, is_load: bool
    ) -> None:
        f, plan, size = self.buffer.function, self.plan, self.plan.size
        is_spectrum = size.inverse.eq(int(is_load))
        is_complex, is_folded = is_spectrum | size.is_real.eq(0), is_spectrum & size.fold.ne(0)
        points = is_folded.select((size.length + 1) >> 1, is_spectrum.select(plan.spectrum, size.length))
        move = Move(
            memory + self.line * line_stride,
            (size.lines - self.line).at_most(self.buffer.lanes),
            line_stride,
            points,
            stride,
            is_complex.cast(int64),
            (is_complex | plan.is_halved).cast(int64),
            size.inverse,
            self.buffer.start,
            detail,
        )
        if not is_load:
            with f.when(is_folded):
                spectra.reflect(plan, self.buffer, self.line, is_loaded=False)
        f.call(mover, *move)
        with f.when(is_folded):
            mirror = memory + ((size.fold - self.line) * 2 - points * stride)
            move = move._replace(memory=mirror, line_stride=-2, points=size.length - points, point_stride=-stride)
            if is_load:
                f.call(mover, *move._replace(detail=detail + points))
                spectra.reflect(plan, self.buffer, self.line, is_loaded=True)
            else:
                f.call(mover, *move._replace(buffer=self.buffer.part(points)))

    def transform(self, passes: Function, second: Buffer) -> None:
        f, plan, buffer = self.buffer.function, self.plan, self.buffer
        is_inverse, is_odd = plan.size.inverse.ne(0), plan.size.is_real.ne(0) & ~plan.is_halved
        with f.when(is_odd):
            spectra.begin_odd(plan, buffer)
        with f.when(plan.is_halved & is_inverse):
            spectra.join_halves(plan, buffer)
        f.either(
            plan.header[POINTS].eq(plan.core),
            lambda: f.call(passes, *plan.arguments, buffer.start, plan.header[PASSES], is_odd.cast(int64)),
            lambda: spectra.convolve(plan, buffer, second, passes),
        )
        with f.when(plan.is_halved & ~is_inverse):
            spectra.split_halves(plan, buffer)
        with f.when(is_odd):
            spectra.finish_odd(plan, buffer)

    def twist(self, roots: Function, own: Pointer) -> None:
        """The factors of all the groups are in the plan, unless they would not stay in the cache."""
        f, plan = self.buffer.function, self.plan
        are_planned = plan.layout.group_twists < plan.layout.plan_bytes
        with f.when(~are_planned):
            f.call(roots, *Roots(own, plan.spectrum, self.line, plan.size.twist))
        planned = plan.table(plan.layout.group_twists) + self.line // self.buffer.lanes * plan.spectrum
        spectra.twist(plan, self.buffer, planned.where(are_planned, own))
