"""How long people wait: for a first training step, for a process's first answer, and for small steps with no `jit`.

Each figure is the median over fresh processes. A cold one has an empty cache on disk, and a warm one that of the last.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from contest import THREADS, Child, parser_for, positive, serve, set_up_machine, timed, turn
from records import save_serving
from rows import WORKLOADS

EXAMPLES = Path(__file__).parents[1] / "examples"
#: The rows whose first steps are timed, and whether JAX's is too.
STEPS = {"GPT step 32x64x128": True, "U-Net step 4x64": False, "MobileNetV2 step 8x96": False}
SHAPE = (1, 3, 224, 224)
TINY = """
import time, treadle as td
start = time.perf_counter()
(td.ones(3) + 1).numpy()
print(time.perf_counter() - start)
"""
CLASSIFY = f"""
import sys, numpy as np, treadle as td
print(td.load_program(sys.argv[1])(np.ones({SHAPE}, np.float32)).numpy().argmax(), flush=True)
"""


def conjugate_gradients(xp: Any, b: Any, steps: int = 100) -> np.ndarray:
    """Poisson's equation on a grid."""
    x, r, p, norm = xp.zeros_like(b), b, b, xp.sum(b * b)
    for _ in range(steps):
        u = xp.pad(p, 1)
        q = 4 * p - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]
        rate = norm / xp.sum(p * q)
        x, r = x + rate * p, r - rate * q
        norm, earlier = xp.sum(r * r), norm
        if float(norm) < 1e-20:
            break
        p = r + norm / earlier * p
    return np.asarray(x)


class Server:
    def __init__(self, framework: str) -> None:
        self.framework = framework

    def first_step(self, name: str) -> dict[str, float]:
        """What the first step takes beyond a later one, and how much of that is tracing."""
        workload, tracing = WORKLOADS[name], []
        run = getattr(importlib.import_module(f"on_{self.framework}"), workload.kind)(*workload.inputs())
        if self.framework == "treadle":
            import treadle as td
            from treadle.program import jit

            def trace(*arguments: Any, trace: Callable[..., Any] = jit.trace) -> Any:
                tracing.append(timed(lambda: made.append(trace(*arguments))))
                return made.pop()

            jit.trace, made = trace, []
            td.eval(td.ones(1))  # which starts the backend, as JAX's inputs have started its
        first = timed(run)
        return {"first": first - min(timed(run), timed(run)), "tracing": sum(tracing)}

    def small_steps(self) -> dict[str, list[float]]:
        import treadle as td

        b = np.random.default_rng(0).standard_normal((64, 64))
        xs, w, grid = map(td.asarray, (np.ones((100, 8), np.float32), np.ones(8, np.float32), b))
        np.testing.assert_allclose(conjugate_gradients(td, grid), conjugate_gradients(np, b), atol=1e-6)
        solves = [[turn(lambda: conjugate_gradients(*side)) for side in ((td, grid), (np, b))] for _ in range(5)]  # noqa: B023

        def scan() -> None:
            td.eval(td.scan(lambda h, x: (td.tanh(h * w + x), h.sum()), w, xs))

        return {"solve": np.median(solves, 0).tolist(), "scan": [timed(scan), timed(scan)]}


def first_output(command: list[Any], environment: dict[str, str]) -> tuple[float, bytes]:
    """The seconds from the start of a process to its first byte, and all that it writes."""
    start = time.perf_counter()
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *command], **options) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        return seconds, first + process.stdout.read()


def from_process_start(folder: str, turns: int) -> dict[str, float]:
    import treadle as td

    sys.path.append(str(EXAMPLES))
    from resnet import ResNet18

    dump = Path(folder, "resnet.safetensors")
    td.jit(ResNet18(1000).eval()).trace(td.ShapeDtype(SHAPE, td.float32)).dump(dump, optimize_for_inference=True)
    commands = {"tiny": ["-c", TINY], "resnet": ["-c", CLASSIFY, dump]}
    commands["chat"] = [EXAMPLES / "chat.py", "Hello", "--tokens", "1"]
    # Python's own cache of bytecode is warm too, as it is after an installation.
    environment, figures = os.environ | {"TREADLE_CACHE_DIR": folder, "PYTHONPYCACHEPREFIX": folder}, {}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    for name, command in commands.items():
        runs = [first_output(command, environment) for _ in range(1 + turns)][1:]
        figures[name] = statistics.median(float(text) if name == "tiny" else seconds for seconds, text in runs)
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=positive, default=3)
    arguments = parser.parse_args()
    if arguments.child:
        serve(Server(arguments.child))
        return
    import report

    instruction_set, processor = set_up_machine(arguments.threads, arguments.avx2)

    def fresh(framework: str, folder: str, *call: str) -> Any:
        with ExitStack() as cleanup:
            return Child(__file__, framework, arguments.threads, cleanup, TREADLE_CACHE_DIR=folder).call(*call)

    def first_steps(name: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (fresh("treadle", folder, "first_step", name) for _ in range(2))
            peer = {"jax": fresh("jax", folder, "first_step", name)["first"]} if STEPS[name] else {}
        return {"cold": cold["first"], "warm": warm["first"], "tracing": warm["tracing"]} | peer

    turns = {name: [first_steps(name) for _ in range(arguments.turns)] for name in STEPS}
    steps = {name: {key: statistics.median(x[key] for x in own) for key in own[0]} for name, own in turns.items()}
    with tempfile.TemporaryDirectory() as folder:
        latency = from_process_start(folder, 2 * arguments.turns + 1) | fresh("treadle", folder, "small_steps")
    served = {"first steps": (processor, steps), "latency": (processor, latency)}
    print(report.serving(served, served))
    if arguments.threads == THREADS and not arguments.avx2:
        for name, entry in served.items():
            save_serving(arguments.results, instruction_set, name, entry)


if __name__ == "__main__":
    main()
