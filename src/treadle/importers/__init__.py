"""Models from PyTorch and ONNX, as rules over Treadle's public ops. Neither library is imported until it is needed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from treadle.ir.scope import here
from treadle.nn.module import Module

__all__ = ["from_onnx", "from_torch"]


def _require(function: str, package: str) -> None:
    if find_spec(package) is None:
        message = f'{function} needs the {package} package. Install "treadle[{package}]".{here()}'
        raise ModuleNotFoundError(message, name=package)


def from_onnx(path_or_model_proto: Any) -> Module:
    """An ONNX model as a module, whose parameters are its float initializers. Nothing in the file is executed.

    Call it with the graph's inputs, in order or by name. It returns one array, or a tuple.
    """
    _require("from_onnx", "onnx")
    from treadle.importers.onnx.module import imported

    return imported(path_or_model_proto)


def from_torch(
    module: Any, args: Any = (), kwargs: dict[str, Any] | None = None, *, dynamic_shapes: Any = None
) -> Module:
    """A PyTorch module or an `ExportedProgram` as a module with the same names, which no longer needs PyTorch.

    The other arguments are those of `torch.export.export`. The weights are copied.
    """
    _require("from_torch", "torch")
    from treadle.importers.torch.exporting import imported

    return imported(module, args, kwargs, dynamic_shapes)
