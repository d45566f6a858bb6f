"""Memory against the time of a gradient, for several budgets, beside `jax.checkpoint` at one and two levels.

Memory is the planned temporaries of one call, which leaves out the weights and their gradients.
"""

import argparse
import functools
import math
import operator
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from contest import publish
from report import table
from workloads import normal

import treadle as td

ON_TREADLE = SimpleNamespace(xp=td, nn=td.nn, scan=td.scan, conv=lambda x, w: td.nn.conv2d(x, w, padding=1))
ON_JAX = SimpleNamespace(xp=jnp, nn=jax.nn, scan=jax.lax.scan, conv=lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
SHARES = (1 / 2, 1 / 3, 1 / 6, 1 / 12, 1 / 50, 1 / 200)
#: A plan that takes longer than this is run only once.
PATIENCE_SECONDS = 5


def standardized(on, x, axes):
    x = x - x.mean(axes, keepdims=True)
    return x / on.xp.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


def dense(on, x, w):
    return on.xp.tanh(x @ w)


def transformer(on, x, weights):
    qkv, mix, up, down = weights
    q, k, v = (standardized(on, x, -1) @ qkv).reshape(*x.shape[:2], 3, 4, -1).transpose(2, 0, 3, 1, 4)
    x = x + (on.nn.softmax(q @ k.mT / 8) @ v).swapaxes(1, 2).reshape(x.shape) @ mix
    return x + on.nn.silu(standardized(on, x, -1) @ up) @ down


def residual(on, x, weights):
    y = on.nn.relu(standardized(on, on.conv(x, weights[0]), (0, 2, 3)))
    return on.nn.relu(x + standardized(on, on.conv(y, weights[1]), (0, 2, 3)))


class Checkpoints(NamedTuple):
    """What wraps each block or step, and what wraps each group of about the square root of their number."""

    each: Callable = lambda f: f
    group: Callable | None = None


def group_size(count):
    return max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)


def stacked(block):
    def loss(on, checkpoints, layers, x):
        def through(x, layers):
            for weights in layers:
                x = checkpoints.each(functools.partial(block, on))(x, weights)
            return x

        if checkpoints.group:
            size = group_size(len(layers))
            for start in range(0, len(layers), size):
                x = checkpoints.group(through)(x, layers[start : start + size])
        else:
            x = through(x, layers)
        return (x * x).mean()

    return loss


def scanned(step, on, checkpoints, state, xs):
    """The last state of a scan, or of a scan over groups of steps."""

    def through(state, xs):
        return on.scan(checkpoints.each(lambda state, x: (step(state, x), None)), state, xs)

    if not checkpoints.group:
        return through(state, xs)[0]
    groups = jax.tree.map(lambda x: x.reshape(-1, group_size(len(x)), *x.shape[1:]), xs)
    return on.scan(checkpoints.group(through), state, groups)[0]


def stacked_by_scan(block):
    """For layers whose weights are stacked. On the CPU, XLA saves memory by a checkpoint only in a loop."""

    def loss(on, checkpoints, layers, x):
        x = scanned(functools.partial(block, on), on, checkpoints, x, layers)
        return (x * x).mean()

    return loss


def pendulums(on, checkpoints, stiffness, forces):
    def step(state, force):
        angle, speed, total = state
        speed = speed + 0.01 * (force - (1 + stiffness * stiffness) * on.xp.sin(angle) - 0.5 * speed)
        return angle + 0.01 * speed, speed, total + angle * angle

    return scanned(step, on, checkpoints, (stiffness * 0 + 1, stiffness * 0, stiffness * 0), forces)[2].mean()


def layers(count, *shapes):
    drawn = [w / w[0].size ** 0.5 / 2 ** (len(shapes) > 1) for w in normal(*shapes * count)()]
    return drawn if len(shapes) == 1 else [drawn[n : n + len(shapes)] for n in range(0, len(drawn), len(shapes))]


#: For each: the block that is repeated, if it has one, and the weights and the input.
MODELS = {
    "MLP, 256 layers": (dense, lambda: (layers(256, (128, 128)), *normal((2048, 128))())),
    "transformer, 12 layers": (
        transformer,
        lambda: (layers(12, (256, 768), (256, 256), (256, 1024), (1024, 256)), *normal((4, 256, 256))()),
    ),
    "residual CNN, 16 blocks": (
        residual,
        lambda: (layers(16, *[(64, 64, 3, 3)] * 2), *normal((16, 64, 16, 16))()),
    ),
    "scan, 100,000 steps": (None, normal((128,), (100_000,))),
}


def treadle_plans(loss, arguments):
    """For each plan: its temporaries, and a function that runs it."""
    arguments = td.tree.map(td.asarray, arguments)
    gradient_bytes = sum(x.nbytes for x in td.tree.leaves(arguments[0]))

    def plan(config):
        gradient = td.jit(td.grad(functools.partial(loss, ON_TREADLE, Checkpoints())), sublinear_memory_config=config)
        program = gradient.trace(*arguments)
        return program.peak_memory - gradient_bytes, lambda: td.tree.map(np.asarray, program(*arguments))

    plans = {"plain": plan(None), "automatic": plan(td.SublinearMemoryConfig())}
    for share in SHARES:
        try:
            plans[f"budget 1/{1 / share:.0f}"] = plan(
                td.SublinearMemoryConfig(gradient_bytes + int(plans["plain"][0] * share))
            )
        except td.MemoryBudgetError:
            break
    return plans


