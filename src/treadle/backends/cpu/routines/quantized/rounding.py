"""Rounding the rows of a left operand to 8 bits, in the form that `compiler/routines/quantized.py` describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu.code import Entry
from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.registry import RoutineCode
from treadle.compiler.machine import Machine
from treadle.compiler.routines.quantized import Encoding, Rounding
from treadle.compiler.routines.routine import Blocking
from treadle.compiler.stages.counts import Measure, Number
from treadle.ir.dtypes import float32, int16, int32, uint32
from treadle.primitives.quantized import shift_of
from treadle.rewrites.quantized import INPUT_LEVELS, MIN_PEAK

#: Adding this rounds a small float to a whole number, which is then in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


@dataclass(frozen=True)
class RoundingCode(RoutineCode, routine=Rounding):
    encoding: Encoding

    @classmethod
    def describe(
        cls, stage: Rounding, machine: Machine, blocking: Blocking, measure: Measure
    ) -> tuple[RoundingCode, Sequence[Number]]:
        encoding = stage.nodes[0].attrs[0]
        return cls((uint32, float32), encoding), [measure(stage.extents[-1] // encoding.group_size)]

    @property
    def step(self) -> int:
        return math.gcd(self.encoding.group_size, 32)

    def emit(self, entry: Entry) -> None:
        f, (target, source), groups, encoding = entry.f, self.pointers(entry), entry.sizes[0], self.encoding
        spans = encoding.group_size // encoding.span
        with f.loop(entry.begin * groups, entry.end * groups) as group:
            peak = self._peak(source + group * encoding.group_size).at_least(MIN_PEAK)
            factor, scale = INPUT_LEVELS / peak, peak / INPUT_LEVELS + (peak - peak)  # NaN, unless it is finite
            with f.loop(group * spans, (group + 1) * spans) as span:
                self._round(target + span * encoding.span_words, source + span * encoding.span, factor, scale)

    def _peak(self, group: Pointer) -> Value:
        """The largest magnitude. It is compared as an integer, so that NaN is the largest of all."""
        f = group.function
        largest = Variable(f.constant(0, int32).spread(self.step))
        with f.loop(0, self.encoding.group_size, self.step) as at:
            largest.set(largest.get().at_least((group + at).of(int32).load(self.step) & 0x7FFFFFFF))
        return largest.get().folded(Value.at_least).bitcast(float32)

    def _round(self, target: Pointer, source: Pointer, factor: Value, scale: Value) -> None:
        f, encoding, operand = target.function, self.encoding, self.encoding.kernel.operand
        total, order = Variable(f.constant(0, int32).spread(self.step)), self._order()
        with f.loop(0, encoding.span, self.step) as at:
            codes = ((source + at).load(self.step) * factor + _ROUNDER).bitcast(int32) - _ROUNDER_BITS
            total.set(total.get() + codes)
            narrow = codes.at_least(-128).at_most(127).cast(operand)  # LLVM packs quickly if it saturates
            (target.of(operand) + at).store(narrow.shuffle(narrow, order))
        offset = total.get().folded(Value.__add__) * -encoding.zero_point
        target.of(int32)[encoding.span_words - 2] = offset & 0xFFFF if encoding.kernel.accumulator is int16 else offset
        target.of(float32)[encoding.span_words - 1] = scale

    def _order(self) -> list[int]:
        """The elements of one step, in the order that the planes of the weights' words have them."""
        encoding, count = self.encoding, self.encoding.codes_per_word
        width = 8 * encoding.kernel.operand.itemsize
        within = sorted(range(count), key=lambda position: (shift_of(position) % width, shift_of(position)))
        return [start + position for start in range(0, self.step, count) for position in within]
