"""What a kernel's body may use, beside refs and ordinary functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import int32
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ir.trace import Setting, Trace
from treadle.ops.arguments import ArrayLike, as_int
from treadle.primitives.elementwise import cast
from treadle.transforms.control_flow import cond


class Step(NamedTuple):
    """The step whose body is being traced, and the trace of that body."""

    ids: Sequence[Node]
    grid: tuple[int, ...]
    trace: Trace | None


_step: ContextVar[Step | None] = ContextVar("treadle_step", default=None)


@contextmanager
def in_step(ids: Sequence[Node], grid: tuple[int, ...]) -> Iterator[None]:
    token = _step.set(Step(ids, grid, current.get().trace))
    try:
        yield
    finally:
        _step.reset(token)


class _Grid(Setting[tuple[int, ...] | None]):
    """The current grid as a setting, so that a jitted function which reads it is traced again for another grid."""

    def read(self) -> tuple[int, ...] | None:
        step, trace = _step.get(), current.get().trace
        if step is None:
            return None
        while trace is not None and trace is not step.trace:
            trace.guards[self], trace = step.grid, trace.parent
        return step.grid


_grid = _Grid(None)


def _step_along(name: str, axis: int) -> Step:
    step = _step.get()
    if step is None:
        raise ValueError(f"{name} has a value only in the body of a kernel.{here()}")
    if not 0 <= as_int(name, axis) < len(step.grid):
        raise ValueError(f"{name} got axis {axis}, but the grid is {step.grid}.{here()}")
    _grid.read()
    return step


def program_id(axis: int) -> Array:
    """The position of this step along an axis of the grid, as an int32."""
    return wrap(cast.to(_step_along("program_id", axis).ids[axis], int32))


def num_programs(axis: int) -> int:
    """The size of an axis of the grid."""
    return _step_along("num_programs", axis).grid[axis]


def when(pred: ArrayLike) -> Callable[[Callable[[], Any]], None]:
    """A decorator that runs a function of no arguments, there and then, if `pred` holds."""
    if callable(pred):
        raise TypeError(f"when needs a condition, as in @when(program_id(0) == 0), but got a function.{here()}")
    if shape := as_node(pred).shape:
        raise ShapeError(
            f"when needs a scalar condition, but got the shape {shape}. Reduce it with any or all, or to choose "
            f"element by element use td.where.{here()}"
        )

    def run(function: Callable[[], Any]) -> None:
        def for_its_effects() -> None:
            function()

        if not isinstance(pred, bool):
            cond(pred, for_its_effects, lambda: None)
        elif pred:
            function()

    return run


def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient, rounded up: how many blocks cover an axis."""
    if hasattr(dividend, "dtype") or hasattr(divisor, "dtype"):  # where negating could wrap around
        return dividend // divisor + (dividend % divisor != 0)
    return -(-dividend // divisor)
