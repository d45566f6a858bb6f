"""A schedule, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.compiler.buffers import pack
from treadle.compiler.control import Loop, Region
from treadle.compiler.schedule import Schedule
from treadle.compiler.stages import Nest, Product, Stage, Tensor
from treadle.ir.sizes import hint


def explain(schedule: Schedule) -> str:
    heading = f"{len(schedule.kernels)} kernels, with {_workspace(schedule):,} bytes of temporaries"
    return "\n".join([heading, *_lines(schedule, "")])


def _workspace(schedule: Schedule) -> int:
    stored = {tensor: span for tensor, span in schedule.lifetimes.items() if tensor not in schedule.local}
    _, own = pack((tensor, hint(tensor.nbytes), *span) for tensor, span in stored.items())
    regions = [stage for kernel in schedule.kernels for stage in kernel.stages if isinstance(stage, Region)]
    return own + max((_workspace(body) for region in regions for body in region.bodies), default=0)


def _lines(schedule: Schedule, indent: str) -> Iterator[str]:
    for number, kernel in enumerate(schedule.kernels):
        stages = [s for s in kernel.stages if not (isinstance(s, Nest) and s.is_copy and _shares_memory(schedule, s))]
        if stages:
            yield f"{indent}kernel {number}: {kernel.rows} rows"
        for stage in stages:
            node, *fused = stage.nodes
            place = ", kept in cache" if stage.target in schedule.local and len(kernel.stages) > 1 else ""
            yield f"{indent}  {_kind(stage)} {list(stage.extents)}{place}: {node.op_name} ({node.source})"
            if names := [node.op_name for node in reversed(fused) if node.inputs]:
                yield f"{indent}    fused: {', '.join(names)}"
            for body in stage.bodies if isinstance(stage, Region) else ():
                yield from _lines(body, indent + "    ")


def _shares_memory(schedule: Schedule, copy: Nest) -> bool:
    """Whether a copy has nothing to do, at least when the caller donates what it can."""
    donors = {schedule.outputs[slot]: schedule.inputs[donor] for slot, donor in schedule.donors.items()}

    def root(tensor: Tensor) -> Tensor:
        while home := schedule.homes.get(tensor) or donors.get(tensor):
            tensor = home
        return tensor

    return root(copy.target) is root(copy.reads[0].tensor)


def _kind(stage: Stage) -> str:
    if isinstance(stage, Loop) and stage.is_parallel:
        return "parallel loop"
    if not isinstance(stage, Nest):
        return "matmul" if isinstance(stage, Product) else type(stage).__name__.lower()
    return "reduce" if stage.reduced else "copy" if len(stage.body) == 1 and stage.reads else "map"
