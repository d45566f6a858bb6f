"""Choosing how a Fourier transform runs. The routine takes any length, but is fast on many lines that fit the cache.

many short lines                  one call of the routine
few or long lines of n1 * n2      the four-step algorithm: n2 lines of n1, a twist, and n1 lines of n2
few or long lines of a prime      Bluestein's algorithm: a convolution, by transforms of a smooth length
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.chirps import as_convolution, chirp_tables
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.routines.fft import PADDED_LENGTHS, Lines, is_smooth, transform_lines
from treadle.compiler.routines.static import made_once
from treadle.ir.dtypes import complex_dtype, float64, real_dtype
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint, product
from treadle.primitives.fourier import Transform, fft, irfft, rfft
from treadle.primitives.host import hosted
from treadle.primitives.views import reshape, transpose

#: Costs are in cycles. These are for each point of a group: to load and store it, and to twist it.
_MOVE_COST, _TWIST_COST = 8, 3
#: And these are for each group, and for each call of the routine.
_GROUP_COST, _CALL_COST = 60, 200


def _register(op: Transform) -> None:
    @chooser(op)
    def choose(backend: Capabilities, inputs: Sequence[Node], axis: int, norm: str, *attrs: Any) -> Node:
        if transform_lines not in backend.routines:
            return hosted(op).bind(inputs, axis, norm, *attrs)
        (x,), node = inputs, op.bind(inputs, axis, norm, *attrs)
        length, inverse = op.length(node), op.is_inverse(node)
        lanes = backend.machine.lanes(real_dtype(x.dtype))
        lines = Lines(length, op is not fft, inverse, lanes, divisor=op.divisor(node), takes_root=norm == "ortho")
        x = reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis:][1:])))
        return reshape(_transformed(x, lines, backend.machine), node.shape)


for _op in (fft, rfft, irfft):
    _register(_op)


def _transformed(x: Node, lines: Lines, machine: Machine) -> Node:
    """The transform along axis 1 of three, by the cheapest algorithm."""
    before, length, after = hint(x.shape[0]), hint(lines.length), hint(x.shape[2])
    # Lines that are neighbours in neither direction move an element at a time, which doubles the cost.
    groups = {0: -(-before // lines.lanes) * after * (1 if after == 1 else 2), 2: before * -(-after // lines.lanes)}
    across = min(groups, key=groups.__getitem__)
    if not isinstance(lines.length, int):
        # Its factors are not known, so it is not split. Empty lanes would only crowd the cache.
        count, is_long = hint(x.shape[across]), 2 * length * machine.vector_bytes > machine.l1_bytes
        is_wasteful = is_long and (count == 1 or 4 * count <= lines.lanes)
        return transform_lines(x, lines._replace(across=across, lanes=1 if is_wasteful else lines.lanes), machine)

    direct = groups[across] * _group_cost(length, lines.is_real, machine)
    if 4 * groups[across] < machine.enough_rows and direct > machine.dispatch_cycles:
        direct *= 2  # as it leaves threads idle
    split, first = _best_split(length, lines.is_real, lines.lanes, machine)
    padded = _padded_length(length)
    convolved = math.inf if is_smooth(length) else 3 * _best_split(padded, False, lines.lanes, machine)[0]
    moves = 0 if after == 1 else 2 * length * _MOVE_COST / lines.lanes
    if direct <= before * after * (min(split, convolved) + moves) + _CALL_COST:
        return transform_lines(x, lines._replace(across=across), machine)
    rows = reshape(transpose(x, (0, 2, 1)), (x.shape[0] * x.shape[2], x.shape[1]))
    y = _four_step(rows, lines, first, machine) if split <= convolved else _bluestein(rows, lines, padded, machine)
    return transpose(reshape(y, (x.shape[0], x.shape[2], lines.points[1])), (0, 2, 1))


def _four_step(rows: Node, lines: Lines, first: int, machine: Machine) -> Node:
    """With `n = n1 * n2`, the point `j1 * n2 + j2` of the signal goes to `k2 * n1 + k1` of the spectrum.

    A real signal needs only the `k1` up to `n1 // 2`. Its inverse takes the two steps in the other order.
    """
    length, plain = hint(lines.length), lines._replace(divisor=1)
    outer = plain._replace(length=first)
    inner = plain._replace(length=length // first, is_real=False, fold=length * lines.is_real)
    if lines.is_real and lines.inverse:
        outer, inner = inner, outer
    else:
        rows = reshape(rows, (rows.shape[0], first, length // first))
    twisted = transform_lines(rows, outer._replace(twist=length), machine)
    return transform_lines(twisted, inner._replace(divisor=lines.divisor), machine)


def _bluestein(rows: Node, lines: Lines, padded: int, machine: Machine) -> Node:
    length, dtype = hint(lines.length), complex_dtype(rows.dtype)
    make = partial(chirp_tables, length, padded, dtype, lines.inverse)
    tables = made_once(f"chirp.{length}.{dtype}.{lines.inverse}", length + padded, dtype, make, machine)
    scale = constant(hint(lines.divisor) ** (-0.5 if lines.takes_root else -1), float64)
    return as_convolution(rows, length, tables, scale, is_real=lines.is_real, inverse=lines.inverse)


def _padded_length(length: int) -> int:
    """A length that is quick to transform, at which a convolution of two lines does not wrap around."""
    return min(odd << ((2 * length - 2) // odd).bit_length() for odd in PADDED_LENGTHS)


def _best_split(length: int, is_real: bool, lanes: int, machine: Machine) -> tuple[float, int]:
    """The least cost of one line by the four-step algorithm, and the `n1` that has it."""

    def cost(first: int) -> float:
        second, kept = length // first, first // 2 + 1 if is_real else first
        twisted = _group_cost(first, is_real, machine) + kept * _TWIST_COST
        return -(-second // lanes) * twisted + -(-kept // lanes) * _group_cost(second, False, machine)

    small = [factor for factor in range(2, math.isqrt(length) + 1) if length % factor == 0]
    return min(((cost(first), first) for x in small for first in (x, length // x)), default=(math.inf, 1))


def _group_cost(length: int, is_real: bool, machine: Machine) -> float:
    if is_real and length % 2 == 0:
        return _group_cost(length // 2, False, machine) + length
    if not is_smooth(length):
        return 2 * _group_cost(_padded_length(length), False, machine)
    each, rest = float(_MOVE_COST), length
    for factor in range(2, 64):
        while rest % factor == 0:
            each, rest = each + (1.2 * math.log2(factor) if factor <= 7 else factor), rest // factor
    nbytes = 2 * machine.vector_bytes * length
    misses = max(nbytes / machine.l1_bytes, 1) ** 0.08 * (2 if 2 * nbytes > machine.scratch_bytes else 1)
    return _GROUP_COST + length * each * misses * (0.75 if is_real else 1)
