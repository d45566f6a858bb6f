"""Tiny machines for the random programs to be compiled for, and which of the compiler's paths a program takes."""

from contextlib import contextmanager
from functools import cache

import treadle as td
from treadle.backends import load_backend
from treadle.backends.cpu.loops.nest_code import NestCode
from treadle.backends.cpu.program_cache import ProgramCache
from treadle.backends.cpu.routines.gemm import GemmCode, Sizes
from treadle.backends.cpu.routines.registry import ROUTINES
from treadle.compiler.machine import Machine
from treadle.compiler.routines.gemm import mixed_matmul
from treadle.compiler.routines.microkernels import FEW_ROWS
from treadle.compiler.stages.counts import Count, typical
from treadle.compiler.steps.steps import SCRATCH, Choose, ForEach, FusedLoop, Launch, Repeat, Wavefront, walk
from treadle.primitives.indexing import concatenate
from treadle.rewrites.selection import selection
from treadle.rewrites.while_loop import While
from treadle.runtime.code_cache import CodeCache

#: None is the host.
MACHINES = [
    None,
    None,
    Machine(
        16,
        16,
        frozenset({"bf16"}),
        l1_bytes=1024,
        l2_bytes=4096,
        threads=3,
        dispatch_cycles=20,
        enough_rows=2,
        scratch_bytes=14_000,
        gemm_rows=2,
        reduction_chunk=8,
        max_kept_elements=0,
    ),
    Machine(
        32,
        16,
        frozenset({"pmaddubsw"}),
        l1_bytes=2048,
        l2_bytes=1 << 16,
        threads=2,
        dispatch_cycles=400,
        enough_rows=2,
        scratch_bytes=22_000,
        gemm_rows=4,
        reduction_chunk=64,
        max_kept_elements=1000,
    ),
    Machine(
        64,
        32,
        frozenset({"bf16", "vnni"}),
        l1_bytes=4096,
        l2_bytes=1 << 15,
        threads=5,
        dispatch_cycles=4000,
        enough_rows=4,
        scratch_bytes=1 << 20,
        gemm_rows=8,
        reduction_chunk=128,
    ),
    Machine(
        16,
        32,
        frozenset({"dotprod"}),
        l1_bytes=4096,
        l2_bytes=1 << 15,
        threads=2,
        dispatch_cycles=1000,
        enough_rows=2,
        scratch_bytes=1 << 17,
        gemm_rows=4,
        reduction_chunk=32,
    ),
]
#: The paths that have been compiled for the machines that were drawn.
reached = set()


@cache
def _stream(machine):
    host = load_backend("cpu")
    backend = host.for_machine(machine or host.machine)
    plan, backend.programs = backend.plan, ProgramCache(CodeCache(None), "")

    def noting(*arguments):
        made = plan(*arguments)
        reached.update(name for name, test in PATHS.items() for step in walk(sum(made.steps, ())) if test(step))
        reached.update(name for name, test in ALGORITHMS.items() if any(map(test, made.schedule.graph.nodes())))
        return made

    backend.plan = noting
    return td.Stream(td.cpu, backend)


@contextmanager
def compiled_for(machine):
    with td.stream(_stream(machine) if td.default_device() == td.cpu else None):
        yield


def launch(test):
    return lambda step: isinstance(step, Launch) and test(step, *map(typical, step.blocking[:3]))


def call(kind, test=lambda call: True):
    return lambda step: isinstance(step, Launch) and any(isinstance(x.code, kind) and test(x) for x in step.calls)


def gemm(test):
    return call(GemmCode, lambda x: test(x.code.driver, Sizes(*map(typical, x.sizes[: len(Sizes._fields)]))))


def nest(test):
    return call(NestCode, lambda x: test(x.code))


PATHS = {
    **{
        f"the routine {routine.op.name}": call(code, lambda x, code=code: type(x.code) is code)
        for routine, code in ROUTINES.items()
        if "treadle" in code.__module__
    },
    "threads": launch(lambda step, rows, block, is_parallel: is_parallel and block < rows),
    "stages that take turns on blocks": launch(lambda step, rows, block, _: len(step.calls) > 1 and block < rows),
    "blocks in scratch memory": call(object, lambda x: any(place.slot == SCRATCH for place in x.operands)),
    "blocks that fit scratch memory at some sizes": call(
        object, lambda x: any(isinstance(p.slot, Count) for p in x.operands)
    ),
    "a GEMM with an epilogue": lambda step: call(GemmCode)(step) and len(step.calls) > 1,
    "a GEMM of several passes": gemm(lambda driver, size: size.inner * driver.left.itemsize > driver.blocks.deep_kc),
    "a GEMM of several blocks of rows": gemm(lambda driver, size: size.rows > driver.blocks.mc),
    "a GEMM whose columns are shared out": gemm(lambda driver, size: size.group_columns < size.columns),
    "a GEMM that packs its left operand": gemm(
        lambda driver, size: not driver.by_tables and size.left_inner_stride != 1
    ),
    "a GEMM that transposes its right operand": gemm(lambda driver, size: size.right_column_stride > 1),
    "a GEMM that converts an operand": gemm(lambda driver, size: driver.right is not driver.kernel.operand),
    "a GEMM of dot products": gemm(
        lambda driver, size: driver.streams == "right" and size.rows <= FEW_ROWS and size.inner >= 2 * driver.lanes
    ),
    "a GEMM on operands where they lie": gemm(lambda driver, size: driver.is_strided),
    "a GEMM on a dump's panels": gemm(lambda driver, size: size.panel_stride and not driver.is_packed),
    "a GEMM on packed weights": gemm(lambda driver, size: driver.is_packed),
    "a GEMM on windows": gemm(lambda driver, size: driver.by_tables),
    "a batch of GEMMs": call(GemmCode, lambda x: not x.code.driver.by_tables and x.sizes[len(Sizes._fields) + 2] != 0),
    "transposed tiles": nest(lambda code: code.walk.is_tiled),
    "a reduction in uneven chunks": nest(lambda code: code.ragged),
    "peeled borders": nest(lambda code: code.walk.peeled),
    "a check inside an access": nest(
        lambda code: any(x.kind == "require" for x in code.body) and any(at.loaded for _, at in code.accesses)
    ),
    "a tuple reduction": nest(lambda code: code.reduced and len(code.results) > 1),
    "interleaved results": nest(lambda code: code.interleaves),
    "components as scalars": nest(lambda code: len(code.results) > 4),
    "lanes that are stored in turn": nest(lambda code: code.walk.stores_in_turn and code.walk.vector_axis is not None),
    "a fused loop": lambda step: isinstance(step, FusedLoop) and isinstance(step.loop, Repeat),
    "time tiling on several threads": lambda step: isinstance(step, Wavefront) and step.tasks > 1,
    "a parallel loop": lambda step: isinstance(step, ForEach),
    "a double-buffered loop": lambda step: isinstance(step, Choose) and step.is_boolean,
}
ZERO_POINT = "a zero point as one more row of bytes"
#: The paths that show in the compiled graph, and not in its steps.
ALGORITHMS = {
    ZERO_POINT: lambda node: node.op is mixed_matmul and node.attrs[0].depth == 4 and node.shape[-2] == 1,
    "attention in blocks": lambda node: isinstance(node.op, While) and "attention" in node.op_name,
    "top_k by blocks": lambda node: node.op is selection and node.inputs[0].op is concatenate,
}
