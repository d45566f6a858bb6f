"""Learning rates as functions of the number of steps taken."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.core.array import Array
from treadle.ir.dtypes import float64
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike
from treadle.ops.creation import asarray

Schedule = Callable[[ArrayLike], ArrayLike]


def _progress(name: str, steps: int) -> Callable[[ArrayLike], Array]:
    if not steps > 0:
        raise ValueError(f"{name} needs a positive number of steps, but got {steps}.")
    return lambda step: ops.clip(asarray(step, float64) / steps, 0, 1)


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """From `init` to `end` in a straight line over `steps`, and then `end`."""
    progress = _progress("linear_schedule", steps)
    return lambda step: init + (end - init) * progress(step)


def cosine_decay(init: float, steps: int, end: float = 0.0) -> Schedule:
    """From `init` to `end` along half a cosine over `steps`, and then `end`."""
    progress = _progress("cosine_decay", steps)
    return lambda step: end + (init - end) * (0.5 + 0.5 * ops.cos(math.pi * progress(step)))


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary, counting its steps from there."""
    schedules, boundaries = list(schedules), list(boundaries)
    if len(schedules) != len(boundaries) + 1 or boundaries != sorted(boundaries):
        raise ValueError(f"join_schedules needs {len(schedules) - 1} rising boundaries, but got {boundaries}.")

    def joined(step: ArrayLike) -> Array:
        rate = asarray(schedules[0](step), float64)
        for schedule, boundary in zip(schedules[1:], boundaries):
            rate = ops.where(step < boundary, rate, schedule(step - boundary))
        return rate

    return joined
