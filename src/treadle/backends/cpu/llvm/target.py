"""The processor that code is generated for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from treadle.compiler.machine import Machine
from treadle.ir.scope import here
from treadle.runtime.platform.native import System, system_of

_APPLE = ("apple-m1", "apple-m2", "apple-m3", "apple-m4")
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
        ("generic", "cortex-a53", "cortex-a72", "cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2", *_APPLE),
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
}
#: Those features of the processors that have more than AVX2.
_FEATURES = {
    **dict.fromkeys(("icelake-server", "sapphirerapids", "znver4", "znver5"), "+avx512vnni"),
    "alderlake": "+avxvnni",
    **dict.fromkeys(("cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2", *_APPLE), "+dotprod"),
}
#: These instructions of AMD's have no AVX encoding. LLVM shuffles masks with them, and a mix of encodings stalls.
_SLOW_AMONG_AVX = "sse4a"
_FAMILIES = {"x86_64": "x86_64", "x86-64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
#: The rest of the triple, for each way to name a system.
_SYSTEMS = {
    r"|(-unknown|-pc)?-linux(-gnu)?": "unknown-linux-gnu",
    r"(-unknown|-pc)?-linux-musl": "unknown-linux-musl",
    r"(-apple)?-(macosx?|darwin)": "apple-macosx11.0.0",
    r"(-pc)?-windows(-msvc)?": "pc-windows-msvc",
    r"(-pc)?-windows-gnu|-w64-mingw32": "pc-windows-gnu",
}
_NAME = re.compile(rf"({'|'.join(_FAMILIES)})([^:]*)(?::(.*))?")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int

    @property
    def family(self) -> str:
        name = self.triple.partition("-")[0]
        return _FAMILIES.get(name, name)

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def dot_products(self) -> frozenset[str]:
        features = self.features.split(",")
        return frozenset(name for feature, name in _DOT_PRODUCTS.items() if feature in features)

    def machine(self, l1_bytes: int = Machine.l1_bytes, l2_bytes: int = Machine.l2_bytes) -> Machine:
        """The `Machine` for this processor, given the cache sizes, which its name does not determine."""
        # Cycles are estimated as for AVX-512, so narrower vectors make a smaller count worth sharing.
        dispatch_cycles = Machine.dispatch_cycles * self.vector_bytes // 64
        machine = Machine(self.vector_bytes, self.vector_registers, self.dot_products, dispatch_cycles=dispatch_cycles)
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
    if __cpu_features__.get("ASIMDDP"):  # which LLVM does not list
        features["dotprod"] = True
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), width, registers)


def named_target(name: str) -> Target:
    """A family of processors, such as "aarch64". A system may follow, or else it is Linux, and then a processor."""
    found = _NAME.fullmatch(name) if isinstance(name, str) else None
    system = found and next((rest for pattern, rest in _SYSTEMS.items() if re.fullmatch(pattern, found[2])), None)
    if not found or not system or ("windows" in system and _FAMILIES[found[1]] != "x86_64"):
        raise ValueError(
            'A target is "x86_64" or "aarch64" for Linux, "aarch64-macos", "x86_64-macos", "x86_64-windows", or the '
            f'triple of one, and may end in a processor, as "aarch64:cortex-a72" does. But got {name!r}.{here()}'
        )
    family = _FAMILIES[found[1]]
    known = _PROCESSORS[family]
    default = _APPLE[0] if family == "aarch64" and "apple" in system else next(iter(known))
    cpu = default if found[3] is None else found[3]
    if cpu not in known:
        raise ValueError(f"The processors of {family} are {', '.join(known)}, but got {cpu!r}.{here()}")
    listed = "+avx2" * (known[cpu][0] >= 32), _FEATURES.get(cpu), f"-{_SLOW_AMONG_AVX}" * cpu.startswith("znver")
    features = ",".join(filter(None, listed))
    return Target(f"{family}-{system}", cpu, features, *known[cpu])
