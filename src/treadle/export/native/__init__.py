"""A program as an object file, a C header and a file of weights."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from treadle.backends import load_backend
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.compiler import CpuScheduler
from treadle.backends.cpu.llvm.generator import Generator
from treadle.backends.cpu.llvm.target import host_target, named_target
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.stages.regions import Host, within
from treadle.export.native.entry_points import EntryPoints
from treadle.export.native.header import header_for
from treadle.export.native.interface import Interface
from treadle.ir.scope import here
from treadle.program.program import Program
from treadle.runtime.backend import Options
from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.files import as_path


def export_native(program: Program, directory: PathLike, name: str, target: str | None) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(f'export_native needs a name that suits C, such as "my_model", but got {name!r}.{here()}')
    folder, processor = (
        Path(as_path("export_native", directory)),
        host_target() if target is None else named_target(target),
    )
    interface = Interface(program, name)
    backend, config = load_backend("cpu"), program._memory_config
    assert isinstance(backend, CpuBackend)
    if config and interface.sizes:
        raise NotImplementedError(
            "export_native needs fixed sizes to follow a sublinear_memory_config, since each size has its own plan. "
            f"Trace without dynamic sizes, or use td.checkpoint.{here()}"
        )
    machine = replace(backend.machine, threads=1) if target is None else processor.machine()
    schedule = CpuScheduler(machine).schedule(interface.graph, Options(updates=interface.updates, sublinear=config))
    _refuse_host_steps(schedule)
    code = EntryPoints(interface, schedule, processor, machine)

    texts = code.texts()
    with backend.linker.barrier.holding():
        machine_code = Generator(processor).object_code(texts, code.exported)
    header = header_for(interface, code.statuses, processor).encode()

    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:  # none is replaced until all are written
        for suffix, parts in (("h", [header]), ("o", [machine_code]), ("weights", interface.weights.parts())):
            file = files.enter_context(atomic_write(folder / f"{name}.{suffix}"))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())


def _refuse_host_steps(schedule: Schedule) -> None:
    nodes = [stage.nodes[0] for stage in within(schedule.stages) if isinstance(stage, Host)]
    if nodes:
        raise NotImplementedError(
            "export_native cannot export ops that run in Python: those that linalg leaves to LAPACK, prints, "
            "callbacks, collectives, and kernels with interpret=True. Compute them outside the function, or remove "
            "them. This program has:" + "".join(dict.fromkeys(f"\n{node.op_type}{node.place()}" for node in nodes))
        )
