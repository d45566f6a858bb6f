"""Rewrite the tables and charts of README.md and docs/performance.md from the results in benchmarks/results/.

A row that has not been measured is blank, and a mean says how many of its rows it counts.
"""

import re
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from layers import SWEEPS
from records import RESULTS, Figures, Results, Row, Served, Sweeps, load_printed, load_rows, load_serving, load_sweeps
from rows import GROUPS, LAZY_ROWS, ONNX_RUNTIME, SUITE, WORKLOADS, counted_by
from workloads import JITTED

ROOT = Path(__file__).parents[1]
#: By the name of their files of results.
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2"}
PEERS = {"jax": "JAX", "torch": "PyTorch", "torch.compile": "`torch.compile`"}
RIVALS = PEERS | {"numpy": "NumPy", ONNX_RUNTIME: "ONNX Runtime"}
#: What each is a mean of, its rows, and whether it is over PyTorch alone, or over each row's fastest peer.
MEANS = (
    ("neural network rows", counted_by("core"), False),
    ("rows, with the special ones", SUITE, False),
    ("hard layers", counted_by("hard"), True),
    ("whole networks", counted_by("whole"), True),
    ("hard layers and whole networks", counted_by("hard", "whole"), True),
    ("scientific programs in float64", counted_by("float64"), False),
)
#: The scripts that make their own tables.
PRINTED = ("decoding", "dynamic", "ranks", "scaling", "sublinear")
UNMEASURED = Row("", {})
SWEEP_NAMES = [f"{name} {mode}" for name, sweep in SWEEPS.items() for mode in sweep.modes]
STATISTICS = ["geometric mean", "median", "worst", "behind"]

Runs = dict[str, Results]  # by the label of an instruction set


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if len(lines) > 2 else ""


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n".join(filter(None, parts))


def _number(x: float | None, form: str = ".2f") -> str:
    return "" if x is None else format(x, form)


def _time(row: Row, framework: str) -> str:
    figures = row.figures.get(framework)
    return duration(figures.steady) + f" ({figures.idiom})" * bool(figures.idiom) if figures else ""


def _ratio(row: Row) -> str:
    rival = RIVALS.get(row.rival, row.rival.removeprefix("treadle."))
    return _number(row.ratio) + f" ({rival})" * bool(rival)


def _statistics(ratios: Collection[tuple[float, str]], faults: int = 0) -> list[str]:
    """No mean stands without its median, its worst case, and the count of cases that are behind or that failed."""
    if not ratios:
        return ["", "", "", f"{faults} failed"]
    values, (worst, name) = [ratio for ratio, _ in ratios], min(ratios)
    behind = str(sum(round(ratio, 2) < 1 for ratio in values)) + f", and {faults} failed" * bool(faults)
    return [
        *map(_number, (statistics.geometric_mean(values), statistics.median(values))),
        f"{worst:.2f} ({name})",
        behind,
    ]


def _count(measured: int, total: int) -> str:
    return f"{measured} of " * (measured < total) + str(total)


def _counted(results: Results, names: list[str], over_pytorch: bool) -> list[tuple[float, str]]:
    rows = {name: results[name] for name in names if name in results}
    ratios = {name: row.over_treadle("torch") if over_pytorch else row.ratio for name, row in rows.items()}
    return [(ratio, name) for name, ratio in ratios.items() if ratio]


def summary(runs: Runs, sweeps: dict[str, Sweeps]) -> str:
    lines = []
    for kind, names, over_pytorch in MEANS:
        for label, results in runs.items():
            if ratios := _counted(results, names, over_pytorch):
                rival = "PyTorch" if over_pytorch else "the fastest peer"
                lines.append([f"{_count(len(ratios), len(names))} {kind}, {label}", rival, *_statistics(ratios)])
    for label, results in sweeps.items():
        if measured := {name: results[name] for name in SWEEP_NAMES if name in results}:
            ratios = [(ratio, name) for name, swept in measured.items() for ratio, _ in swept.ratios]
            faults = sum(len(swept.faults) for swept in measured.values())
            what = f"{len(ratios) + faults:,} points of {_count(len(measured), len(SWEEP_NAMES))} sweeps, {label}"
            lines.append([what, "PyTorch", *_statistics(ratios, faults)])
    return table(["Treadle's speed", "over", *STATISTICS], lines)


