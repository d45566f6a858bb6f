"""How much of the machine this process may use."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def _control_groups(root: Path, membership: Path) -> Iterator[Path]:
    """The directories whose limits may apply: this process's groups, and every group above them."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (root / controllers / ancestor for ancestor in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """The positive integers in these files, or nothing if any is missing or means "no limit"."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@cache
def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that CPU affinity and a container's quota allow."""
    cores = len(allowed_cores())
    for group in _control_groups(root, membership):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


@cache
def usable_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The bytes of physical memory, or a container's share of them."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups(root, membership):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def process_limits() -> str:
    """For an error message, the limits on this process's memory that its shell or its scheduler has set."""
    kinds = {resource.RLIMIT_AS: "address space (ulimit -v)", resource.RLIMIT_DATA: "data (ulimit -d)"}
    limits = {name: resource.getrlimit(kind)[0] for kind, name in kinds.items()}
    return " ".join(
        f"The limit on this process's {name} is {limit:,} bytes."
        for name, limit in limits.items()
        if limit != resource.RLIM_INFINITY
    )


@cache
def cache_sizes(root: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> list[int]:
    """The bytes of the first core's L1 and L2 data caches, or nothing if the system does not say."""
    try:
        caches = [
            [(folder / name).read_text().strip() for name in ("level", "type", "size")]
            for folder in root.glob("index*")
        ]
        sizes = {level: int(size.removesuffix("K")) << 10 for level, kind, size in caches if kind != "Instruction"}
        return [sizes["1"], sizes["2"]] if sizes["1"] and sizes["2"] else []
    except (OSError, ValueError, KeyError):
        return []
