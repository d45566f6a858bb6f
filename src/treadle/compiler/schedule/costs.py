"""What a kernel is made of, and how much arithmetic and memory traffic one run of it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.regions import Loop, Region, within
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.shapes.sizes import Size

Value = Callable[[Size], int]


class Summary(NamedTuple):
    kernel: Kernel
    name: str  # that of its most expensive stage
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


def flops(stage: Stage, value: Value) -> int:
    """A stage's floating-point operations. A loop of unknown length counts one step, and a branch its costliest arm."""
    if isinstance(stage, Region):
        once = max(sum(flops(inner, value) for inner in body.stages) for body in stage.bodies)
        return once * (value(stage.trips) if isinstance(stage, Loop) and stage.trips is not None else 1)
    return value(stage.flops)


def _traffic(kernel: Kernel, value: Value) -> int:
    """The bytes of each tensor that the kernel touches, counted once, less those that it both writes and reads."""
    touched: dict[Tensor, int] = {}
    for stage in kernel.stages:
        for access in stage.accesses:
            tensor = access.tensor
            touched[tensor] = min(touched.get(tensor, 0) + value(stage.touched(access)), value(tensor.size))
    passed = {tensor for stage in kernel.stages[1:] for tensor, _ in stage.reads if tensor in kernel.written}
    return sum(count * tensor.dtype.itemsize for tensor, count in touched.items() if tensor not in passed)
