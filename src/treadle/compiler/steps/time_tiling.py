"""Time tiling: running several passes over a grid as one sweep, in which each pass lags a little behind the last.

A pass is a nest whose first loop moves through all its large arrays at one rate. So each step of that loop has a
*position*, in elements, and touches only what is near it. A pass's *lag* exceeds that of any earlier one by the
furthest that two of their steps are apart if they touch the same memory. The grid then comes from memory only once.

Each thread sweeps a part, of which later passes leave more out at each end. The wedges between the parts are done last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.compiler.machine import Machine
from treadle.compiler.stages.counts import typical
from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Stage
from treadle.compiler.steps.layout import Places
from treadle.compiler.steps.steps import SCRATCH, Pass, Place
from treadle.ir.shapes.sizes import hint

#: The most operands of a sweep.
_MAX_ACCESSES = 400


class _Touch(NamedTuple):
    """What a pass reads or writes of an array: the elements within its `reach` of a step's position."""

    place: Place
    nbytes: int
    size: int
    is_write: bool
    #: None if the access does not move with the position.
    reach: tuple[int, int] | None


class Sweep:
    """Kernels that can run as one sweep, which grows while what it has in hand fits the cache."""

    def __init__(self, machine: Machine, places: Places) -> None:
        self.machine, self.places = machine, places
        self.kernels: list[Kernel] = []
        self.passes: list[tuple[Pass, list[_Touch]]] = []

    @property
    def lag(self) -> int:
        return max(each.lag for each, _ in self.passes)

    @property
    def extent(self) -> int:
        """The end of the positions."""
        return max(each.first + each.stride * each.steps for each, _ in self.passes)

    @property
    def height(self) -> int:
        """How far the sweep advances at a time: a row, or enough to repay the calls."""
        return max(self.machine.l1_budget // 8, *(each.stride for each, _ in self.passes))

    @property
    def tasks(self) -> int:
        """The parts must be so long that the wedges do not meet."""
        return max(min(self.machine.threads, self.extent // (4 * self.lag + 1)), 1)

    @property
    def pays(self) -> bool:
        whole = [each for each, _ in self.passes if 2 * each.stride * each.steps > self.extent and each.lag]
        return (
            len(whole) > 1
            and 2 * self.tasks > self.machine.threads
            and self._in_hand(self.extent) > self.machine.l2_bytes
        )

    def _in_hand(self, length: int) -> int:
        """The bytes in this many positions of every array."""
        arrays = {x.place: x.nbytes // x.size for _, touches in self.passes for x in touches if x.reach}
        return length * sum(arrays.values())

    def add(self, kernel: Kernel) -> bool:
        """Add a kernel if it fits."""
        before = len(self.passes)
        fits = all(map(self._add, kernel.stages)) and self._in_hand(self.lag + self.height) <= 2 * self.machine.l2_bytes
        if fits and sum(len(touches) for _, touches in self.passes) <= _MAX_ACCESSES:
            self.kernels.append(kernel)
            return True
        del self.passes[before:]
        return False

    def _add(self, stage: Stage) -> bool:
        if not isinstance(stage, Nest) or not (found := self._as_pass(stage)):
            return False
        new, touches = found
        lags = [0]
        for old, earlier in self.passes:
            for a, b in ((a, b) for a in earlier for b in touches if (a.is_write or b.is_write) and _overlap(a, b)):
                if not (a.reach and b.reach) or a[:3] != b[:3]:
                    return False
                lags += [old.lag + distance for distance in _distances(old, a.reach, new, b.reach)]
        self.passes.append((new._replace(lag=max(lags)), touches))
        return True

    def _as_pass(self, nest: Nest) -> tuple[Pass, list[_Touch]] | None:
        places = [self.places[tensor] for tensor, _ in nest.accesses]
        numbers = [*nest.extents, *(n for x, at in nest.accesses for n in (x.size, at.offset, *at.strides))]
        if not all(type(n) is int for n in (*numbers, *(n for place in places for n in place))):
            return None
        if (
            nest.can_fail
            or nest.collides
            or (nest.extents and not nest.row_axes)
            or any(x.slot == SCRATCH for x in places)
        ):
            return None
        count, *inner = map(hint, nest.extents or (1,))
        first, step = hint(nest.accesses[0].at.offset), hint((*nest.accesses[0].at.strides, 1)[0])
        touches = []
        for number, ((tensor, at), place) in enumerate(zip(nest.accesses, places)):
            spans = [hint(stride) * (extent - 1) for stride, extent in zip(at.strides[1:], inner)]
            low, high = (hint(at.offset) - first + sum(pick(span, 0) for span in spans) for pick in (min, max))
            reach = (low, high) if at.strides[:1] == (step,) and not at.loaded else None
            touches.append(_Touch(place, hint(tensor.nbytes), hint(tensor.size), number < nest.written, reach))
        return (Pass(first, step, count, hint(nest.rows) // count, 0), touches) if step > 0 else None


def _overlap(a: _Touch, b: _Touch) -> bool:
    return a.place.slot == b.place.slot and -a.nbytes < typical(a.place.offset - b.place.offset) < b.nbytes


def _distances(a: Pass, first: tuple[int, int], b: Pass, second: tuple[int, int]) -> list[int]:
    """The least and the greatest distance, unsigned, between two steps that touch the same element. Or none."""
    low = max(second[0] - first[1], a.first - b.first - b.stride * (b.steps - 1))
    high = min(second[1] - first[0], a.first - b.first + a.stride * (a.steps - 1))
    unit, phase = math.gcd(a.stride, b.stride), a.first - b.first
    low, high = low + (phase - low) % unit, high - (high - phase) % unit
    return [abs(low), abs(high)] if low <= high else []


def in_sweeps(kernels: Sequence[Kernel], machine: Machine, places: Places) -> Iterator[Sweep | Kernel]:
    start = 0
    while start < len(kernels):
        sweep = Sweep(machine, places)
        while start + len(sweep.kernels) < len(kernels) and sweep.add(kernels[start + len(sweep.kernels)]):
            pass
        yield from [sweep] if sweep.kernels and sweep.pays else sweep.kernels or [kernels[start]]
        start += len(sweep.kernels) or 1
