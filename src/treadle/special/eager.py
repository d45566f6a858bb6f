"""The scalar language on NumPy arrays, which is how the reference backend runs a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, Number, float32, float64
from treadle.ir.graph.node import NDArray
from treadle.ir.loops.scalar import Scalar
from treadle.primitives import arithmetic, logic, transcendental
from treadle.primitives.elementwise import Elementwise, add, cast


def _halves(x: NDArray) -> tuple[NDArray, NDArray]:
    """Two float64s of about half the digits each, whose sum is x."""
    high = (x.view(np.int64) & -(2**27)).view(float64)
    return high, x - high


def _fma(x: NDArray, y: NDArray, z: NDArray) -> Any:
    """NumPy has no fused multiply-add, so this adds back what the rounding of the product lost, as Dekker did."""
    if x.dtype is float32:
        return (x.astype(float64) * y + z).astype(float32)
    (a, b), (c, d), product = _halves(x), _halves(y), x * y
    lost = (a * c - product) + a * d + b * c + b * d
    return np.where(np.isfinite(lost) & (lost != 0), (product + z) + lost, product + z)


_PRIMITIVES = [add, *(op for module in (arithmetic, logic, transcendental) for op in vars(module).values())]
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op.name: op.numpy for op in _PRIMITIVES if isinstance(op, Elementwise)},
    "fma": _fma,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


class Eager(Scalar):
    """An array whose operations are done at once. It has what the formulas use, which leaves out integer division."""

    def __init__(self, array: Any) -> None:
        self.array: NDArray = np.asarray(array)
        self.dtype = self.array.dtype

    def _array_of(self, other: Eager | Number) -> NDArray:
        return (other if isinstance(other, Eager) else self.literal(other)).array

    def apply(self, op: str, *others: Eager | Number) -> Eager:
        return Eager(_OPERATIONS[op](self.array, *map(self._array_of, others)))

    def literal(self, value: Number, dtype: DType | None = None) -> Eager:
        return Eager(np.array(value, self.dtype if dtype is None else dtype))

    def cast(self, dtype: DType) -> Eager:
        return Eager(cast.numpy(self.array, dtype))

    def bitcast(self, dtype: DType) -> Eager:
        return Eager(self.array.view(dtype))

    def select(self, if_true: Eager | Number, if_false: Eager | Number) -> Eager:
        typed = next(x for x in (if_true, if_false) if isinstance(x, Eager))
        return Eager(np.where(self.array, typed._array_of(if_true), typed._array_of(if_false)))

    def branch(self, then: Callable[[], Sequence[Eager]], otherwise: Sequence[Eager]) -> Sequence[Eager]:
        return super().branch(then, otherwise) if self.array.any() else otherwise

    def iterate(self, step: Callable[..., Sequence[Eager]], state: Sequence[Eager], limit: int) -> Sequence[Eager]:
        going, k = self, 1
        while k <= limit and going.array.any():
            goes_on, *after = step(state[0].literal(k), *state)
            state, going, k = list(map(going.select, after, state)), going & goes_on, k + 1
        return state