def jax_plans(loss, block, arguments):
    weights, x = jax.tree.map(jnp.asarray, arguments)

    def plan(loss, checkpoints, weights, unstacked=lambda gradient: gradient):
        compiled = jax.jit(jax.grad(functools.partial(loss, ON_JAX, checkpoints))).lower(weights, x).compile()
        memory = compiled.memory_analysis().temp_size_in_bytes
        return memory, lambda: unstacked(jax.block_until_ready(compiled(weights, x)))

    def by_layer(stacks):
        stacks = jax.tree.map(np.asarray, stacks)
        return [jax.tree.map(operator.itemgetter(layer), stacks) for layer in range(len(weights))]

    levels = {
        "one level": Checkpoints(jax.checkpoint),
        "groups": Checkpoints(group=jax.checkpoint),
        "two levels": Checkpoints(jax.checkpoint, jax.checkpoint),
    }
    plans = {"JAX": plan(loss, Checkpoints(), weights)}
    plans |= {f"JAX, {label}": plan(loss, checkpoints, weights) for label, checkpoints in levels.items()}
    if block:
        stacks = jax.tree.map(lambda *layers: jnp.stack(layers), *weights)
        for label, checkpoints in levels.items():
            plans[f"JAX, scan, {label}"] = plan(stacked_by_scan(block), checkpoints, stacks, by_layer)
    return plans


def compare(name, turns, with_jax):
    """Print a model's table. Gives the memory and the time of each plan."""
    block, arguments = MODELS[name][0], MODELS[name][1]()
    loss = stacked(block) if block else pendulums
    plans = treadle_plans(loss, arguments) | (jax_plans(loss, block, arguments) if with_jax else {})
    answers, times = {}, {label: [] for label in plans}
    for turn in range(1 + turns):
        for label, (_, run) in plans.items():
            if turn and times[label][0] > PATIENCE_SECONDS:
                continue
            time.sleep(0.05)  # while the other framework's threads stop spinning
            start = time.perf_counter()
            gradient = run()
            times[label].append(time.perf_counter() - start)
            answers[label] = np.concatenate([np.ravel(x) for x in td.tree.leaves(gradient)])
    points = {label: (plans[label][0], statistics.median(times[label][1:] or times[label])) for label in plans}
    print(name)
    for label, (memory, seconds) in points.items():
        error = np.linalg.norm(answers[label] - answers["plain"]) / np.linalg.norm(answers["plain"])
        shares = f"1/{points['plain'][0] / memory:<6.1f} {seconds / points['plain'][1]:5.2f}x"
        print(
            f"  {label:22} {memory / 2**20:8.2f} MiB {seconds * 1e3:7.0f} ms   {shares}   differs by {error:.0e}",
            flush=True,
        )
        assert error < 1e-2, "the gradients differ"
    return points


def planning():
    layer_count = 385
    arguments = td.tree.map(td.asarray, (layers(layer_count, (64, 64)), *normal((512, 64))()))
    gradient = td.grad(functools.partial(stacked(dense), ON_TREADLE, Checkpoints()))
    for config in (None, td.SublinearMemoryConfig(), td.SublinearMemoryConfig(16 << 20)):
        start = time.perf_counter()
        program = td.jit(gradient, sublinear_memory_config=config).trace(*arguments)
        peak, seconds = program.peak_memory, time.perf_counter() - start
        label = "plain" if config is None else "with a budget" if config.budget else "automatic"
        yield [f"{len(program.graph.body):,} nodes, {label}", f"{seconds:.1f} s", mebibytes(peak)]


def mebibytes(count):
    return f"{count / 2**20:.3g} MiB"


def tables(results):
    def row(name, points):
        budgets = [point for label, point in points.items() if label.startswith("budget")]
        shown = points["plain"], points["automatic"], min(budgets, default=points["plain"])
        return [name, *(f"{mebibytes(memory)} ({seconds / points['plain'][1]:.2f})" for memory, seconds in shown)]

    def cell(points, label):
        return f"{mebibytes(points[label][0])} ({points[label][1] / points['plain'][1]:.2f})" if label in points else ""

    labels = dict.fromkeys(label for points in results.values() for label in points if label.startswith("JAX"))
    ours = table(
        ["model", "plain", "automatic", "the least budget that fits"], [row(*each) for each in results.items()]
    )
    return [ours, table(["plan", *results], [[x, *(cell(points, x) for points in results.values())] for x in labels])]


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(results), figsize=(3.4 * len(results), 3.2), layout="constrained", squeeze=False
    )
    for panel, (name, points) in zip(panels[0], results.items()):
        budgets = sorted(point for label, point in points.items() if label.startswith(("plain", "budget")))
        series = {"Treadle, by budget": (budgets, "o-"), "Treadle, automatic": ([points["automatic"]], "*")}
        if "JAX" in points:
            checkpointed = [point for label, point in points.items() if label.startswith("JAX, ")]
            series |= {"JAX": ([points["JAX"]], "s"), "jax.checkpoint": (checkpointed, "D")}
        for label, (members, style) in series.items():
            panel.plot([m / 2**20 for m, _ in members], [s * 1e3 for _, s in members], style, label=label)
        panel.set(title=name, xscale="log", yscale="log", xlabel="temporaries (MiB)", ylabel="gradient (ms)")
    panels[0, 0].legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the models whose names contain one of these")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("--plot", help="where to save a PNG")
    arguments = parser.parse_args()
    names = [name for name in MODELS if any(pattern in name for pattern in arguments.patterns or [""])]
    results = {name: compare(name, arguments.turns, not arguments.no_jax) for name in names}
    texts = tables(results)
    if not arguments.patterns or "planning" in arguments.patterns:
        texts.append(table(["tracing, planning and compiling", "time", "peak memory"], planning()))
    publish(__file__, "\n".join(filter(None, texts)), not sys.argv[1:])
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
