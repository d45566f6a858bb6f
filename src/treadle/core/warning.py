"""Warnings that point at the user's line."""

from __future__ import annotations

import sys
import warnings

from treadle.ir.scope import PACKAGE, here


def warn(message: str) -> None:
    """For what has a result by Treadle's rules, but hardly the one that was meant."""
    frame, level = sys._getframe(), 1
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message + here(), stacklevel=level)
