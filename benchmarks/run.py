"""Run each row on each framework, and check that the answers agree.

The frameworks take short turns, so that a machine whose speed drifts treats them all alike. Each row that was run in
full replaces its namesake in benchmarks/results/, from which report.py rewrites the manual.
"""

import argparse
import importlib
import resource
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from contest import (
    THREADS,
    Answer,
    Child,
    Failure,
    answer_of,
    disagreement,
    parser_for,
    positive,
    selected,
    serve,
    set_up_machine,
    timed,
    turn,
)
from records import Figures, Row, save_row
from report import duration, tables
from rows import GROUPS, ONNX_RUNTIME, SUITE, WORKLOADS

SHARED_CACHE = tempfile.TemporaryDirectory()
SLOW_TO_START = ("jax", "jax.jit", "torch.compile")
UNHELD = "ONNX Runtime cannot be held to AVX2, and used AVX-512 in both runs."


def peak_resident() -> int:
    """On Linux, `getrusage` also counts the parent as it was at the fork."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


class Runner:
    """One row on one framework, in the child."""

    def __init__(self, framework: str) -> None:
        self.framework = framework.partition(".")[0]

    def start(self, name: str) -> tuple[Figures, list[Answer]]:
        """The first call and the fastest idiom, and the answer of each idiom."""
        workload = WORKLOADS[name]
        if self.framework == "roofline":
            self.run, self.count = importlib.import_module("roofline").ceiling(workload)
            return Figures([], timed(self.run), peak_resident()), []
        module = importlib.import_module(f"on_{self.framework}")
        options = workload.jit if self.framework == "treadle" else {}
        idioms = getattr(module, workload.kind)(*workload.inputs(), **options)
        idioms = idioms if isinstance(idioms, dict) else {"": idioms}

        starts, answers = [], []
        for run in idioms.values():
            first, _ = timed(run), timed(run)
            answers.append(answer_of(run, module.to_numpy))  # of the third call, which shows a training step's updates
            starts.append((first, peak_resident()))
        fastest = min(idioms, key=lambda idiom: turn(idioms[idiom]) if len(idioms) > 1 else 0)
        self.run, self.count = idioms[fastest], workload.ops
        return Figures([], *starts[0], fastest), answers

    def take_turn(self) -> float:
        return turn(self.run) / self.count


class Contestant:
    def __init__(
        self, name: str, framework: str, threads: int, cleanup: ExitStack, cache: str = "", checkout: Path | None = None
    ) -> None:
        """Its compilation cache is empty, unless it is given another's. Treadle is `checkout`'s."""
        self.cache = cache or cleanup.enter_context(tempfile.TemporaryDirectory())
        settings = dict.fromkeys(("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), self.cache)
        if not WORKLOADS[name].trains:  # whose first calls go unreported, and need not probe the C++ compiler anew
            settings["TORCHINDUCTOR_CACHE_DIR"] = SHARED_CACHE.name
        if checkout:
            settings["PYTHONPATH"] = str(checkout / "src")
        self.child = Child(__file__, framework, threads, cleanup, **settings)
        self.figures, self.answers = self.child.call("start", name)

    def take_turn(self) -> None:
        self.figures.turns.append(self.child.call("take_turn"))


def compare(name: str, processor: str, arguments: argparse.Namespace) -> tuple[Row, bool]:
    """One row's figures, and whether every framework ran and agreed with Treadle."""
    print(name, flush=True)
    workload, threads, entered, is_sound = WORKLOADS[name], arguments.threads, {}, True
    frameworks = [*workload.frameworks, *["roofline"] * bool(workload.flops or workload.traffic)]
    frameworks = [each for each in frameworks if each in (arguments.frameworks or frameworks)]
    entries = {each: (each, threads, None) for each in frameworks if not (arguments.quick and each in SLOW_TO_START)}
    if arguments.against:
        entries["other checkout"] = "treadle", threads, arguments.against
    if name in SUITE and "treadle" in entries and threads > 1 and arguments.extras:
        entries["alone"] = "treadle", 1, None
    with ExitStack() as cleanup:
        for label, (framework, its_threads, checkout) in entries.items():
            try:
                entered[label] = Contestant(name, framework, its_threads, cleanup, checkout=checkout)
            except Failure as error:
                print(f"  {label:20} failed: {error}")
                is_sound = False
        for _ in range(arguments.turns):
            for contestant in entered.values():
                contestant.take_turn()
        if workload.trains and "treadle" in entered and arguments.extras:
            entered["warm"] = Contestant(name, "treadle", threads, cleanup, entered["treadle"].cache)
            entered["warm"].take_turn()

    caveat = UNHELD if ONNX_RUNTIME in entered and "held" in processor else ""
    row = Row.measured(processor, {label: contestant.figures for label, contestant in entered.items()}, caveat)
    for label, figures in row.figures.items():
        answers, ours = entered[label].answers, entered.get("treadle", entered[label]).answers
        fault = max((disagreement(each, ours[0], workload.tolerance, workload.flips) for each in answers), default="")
        is_sound &= not fault
        speed = f"{workload.flops / figures.steady / 1e9:6.0f} GFLOP/s" if workload.flops else ""
        times = f"steady {duration(figures.steady):>9}   first call {duration(figures.first):>9}"
        print(f"  {label:20} {times} {speed}   {figures.idiom}{fault and f'   THE ANSWER DIFFERS: {fault}'}")
    if row.ratio:
        print(f"  Treadle is {row.ratio:.2f}x as fast as {row.rival}")
    return row, is_sound


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        help=f"run only a group ({', '.join(GROUPS)}), the rows of a mean (core, special, hard, whole, float64), "
        "or the rows whose names contain this",
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--frameworks", nargs="+", help="run only these")
    parser.add_argument("--turns", type=positive, help="how many turns each framework gets: 7, or 3 with --quick")
    parser.add_argument(
        "--no-extras", dest="extras", action="store_false", help="skip Treadle on one thread and with a warm cache"
    )
    parser.add_argument("--quick", action="store_true", help="skip JAX, torch.compile and the extras")
    parser.add_argument("--against", type=Path, help="another checkout of Treadle, to run in place of the peers")
    arguments = parser.parse_args()
    if arguments.child:
        serve(Runner(arguments.child))
        return
    arguments.turns = arguments.turns or (3 if arguments.quick else 7)
    arguments.extras &= not (arguments.quick or arguments.against)
    if arguments.against:
        if not (arguments.against / "src" / "treadle").is_dir():
            parser.error(f"{arguments.against} is not a checkout of Treadle")
        arguments.frameworks = ["treadle"]
    labels = {name: (group, each.mean or group) for group, rows in GROUPS.items() for name, each in rows.items()}
    try:
        names = selected(labels, arguments.patterns)
    except ValueError as error:
        parser.error(str(error))
    if arguments.list:
        print("\n".join(names))
        return
    instruction_set, processor = set_up_machine(arguments.threads, arguments.avx2)
    results, failed = {}, []
    for name in names:
        row, is_sound = compare(name, processor, arguments)
        if not is_sound:
            failed.append(name)
            continue
        results[name], is_full = row, row.figures.keys() >= set(WORKLOADS[name].frameworks)
        if is_full and not arguments.frameworks and arguments.threads == THREADS:
            save_row(arguments.results, instruction_set, name, row)
    print(f"\n{tables(results)}")
    sys.exit(f"These rows failed, or their answers differ: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
