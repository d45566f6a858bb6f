"""Programs outside this process: dumps, object files and ONNX."""

from __future__ import annotations

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from treadle.program.program import Exporters, Program
from treadle.storage.atomic import PathLike


def _on_first_use(name: str) -> Callable[..., Any]:
    """A function of this package, whose module is not imported until it is called. So Treadle imports quickly."""
    return lambda *args: resolve_name(f"{__name__}.{name}")(*args)


Program._exporters = Exporters(*map(_on_first_use, ("dump:dump", "native:export_native", "onnx:export_onnx")))


def load_program(path: PathLike) -> Program:
    """The program that `dump` wrote. The file is verified first, and nothing in it is executed."""
    return _on_first_use("load:load")(path)
