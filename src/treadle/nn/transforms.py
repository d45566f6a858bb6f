"""Treating a module as a function of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.array import Operand
from treadle.core.warning import warn
from treadle.core.writes import write_ref
from treadle.ir.errors import DTypeError
from treadle.ir.scope import current, here
from treadle.ir.trace import Trace
from treadle.nn.module import Module
from treadle.nn.state import StateKeyError, checked_value, other_scales, without_quantized
from treadle.ops.advice import explained
from treadle.transforms.autodiff import value_and_gradients
from treadle.transforms.transformed import Transformed

_UNUSED = (
    "Every gradient is zero, since the loss does not vary with any trainable parameter of this model. "
    "Call the model inside the function that is differentiated, with no argmax or stop_gradient after it."
)


@explained
def value_and_grad(
    model: Module, function: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that calls this one, and also gives the gradients of the model's trainable parameters.

    The gradients are a dict, keyed like `model.parameters()`.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"nn.value_and_grad needs a Module and then a function, but got {type(model).__name__}. "
            f"To differentiate by a function's arguments, use td.value_and_grad.{here()}"
        )
    return _ValueAndGrad(model, function, has_aux)


class _ValueAndGrad(Transformed):
    __slots__ = ("_has_aux", "_model")

    def __init__(self, model: Module, function: Callable[..., Any], has_aux: bool) -> None:
        super().__init__("nn.value_and_grad", function)
        self._model, self._has_aux = model, has_aux

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        trainable = {name: ref for name, ref in self._model.parameters().items() if ref.requires_grad}
        value, (grads,) = value_and_gradients(
            lambda _: self._function(*args, **kwargs), [trainable], self._has_aux, _UNUSED
        )
        return value, grads


def functional_call(module: Module, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call the module with these values in place of its own, and leave it as it was."""
    refs, quantized = module._refs(), module._quantized()
    state = without_quantized(state, quantized)
    if mismatched := other_scales(refs, state, quantized):
        raise DTypeError(f"{mismatched[0]} has another dtype in the module. Use load_state_dict.{here()}")
    if unknown := sorted(state.keys() - refs.keys()):
        raise StateKeyError(f"{type(module).__name__} has no parameter or buffer named {unknown}.{here()}")
    if len(args) == 1 and isinstance(args[0], tuple) and len(args[0]) == 1 and isinstance(args[0][0], Operand):
        warn("functional_call passes this tuple on as one argument. Write functional_call(module, state, x).")
    values = {refs[name]._cell: checked_value(name, refs[name], value) for name, value in state.items()}
    own = {ref._cell for ref in refs.values()}
    trace = Trace("functional_call", staged=False)
    with trace.recording(current.get().names):
        trace.overlay.update(values)
        results = module(*args, **kwargs)
        written = {cell: trace.overlay[cell] for cell in trace.written if cell not in own}
    for cell, value in written.items():  # such as the random state
        write_ref(cell, value)
    return results
