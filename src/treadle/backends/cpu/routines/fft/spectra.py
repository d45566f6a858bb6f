"""What is done to a buffer before and after its passes: for real lines, for large primes and for a four-step twist.

An inverse transform has its points swapped throughout, so all of this goes forwards.
"""

from __future__ import annotations

from treadle.backends.cpu.llvm.builder import Function
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Pair, Value
from treadle.backends.cpu.routines.fft.records import (
    PASSES,
    POINTS,
    Buffer,
    Plan,
    conjugate,
    scaled,
    swapped,
    times,
    turned,
)


def split_halves(plan: Plan, buffer: Buffer) -> None:
    """From the transform of `x[::2] + 1j * x[1::2]`, make the spectrum of the real line `x`."""
    (evens, odds), twiddles = buffer.get(0).parts, plan.table(plan.layout.real_twiddles)
    buffer.set(0, Pair(evens + odds, evens.literal(0)))
    buffer.set(plan.core, Pair(evens - odds, evens.literal(0)))
    with buffer.function.loop(1, (plan.core >> 1) + 1) as k:
        one, other = buffer.get(k), scaled(conjugate(buffer.get(plan.core - k)), 0.5)
        even, odd = scaled(one, 0.5, other), turned(times(scaled(one, 0.5, -other), twiddles[k]))
        buffer.set(plan.core - k, Pair(even.real - odd.real, odd.imag - even.imag))
        buffer.set(k, even + odd)


def join_halves(plan: Plan, buffer: Buffer) -> None:
    """The inverse of `split_halves`, times two, on points that are swapped and in digit-reversed order."""
    first, last = buffer.get(0).imag, buffer.get(plan.order[plan.core]).imag
    twiddles = plan.table(plan.layout.real_twiddles)
    buffer.set(0, Pair(first - last, first + last))
    with buffer.function.loop(1, (plan.core >> 1) + 1) as k:
        here, there = plan.order[k], plan.order[plan.core - k]
        one, other = buffer.get(here), conjugate(buffer.get(there))
        even, odd = one - other, turned(times(one + other, twiddles[k]))
        buffer.set(there, conjugate(odd - even))
        buffer.set(here, even + odd)


def begin_odd(plan: Plan, buffer: Buffer) -> None:
    """Make the points real, for a real line of odd length.

    Its inverse is a forward transform too, in the manner of Hartley's: that of the sums of its spectrum's two parts.
    """
    f, zero = buffer.function, buffer.function.constant(0, plan.dtype)

    def signal() -> None:
        with f.loop(0, plan.core) as j:
            buffer.part(plan.order[j], 1).store(zero.spread(buffer.lanes))

    def spectrum() -> None:
        buffer.set(0, Pair(buffer.get(0).imag, zero))
        with f.loop(1, plan.spectrum) as k:
            imag, real = buffer.get(plan.order[k]).parts
            buffer.set(plan.order[k], Pair(real + imag, zero))
            buffer.set(plan.order[plan.core - k], Pair(real - imag, zero))

    f.either(plan.size.inverse.ne(0), spectrum, signal)


def finish_odd(plan: Plan, buffer: Buffer) -> None:
    """An inverse leaves its signal in the imaginary parts, which are the real ones once swapped."""
    f, first = buffer.function, buffer.get(0).real
    buffer.part(0, 1).store(plan.size.inverse.ne(0).select(first, 0))
    with f.when(plan.size.inverse.ne(0)), f.loop(1, plan.spectrum) as j:
        real, imag = buffer.get(j).parts
        buffer.part(j, 1).store(real + imag)
        buffer.part(plan.core - j, 1).store(real - imag)


def convolve(plan: Plan, buffer: Buffer, second: Buffer, passes: Function) -> None:
    """Bluestein's algorithm, as `compiler/passes/chirps.py` explains it."""
    f, points, count = buffer.function, plan.header[POINTS], plan.header[PASSES]
    chirp, response = plan.table(plan.layout.chirp), plan.table(plan.layout.response)
    with f.loop(0, plan.core) as j:
        place = plan.order[j]
        buffer.set(place, times(buffer.get(place), chirp[j]))
    with f.loop(plan.core, points) as j:
        buffer.set(plan.order[j], f.constant(0, chirp.dtype))
    f.call(passes, *plan.arguments, buffer.start, count, 0)
    with f.loop(0, points) as k:
        second.set(plan.order[k], swapped(times(buffer.get(k), response[k])))
    f.call(passes, *plan.arguments, second.start, count, 0)
    with f.loop(0, plan.core) as k:
        buffer.set(k, times(swapped(second.get(k)), chirp[k]))


def twist(plan: Plan, buffer: Buffer, of_group: Pointer) -> None:
    """Multiply by the twiddle factors between the four steps. Each is that of a group's first line times a lane's."""
    of_lanes = Buffer(plan.table(plan.layout.lane_twists).of(plan.dtype), buffer.lanes)
    with buffer.function.loop(1, plan.spectrum) as k:
        buffer.set(k, times(times(buffer.get(k), of_lanes.get(k)), of_group[k]))


def reflect(plan: Plan, buffer: Buffer, line: Value, *, is_loaded: bool) -> None:
    """Conjugate the points that a folded spectrum holds as their mirror images, and make real those that are their own.

    `line` is the group's first. Points that have just been loaded are swapped, and in digit-reversed order.
    """
    f, size = buffer.function, plan.size

    def imaginary(point: Value) -> Pointer:
        return buffer.part(plan.order[point], 0) if is_loaded else buffer.part(point, 1)

    with f.loop((size.length + 1) >> 1, size.length) as k:
        place = imaginary(k)
        place.store(-place.load(buffer.lanes))
    with f.when(line.eq(0)):
        imaginary(f.constant(0))[0] = 0
    # The Nyquist frequency is in the first line, or in the last if a line's length is odd.
    lane = (size.length & 1) * (size.lines - 1) - line
    with f.when((size.fold & 1).eq(0) & lane.is_within(f.constant(buffer.lanes))):
        imaginary(size.length >> 1)[lane] = 0
