"""The processor that code is generated for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from treadle.compiler.machine import Machine
from treadle.ir.scope import here

#: The bytes and the number of vector registers of each processor, of which the first is its family's default.
#: LLVM ends the process on a name that it does not know, so only these reach it.
_PROCESSORS = {
    "x86_64": {
        **dict.fromkeys(("x86-64-v3", "haswell", "skylake", "alderlake", "znver2", "znver3"), (32, 16)),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512", "icelake-server", "sapphirerapids"), (64, 32)),
        **dict.fromkeys(("znver4", "znver5"), (64, 32)),
        **dict.fromkeys(("x86-64", "x86-64-v2"), (16, 16)),
    },
    "aarch64": dict.fromkeys(
        ("generic", "cortex-a53", "cortex-a72", "cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2", "apple-m1"),
        (16, 32),
    ),
}
#: The `Machine.dot_products` that each of LLVM's features gives.
_DOT_PRODUCTS = {
    "+avx2": "pmaddubsw",
    "+avx512vnni": "vnni",
    "+avxvnni": "vnni",
    "+avx512bf16": "bf16",
    "+dotprod": "dotprod",
    "+i8mm": "i8mm",
}
#: Those features of the processors that have more than AVX2.
_FEATURES = {
    **dict.fromkeys(("icelake-server", "sapphirerapids", "znver4", "znver5"), "+avx512vnni"),
    "alderlake": "+avxvnni",
    **dict.fromkeys(("cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2", "apple-m1"), "+dotprod"),
}
#: These instructions of AMD's have no AVX encoding. LLVM shuffles masks with them, and a mix of encodings stalls.
_SLOW_AMONG_AVX = "sse4a"
_FAMILIES = {"x86_64": "x86_64", "x86-64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_NAME = re.compile(rf"({'|'.join(_FAMILIES)})(?:(?:-unknown|-pc)?-linux(?:-(gnu|musl))?)?(?::(.*))?")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int

    def machine(self, l1_bytes: int = Machine.l1_bytes, l2_bytes: int = Machine.l2_bytes) -> Machine:
        """The `Machine` for this processor, given the cache sizes, which its name does not determine."""
        features = self.features.split(",")
        dot_products = frozenset(name for feature, name in _DOT_PRODUCTS.items() if feature in features)
        # Cycles are estimated as for AVX-512, so narrower vectors make a smaller count worth sharing.
        dispatch_cycles = Machine.dispatch_cycles * self.vector_bytes // 64
        machine = Machine(self.vector_bytes, self.vector_registers, dot_products, dispatch_cycles=dispatch_cycles)
        return replace(machine, l1_bytes=l1_bytes, l2_bytes=l2_bytes, scratch_bytes=128 * l1_bytes)


def host_target() -> Target:
    """This processor, with nothing beyond AVX2 if `TREADLE_CPU=avx2`."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    restriction = os.environ.get("TREADLE_CPU", "")
    if restriction == "avx2" and features.get("avx2") and features.get("fma"):
        return Target(triple, "x86-64-v3", "+avx2", 32, 16)
    if restriction:
        raise ValueError(f'TREADLE_CPU can only be "avx2", on a processor that has it, but it is "{restriction}".')
    if _SLOW_AMONG_AVX in features:
        features[_SLOW_AMONG_AVX] = False
    if features.get("avx512vl"):
        width, registers = 64, 32
    elif features.get("avx"):
        width, registers = 32, 16
    else:
        width, registers = 16, 16 if triple.startswith("x86") else 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), width, registers)


def named_target(name: str) -> Target:
    """Linux on a family of processors, such as "aarch64" or "x86_64-linux-gnu". A processor may follow a colon."""
    found = _NAME.fullmatch(name) if isinstance(name, str) else None
    if found is None:
        raise ValueError(
            'A target is "x86_64" or "aarch64", or a Linux triple such as "aarch64-linux-gnu", and may end in a '
            f'processor, as "aarch64:cortex-a72" does. But got {name!r}.{here()}'
        )
    family = _FAMILIES[found[1]]
    known = _PROCESSORS[family]
    cpu = next(iter(known)) if found[3] is None else found[3]
    if cpu not in known:
        raise ValueError(f"The processors of {family} are {', '.join(known)}, but got {cpu!r}.{here()}")
    listed = "+avx2" * (known[cpu][0] >= 32), _FEATURES.get(cpu), f"-{_SLOW_AMONG_AVX}" * cpu.startswith("znver")
    features = ",".join(filter(None, listed))
    return Target(f"{family}-unknown-linux-{found[2] or 'gnu'}", cpu, features, *known[cpu])
