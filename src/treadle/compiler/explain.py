"""A schedule, for people to read."""

from __future__ import annotations

from treadle.compiler.buffers import pack
from treadle.compiler.schedule import Schedule
from treadle.compiler.stages import Nest, Stage
from treadle.ir.sizes import hint


def explain(schedule: Schedule) -> str:
    stored = {tensor: span for tensor, span in schedule.lifetimes.items() if tensor not in schedule.local}
    _, workspace = pack((tensor, hint(tensor.nbytes), *span) for tensor, span in stored.items())
    lines = [f"{len(schedule.kernels)} kernels, with {workspace:,} bytes of temporaries"]
    for number, kernel in enumerate(schedule.kernels):
        lines.append(f"kernel {number}: {kernel.rows} rows")
        for stage in kernel.stages:
            node, *fused = stage.nodes
            place = ", kept in cache" if stage.target in schedule.local else ""
            lines.append(f"  {_kind(stage)} {list(stage.extents)}{place}: {node.op_name} ({node.source})")
            if names := [node.op_name for node in reversed(fused) if node.inputs]:
                lines.append(f"    fused: {', '.join(names)}")
    return "\n".join(lines)


def _kind(stage: Stage) -> str:
    if not isinstance(stage, Nest):
        return "matmul"
    return "reduce" if stage.reduced else "copy" if len(stage.body) == 1 and stage.reads else "map"
