"""Who is calling Treadle, as far as a traceback would show. Only warnings depend on this, and never a result."""

from __future__ import annotations

import linecache
import re
import traceback
from itertools import islice, takewhile
from types import FrameType, ModuleType

from treadle.ir.scope import PACKAGE


def library_behind(frame: FrameType, trusts_function: bool) -> str | None:
    """The module that the user's code called to get to this frame, or None if the frame is the user's own.

    The user's code may be installed too. It is that which called Treadle, and with `trusts_function` also the
    function that Treadle called in turn. What NumPy does for one of Treadle's protocols counts as Treadle's doing.
    """
    stack = [outer for outer, _ in traceback.walk_stack(frame)]
    frames = list(takewhile(_is_outside, stack))
    if not frames or _package(frames[-1]) == "numpy":
        return "treadle"
    frames += islice(filter(_is_outside, stack[len(frames) :]), 1)
    own = {_package(outer) for outer in frames[-2 if trusts_function else -1 :]}
    library = list(takewhile(lambda outer: _is_installed(outer) and _package(outer) not in own, frames))
    return _module(library[-1]) if library else None


def mentioned(frame: FrameType) -> set[int]:
    """The ids of the variables, and of the members of modules, that the expression names.

    Where there is no source, as under `python -c`, the whole function stands for the expression.
    """
    code = frame.f_code
    names = re.findall(r"\w+", _expression(frame)) or (*code.co_names, *code.co_varnames, *code.co_freevars)
    scopes = [frame.f_locals, frame.f_globals, frame.f_builtins]
    values = [scope[name] for scope in scopes for name in names if name in scope]
    modules = [vars(value) for value in values if isinstance(value, ModuleType)]
    return {*map(id, values), *(id(module[name]) for module in modules for name in names if name in module)}


def _expression(frame: FrameType) -> str:
    """The text that a traceback would underline, as far as the end of its first line."""
    line, last_line, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    text = linecache.getline(frame.f_code.co_filename, line or 0).encode()
    return text[start : end if last_line == line else None].decode(errors="ignore")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _is_outside(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(PACKAGE)


def _is_installed(frame: FrameType) -> bool:
    return "site-packages" in frame.f_code.co_filename or "dist-packages" in frame.f_code.co_filename
