"""Warning when a value that is being differentiated escapes to code that can only treat it as a constant.

A conversion that the user wrote, such as `float(x)` or `np.asarray(x)`, is taken as meant. One that happens inside
another library is not, unless the function's results were complete by then. Compiled code has no frame of its own,
so it is told from a conversion by what the user's expression names.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Literal, TypeAlias

import numpy as np

from treadle.core.callers import library_behind, mentioned
from treadle.core.warning import PendingWarning, warn
from treadle.ir.dtypes import is_inexact
from treadle.ir.graph.node import Node, next_serial
from treadle.ir.scope import current
from treadle.ir.trace import Trace
from treadle.runtime.state import runtime

Protocol: TypeAlias = Literal["number", "array"]

#: The functions with which a user asks for a number, or for a NumPy array.
_SCALAR_TYPES = (float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128)
_ARRAY_MAKERS = (np.asarray, np.array, np.asanyarray, np.ascontiguousarray, np.from_dlpack)
#: By id, the compiled functions that take numbers and lose their derivatives, and the library of each.
_TAKE_NUMBERS = dict.fromkeys(map(id, _ARRAY_MAKERS), "numpy") | {
    id(function): module.__name__
    for module in (math, cmath)
    for name, function in vars(module).items()
    if callable(function) and not name.startswith(("_", "is", "floor", "ceil", "trunc"))
}
#: Packages that show, record or test a value, and give back nothing that is computed from it.
_HARMLESS = (
    "treadle.",
    *("matplotlib.", "mpl_toolkits.", "seaborn.", "plotly.", "tensorboard.", "tensorboardX.", "wandb.", "mlflow."),
    *("tqdm.", "rich.", "loguru.", "_pytest.", "numpy.testing.", "torch.testing.", "torch.utils.tensorboard."),
)

#: How many forward rules of `custom_vjp` are running. Each supplies the derivative for one differentiation.
_rules: ContextVar[int] = ContextVar("treadle_forward_rules", default=0)


@contextmanager
def derivative_supplied() -> Iterator[None]:
    outer = _rules.get()
    try:
        _rules.set(outer + 1)
        yield
    finally:
        _rules.set(outer)


def _differentiations() -> list[Trace]:
    trace = current.get().trace
    return [outer for outer in trace.ancestry() if outer.transform in ("grad", "vjp", "jvp")] if trace else []


def needs_derivatives() -> bool:
    """Whether the running code is being differentiated, other than by a rule of the user's."""
    return len(_differentiations()) > _rules.get()


def escape_message(reader: str) -> str:
    return (
        f"The gradient does not pass through {reader}, which makes a constant of a value that is being "
        "differentiated. Use Treadle's own functions or td.custom_vjp, or if a constant is meant td.stop_gradient(x)."
    )


def check_escape(node: Node, frame: FrameType, protocol: Protocol | None = None) -> None:
    """Note an escape if `frame` has read a differentiated node, by a method such as `item` or through `protocol`."""
    if node not in runtime.watched or not is_inexact(node.dtype) or not needs_derivatives():
        return
    # A function that was handed to Treadle, as in `grad(f)`, may be a library's. It may log numbers, but not arrays.
    library = library_behind(frame, trusts_function=protocol != "array")
    if library is None:
        reader = protocol and _compiled_reader(node, frame, protocol)
    else:
        reader = None if f"{library}.".startswith(_HARMLESS) else library.partition(".")[0]
    if reader in ("math", "cmath"):
        warn(f"The {reader} module makes a constant of a value that is being differentiated. Use td.exp and its kin.")
    elif reader:
        for trace in _differentiations():
            trace.escape = trace.escape or (next_serial(), PendingWarning(escape_message(reader)).give)


def warn_of_escape(trace: Trace, results: Sequence[Node]) -> None:
    """At the end of a differentiation, warn of a library's read that any of the results may depend on."""
    if trace.escape and not all(trace.start < result.serial < trace.escape[0] for result in results):
        trace.escape[1]()


def _compiled_reader(node: Node, frame: FrameType, protocol: Protocol) -> str | None:
    """The compiled code that has read the node from within the user's frame, unless the user asked for that."""
    named = mentioned(frame)
    if protocol == "number" and named.isdisjoint(map(id, _SCALAR_TYPES)):
        return min((_TAKE_NUMBERS[key] for key in named if key in _TAKE_NUMBERS), default=None)
    if protocol == "array" and node.shape and named.isdisjoint(map(id, _SCALAR_TYPES + _ARRAY_MAKERS)):
        return "a compiled function or an assignment into another library's array"
    return None
