"""Treating a module as a function of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.writes import write_ref
from treadle.ir.scope import current
from treadle.ir.trace import Trace
from treadle.nn.module import Module, StateKeyError, checked_value
from treadle.transforms import autodiff
from treadle.transforms.leaves import require_callable


def value_and_grad(
    model: Module, function: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that calls this one, and also gives the gradients of the model's trainable parameters.

    The gradients are a dict, keyed like `model.parameters()`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"nn.value_and_grad needs a Module and then a function, but got {type(model).__name__}.")
    require_callable("nn.value_and_grad", function)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        trainable = {name: ref for name, ref in model.parameters().items() if ref.requires_grad}
        return autodiff.value_and_grad(lambda _: function(*args, **kwargs), has_aux=has_aux)(trainable)

    return differentiated


def functional_call(module: Module, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call the module with these values in place of its own, and leave it as it was."""
    refs = module._refs()
    if unknown := sorted(state.keys() - refs.keys()):
        raise StateKeyError(f"{type(module).__name__} has no parameter or buffer named {unknown}.")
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
