"""What a kernel's body may use, beside refs and ordinary functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import int32
from treadle.ir.node import Node
from treadle.ir.scope import here
from treadle.ops.arguments import ArrayLike, as_int
from treadle.primitives.elementwise import cast
from treadle.transforms.control_flow import cond

#: The program id and the size of each axis of the grid whose body is being traced.
grid_axes: ContextVar[Sequence[tuple[Node, int]] | None] = ContextVar("treadle_grid", default=None)


def _axis(name: str, axis: int) -> tuple[Node, int]:
    axes = grid_axes.get()
    if axes is None:
        raise ValueError(f"{name} has a value only in the body of a kernel.{here()}")
    if not 0 <= as_int(name, axis) < len(axes):
        raise ValueError(f"{name} got axis {axis}, but the grid is {tuple(size for _, size in axes)}.{here()}")
    return axes[axis]


def program_id(axis: int) -> Array:
    """The position of this step along an axis of the grid, as an int32."""
    return wrap(cast.to(_axis("program_id", axis)[0], int32))


def num_programs(axis: int) -> int:
    """The size of an axis of the grid."""
    return _axis("num_programs", axis)[1]


def when(pred: ArrayLike) -> Callable[[Callable[[], Any]], None]:
    """A decorator that runs a function of no arguments, there and then, if `pred` holds."""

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
    return -(-dividend // divisor)
