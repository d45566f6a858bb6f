"""What `get_profile` gives."""

from __future__ import annotations

import json
import os
from typing import Any

from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.files import as_path


class Profile(dict[str, Any]):
    """Plain data: under "profiler", a dict for each kernel, and under "traceEvents", their latest runs."""

    def table(self) -> str:
        """A table of the kernels, the slowest first."""
        kernels = sorted(self["profiler"], key=lambda row: -row["seconds"])
        total = sum(row["seconds"] for row in kernels)
        lines = [f"{'share':>6} {'total ms':>10} {'calls':>7} {'GFLOP/s':>8} {'GB/s':>7}  kernel"]
        for row in kernels:
            seconds = max(row["seconds"], 1e-9)
            figures = f"{row['calls']:7} {row['flops'] / seconds / 1e9:8.1f} {row['bytes'] / seconds / 1e9:7.1f}"
            others = f" and {len(row['op_names']) - 1} more" if len(row["op_names"]) > 1 else ""
            place = os.path.basename(row["sources"][0])
            lines.append(
                f"{seconds / max(total, 1e-9):6.1%} {seconds * 1e3:10.3f} {figures}  {row['name']}{others} ({place})"
            )
        return "\n".join(lines)

    __str__ = table

    def save(self, path: PathLike) -> None:
        """Write it as JSON, which Perfetto and chrome://tracing open as a timeline."""
        with atomic_write(as_path("save", path)) as file:
            file.write(json.dumps(self).encode())
