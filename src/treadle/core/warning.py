"""Warnings that point at the user's line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from treadle.ir.scope import PACKAGE, current, format_place, here, line_of

#: How many times `warn` has been called.
given = [0]


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package, and its stack level as the caller would give it."""
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Warn at the user's line, of a result that follows Treadle's rules but is probably not what was meant."""
    given[0] += 1
    warnings.warn(message + here(), stacklevel=_user_frame()[1])


class PendingWarning:
    """A warning about the user's present line, to be given later if it turns out to be due."""

    __slots__ = ("_globals", "_message", "_names", "source")

    def __init__(self, message: str) -> None:
        frame, _ = _user_frame()
        self.source = frame.f_code, frame.f_lasti
        self._message, self._names, self._globals = message, current.get().names, frame.f_globals

    def give(self) -> None:
        message = self._message + format_place(self.source, self._names)
        module, registry = (
            self._globals.get("__name__", "<string>"),
            self._globals.setdefault("__warningregistry__", {}),
        )
        warnings.warn_explicit(message, UserWarning, self.source[0].co_filename, line_of(self.source), module, registry)