def _against_rivals(results: Results, names: Iterable[str]) -> list[tuple[float, str]]:
    """Without the rows in which Treadle meets only itself."""
    return _counted(results, [name for name in names if results.get(name, UNMEASURED).rival in RIVALS], False)


def _beside_llama_cpp(served: Served) -> list[tuple[float, str]]:
    speeds = served["speed"][1] if "speed" in served else {}
    return [
        (ours / theirs, f"{width}, {work}")
        for width, each in speeds.items()
        for work, (ours, theirs) in zip(("prefill", "decoding", "decoding"), (each["prefill"], *each["decode"]))
    ]


def headline(folder: Path) -> str:
    """A line for each group of rows, on each instruction set."""
    lines = defaultdict(list)
    for name, label in INSTRUCTION_SETS.items():
        rows, models = load_rows(folder, name), load_rows(folder, f"imported-{name}")
        from_onnx = [model for model, row in models.items() if row.rival == "onnxruntime"]
        groups = {
            **{group: _against_rivals(rows, _jitted(GROUPS[group])) for group in GROUPS if group != "opt_level"},
            "sweeps": [(x, sweep) for sweep, swept in load_sweeps(folder, name).items() for x, _ in swept.ratios],
            "language models": _beside_llama_cpp(load_serving(folder, name)),
            "PyTorch's models": _counted(models, [model for model in models if model not in from_onnx], False),
            "ONNX models": _counted(models, from_onnx, False),
        }
        for group, ratios in groups.items():
            if ratios:
                lines[group].append([f"{group}, {label}", f"{len(ratios):,}", *_statistics(ratios)])
    return table(["Treadle's speed", "rows", *STATISTICS], (line for own in lines.values() for line in own))


def sweep_table(sweeps: Sweeps) -> str:
    """Each worst point is as `sweeps.py --point` takes it. So is the first that failed."""
    measured = {name: sweeps[name] for name in SWEEP_NAMES if name in sweeps}
    lines = (
        [
            name,
            str(len(swept.timings)),
            *_statistics([(x, f"`{point}`") for x, point in swept.ratios], len(swept.faults)),
        ]
        for name, swept in measured.items()
    )
    faults = (
        f"- At `{each.point}`, {each.fault.splitlines()[0]}\n"
        for swept in measured.values()
        for each in swept.faults[:1]
    )
    return _paragraphs([table(["sweep", "points", *STATISTICS], lines), "".join(faults)])


def ratios(runs: Runs, names: Iterable[str]) -> str:
    """The instruction sets side by side."""

    def cells(row: Row) -> list[str]:
        return [_time(row, "treadle"), _number(row.over_treadle("torch")), _ratio(row)]

    heads = [head for label in runs for head in (f"Treadle, {label}", "over PyTorch", "over the fastest")]
    rows = ([name, *(x for results in runs.values() for x in cells(results.get(name, UNMEASURED)))] for name in names)
    return table(["workload", *heads], rows)


def times(results: Results, names: Iterable[str]) -> str:
    def cells(row: Row) -> list[str]:
        extras = _number(row.over_treadle("roofline"), ".0%"), _number(row.over_treadle("alone"))
        return [*(_time(row, each) for each in ("treadle", *PEERS)), _ratio(row), *extras]

    heads = ["workload", "Treadle", *PEERS.values(), "ratio", "of roofline", "gain from threads"]
    return table(heads, ([name, *cells(results[name])] for name in names if results.get(name, UNMEASURED).figures))


