"""What a model's inputs and outputs are called, and what it demands of the inputs' sizes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from treadle import tree
from treadle.export.onnx.builder import Builder
from treadle.export.onnx.tensors import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.ir.shapes.polynomials import Operation, as_linear
from treadle.ir.shapes.shape_env import SizeGuard
from treadle.ir.shapes.sizes import Shape, Symbolic, names_in, simplest
from treadle.program.signature import Form


def _dotted(path: str) -> str:
    """`['layers'][0]` as `.layers.0`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path)


def argument_names(form: Form) -> list[str]:
    """The names of the arrays, and then of the distinct refs."""
    positional, keywords = form.whole.children
    names = [f"input{_dotted(path)}" for path in positional.paths()] + [_dotted(path)[1:] for path in keywords.paths()]
    return [names[n] for n in form.passed]


def result_names(structure: tree.Structure) -> list[str]:
    return [f"output{_dotted(path)}" for path in structure.paths()]


def read_sizes(
    builder: Builder, inputs: Sequence[Tensor], shapes: Sequence[Shape], guards: Sequence[SizeGuard]
) -> list[Tensor]:
    """Finds each named size as `ShapeEnv.match` does. Gives an alarm for each guard that a runtime does not check."""
    builder.label = "sizes"
    axes = [
        (f"axis {axis} of {x.name}", x.op("Shape", dtype=int64).op("Gather", builder.size(axis)), size)
        for x, shape in zip(inputs, shapes)
        for axis, size in enumerate(map(simplest, shape))
        if isinstance(size, Symbolic)
    ]
    demands = []
    for what, actual, size in axes:
        match as_linear(size.terms):
            case name, scale, offset if not isinstance(name, Operation) and name not in builder.named_sizes:
                builder.named_sizes[name] = actual if (offset, scale) == (0, 1) else (actual - offset) // scale
                if (offset, scale) == (0, 1):
                    continue
        demands.append((what, actual, size))
    if missing := {name for *_, size in axes for name in names_in(size.terms)}.difference(builder.named_sizes):
        raise ShapeError(f"export_onnx needs an axis that gives the size {min(missing)}, but none does.{here()}")

    broken = {f"{what} to be {size}": actual.ne(builder.size(size)) for what, actual, size in demands}
    broken |= {x.text: builder.size(x.size) < 0 if x.is_nonnegative else builder.size(x.size).eq(0) for x in guards}
    return [builder.alarm(flag, f"The trace needs {demand}.") for demand, flag in broken.items()]
