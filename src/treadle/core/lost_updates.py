"""Warning when nothing uses the result of `x.at[index].set(value)`, as when it is written as a statement.

The result starts with its `_node` slot empty. Any use reads that slot, and so reaches `Array.__getattr__`, which
fills it and drops a weak reference. So the reference's callback runs only for a result that dies untouched.
"""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from functools import partial
from types import FrameType

from treadle.core.array import Array, wrap
from treadle.core.warning import PendingWarning
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, line_of

_MESSAGE = (
    "This update is lost: x.at[index] gives a changed copy, even of a ref, and nothing uses that. "
    "To write, use x[index] = value or x[index] += value, or keep the result."
)
#: Marks the latest update. An earlier one that dies as its variable is assigned this one was not a statement.
_latest = [object()]


def wrap_update(node: Node, is_of_ref: bool, message: str = _MESSAGE) -> Array:
    """A handle on the result of an update, which warns if it is dropped unused."""
    array, warning = wrap(node), PendingWarning(message)
    _latest[0] = mark = object()
    array._untouched = node, weakref.ref(array, partial(_dropped, warning, mark, is_of_ref))
    del array._node
    return array


def touch(array: Array) -> None:
    """Give the result of an update its node, unless another thread just has."""
    with suppress(AttributeError):
        array._node, _ = array._untouched
        del array._untouched


def _dropped(warning: PendingWarning, mark: object, is_of_ref: bool, _: object) -> None:
    """Warn of an unused update, unless it is an array's that was kept in a variable, as a loop's last may be."""
    frame = sys._getframe().f_back
    if frame and mark is _latest[0] and (is_of_ref or _is_finishing_statement(frame, warning)):
        trace = current.get().trace
        if trace is None:
            warning.give()
        else:  # where a filter can make an exception of it, as it cannot in a callback
            trace.warnings.append(warning.give)


def _is_finishing_statement(frame: FrameType, warning: PendingWarning) -> bool:
    """Whether the frame has gone past the call that made the update, but not on to a later line."""
    code, offset = warning.source
    return frame.f_code is code and frame.f_lasti > offset and (frame.f_lineno or 0) <= line_of(warning.source)
