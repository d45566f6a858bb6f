"""The least time that this machine could take over a workload's arithmetic, or over its memory traffic."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rows import Workload

import treadle as td
from treadle.backends import load_backend

CHAINS = 12  # enough to hide the latency of two multiply-add units
TRIPS = 2_000_000


def _multiply_adds(lanes: int) -> str:
    vector = f"<{lanes} x float>"
    fma, step = f"@llvm.fma.v{lanes}f32", f"{vector} splat (float 0.5)"
    chains = range(CHAINS)
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "define void @spin(ptr %out) {\nentry:\nbr label %loop\nloop:",
        "%i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%a{n} = phi {vector} [splat (float {n}.0), %entry], [%b{n}, %loop]" for n in chains),
        *(f"%b{n} = call {vector} {fma}({vector} %a{n}, {step}, {step})" for n in chains),
        f"%next = add i64 %i, 1\n%done = icmp eq i64 %next, {TRIPS}\nbr i1 %done, label %end, label %loop\nend:",
        *(f"store volatile {vector} %b{n}, ptr %out, align 4" for n in chains),
        "ret void\n}",
    ]
    return "\n".join(lines)


def ceiling(workload: Workload) -> tuple[Callable[[], object], float]:
    """Something to time, and how many of the workload it stands for."""
    if not workload.flops:
        x, negate = td.zeros(workload.traffic // workload.passes // 8), td.jit(td.negative)
        td.eval(x)
        return lambda: td.eval(negate(x)), 1 / workload.passes

    backend, threads = load_backend("cpu"), int(os.environ["TREADLE_NUM_THREADS"])
    lanes, pool = backend.machine.lanes(td.float32), ThreadPoolExecutor(threads)
    library = backend.linker.link(_multiply_adds(lanes), ["spin"])

    def spin(_: int) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("spin"))((ctypes.c_float * lanes)())

    return lambda: list(pool.map(spin, range(threads))), 2 * lanes * CHAINS * TRIPS * threads / workload.flops
