"""Warning when a value that is being differentiated escapes to code that can only treat it as a constant.

A conversion that the user wrote, such as `float(x)` or `np.asarray(x)`, is taken as meant. One that happens inside
another library's function is not, unless that function's result is discarded, as when it plots or logs.
"""

from __future__ import annotations

import cmath
import math
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice, takewhile
from types import FrameType

import numpy as np

from treadle.core.callsite import callee, discards_result, is_assignment
from treadle.core.warning import warn
from treadle.ir.dtypes import is_inexact
from treadle.ir.graph.node import Node
from treadle.ir.scope import PACKAGE, current
from treadle.runtime.state import runtime

_SCALAR_TYPES = (np.float16, np.float32, np.float64, np.complex64, np.complex128)
_PREDICATES = [getattr(module, name) for module in (math, cmath) for name in ("isnan", "isinf", "isfinite", "isclose")]

#: The functions, beside Python's builtins, with which a user asks for a number or for a NumPy array.
TO_NUMBER = (*_SCALAR_TYPES, *_PREDICATES, math.floor, math.ceil)
TO_ARRAY = (*_SCALAR_TYPES, np.asarray, np.array, np.asanyarray, np.ascontiguousarray, np.from_dlpack)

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


def needs_derivatives() -> bool:
    """Whether the running code is being differentiated, other than by a rule of the user's."""
    trace = current.get().trace
    return trace is not None and sum(t.transform in ("grad", "vjp", "jvp") for t in trace.ancestry()) > _rules.get()


def check_escape(node: Node, frame: FrameType, conversions: Collection[object] | None = None) -> None:
    """`frame` has read this node, by a protocol that `conversions` use, or else by calling a method such as `item`."""
    if node not in runtime.watched or not is_inexact(node.dtype) or not needs_derivatives():
        return
    # The frames from the reader out to the function that Treadle called, and then the one that called Treadle.
    stack = [outer for outer, _ in traceback.walk_stack(frame)]
    frames = list(takewhile(_is_outside, stack))
    if not frames or _package(frames[-1]) == "numpy":  # NumPy's protocols are judged by their results
        return
    inside = len(frames)
    frames += islice(filter(_is_outside, stack[len(frames) :]), 1)
    # The user's code may be installed too. A function that was handed to Treadle, as in `grad(f)`, may be the user's
    # or a library's, and is trusted to log numbers but not to convert arrays.
    own = {_package(outer) for outer in frames[-1 if conversions is TO_ARRAY else -2 :]}
    user = next(outer for outer in frames if not _is_installed(outer) or _package(outer) in own)
    if user is not frame:
        reader: str | None = _package(frames[frames.index(user) - 1])
    else:
        reader = None if conversions is None else _implicit_reader(node, frame, conversions)
    if reader in ("math", "cmath"):
        warn(f"The {reader} module makes a constant of a value that is being differentiated. Use td.exp and its kin.")
    elif reader and not (discards_result(user) and frames.index(user) < inside):
        warn_of_escape(reader)


def warn_of_escape(reader: str) -> None:
    warn(
        f"The gradient does not pass through {reader}, which makes a constant of a value that is being "
        "differentiated. Use Treadle's own functions or td.custom_vjp, or if a constant is meant td.stop_gradient(x)."
    )


def _implicit_reader(node: Node, frame: FrameType, conversions: Collection[object]) -> str | None:
    """The compiled code that has read the node from within the user's frame, unless the user asked for that."""
    if is_assignment(frame):  # `losses[step] = loss` is a log
        return "an assignment into another library's array" if node.shape else None
    function = callee(frame)
    module = getattr(function, "__module__", None)
    if function is None or module == "builtins" or any(function is known for known in conversions):
        return None
    return module.partition(".")[0] if module else getattr(function, "__qualname__", "a compiled function")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_outside(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(PACKAGE)


def _is_installed(frame: FrameType) -> bool:
    return "site-packages" in frame.f_code.co_filename or "dist-packages" in frame.f_code.co_filename
