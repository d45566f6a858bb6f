"""Programs as ONNX models. docs/onnx.md says what is promised of them."""

from __future__ import annotations

from importlib.util import find_spec

from treadle.ir.scope import here
from treadle.program.program import Program
from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.files import as_path


def export_onnx(program: Program, path: PathLike) -> None:
    path = as_path("export_onnx", path)
    if find_spec("onnx") is None:
        raise ModuleNotFoundError(f'export_onnx needs the onnx package. Install "treadle[onnx]".{here()}', name="onnx")
    from treadle.export.onnx.model import serialized

    content = serialized(program)
    with atomic_write(path) as file:
        file.write(content)
