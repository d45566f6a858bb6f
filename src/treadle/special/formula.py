"""Elementwise primitives that are defined by a formula in the scalar language, and by nothing else."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, float64
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.loops.scalar import Scalar
from treadle.ir.shapes.sizes import Shape
from treadle.primitives.arithmetic import mul, neg
from treadle.primitives.elementwise import Elementwise, Partial
from treadle.special.eager import Eager
from treadle.special.formulas.approximation import patched
from treadle.special.jets import derivative

#: The code for a derivative grows as the square of its number of Taylor coefficients, and a file may ask for any.
_MAX_COEFFICIENTS = 64


class Formula(Elementwise):
    """A function of floats. With `in_float64`, it is computed in float64 whatever their dtype."""

    def __init__(
        self, name: str, formula: Callable[..., Scalar], *partials: Partial, cost: int, in_float64: bool = False
    ) -> None:
        super().__init__(name, self._on_arrays, self._on_scalars, *partials, kinds="f", cost=cost)
        self.formula, self.in_float64 = formula, in_float64

    def _on_scalars(self, *arguments: Any) -> Scalar:
        operands, attrs = arguments[: len(self.partials)], arguments[len(self.partials) :]
        dtype = operands[0].dtype
        return self.compute([x.cast(float64) for x in operands] if self.in_float64 else operands, *attrs).cast(dtype)

    def _on_arrays(self, *arguments: Any) -> NDArray:
        arrays = np.broadcast_arrays(*arguments[: len(self.partials)])
        with np.errstate(all="ignore"):
            found = self._on_scalars(*map(Eager, arrays), *arguments[len(arrays) :])
        assert isinstance(found, Eager)
        return np.array(np.broadcast_to(found.array, arrays[0].shape))

    def compute(self, operands: Sequence[Scalar], /, *attrs: Any, **_: Any) -> Scalar:
        return self.formula(*attrs, *operands)


class Derivatives(Formula):
    """The partial derivatives of a formula, of the given `orders` in its operands, from running it on jets."""

    attr_names = ("orders",)

    def __init__(self, name: str, formula: Callable[..., Scalar], cost: int) -> None:
        positions = range(len(inspect.signature(formula).parameters))
        super().__init__(name, formula, *(partial(self._next, n) for n in positions), cost=cost, in_float64=True)

    def _next(self, position: int, t: Node, out: Node, *operands: Node) -> Node:
        orders = tuple([order + (n == position) for n, order in enumerate(out.attrs[0])])
        return mul(t, self.bind(operands, orders))

    def scaling(self, *orders: int, negated: bool = False) -> Partial:
        """The rule of a primitive that has the same operands, and this derivative as one of its partials."""
        return lambda t, out, *operands: mul(neg(t) if negated else t, self.bind(operands, orders))

    def infer(self, inputs: Sequence[Node], orders: tuple[int, ...]) -> tuple[Shape, DType]:
        count = np.prod([order + 1.0 for order in orders])
        if len(orders) != len(inputs) or min(orders) < 0 or count > _MAX_COEFFICIENTS:
            raise ValueError(
                f"{self.name} needs an order for each operand, and at most {_MAX_COEFFICIENTS} Taylor coefficients "
                f"in all, but got the orders {orders}."
            )
        return super().infer(inputs)

    def compute(self, operands: Sequence[Scalar], orders: tuple[int, ...]) -> Scalar:
        return derivative(self.formula, operands, orders)


class GrowingDerivatives(Derivatives):
    """Those of a function of one operand that, wherever it overflows, grows away from 0 with all its derivatives."""

    def compute(self, operands: Sequence[Scalar], orders: tuple[int, ...]) -> Scalar:
        (x,), found = operands, super().compute(operands, orders)
        # Jets that overflow subtract one infinity from another.
        return patched(found, found.ne(found), lambda: self.formula(x) * (x if orders[0] % 2 else 1) * math.inf)
