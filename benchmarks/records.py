"""The files in benchmarks/results/, which the runs write and report.py reads."""

import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple, Self

from workloads import JITTED

RESULTS = Path(__file__).parent / "results"
#: "warm" and "alone" are Treadle with a warm cache, and with one thread, and "ported" is Treadle with no importer.
#: Jitted JAX has a ratio of its own.
NOT_RIVALS = ("treadle", "roofline", "warm", "alone", "ported", JITTED)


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
    def measured(cls, processor: str, figures: dict[str, Figures], caveat: str = "") -> Self:
        rivals = {name: each.steady for name, each in figures.items() if name not in NOT_RIVALS}
        if not rivals or "treadle" not in figures:
            return cls(processor, figures)
        fastest = min(rivals, key=rivals.get)
        return cls(processor, figures, rivals[fastest] / figures["treadle"].steady, fastest, caveat)

    def over_treadle(self, framework: str) -> float | None:
        """Its time over Treadle's, if both were kept."""
        if not {framework, "treadle"} <= self.figures.keys():
            return None
        return self.figures[framework].steady / self.figures["treadle"].steady


class Timing(NamedTuple):
    """One point of a sweep: the time of a call on each framework, or what went wrong."""

    point: str
    treadle: float | None = None
    torch: float | None = None
    fault: str = ""

    @property
    def ratio(self) -> float:
        return self.torch / self.treadle


class Swept(NamedTuple):
    """One sweep on one processor."""

    processor: str
    timings: list[Timing]

    @property
    def ratios(self) -> list[tuple[float, str]]:
        return [(timing.ratio, timing.point) for timing in self.timings if not timing.fault]

    @property
    def faults(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.fault]


Results = dict[str, Row]  # by workload
Sweeps = dict[str, Swept]  # by layer and mode
#: The processor and the figures of each table that language.py and sentences.py make.
Served = dict[str, tuple[str, dict[str, Any]]]
#: The processor and the Markdown of what each of the lesser benchmarks prints.
Printed = dict[str, list[str]]


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _update(path: Path, name: str, entry: Any) -> None:
    """With a line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (_read(path) | {name: entry}).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def load_rows(folder: Path, instruction_set: str) -> Results:
    return {
        name: Row(**row | {"figures": {framework: Figures(**each) for framework, each in row["figures"].items()}})
        for name, row in _read(folder / f"{instruction_set}.json").items()
    }


def save_row(folder: Path, instruction_set: str, name: str, row: Row) -> None:
    figures = {framework: each._asdict() for framework, each in row.figures.items()}
    _update(folder / f"{instruction_set}.json", name, row._asdict() | {"figures": figures})


def load_serving(folder: Path, instruction_set: str) -> Served:
    entries = _read(folder / f"serving-{instruction_set}.json")
    return {name: (entry["processor"], entry["figures"]) for name, entry in entries.items()}


def save_serving(folder: Path, instruction_set: str, name: str, entry: tuple[str, dict[str, Any]]) -> None:
    _update(folder / f"serving-{instruction_set}.json", name, {"processor": entry[0], "figures": entry[1]})


def load_printed(folder: Path, instruction_set: str) -> Printed:
    return _read(folder / f"printed-{instruction_set}.json")


def save_printed(folder: Path, instruction_set: str, name: str, processor: str, text: str) -> None:
    _update(folder / f"printed-{instruction_set}.json", name, [processor, text])


def load_sweeps(folder: Path, instruction_set: str) -> Sweeps:
    return {
        name: Swept(each["processor"], [Timing(*timing) for timing in each["timings"]])
        for name, each in _read(folder / f"sweeps-{instruction_set}.json").items()
    }


def save_sweep(folder: Path, instruction_set: str, name: str, swept: Swept) -> None:
    _update(folder / f"sweeps-{instruction_set}.json", name, swept._asdict())
