"""Rewrite the tables and the chart of README.md and docs/performance.md from the results in benchmarks/results/."""

import json
import re
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from workloads import CORE, JITTED, LAZY, SPECIAL, SUITE, WORKLOADS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
#: By the name of their file of results.
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2"}
PEERS = {"jax": "JAX", "torch": "PyTorch", "torch.compile": "`torch.compile`"}
#: "warm" and "alone" are Treadle with a warm cache, and with one thread. Jitted JAX has a ratio of its own.
NOT_RIVALS = ("treadle", "roofline", "warm", "alone", JITTED)


class Figures(NamedTuple):
    turns: list[float]  # the median time of a call in each
    first: float | None = None  # the time of the first idiom's first call
    resident: int | None = None  # the most bytes, over its first three calls
    idiom: str = ""  # the fastest, if there are several

    @property
    def steady(self) -> float:
        return statistics.median(self.turns)


class Row(NamedTuple):
    """One workload on one processor. A row whose turns were not kept has a ratio, and rounded times or none."""

    processor: str
    figures: dict[str, Figures]  # by framework
    ratio: float | None = None  # the fastest rival's time over Treadle's
    rival: str = ""
    caveat: str = ""  # shown with the tables, until the row is run again

    @classmethod
    def measured(cls, processor: str, figures: dict[str, Figures]) -> Self:
        rivals = {name: each.steady for name, each in figures.items() if name not in NOT_RIVALS}
        if not rivals or "treadle" not in figures:
            return cls(processor, figures)
        fastest = min(rivals, key=rivals.get)
        return cls(processor, figures, rivals[fastest] / figures["treadle"].steady, fastest)

    def time(self, framework: str) -> str:
        figures = self.figures.get(framework)
        return duration(figures.steady) + f" ({figures.idiom})" * bool(figures.idiom) if figures else ""

    def over_treadle(self, framework: str, form: str = ".2f") -> str:
        if not {framework, "treadle"} <= self.figures.keys():
            return ""
        return format(self.figures[framework].steady / self.figures["treadle"].steady, form)


Results = dict[str, Row]  # by workload


def load(path: Path) -> Results:
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return {
        name: Row(**row | {"figures": {framework: Figures(**each) for framework, each in row["figures"].items()}})
        for name, row in stored.items()
    }