def first_calls(results: Results) -> str:
    """Of the rows that train, and of the hard layers, whose memory can have a cliff too."""

    def cell(figures: Figures | None) -> str:
        return f"{figures.first:.2f} s, {figures.resident >> 20} MiB" if figures and figures.first else ""

    names = [name for name, each in WORKLOADS.items() if name in results and (each.trains or each.mean == "hard")]
    rows = ([name, *(cell(results[name].figures.get(each)) for each in ("treadle", "warm", *PEERS))] for name in names)
    heads = ["first call, peak memory", "Treadle", "with a warm cache", *PEERS.values()]
    return table(heads, (row for row in rows if any(row[1:])))


def lazy(runs: Runs) -> str:
    def cells(row: Row) -> list[str]:
        each_time = (_time(row, each) for each in ("treadle", "jax", "torch", JITTED))
        return [*each_time, _number(row.ratio), _number(row.over_treadle(JITTED))]

    heads = ["workload", "Treadle", "JAX, denied `jit`", "PyTorch, eager", "JAX, jitted"]
    rows = ([f"{n}, {label}", *cells(results[n])] for label, results in runs.items() for n in LAZY_ROWS if n in results)
    return table([*heads, "ratio to eager", "ratio to jitted"], rows)


def _beside(pair: list[float]) -> str:
    return f"{pair[0]:,.0f} / {pair[1]:,.0f} = {pair[0] / pair[1]:.2f}"


def _language_speeds(figures: dict[str, Any]) -> str:
    def column(each: dict[str, Any]) -> list[str]:
        decoding = [f"{_beside(pair)} ({share:.0%})" for pair, share in zip(each["decode"], each["shares"])]
        memory = [*each["resident"], each["held"]]
        rest = (f"{x / 1e6:.0f} MB" for x in memory), [f"{each['bandwidth'] / 1e9:.1f} GB/s"]
        return [_beside(each["prefill"]), *decoding, _beside(each["batch"]), *rest[0], *rest[1]]

    heads = ["prefill of 256", *(f"decoding at {depth} (share of bandwidth)" for depth in ("64", "1,000"))]
    heads += ["Treadle's batch of 8 / its batch of 1", "resident", "llama.cpp's resident", "weights and cache"]
    rows = zip([*heads, "memory bandwidth"], *map(column, figures.values()))
    return table(["tokens a second, Treadle / llama.cpp", *figures], map(list, rows))


def _perplexities(figures: dict[str, Any]) -> str:
    heads = ["perplexity", "`chat.py --bits`", "Treadle on llama.cpp's file", "llama.cpp"]
    return table(heads, ([f"{bits} bits", *map(_number, [*x, None, None][:3])] for bits, x in figures.items()))


def _sentence_speeds(figures: dict[str, Any]) -> str:
    heads = ["sentences a second, Treadle / ONNX Runtime", "first pass", "second pass", "mean cosine with float32"]
    rows = (
        [name, *map(_beside, each["passes"]), " / ".join(f"{x:.4f}" for x in each["cosines"])]
        for name, each in figures.items()
    )
    return table(heads, rows)


def _first_steps(figures: dict[str, dict[str, float]]) -> str:
    lines = (
        [
            name,
            *(_number(own.get(key)) for key in ("cold", "jax", "warm", "tracing")),
            _number(own["warm"] / own["tracing"]),
        ]
        for name, own in figures.items()
    )
    return table(["first step, s", "cold", "JAX", "warm", "of which tracing", "warm over tracing"], lines)


def _latencies(figures: dict[str, Any]) -> str:
    (ours, numpy), (first, second) = figures["solve"], figures["scan"]
    lines = [
        ["the first tiny computation in a process, warm", f"{figures['tiny']:.3f} s"],
        ["from a process's start to a dumped ResNet-18's answer, warm", f"{figures['resnet']:.2f} s"],
        ["from the start of `chat.py` to SmolLM2's first token, warm", f"{figures['chat']:.2f} s"],
        ["conjugate gradients on 64 x 64 with no `jit`: speed over NumPy's", f"{numpy / ours:.2f}"],
        [
            "a small `scan` with no `jit`: the first call, cold, and the second",
            f"{first * 1e3:.0f} ms, {second * 1e3:.2f} ms",
        ],
    ]
    return table(["measurement", "figure"], lines)


