"""A schedule, for people to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from treadle.compiler.schedule.costs import Value, flops
from treadle.compiler.stages.kernel import Kernel, Schedule
from treadle.compiler.stages.regions import Loop, Region
from treadle.compiler.stages.stage import Stage
from treadle.ir.scope import RECOMPUTED


def explain(schedule: Schedule, value: Value, temporaries: int, peak: int) -> str:
    """A report of the schedule's kernels, memory and copies. `value` gives the sizes at which bytes are counted."""
    copies = list(_copies(schedule))
    count = len(_with_work(schedule))
    lines = [
        f"{count} kernel{'s' * (count != 1)}, of {sum(flops(stage, value) for stage in schedule.stages):,} FLOPs",
        f"planned memory: {peak:,} bytes, of which {temporaries:,} are temporaries",
        f"copies that remain: {len(copies)}",
        *(f"  {_bytes_written(s, value):,} bytes: {s.nodes[0].op_name}" for s in copies),
    ]
    if repeated := list(_repeated(schedule, value)):
        costs: defaultdict[str, list[int]] = defaultdict(list)
        for stage, cost in repeated:
            costs[f"{stage.nodes[0].op_name} ({stage.nodes[0].source})"].append(cost)
        lines.append(f"recomputed: {len(repeated)} values, at a cost of {sum(cost for _, cost in repeated):,} FLOPs")
        lines += [f"  {len(each)} x {name}: {sum(each):,} FLOPs" for name, each in costs.items()]
    return "\n".join([*lines, *_lines(schedule, "")])


def _repeated(schedule: Schedule, value: Value) -> Iterator[tuple[Stage, int]]:
    """The stages that recompute values, each with its total FLOPs."""
    for stage in schedule.stages:
        if stage.is_repeated or RECOMPUTED in stage.nodes[0].scope.names:
            yield stage, flops(stage, value)
        elif isinstance(stage, Region):
            trips = value(stage.trips) if isinstance(stage, Loop) and stage.trips is not None else 1
            yield from ((inner, cost * trips) for body in stage.bodies for inner, cost in _repeated(body, value))


def _bytes_written(stage: Stage, value: Value) -> int:
    return sum(value(stage.touched(access)) * access.tensor.dtype.itemsize for access in stage.writes)


def _with_work(schedule: Schedule) -> list[tuple[Kernel, list[Stage]]]:
    """The kernels and their stages, less the copies that have nothing to do when the caller donates what it can."""
    owners = schedule.shared_memory()

    def is_idle(stage: Stage) -> bool:
        if not stage.is_copy:
            return False
        target, source = (owners.get(tensor, tensor) for tensor, _ in stage.accesses)
        return target is source

    kernels = ((kernel, [stage for stage in kernel.stages if not is_idle(stage)]) for kernel in schedule.kernels)
    return [(kernel, stages) for kernel, stages in kernels if stages]


def _copies(schedule: Schedule) -> Iterator[Stage]:
    for stage in (stage for _, stages in _with_work(schedule) for stage in stages):
        if stage.kind == "copy":
            yield stage
        for body in stage.bodies if isinstance(stage, Region) else ():
            yield from _copies(body)


def _lines(schedule: Schedule, indent: str) -> Iterator[str]:
    for number, (kernel, stages) in enumerate(_with_work(schedule)):
        yield f"{indent}kernel {number}: {kernel.rows} rows"
        for stage in stages:
            node, *fused = stage.nodes
            place = ", kept in cache" if stage.target in schedule.local and len(kernel.stages) > 1 else ""
            yield f"{indent}  {stage.kind} {list(stage.extents)}{place}: {node.op_name} ({node.source})"
            if names := [node.op_name for node in reversed(fused) if node.inputs]:
                yield f"{indent}    fused: {', '.join(names)}"
            for body in stage.bodies if isinstance(stage, Region) else ():
                yield from _lines(body, indent + "    ")