def save(results: Results, path: Path) -> None:
    """With a line for each row."""
    lines = []
    for name, row in results.items():
        figures = {framework: each._asdict() for framework, each in row.figures.items()}
        lines.append(f"{json.dumps(name)}: {json.dumps(row._asdict() | {'figures': figures})}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _ratio(row: Row) -> str:
    against = "" if row.rival in ("", *PEERS) else f" ({row.rival.removeprefix('treadle.')})"
    return f"{row.ratio:.2f}{against}" if row.ratio else ""


def times(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        extras = row.over_treadle("roofline", ".0%"), row.over_treadle("alone")
        return [*map(row.time, ("treadle", *PEERS)), _ratio(row), *extras]

    heads = ["workload", "Treadle", *PEERS.values(), "ratio", "of roofline", "gain from threads"]
    return _table(heads, ([name, *cells(row)] for name, row in results.items()))


def first_calls(results: Results) -> str:
    def cell(figures: Figures | None) -> str:
        return f"{figures.first:.2f} s, {figures.resident >> 20} MiB" if figures else ""

    frameworks = ("treadle", "warm", *PEERS)
    rows = ([name, *(cell(row.figures.get(each)) for each in frameworks)] for name, row in results.items())
    return _table(["first call, peak memory", "Treadle", "with a warm cache", *PEERS.values()], rows)


def summary(runs: dict[str, Results]) -> str:
    """No mean stands without its median and its worst row."""

    def cells(ratios: dict[str, float]) -> list[str]:
        worst, values = min(ratios, key=ratios.get), list(ratios.values())
        averages = statistics.geometric_mean(values), statistics.median(values)
        behind = sum(round(ratio, 2) < 1 for ratio in values)
        return [*(f"{x:.2f}" for x in averages), f"{ratios[worst]:.2f} ({worst})", str(behind)]

    lines = []
    for kind, names in (("neural network rows", CORE), ("rows, with the special ones", SUITE)):
        for label, results in runs.items():
            ratios = {name: row.ratio for name, row in results.items() if name in names and row.ratio}
            if ratios:
                lines.append([f"{len(ratios)} {kind}, {label}", *cells(ratios)])
    return _table(
        ["Treadle's speed over the fastest peer's", "geometric mean", "median", "worst", "rows behind"], lines
    )


def ratios(runs: dict[str, Results]) -> str:
    rows = ([name, *(_ratio(results[name]) for results in runs.values())] for name in SUITE)
    return _table(["workload", *(f"ratio with {label}" for label in runs)], rows)


def lazy(runs: dict[str, Results]) -> str:
    def cells(row: Row) -> list[str]:
        return [*map(row.time, ("treadle", "jax", "torch", JITTED)), _ratio(row), row.over_treadle(JITTED)]

    heads = ["workload", "Treadle", "JAX, denied `jit`", "PyTorch, eager", "JAX, jitted"]
    rows = ([f"{n}, {label}", *cells(results[n])] for label, results in runs.items() for n in LAZY if n in results)
    return _table([*heads, "ratio to eager", "ratio to jitted"], rows)


def tables(results: Results) -> str:
    """What a run prints at its end."""
    trained = {name: row for name, row in results.items() if WORKLOADS[name].trains}
    parts = [times({name: row for name, row in results.items() if name not in LAZY})]
    parts += [lazy({"this run": results})] * bool(LAZY.keys() & results.keys())
    parts += [first_calls(trained)] * bool(trained)
    parts += [summary({"this run": results})] * bool(SUITE.keys() & results.keys())
    return "\n".join(parts)


def _caveats(runs: dict[str, Results], names: Iterable[str]) -> str:
    caveats = dict.fromkeys(results[name].caveat for results in runs.values() for name in names)
    return "".join(f"\n{textwrap.fill(caveat, 120)}\n" for caveat in caveats if caveat)


def _processors(runs: dict[str, Results]) -> str:
    lines = []
    for label, results in runs.items():
        kinds = defaultdict(list)
        for name in (*SUITE, *LAZY):
            kinds[results[name].processor].append(re.sub(r" [\dx]+$", "", name))
        usual, *others = sorted(kinds, key=lambda processor: -len(kinds[processor]))
        exceptions = "".join(f"; {each} for {', '.join(dict.fromkeys(kinds[each]))}" for each in others)
        lines.append(f"- With {label}: {usual}{exceptions}.\n")
    return "".join(lines)


def _timed(results: Results) -> str:
    return times({name: results[name] for name in SUITE if results[name].figures})


def chart(runs: dict[str, Results], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panel = plt.subplots(figsize=(7, 1 + 0.25 * len(SUITE)), layout="constrained")
    height = 0.8 / len(runs)
    for number, (label, results) in enumerate(runs.items()):
        places = [place - 0.4 + height * (number + 0.5) for place in range(len(SUITE))]
        panel.barh(places, [results[name].ratio - 1 for name in SUITE], height, left=1, label=label)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.axhline(len(SUITE) - len(SPECIAL) - 0.5, color="grey", linestyle=":")
    panel.set(xscale="log", xlabel="Treadle's speed over the fastest peer's", ylim=(len(SUITE), -1))
    panel.set_yticks(range(len(SUITE)), SUITE)
    ticks = (0.5, 1, 2, 4, 8, 16)
    panel.set_xticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.legend(loc="upper right")
    figure.savefig(path, dpi=90)


def main() -> None:
    """Each block stands between the lines `<!-- report.py: NAME -->` and `<!-- end -->`."""
    runs = {label: load(RESULTS / f"{name}.json") for name, label in INSTRUCTION_SETS.items()}
    blocks: dict[str, Callable[[], str]] = {
        "summary": lambda: summary(runs) + _caveats(runs, SUITE),
        "processors": lambda: _processors(runs),
        "ratios": lambda: ratios(runs),
        "lazy": lambda: lazy(runs) + _caveats(runs, LAZY),
        "times": lambda: "\n".join(
            f"With {label}:\n\n{_timed(results)}"
            for label, results in runs.items()
            if any(results[name].figures for name in SUITE)
        ),
    }
    block = re.compile(r"(<!-- report.py: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(
            block.sub(lambda found: f"{found[1]}\n{blocks[found[2]]()}\n", page.read_text("utf-8")), "utf-8"
        )
    chart(runs, ROOT / "docs" / "suite.png")


if __name__ == "__main__":
    main()