def serving(served: Served, names: Collection[str] = ("speed", "perplexity", "sentences")) -> str:
    makers = {"speed": _language_speeds, "perplexity": _perplexities, "sentences": _sentence_speeds}
    makers |= {"first steps": _first_steps, "latency": _latencies}
    return _paragraphs(f"On {served[n][0]}:\n\n{makers[n](served[n][1])}" for n in names if n in served)


def imported(results: Results) -> str:
    def first(row: Row) -> str:
        ours, theirs = (row.figures[each].first for each in ("treadle", "torch.compile"))
        return f"{ours:.1f} / {theirs:.1f} s = {ours / theirs:.2f}"

    def beside(rivals: dict[str, str], head: str, last: Callable[[Row], str]) -> str:
        rows = {name: row for name, row in results.items() if rivals.keys() <= row.figures.keys()}
        if not rows:
            return ""
        lines = (
            [name, *(_time(row, each) for each in ("treadle", *rivals)), _number(row.ratio), last(row)]
            for name, row in rows.items()
        )
        mean, median, worst, _ = _statistics([(row.ratio, name) for name, row in rows.items()])
        processors = ", ".join(dict.fromkeys(row.processor for row in rows.values()))
        words = (
            f"On {processors}, the ratios' geometric mean is {mean}, their median {median}, and the worst {worst}.\n"
        )
        return _paragraphs([table(["model", "Treadle", *rivals.values(), "ratio", head], lines), words])

    backend = beside({"torch": "eager", "torch.compile": "Inductor"}, "first call, Treadle / Inductor", first)
    files = beside({"onnxruntime": "ONNX Runtime"}, "ported by hand", lambda row: _time(row, "ported"))
    return _paragraphs([backend, files])


def _jitted(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in LAZY_ROWS]


def tables(results: Results) -> str:
    """What a run prints at its end."""
    runs = {"this run": results}
    return _paragraphs([times(results, _jitted(results)), lazy(runs), first_calls(results), summary(runs, {})])


def _caveats(runs: Runs, names: Collection[str]) -> list[str]:
    caveats = dict.fromkeys(row.caveat for results in runs.values() for name, row in results.items() if name in names)
    return [f"{textwrap.fill(caveat, 120)}\n" for caveat in caveats if caveat]


def _processors(runs: Runs) -> str:
    lines = []
    for label, results in runs.items():
        kinds = defaultdict(list)
        for name, row in results.items():
            kinds[row.processor].append(re.sub(r",? [\dx]+$", "", name))
        if kinds:
            usual, *others = sorted(kinds, key=lambda processor: -len(kinds[processor]))
            exceptions = "".join(f"; {each} for {', '.join(dict.fromkeys(kinds[each]))}" for each in others)
            lines.append(textwrap.fill(f"- With {label}: {usual}{exceptions}.", 120, subsequent_indent="  ") + "\n")
    return "".join(lines)


def _by_instruction_set(tables: dict[str, str]) -> str:
    return _paragraphs(f"With {label}:\n\n{table}" for label, table in tables.items() if table)


def chart(series: dict[str, dict[str, list[float]]], names: list[str], axis: str, path: Path) -> str:
    """Draw a line of dots for each name, and a colour for each series. Gives the Markdown that shows it."""
    names = [name for name in names if any(name in values for values in series.values())]
    if not names:
        return ""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(8, 1.2 + 0.25 * len(names)), layout="constrained")
    panel = figure.subplots()
    for number, (label, values) in enumerate(series.items()):
        offset = 0.35 * (number - (len(series) - 1) / 2)
        dots = [(x, place + offset) for place, name in enumerate(names) for x in values.get(name, [])]
        panel.plot([x for x, _ in dots], [y for _, y in dots], "o", markersize=4, alpha=0.7, label=label)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(xscale="log", xlabel=axis, ylim=(len(names) - 0.5, -0.5))
    panel.set_yticks(range(len(names)), names)
    panel.xaxis.set_major_locator(LogLocator(2))
    panel.xaxis.set_major_formatter("{x:.3g}")
    panel.minorticks_off()
    panel.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(series))
    figure.savefig(path, dpi=90)
    return f"![{axis}]({path.name})\n"


