"""The code that makes a plan. It may be in static memory, so no word of it is written but with its final value."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.fft.records import PASSES, POINTS, READY, Buffer, Plan, conjugate
from treadle.compiler.routines.fft import MAX_RADIX, PADDED_LENGTHS
from treadle.ir.dtypes import DType, float64, int32
from treadle.ir.loops.scalar import horner

#: What `math.pi / 2` lacks of the true value.
_HALF_PI_REST = 6.123233995736766e-17
#: The Taylor series of `(sin(x) - x) / x**3` and `(cos(x) - 1 + x**2 / 2) / x**4`, in `x**2`, for an eighth of a turn.
_SINE = tuple((-1) ** (k + 1) / math.factorial(2 * k + 3) for k in reversed(range(8)))
_COSINE = tuple((-1) ** k / math.factorial(2 * k + 4) for k in reversed(range(8)))
#: As a `step`, it asks for the exponents `j**2`.
_SQUARES = -1


class Roots(NamedTuple):
    """A request for `exp(-2 pi i j step / period)`, for each `j` below `count`. Strides count real numbers."""

    target: Any
    count: Any
    step: Any
    period: Any
    stride: Any = 2
    part_stride: Any = 1


def emit_roots(module: Module, dtype: DType) -> Function:
    (f, asked), lanes = module.helper("roots", Roots), module.vector_bytes // 8
    with f.loop(0, asked.count, lanes) as first:
        j = Value.lane_numbers(f, lanes).cast(float64) + first.cast(float64)
        exponents = f.chosen(
            asked.step.eq(_SQUARES),
            lambda: ((whole := Value.lane_numbers(f, lanes) + first) * whole % asked.period).cast(float64),
            lambda: j * asked.step.cast(float64),
        )
        real, imag = (part.cast(dtype) for part in _root(exponents, asked.period.cast(float64)))
        for lane in range(lanes):
            with f.when(first + lane < asked.count):
                place = asked.target.pointer(dtype) + (first + lane) * asked.stride
                place[0], place[asked.part_stride] = real.lane(lane), imag.lane(lane)
    return f


def _root(exponent: Value, period: Value) -> tuple[Value, Value]:
    """A root of unity, to the last place. Quarter turns are taken out exactly, and the angle has a second word."""
    reciprocal = 1 / period
    turns = (exponent * 4 * reciprocal).apply("rint")
    rest = turns * period - exponent * 4
    fraction = rest * reciprocal
    angle = fraction * (math.pi / 2)
    lost = (-fraction).fma(period, rest) * reciprocal
    error = fraction.fma(math.pi / 2, -angle) + (fraction * _HALF_PI_REST + lost * (math.pi / 2))
    square = angle * angle
    sine = angle + (angle * square).fma(horner(square, _SINE), error)
    cosine = 1 - square.fma(0.5, angle * error - square * square * horner(square, _COSINE))
    quadrant = turns.cast(int32)
    is_odd, is_opposite = (quadrant & 1).ne(0), (quadrant & 2).ne(0)
    real, imag = is_odd.select(sine, cosine), is_odd.select(0 - cosine, sine)
    return is_opposite.select(0 - real, real), is_opposite.select(0 - imag, imag)


def emit_planner(module: Module, dtype: DType, lanes: int, roots: Function, passes: Function) -> Function:
    """`plan(sizes, plan, buffer)`"""
    f = module.function("plan", 3, exported=False)
    sizes, address, start = f.parameters
    plan = Plan(sizes, address, dtype)
    size, layout = plan.size, plan.layout
    points = _is_smooth(plan.core).select(plan.core, _padded_length(plan.core))
    plan.header[POINTS] = points
    _order(plan, _factor(plan, points, roots))
    with f.when(plan.is_halved):
        f.call(roots, *Roots(plan.table(layout.real_twiddles), (size.length >> 2) + 1, 1, size.length))
    with f.when(points.ne(plan.core)):
        f.call(roots, *Roots(plan.table(layout.chirp), plan.core, _SQUARES, plan.core * 2))
        _response(plan, Buffer(start.pointer(dtype), lanes), passes)
    with f.when(size.twist.ne(0)):
        with f.loop(0, lanes) as lane:
            table = plan.table(layout.lane_twists).of(dtype) + lane
            f.call(roots, *Roots(table, plan.spectrum, lane, size.twist, 2 * lanes, lanes))
        with f.when(layout.group_twists < layout.plan_bytes), f.loop(0, size.twist // size.length, lanes) as line:
            table = plan.table(layout.group_twists) + line // lanes * plan.spectrum
            f.call(roots, *Roots(table, plan.spectrum, line, size.twist))
    (plan.header + READY).atomic_store(1)
    return f


def _is_smooth(length: Value) -> Value:
    f, rest = length.function, Variable(length >> length.trailing_zeros())
    with f.loop(3, rest.get().at_most(MAX_RADIX) + 1, 2) as factor, f.repeat(lambda: (rest.get() % factor).eq(0)):
        rest.set(rest.get() // factor)
    return rest.get().eq(1)


def _padded_length(length: Value) -> Value:
    f, scale = length.function, Variable(length.literal(1))
    with f.repeat(lambda: scale.get() * (2 * PADDED_LENGTHS[0]) < length * 2 - 1):
        scale.set(scale.get() * 2)
    padded = scale.get() * (2 * PADDED_LENGTHS[0])
    for choice in reversed(PADDED_LENGTHS):
        padded = (scale.get() * choice < length * 2 - 1).select(padded, scale.get() * choice)
    return padded


def _factor(plan: Plan, points: Value, roots: Function) -> Value:
    """Write the passes and their twiddle factors, and give their number. Eights come first, and odd radices last."""
    f = points.function
    count, span, used = (Variable(f.constant(value)) for value in (0, 1, 0))
    with f.repeat(lambda: span.get() < points):
        rest = points // span.get()
        twos = rest.trailing_zeros()
        radix = Variable(twos.eq(0).select(3, twos.eq(4).select(4, f.constant(1) << twos.at_most(3))))
        with f.repeat(lambda: (rest % radix.get()).ne(0)):
            radix.set(radix.get() + 2)
        record, others = plan.pass_at(count.get()), radix.get() - 1
        record[0], record[1], record[2] = radix.get(), span.get(), used.get()
        table, joined = plan.table(plan.layout.twiddles) + used.get(), span.get() * radix.get()
        with f.loop(0, others) as q:
            f.call(roots, *Roots(table + q, span.get(), q + 1, joined, others * 2))
        f.call(roots, *Roots(table + span.get() * others, radix.get(), 1, radix.get()))
        used.set(used.get() + span.get() * others + radix.get())
        count.set(count.get() + 1)
        span.set(joined)
    plan.header[PASSES] = count.get()
    return count.get()


def _order(plan: Plan, passes: Value) -> None:
    """The digit reversal, in which the lowest digit is the last pass's. One more point stays where it is."""
    f, filled = passes.function, Variable(passes.literal(1))
    plan.order[0] = 0
    with f.loop(0, passes) as number:
        record, known = plan.pass_at(passes - 1 - number), filled.get()
        span = record[1]
        filled.set(known * record[0])
        with f.loop(known, filled.get()) as point:
            plan.order[point] = plan.order[point - known] + span
    plan.order[filled.get()] = filled.get()


def _response(plan: Plan, buffer: Buffer, passes: Function) -> None:
    """The spectrum of the conjugate chirp, wrapped around, with the scale of the inverse transform."""
    f, points, chirp = buffer.function, plan.header[POINTS], plan.table(plan.layout.chirp)
    with f.loop(0, points) as j:
        distance = j.at_most(points - j)
        value = conjugate(chirp[distance.at_most(plan.core - 1)])
        buffer.set(plan.order[j], (distance < plan.core).select(value, 0))
    f.call(passes, *plan.arguments, buffer.start, plan.header[PASSES], 0)
    with f.loop(0, points) as k:
        response = plan.table(plan.layout.response).of(plan.dtype) + k * 2
        for part in range(2):
            response[part] = (buffer.part(k, part).load().cast(float64) / points.cast(float64)).cast(plan.dtype)
