"""A schedule, for people to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from treadle.compiler.pipeline import Schedule
from treadle.compiler.schedule.costs import Value, flops
from treadle.compiler.schedule.grouping import Kernel
from treadle.compiler.stages.regions import Loop, Region
from treadle.compiler.stages.stage import Gemm, Nest, Stage, Tensor
from treadle.ir.scope import RECOMPUTED
from treadle.ir.shapes.sizes import product


def explain(schedule: Schedule, value: Value, temporaries: int, peak: int) -> str:
    """`value` gives the sizes at which the bytes are counted."""
    copies = list(_copies(schedule))
    count = sum(bool(_with_work(schedule, kernel)) for kernel in schedule.kernels)
    lines = [
        f"{count} kernel{'s' * (count != 1)}, of {sum(flops(stage, value) for stage in schedule.stages):,} FLOPs",
        f"planned memory: {peak:,} bytes, of which {temporaries:,} are temporaries",
        f"copies that remain: {len(copies)}",
        *(f"  {value(product(s.extents)) * s.target.dtype.itemsize:,} bytes: {s.nodes[0].op_name}" for s in copies),
    ]
    if repeated := list(_repeated(schedule, value)):
        costs: defaultdict[str, list[int]] = defaultdict(list)
        for stage, cost in repeated:
            costs[f"{stage.nodes[0].op_name} ({stage.nodes[0].source})"].append(cost)
        lines.append(f"recomputed: {len(repeated)} values, at a cost of {sum(cost for _, cost in repeated):,} FLOPs")
        lines += [f"  {len(each)} x {name}: {sum(each):,} FLOPs" for name, each in costs.items()]
    return "\n".join([*lines, *_lines(schedule, "")])


def _repeated(schedule: Schedule, value: Value) -> Iterator[tuple[Stage, int]]:
    """The stages that do work again, and their FLOPs in all."""
    for stage in schedule.stages:
        if stage.is_repeated or RECOMPUTED in stage.nodes[0].scope.names:
            yield stage, flops(stage, value)
        elif isinstance(stage, Region):
            trips = value(stage.trips) if isinstance(stage, Loop) and stage.trips is not None else 1
            yield from ((inner, cost * trips) for body in stage.bodies for inner, cost in _repeated(body, value))


def _with_work(schedule: Schedule, kernel: Kernel) -> list[Stage]:
    return [s for s in kernel.stages if not (isinstance(s, Nest) and s.is_copy and _shares_memory(schedule, s))]


def _copies(schedule: Schedule) -> Iterator[Stage]:
    for stage in (stage for kernel in schedule.kernels for stage in _with_work(schedule, kernel)):
        if _kind(stage) == "copy":
            yield stage
        for body in stage.bodies if isinstance(stage, Region) else ():
            yield from _copies(body)


def _lines(schedule: Schedule, indent: str) -> Iterator[str]:
    working = [(kernel, stages) for kernel in schedule.kernels if (stages := _with_work(schedule, kernel))]
    for number, (kernel, stages) in enumerate(working):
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
        return "matmul" if isinstance(stage, Gemm) else type(stage).__name__.lower()
    return "reduce" if stage.reduced else "copy" if len(stage.body) == 1 and stage.reads else "map"
