"""What a kernel is made of, and how much arithmetic and memory traffic one run of it takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from treadle.compiler.schedule.grouping import Kernel
from treadle.compiler.stages.regions import Control, Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Stage, Tensor
from treadle.ir.dtypes import is_inexact
from treadle.ir.shapes.sizes import Size, product

Value = Callable[[Size], int]


class Summary(NamedTuple):
    kernel: Kernel
    name: str  # that of its dearest stage
    op_names: tuple[str, ...]
    sources: tuple[str, ...]
    flops: int
    bytes: int


def summarize(kernel: Kernel, value: Value) -> Summary:
    stages = sorted(within(kernel.stages), key=lambda stage: -value(stage.cycles))
    nodes = [node for stage in stages for node in stage.nodes if node.inputs or node is stage.nodes[0]]
    names, sources = (tuple(dict.fromkeys(texts)) for texts in zip(*((node.op_name, node.source) for node in nodes)))
    return Summary(
        kernel, names[0], names, sources, sum(flops(s, value) for s in kernel.stages), _traffic(kernel, value)
    )


def within(stages: Sequence[Stage]) -> Iterator[Stage]:
    """The stages, and those nested in them."""
    for stage in stages:
        yield stage
        for body in stage.bodies if isinstance(stage, Region) else ():
            yield from within(body.stages)


def flops(stage: Stage, value: Value) -> int:
    """Each operation on floats counts as one. A loop of unknown length counts one step, and a branch its dearest."""
    if isinstance(stage, Region):
        once = max(sum(flops(inner, value) for inner in body.stages) for body in stage.bodies)
        return once * (value(stage.trips) if isinstance(stage, Loop) and stage.trips is not None else 1)
    if isinstance(stage, Nest):
        each = sum(step.kind == "apply" and is_inexact(step.dtype) and step.detail[0].cost > 0 for step in stage.body)
        return value(product(stage.extents)) * (each + (stage.combine is not None and is_inexact(stage.target.dtype)))
    return 2 * value(product(stage.extents)) if isinstance(stage, Gemm) else 0


def _traffic(kernel: Kernel, value: Value) -> int:
    """The bytes of each tensor that it touches, once, less those that it both makes and uses."""
    touched: dict[Tensor, int] = {}
    for stage in kernel.stages:
        for tensor, at in stage.accesses:
            moving = (extent for extent, stride in zip(stage.extents, at.strides) if stride != 0 or at.loaded)
            count = value(tensor.size) if isinstance(stage, Control) else value(product(moving))
            touched[tensor] = min(touched.get(tensor, 0) + count, value(tensor.size))
    passed = {tensor for stage in kernel.stages[1:] for tensor, _ in stage.reads if tensor in kernel.written}
    return sum(count * tensor.dtype.itemsize for tensor, count in touched.items() if tensor not in passed)
