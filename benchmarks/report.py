"""The results of a run as Markdown tables, and as a chart."""

import statistics
from typing import NamedTuple

from workloads import SUITE, WORKLOADS

PEERS = ("jax", "torch", "torch.compile")
#: The last two are Treadle with a warm cache, and with one thread.
NOT_RIVALS = ("treadle", "roofline", "warm", "alone")


class Figures(NamedTuple):
    steady: float
    first: float
    resident: int  # the most bytes, over the first three calls


Results = dict[str, dict[str, Figures]]  # by workload, and then by framework


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def ratio(row: dict[str, Figures]) -> tuple[float, str] | None:
    """The fastest rival's time over Treadle's, and its name."""
    rivals = {name: figures.steady for name, figures in row.items() if name not in NOT_RIVALS}
    if not rivals or "treadle" not in row:
        return None
    fastest = min(rivals, key=rivals.get)
    return rivals[fastest] / row["treadle"].steady, fastest


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: Results) -> str:
    times, starts = [], []
    for name, row in results.items():
        steady = [duration(row[each].steady) if each in row else "" for each in ("treadle", *PEERS)]
        speed, rival = ratio(row) or (None, "")
        against = "" if rival in PEERS else f" ({rival.removeprefix('treadle.')})"
        share = f"{row['roofline'].steady / row['treadle'].steady:.0%}" if {"roofline", "treadle"} <= set(row) else ""
        gain = f"{row['alone'].steady / row['treadle'].steady:.2f}" if "alone" in row else ""
        times.append([name, *steady, f"{speed:.2f}{against}" if speed else "", share, gain])
        if WORKLOADS[name].trains:
            cells = {each: f"{figures.first:.2f} s, {figures.resident >> 20} MiB" for each, figures in row.items()}
            starts.append([name, *(cells.get(each, "") for each in ("treadle", "warm", *PEERS))])
    names = ["JAX", "PyTorch", "`torch.compile`"]
    parts = [_table(["workload", "Treadle", *names, "ratio", "of roofline", "gain from threads"], times)]
    if starts:
        parts.append(_table(["first call, peak memory", "Treadle", "with a warm cache", *names], starts))
    if ratios := _suite_ratios(results):
        mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
        parts.append(f"Over {len(ratios)} rows of the suite, the geometric mean is {mean:.2f}, the least {least:.2f}.")
    return "\n".join(parts)


def _suite_ratios(results: Results) -> dict[str, float]:
    return {name: found[0] for name, row in results.items() if name in SUITE and (found := ratio(row))}


def chart(results: Results, path: str) -> None:
    import matplotlib.pyplot as plt

    ratios = _suite_ratios(results)
    figure, panel = plt.subplots(figsize=(7, 1 + 0.2 * len(ratios)), layout="constrained")
    colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in ratios.values()]
    panel.barh(list(ratios), [speed - 1 for speed in ratios.values()], left=1, color=colours)
    panel.set(xscale="log", xlabel="Treadle's speed over the fastest peer's", ylim=(len(ratios), -1))
    ticks = (0.5, 1, 2, 4, 8, 16)
    panel.set_xticks(ticks, map(str, ticks))
    panel.minorticks_off()
    figure.savefig(path, dpi=90)
