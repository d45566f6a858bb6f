"""How threads with caches cut a kernel's rows into tasks."""

from __future__ import annotations

from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Blocking, Routine, balanced
from treadle.compiler.stages.counts import Measure, Number, ceiling, larger, largest, less, quotient, select, smaller
from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.stage import Stage
from treadle.ir.shapes.sizes import product


def choose_blocking(kernel: Kernel, machine: Machine, measure: Measure) -> Blocking:
    stages, rows = kernel.stages, measure(kernel.rows)
    cycles = sum(measure(stage.cycles) for stage in stages)
    is_parallel = 0 if any(stage.is_ordered for stage in stages) else less(machine.dispatch_cycles, cycles)
    threads = select(is_parallel, smaller(machine.threads, ceiling(2 * cycles, machine.dispatch_cycles)), 1)
    routines = [stage for stage in stages if isinstance(stage, Routine)]
    if len(stages) == len(routines) == 1 and (own := routines[0].own_blocking(machine, measure, threads)):
        return own

    def in_kernel_rows(stage: Stage, own_rows: int) -> Number:
        return ceiling(own_rows * rows, measure(stage.rows))

    blocks = [in_kernel_rows(x, x.best_block(machine)) for x in routines if x.is_compute_bound]
    if not blocks:
        # The bytes of the widest tensor in one block. Where stages pass blocks on, those should stay in L1.
        budget = machine.l1_budget // 4 if len(stages) > 1 else machine.l2_bytes // 16
        nbytes = largest(measure(product(x.extents)) * (x.written * x.target.dtype.itemsize) for x in stages)
        blocks = [
            larger(quotient(budget * rows, nbytes), 1),
            *(in_kernel_rows(x, x.min_block(machine)) for x in stages),
        ]
    return Blocking(rows, balanced(rows, largest(blocks), threads), is_parallel * less(1, rows))
