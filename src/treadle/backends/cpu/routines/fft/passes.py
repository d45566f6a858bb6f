"""The butterflies, and the passes of them that transform a buffer in place, by decimation in time.

The points begin in digit-reversed order. A pass joins each `radix` neighbouring transforms of `span` points into one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from treadle.backends.cpu.llvm.builder import Function, Module, Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.fft.records import Buffer, Plan, conjugate, scaled, times, turned
from treadle.compiler.routines.fft import MAX_RADIX
from treadle.ir.dtypes import DType, complex_dtype

#: The radices that have code of their own: in a first pass, which needs no twiddle factors, and in any other.
_FIRST_RADICES, _RADICES = (8, 4, 2), (8, 4, 5, 3, 7)


def emit_passes(module: Module, dtype: DType, lanes: int) -> Function:
    """`passes(sizes, plan, buffer, count, is_real)` runs the first `count` passes, on as many points as those join.

    It goes depth first while the points do not fit in L1. Real points, of which there must be an odd number, need
    only half the butterflies, and only the first half of their spectrum is made.
    """
    sweep, f = _emit_sweep(module, dtype, lanes), module.function("passes", 5, exported=False)
    sizes, address, start, count, is_real = f.parameters
    with f.when(count.eq(0)):
        f.ret()
    plan, buffer = Plan(sizes, address, dtype), Buffer(start.pointer(dtype), lanes)
    last = plan.pass_at(count - 1)
    span, points = last[1], last[0] * last[1]
    is_deep = points > plan.size.cached_points
    with f.when(is_deep), f.loop(0, points, span) as first:
        f.call(f, sizes, address, buffer.part(first), count - 1, is_real)
    with f.loop(is_deep.select(count - 1, 0), count) as number:
        radix, span, position = (plan.pass_at(number)[word] for word in range(3))
        wanted = is_real.ne(0).select((span >> 1) + 1, span)
        f.call(sweep, start, points, radix, span, wanted, plan.table(plan.layout.twiddles) + position)
        with f.when(wanted < span):
            _mirror(buffer, points, span, span * radix)
    return f


def _mirror(buffer: Buffer, points: Value, span: Value, joined: Value) -> None:
    """Fill what the skipped butterflies left in the first half of each spectrum, from its second half."""
    f, half = buffer.function, (joined >> 1) + 1
    with f.loop(0, points, joined) as first, f.loop(0, half, span) as base:
        skipped, end = base + (span >> 1) + 1, (base + span).at_most(half)
        with f.loop(skipped, end) as k:
            buffer.set(first + k, conjugate(buffer.get(first + joined - k)))


def _emit_sweep(module: Module, dtype: DType, lanes: int) -> Function:
    """One pass, with a butterfly for the first `wanted` points of each span.

    Its table has `radix - 1` twiddle factors for each point of a span, and then the radix's own roots.
    """
    f = module.function("sweep", 6, exported=False)
    start, points, radix, span, wanted, table = f.parameters
    buffer, twiddles = Buffer(start.pointer(dtype), lanes), table.pointer(complex_dtype(dtype))
    for known in _FIRST_RADICES:
        with f.when(radix.eq(known) & span.eq(1)):
            with f.loop(0, points, known) as first:
                block = buffer.after(first)
                for q, z in enumerate(_dft([block.get(q) for q in range(known)])):
                    block.set(q, z)
            f.ret()
    for known in _RADICES:
        with f.when(radix.eq(known)):
            with f.loop(0, points, span * known) as first, f.loop(0, wanted) as j:
                block, factors = buffer.after(first + j), twiddles + j * (known - 1)
                twiddled = [times(block.get(span * q), factors[q - 1]) for q in range(1, known)]
                for q, z in enumerate(_dft([block.get(0), *twiddled])):
                    block.set(span * q, z)
            f.ret()
    pairs = Buffer(f.array(dtype, 2 * lanes * (MAX_RADIX + 1)), lanes)
    with f.loop(0, points, span * radix) as first, f.loop(0, wanted) as j:
        factors, roots = twiddles + j * (radix - 1), twiddles + span * (radix - 1)
        _odd_butterfly(buffer.after(first + j), radix, span, factors, roots, pairs)
    return f


def _dft(points: Sequence[Value]) -> list[Value]:
    """The transform of 2, 4 or 8 points, or of an odd number, in registers."""
    count = len(points)
    if count % 2:
        return _odd_dft(points)
    evens, odds = _dft(points[::2]), [_eighths(z, 8 * k // count) for k, z in enumerate(_dft(points[1::2]))]
    return [even + odd for even, odd in zip(evens, odds)] + [even - odd for even, odd in zip(evens, odds)]


def _eighths(z: Value, count: int) -> Value:
    """`z`, turned clockwise by up to three eighths of a circle."""
    z = scaled(z + turned(z), math.sqrt(0.5)) if count & 1 else z
    return turned(z) if count & 2 else z


def _odd_dft(points: Sequence[Value]) -> list[Value]:
    """Opposite points share their cosines by their sum, and their sines by their difference."""
    count, half = len(points), range(1, len(points) // 2 + 1)
    sums, differences = [points[q] + points[-q] for q in half], [points[q] - points[-q] for q in half]
    results = [reduce(Value.__add__, sums, points[0])] * count
    for k in half:
        even, odd = points[0], None
        for q, total, difference in zip(half, sums, differences):
            cosine, sine = _cosine_and_sine(k * q, count)
            even, odd = scaled(total, cosine, even), scaled(difference, sine, odd)
        assert odd is not None
        results[k], results[-k] = even + turned(odd), even - turned(odd)
    return results


def _cosine_and_sine(numerator: int, denominator: int) -> tuple[float, float]:
    """Those of a fraction of a turn, correctly rounded: the series of `exp(i x)`, summed in fixed point."""
    one, two_pi = 10**40, 62831853071795864769252867665590057683943
    angle, term, sums = two_pi * (numerator % denominator) // denominator, one, [0] * 4
    for power in range(80):
        sums[power % 4] += term
        term = term * angle // (one * (power + 1))
    return (sums[0] - sums[2]) / one, (sums[1] - sums[3]) / one


def _odd_butterfly(block: Buffer, radix: Value, span: Value, factors: Pointer, roots: Pointer, pairs: Buffer) -> None:
    """`_odd_dft` as loops. `pairs` is room for the sums and the differences."""
    f, first, end = block.function, block.get(0), (radix >> 1) + 1
    total = Variable(first)
    with f.loop(1, end) as q:
        one, other = (times(block.get(span * at), factors[at - 1]) for at in (q, radix - q))
        pairs.set(q * 2, both := one + other)
        pairs.set(q * 2 + 1, one - other)
        total.set(total.get() + both)
    block.set(0, total.get())
    with f.loop(1, end) as k:
        even, odd, power = Variable(first), Variable(first.literal(0).spread(block.lanes)), Variable(k)
        with f.loop(1, end) as q:
            cosine, minus_sine = roots[power.get()].parts
            even.set(scaled(pairs.get(q * 2), cosine, even.get()))
            odd.set(scaled(pairs.get(q * 2 + 1), minus_sine, odd.get()))
            following = power.get() + k
            power.set((following < radix).select(following, following - radix))
        block.set(span * k, even.get() - turned(odd.get()))
        block.set(span * (radix - k), even.get() + turned(odd.get()))
