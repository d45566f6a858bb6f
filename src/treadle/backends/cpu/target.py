"""The processor that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from treadle.ir.dtypes import DType


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


def host_target() -> Target:
    """This processor, with nothing beyond AVX2 if `TREADLE_CPU=avx2`."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    restriction = os.environ.get("TREADLE_CPU", "")
    if restriction == "avx2" and features.get("avx2") and features.get("fma"):
        return Target(triple, "x86-64-v3", "", 32, 16)
    if restriction:
        raise ValueError(f'TREADLE_CPU can only be "avx2", on a processor that has it, but it is "{restriction}".')
    if features.get("avx512vl"):
        width, registers = 64, 32
    elif features.get("avx"):
        width, registers = 32, 16
    else:
        width, registers = 16, 16 if triple.startswith("x86") else 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), width, registers)
