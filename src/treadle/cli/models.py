"""An ONNX model as the program that a command takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from treadle.cli.inputs import sizes_from
from treadle.importers import from_onnx
from treadle.importers.common import Input
from treadle.ir.errors import TraceError
from treadle.program.jit import jit
from treadle.program.program import Program
from treadle.program.signature import ShapeDtype

if TYPE_CHECKING:
    from treadle.importers.onnx.module import OnnxModule


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


class Model:
    """It takes its inputs by name, and gives a dict of its outputs."""

    def __init__(self, path: str) -> None:
        self._module = cast("OnnxModule", from_onnx(path))
        self._inputs: list[Input] = []
        for x in self._module._model.inputs:
            if not isinstance(x, Input) or x.shape is None:
                raise ValueError(f"The input {getattr(x, 'name', x)!r} of {path} is no tensor of a known rank.")
            self._inputs.append(x)

    @property
    def function(self) -> Callable[..., dict[str, Any]]:
        def model(**inputs: Any) -> dict[str, Any]:
            results = self._module(**inputs)
            return dict(zip(self._module._model.graph.outputs, results if isinstance(results, tuple) else [results]))

        return model

    def signature(self) -> Program:
        """A program that takes the same inputs, and does nothing."""
        return jit(lambda **inputs: None).trace(**self._types([]))

    def program(self, settings: Sequence[str]) -> Program:
        """Each named dimension is a dynamic size, unless a `NAME=N` setting fixes it."""
        return self.traced(self._types(settings))

    def traced(self, inputs: dict[str, Any]) -> Program:
        try:
            return jit(self.function).trace(**inputs)
        except TraceError as error:
            place = " ".join(getattr(error, "__notes__", [])[:1])
            raise ValueError(f"A shape in this model depends on values, so only `run` can take it. {place}") from None

    def _types(self, settings: Sequence[str]) -> dict[str, ShapeDtype]:
        def named(x: Input, axis: int, size: int | str | None) -> int | str:
            return (
                size
                if isinstance(size, int)
                else re.sub(r"\W|^(?=\d)", "_", size or f"{x.name}_{axis}", flags=re.ASCII)
            )

        shapes = [[named(x, *pair) for pair in enumerate(x.shape or ())] for x in self._inputs]
        fixed = sizes_from(settings, [*dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))])
        return {
            x.name: ShapeDtype([fixed.get(str(n), n) for n in shape], x.dtype) for x, shape in zip(self._inputs, shapes)
        }
