"""Treadle on `td.gpu`, beside PyTorch and JAX on the same card. A peer that is missing, or finds no card, is left out.

With `TREADLE_GPU=opencl:cpu` the peers use the CPU too, which tries this script and measures nothing of note.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import numpy as np
from report import duration
from workloads import gpt_inputs, normal

import treadle as td

ON_CPU = os.environ.get("TREADLE_GPU") == "opencl:cpu"
SIDE = 512 if ON_CPU else 8192
TURNS, CALLS = 9, 10
ROWS = {
    "elementwise": [((SIDE, SIDE), (SIDE,)), ((10 * SIDE + 1, 193), (193,))],
    "softmax": [((4 * SIDE, 1024),), ((10 * SIDE + 1, 193),)],
    "layer norm": [((4 * SIDE, 768), (768,), (768,)), ((10 * SIDE + 1, 193), (193,), (193,))],
    "matmul": [((SIDE // 2, SIDE // 2),) * 2, ((1000, 1000),) * 2],
}

GPT = (2, 32, 64) if ON_CPU else (32, 256, 768)


class Framework(NamedTuple):
    functions: dict[str, Callable[..., Any]]
    #: The module that has its `gpt_step`.
    module: str
    to_device: Callable[[np.ndarray], Any]
    start: Callable[[Any], object]
    wait: Callable[[Any], object]
    to_host: Callable[[Any], np.ndarray] = np.asarray


def compiled(jit: Callable[..., Any], xp: Any, softmax: Any, layer_norm: Any) -> dict[str, Callable[..., Any]]:
    def chain(x: Any, b: Any) -> Any:
        return xp.tanh(x * 0.5 + b) * xp.exp(-x * x) + x

    return dict(zip(ROWS, map(jit, (chain, softmax, layer_norm, lambda a, b: a @ b))))


def frameworks() -> dict[str, Framework]:
    """All multiply in full float32."""
    own = compiled(td.jit, td, td.nn.softmax, td.nn.layer_norm)
    found = {"Treadle": Framework(own, "on_treadle", td.asarray, td.async_eval, td.eval)}
    return found | (with_jax() if find_spec("jax") else {}) | (with_torch() if find_spec("torch") else {})


def with_jax() -> dict[str, Framework]:
    import jax

    if not ON_CPU and jax.default_backend() != "gpu":
        return {}
    jax.config.update("jax_default_matmul_precision", "highest")
    functions = compiled(jax.jit, jax.numpy, jax.nn.softmax, lambda x, w, b: jax.nn.standardize(x) * w + b)
    return {"JAX": Framework(functions, "on_jax", jax.device_put, id, jax.block_until_ready)}


def with_torch() -> dict[str, Framework]:
    """The GPT's step is eager in both."""
    import torch

    if not ON_CPU and not torch.cuda.is_available():
        return {}
    torch.set_default_device("cpu" if ON_CPU else "cuda")
    wait, found = id if ON_CPU else lambda _: torch.cuda.synchronize(), {}
    for name, jit in {"PyTorch": lambda f: f, "`torch.compile`": torch.compile(dynamic=False)}.items():
        functions = compiled(jit, torch, lambda x: x.softmax(-1), lambda x, w, b: torch.layer_norm(x, w.shape, w, b))
        found[name] = Framework(functions, "on_torch", torch.tensor, id, wait, lambda x: x.cpu().numpy())
    return found


def seconds(framework: Framework, call: Callable[[], Any]) -> float:
    """For one of several calls that are queued in a row."""
    start = time.perf_counter()
    for _ in range(CALLS):
        framework.start(result := call())
    framework.wait(result)
    return (time.perf_counter() - start) / CALLS


def measure(name: str, calls: list[tuple[Framework, Callable[[], Any]]]) -> None:
    ours, *others = (each.to_host(call()) for each, call in calls)
    if any(abs(answer - ours).max() > 1e-4 * abs(ours).max() for answer in others):
        sys.exit(f"The answers to {name} differ.")
    turns = [[seconds(each, call) for each, call in calls] for _ in range(TURNS)]
    times = list(map(statistics.median, zip(*turns)))
    ratio = f"{min(times[1:]) / times[0]:.2f}" if others else ""
    print(f"| {name} | {' | '.join(map(duration, times))} | {ratio} |", flush=True)


def main() -> None:
    try:
        td.set_default_device(td.gpu)
        print(td.jit(td.negative).trace(td.ones(1)).explain().splitlines()[0], end="\n\n")
    except RuntimeError as error:
        sys.exit(str(error))
    entered = frameworks()
    print(f"| workload | {' | '.join(entered)} | ratio |\n|---|{'--:|' * (len(entered) + 1)}")
    for kind, shapes in ((kind, shapes) for kind, sizes in ROWS.items() for shapes in sizes):
        calls = [(x, partial(x.functions[kind], *map(x.to_device, normal(*shapes)()))) for x in entered.values()]
        measure(f"{kind} {'x'.join(map(str, shapes[0]))}", calls)
    steps = [(x, import_module(x.module).gpt_step(*gpt_inputs(*GPT))) for x in entered.values()]
    measure(f"GPT step {'x'.join(map(str, GPT))}", steps)


if __name__ == "__main__":
    main()
