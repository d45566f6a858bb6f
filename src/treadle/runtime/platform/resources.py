"""How much of the machine this process may use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from treadle.runtime.platform.host import fast_cores, physical_memory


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


@cache
def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The fast cores that CPU affinity and a container's quota allow."""
    cores = fast_cores()
    for group in _control_groups(root, membership):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


@cache
def usable_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The bytes of physical memory, or a container's share of them."""
    limits = [physical_memory()]
    for group in _control_groups(root, membership):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(limits)
