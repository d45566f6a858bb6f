"""Programs outside this process: dumps, object files and ONNX."""

from __future__ import annotations

from treadle.program.program import Program
from treadle.storage.atomic import PathLike


def load_program(path: PathLike) -> Program:
    """The program that `dump` wrote. The file is verified first, and nothing in it is executed."""
    from treadle.shipping.load import load  # only now, so that importing Treadle stays quick

    return load(path)
