"""Timing kernels. Native code writes the counters and the log, which are plain arrays of int64."""

from __future__ import annotations

import time
from array import array
from collections import deque
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.compiler.schedule.costs import Summary

#: How many of the latest runs of kernels the log keeps. It is a power of two.
LOG_ENTRIES = 1 << 15
_MAX_METERS = 1 << 16


class Meter(IntEnum):
    CALLS = 0
    NANOSECONDS = 1
    NUMBER = 2
    #: The address of a count of entries, which a ring of (meter's number, start, duration) follows.
    LOG = 3


class Profiler:
    def __init__(self) -> None:
        self.log = array("q", bytes(8 * (1 + 3 * LOG_ENTRIES)))
        self.meters: deque[tuple[Summary, array[int]]] = deque(maxlen=_MAX_METERS)
        self.made = 0

    def meter(self, summary: Summary) -> array[int]:
        """Counters for one kernel. Whoever lets native code write them must hold them, and this profiler."""
        self.made += 1
        self.meters.append((summary, array("q", [0, 0, self.made, self.log.buffer_info()[0]])))
        return self.meters[-1][1]

    def note(self, meter: array[int], start: int, duration: int | None = None) -> None:
        """Record a run that Python timed by `time.perf_counter_ns()`. By default it lasted until now."""
        duration = time.perf_counter_ns() - start if duration is None else duration
        entry = 1 + 3 * (self.log[0] % LOG_ENTRIES)
        self.log[0] += 1
        self.log[entry : entry + 3] = array("q", [meter[Meter.NUMBER], start, duration])
        meter[Meter.CALLS] += 1
        meter[Meter.NANOSECONDS] += duration

    def report(self) -> dict[str, Any]:
        """Each kernel's totals, over all the sizes that it has run at, and the log as Chrome's trace events."""
        rows: dict[object, dict[str, Any]] = {}
        by_number = {}
        for summary, meter in self.meters:
            if calls := meter[Meter.CALLS]:
                described = {"name": summary.name, "op_names": [*summary.op_names], "sources": [*summary.sources]}
                blank = {"kernel": len(rows), **described, "calls": 0, "seconds": 0.0, "flops": 0, "bytes": 0}
                row = by_number[meter[Meter.NUMBER]] = rows.setdefault(summary.kernel, blank)
                row["calls"] += calls
                row["seconds"] += meter[Meter.NANOSECONDS] / 1e9
                row["flops"] += calls * summary.flops
                row["bytes"] += calls * summary.bytes
        entries = [self.log[1 + 3 * n : 4 + 3 * n] for n in range(min(self.log[0], LOG_ENTRIES))]
        origin = min((start for _, start, _ in entries), default=0)
        events = [
            {
                "name": by_number[number]["name"],
                "ph": "X",
                "ts": (start - origin) / 1e3,
                "dur": duration / 1e3,
                "pid": 0,
                "tid": 0,
            }
            | {"args": {key: by_number[number][key] for key in ("kernel", "sources")}}
            for number, start, duration in sorted(entries, key=lambda entry: entry[1])
            if number in by_number
        ]
        return {"profiler": list(rows.values()), "traceEvents": events}
