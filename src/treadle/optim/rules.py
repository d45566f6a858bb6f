"""The update rules."""

from __future__ import annotations

from typing import Any

from treadle.core.array import Array, wrap
from treadle.ir.dtypes import is_complex
from treadle.ir.errors import DTypeError
from treadle.ir.scope import here
from treadle.ops import elementwise as ops
from treadle.ops.advice import explained
from treadle.ops.arguments import sizes_of
from treadle.ops.creation import arange
from treadle.optim.optimizer import Moment, Optimizer, Parameters
from treadle.optim.schedules import Schedule
from treadle.primitives.surrogate import surrogate


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def _check(self, options: dict[str, Any]) -> None:
        super()._check(options)
        if options["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise ValueError(f"SGD with nesterov=True needs some momentum, and no dampening.{here()}")

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if options["momentum"] else ()

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        rate, step, state, options = now
        if momentum := options["momentum"]:
            velocity = state["momentum_buffer"]
            share = 1 - options["dampening"] * (step > 1).astype(grad.dtype)  # the first gradient is taken whole
            velocity[...] = momentum * velocity + share * grad
            grad = grad + momentum * velocity if options["nesterov"] else velocity[...]
        return value - rate.astype(value.dtype) * grad


def _check_betas(name: str, betas: tuple[float, float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"{name} needs two betas in [0, 1), but got {betas}.{here()}")


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). Its `weight_decay` is added to the gradient."""

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)

    def _check(self, options: dict[str, Any]) -> None:
        super()._check(options)
        _check_betas(type(self).__name__, options["betas"])

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * bool(options["amsgrad"])

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        rate, step, state, options = now
        (first, second), mean, square = options["betas"], state["exp_avg"], state["exp_avg_sq"]
        mean[...] = first * mean + (1 - first) * grad
        square[...] = second * square + (1 - second) * grad * grad  # in this order, it overflows last
        if options["amsgrad"]:
            peak = state["max_exp_avg_sq"]
            peak[...], square = ops.maximum(peak, square), peak
        step_size = (rate / (1 - first**step)).astype(value.dtype)
        correction = ops.rsqrt(1 - second**step).astype(value.dtype)
        return value - step_size * mean / (ops.sqrt(square) * correction + options["eps"])


class AdamW(Adam):
    """Adam with the weight decay applied to the weights directly (Loshchilov and Hutter, 2019)."""

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decayed(self, value: Array, grad: Array, rate: Array, decay: float) -> tuple[Array, Array]:
        return value * (1 - rate * decay).astype(value.dtype), grad


class SparseAdam(Optimizer):
    """Adam in the rows that were looked up. The others keep their weights and their running averages.

    A row counts if its gradient is not all zero, or has the mark that a lookup with `sparse=True` leaves.
    """

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps)
        if names := [name for name, entry in self._entries.items() if is_complex(entry.parameter.dtype)]:
            raise DTypeError(f"SparseAdam needs real parameters, but {names} are complex. Use Adam.{here()}")

    def _check(self, options: dict[str, Any]) -> None:
        super()._check(options)
        _check_betas("SparseAdam", options["betas"])

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        rate, step, state, options = now
        (first, second), mean, square = options["betas"], state["exp_avg"], state["exp_avg_sq"]
        touched = _touched_rows(grad)
        mean[...] = ops.where(touched, first * mean + (1 - first) * grad, mean)
        square[...] = ops.where(touched, second * square + (1 - second) * grad * grad, square)
        step_size = (rate * ops.sqrt(1 - second**step) / (1 - first**step)).astype(value.dtype)
        return ops.where(touched, value - step_size * mean / (ops.sqrt(square) + options["eps"]), value)


def _touched_rows(grad: Array) -> Array:
    """Whether each row is not all zero or, in a table, is marked (`primitives/lookup.py`)."""
    touched = (grad != 0).any(tuple(range(1, grad.ndim)), keepdims=True)
    if grad.ndim != 2:
        return touched
    return touched | (ops.signbit(grad) == (arange(sizes_of(grad)[1]) == 0)).all(1, keepdims=True)


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, or with `centered` by its running deviation."""

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params, lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered
        )

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        wanted = {"square_avg": True, "grad_avg": options["centered"], "momentum_buffer": options["momentum"]}
        return tuple(slot for slot, is_wanted in wanted.items() if is_wanted)

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        rate, _, state, options = now
        alpha, square = options["alpha"], state["square_avg"]
        square[...] = alpha * square + (1 - alpha) * grad * grad
        spread = square[...]
        if options["centered"]:
            mean = state["grad_avg"]
            mean[...] = alpha * mean + (1 - alpha) * grad
            spread = ops.maximum(spread - mean * mean, 0)  # rounding can make a steady gradient's variance negative
        grad = grad / (ops.sqrt(spread) + options["eps"])
        if options["momentum"]:
            velocity = state["momentum_buffer"]
            velocity[...] = grad = options["momentum"] * velocity + grad
        return value - rate.astype(value.dtype) * grad


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of its squares so far."""

    @explained
    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            params,
            lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )
        for entry in self._entries.values():
            entry.state["sum"][...] = entry.group["initial_accumulator_value"]

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        return ("sum",)

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        rate, step, state, options = now
        total = state["sum"]
        total[...] = _unless_zero(grad, total + grad * grad, total[...])
        step_size = (rate / (1 + (step - 1) * options["lr_decay"])).astype(value.dtype)
        return _unless_zero(grad, value - step_size * grad / (ops.sqrt(total) + options["eps"]), value)


def _unless_zero(grad: Array, new: Array, old: Array) -> Array:
    """`new`, which a zero gradient leaves as `old`. Saying so lets the compiler skip the rows that have none."""
    return wrap(surrogate(ops.where(grad != 0, new, old)._node, new._node))