def group(runs: Runs, name: str, docs: Path) -> str:
    names = _jitted(GROUPS[name])
    series = {label: {n: [row.ratio] for n, row in results.items() if row.ratio} for label, results in runs.items()}
    picture = chart(series, names, "Treadle's speed over the fastest peer's", docs / f"speed-{name}.png")
    return _paragraphs([picture, ratios(runs, names), *_caveats(runs, names)])


def _sweeps(sweeps: dict[str, Sweeps], docs: Path) -> str:
    series, tables = {}, {}
    for label, results in sweeps.items():
        series[label] = {name: [ratio for ratio, _ in swept.ratios] for name, swept in results.items()}
        processors = ", ".join(dict.fromkeys(swept.processor for swept in results.values()))
        tables[f"{label} ({processors})"] = sweep_table(results)
    picture = chart(series, SWEEP_NAMES, "Treadle's speed over PyTorch's, at each point", docs / "speed-sweeps.png")
    return _paragraphs([picture, _by_instruction_set(tables)])


def blocks(folder: Path, docs: Path) -> dict[str, str]:
    """The text of each block, from a folder of results. The charts are drawn into `docs`."""
    runs = {label: load_rows(folder, name) for name, label in INSTRUCTION_SETS.items()}
    sweeps = {label: load_sweeps(folder, name) for name, label in INSTRUCTION_SETS.items()}
    served = [load_serving(folder, name) for name in INSTRUCTION_SETS]
    printed = [load_printed(folder, name) for name in INSTRUCTION_SETS]
    return {
        **{
            name: _paragraphs("On {}:\n\n{}".format(*each[name]) for each in printed if name in each)
            for name in PRINTED
        },
        "language": _paragraphs(serving(each, ["speed", "perplexity"]) for each in served),
        "sentences": _paragraphs(serving(each, ["sentences"]) for each in served),
        "startup": _paragraphs(serving(each, ["first steps", "latency"]) for each in served),
        "imported": _paragraphs(imported(load_rows(folder, f"imported-{name}")) for name in INSTRUCTION_SETS),
        "sweeps": _sweeps(sweeps, docs),
        "headline": headline(folder),
        "summary": _paragraphs([summary(runs, sweeps), *_caveats(runs, SUITE)]),
        "processors": _processors(runs),
        **{name: group(runs, name, docs) for name in GROUPS if name != "opt_level"},
        "opt_level": _paragraphs([ratios(runs, GROUPS["opt_level"]), *_caveats(runs, GROUPS["opt_level"])]),
        "lazy": _paragraphs([lazy(runs), *_caveats(runs, LAZY_ROWS)]),
        "times": _by_instruction_set({label: times(results, SUITE) for label, results in runs.items()}),
        "first_calls": _by_instruction_set({label: first_calls(results) for label, results in runs.items()}),
    }


def rewritten(page: str, texts: dict[str, str]) -> str:
    """Each block stands between the lines `<!-- report.py: NAME -->` and `<!-- end -->`."""

    def block(found: re.Match[str]) -> str:
        if found[2] not in texts:
            raise ValueError(f"There is no block named {found[2]}. There are: {', '.join(texts)}.")
        return f"{found[1]}\n{texts[found[2]]}\n" if texts[found[2]] else f"{found[1]}\nNot measured.\n\n"

    return re.sub(r"(<!-- report.py: (\w+) -->\n).*?(?=<!-- end -->)", block, page, flags=re.DOTALL)


def main() -> None:
    texts = blocks(RESULTS, ROOT / "docs")
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(rewritten(page.read_text("utf-8"), texts), "utf-8")


if __name__ == "__main__":
    main()
