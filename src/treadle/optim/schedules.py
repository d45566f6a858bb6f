"""Learning rates as functions of the number of steps taken."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from treadle.core.array import Array
from treadle.ir.dtypes import float64
from treadle.ir.scope import here
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike
from treadle.ops.conversion import asarray

Schedule = Callable[[ArrayLike], ArrayLike]


# A schedule is a partial function, and not a closure, so that an optimiser which holds one can be pickled.


def _positive(name: str, steps: int) -> int:
    if not steps > 0:
        raise ValueError(f"{name} needs a positive number of steps, but got {steps}.{here()}")
    return steps


def _progress(step: ArrayLike, steps: int) -> Array:
    return ops.clip(asarray(step, float64) / steps, 0, 1)


def _linear(init: float, end: float, steps: int, step: ArrayLike) -> Array:
    return init + (end - init) * _progress(step, steps)


def _cosine(init: float, end: float, steps: int, step: ArrayLike) -> Array:
    return end + (init - end) * (0.5 + 0.5 * ops.cos(math.pi * _progress(step, steps)))


def _exponential(init: float, factor: float, steps: int, staircase: bool, step: ArrayLike) -> Array:
    periods = asarray(step, float64) / steps
    return init * factor ** (ops.floor(periods) if staircase else periods)


def _joined(schedules: list[Schedule], boundaries: list[int], step: ArrayLike) -> Array:
    rate = asarray(schedules[0](step), float64)
    for schedule, boundary in zip(schedules[1:], boundaries):
        rate = ops.where(step < boundary, rate, schedule(step - boundary))
    return rate


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """From `init` to `end` in a straight line over `steps`, and then `end`."""
    return partial(_linear, init, end, _positive("linear_schedule", steps))


def cosine_decay(init: float, steps: int, end: float = 0.0) -> Schedule:
    """From `init` to `end` along half a cosine over `steps`, and then `end`."""
    return partial(_cosine, init, end, _positive("cosine_decay", steps))


def exponential_decay(init: float, factor: float, steps: int = 1, *, staircase: bool = False) -> Schedule:
    """`init`, multiplied by `factor` over every `steps`: smoothly, or at the end of them with `staircase`."""
    if not factor > 0:
        raise ValueError(f"exponential_decay needs a positive factor, but got {factor}.{here()}")
    return partial(_exponential, init, factor, _positive("exponential_decay", steps), staircase)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary, counting its steps from there."""
    schedules, boundaries = list(schedules), list(boundaries)
    if len(schedules) != len(boundaries) + 1 or boundaries != sorted(boundaries):
        raise ValueError(f"join_schedules needs {len(schedules) - 1} rising boundaries, but got {boundaries}.{here()}")
    return partial(_joined, schedules, boundaries)
