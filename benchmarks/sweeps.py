"""Time each layer at dozens of seeded shapes beside PyTorch eager, check the answers, and report the worst.

One process for each framework serves the whole run. With the default seed and threads and no fewer points, each sweep
replaces its namesake in benchmarks/results/.
"""

import importlib
import itertools
import statistics
import sys
import time
from contextlib import ExitStack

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
    turn,
)
from layers import MODES, SWEEPS, Point, points
from records import Swept, Timing, save_sweep
from report import duration, sweep_table

SEED, POINTS = 0, 24
#: How many turns each framework gets at a point, and their seconds: at first, and when a point is among the worst.
GLANCE, CLOSE_LOOK = (3, 0.015), (7, 0.03)
PATIENCE = 1.5  # the seconds after which a point begins no more turns
#: PyTorch's answer is computed in a wider dtype from the same rounded inputs, since its own long sums drift.
WIDER = {"float32": "float64", "float16": "float32", "bfloat16": "float32"}
#: Of each array's largest value.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
FRAMEWORKS = ("treadle", "torch")


class Layer:
    """One point at a time on one framework, in the child."""

    def __init__(self, framework: str) -> None:
        self.framework, self.module = framework, importlib.import_module(f"on_{framework}")

    def start(self, point: Point, answers: bool) -> Answer | None:
        self.run = None  # which frees the last point's arrays
        prepare, build, inputs = getattr(self.module, point.mode), point.case.build, point.case.inputs()
        if self.framework == "treadle":
            self.run = checked = prepare(build, *inputs, dtype=point.dtype, dynamic=point.sizes == "dynamic")
        else:
            self.run = checked = prepare(build, *inputs, dtypes=[point.dtype], channels_last=False)
            if answers and point.dtype in WIDER:
                checked = prepare(build, *inputs, dtypes=[point.dtype, WIDER[point.dtype]], channels_last=False)
        self.run()
        return answer_of(checked, self.module.to_numpy) if answers else None

    def take_turn(self, seconds: float) -> float:
        return turn(self.run, seconds)


class Pair:
    """The two frameworks. One that crashes is started again for the next point."""

    def __init__(self, threads: int, cleanup: ExitStack) -> None:
        self.threads, self.cleanup, self.children = threads, cleanup, {}

    def call(self, framework: str, *request: object) -> Answer | float:
        if framework not in self.children or self.children[framework].has_ended:
            self.children[framework] = Child(__file__, framework, self.threads, self.cleanup)
        try:
            return self.children[framework].call(*request)
        except Failure as error:
            raise Failure(f"{framework} failed: {error}") from None

    def measure(self, point: Point, turns: int, seconds: float, check: bool = True) -> Timing:
        try:
            ours, theirs = (self.call(framework, "start", point, check) for framework in FRAMEWORKS)
            if check and (fault := disagreement(ours, theirs, TOLERANCES[point.dtype])):
                raise Failure(f"the answers differ: {fault}")
            times, deadline = [], time.perf_counter() + PATIENCE
            while not times or (len(times) < turns and time.perf_counter() < deadline):
                times.append([self.call(framework, "take_turn", seconds) for framework in FRAMEWORKS])
        except Failure as error:
            return Timing(str(point), fault=str(error))
        return Timing(str(point), *map(statistics.median, zip(*times)))


def show(timing: Timing) -> Timing:
    figures = timing.fault or f"{timing.ratio:5.2f} {duration(timing.treadle):>9} {duration(timing.torch):>9}"
    print(f"  {figures}   {timing.point}", flush=True)
    return timing


def sweep(pair: Pair, drawn: list[Point], retimed: int, turns: int | None) -> list[Timing]:
    """The worst points are timed again at length, until the `retimed` worst have all been, lest noise pick them."""
    timings = [show(pair.measure(point, turns or GLANCE[0], GLANCE[1])) for point in drawn]
    settled = set()
    while True:
        worst = sorted((n for n, each in enumerate(timings) if not each.fault), key=lambda n: timings[n].ratio)
        unsettled = [n for n in worst[:retimed] if n not in settled]
        if not unsettled:
            return timings
        print("  again:")
        for n in unsettled:
            timings[n] = show(pair.measure(drawn[n], *CLOSE_LOOK, check=False))
        settled.update(unsettled)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "patterns", nargs="*", help=f"run only a sweep ({', '.join(SWEEPS)}), or those whose names contain this"
    )
    parser.add_argument("--mode", choices=MODES, help="run only this")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--points", type=positive, default=POINTS, help="how many in each sweep")
    parser.add_argument("--turns", type=positive, help="how many turns each framework gets at a point")
    parser.add_argument("--retime", type=int, default=3, help="how many of each sweep's worst points to time again")
    parser.add_argument("--point", action="append", help="run only this point, as a sweep printed it")
    arguments = parser.parse_args()
    if arguments.child:
        serve(Layer(arguments.child))
        return
    try:
        names = selected({name: [name] for name in SWEEPS}, arguments.patterns)
        lone_points = [Point.parse(text) for text in arguments.point or []]
    except ValueError as error:
        parser.error(str(error))
    instruction_set, processor = set_up_machine(arguments.threads, arguments.avx2)
    is_full = (arguments.seed, arguments.threads) == (SEED, THREADS) and arguments.points >= POINTS
    with ExitStack() as cleanup:
        pair, results = Pair(arguments.threads, cleanup), {}
        print("  ratio   Treadle   PyTorch")
        if lone_points:
            timings = [
                show(pair.measure(each, arguments.turns or CLOSE_LOOK[0], CLOSE_LOOK[1])) for each in lone_points
            ]
            sys.exit(any(timing.fault for timing in timings))
        for name, mode in itertools.product(names, [arguments.mode] if arguments.mode else MODES):
            if mode in SWEEPS[name].modes:
                drawn = list(itertools.islice(points(name, mode, arguments.seed), arguments.points))
                swept = Swept(processor, sweep(pair, drawn, max(arguments.retime, 0), arguments.turns))
                results[f"{name} {mode}"] = swept
                if is_full:
                    save_sweep(arguments.results, instruction_set, f"{name} {mode}", swept)
    print(f"\n{sweep_table(results)}")
    sys.exit(any(swept.faults for swept in results.values()))


if __name__ == "__main__":
    main()
