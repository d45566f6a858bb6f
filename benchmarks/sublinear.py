"""Memory against the time of a gradient, for several budgets, beside `jax.checkpoint` on every block.

Memory is the planned temporaries of one call, which leaves out the weights and their gradients.
"""

import argparse
import functools
import statistics
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from workloads import normal

import treadle as td

ON_TREADLE = SimpleNamespace(xp=td, nn=td.nn, scan=td.scan, conv=lambda x, w: td.nn.conv2d(x, w, padding=1))
ON_JAX = SimpleNamespace(xp=jnp, nn=jax.nn, scan=jax.lax.scan, conv=lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
SHARES = (1 / 2, 1 / 3, 1 / 6, 1 / 12, 1 / 50, 1 / 200)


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


def stacked(block):
    def loss(on, wrap, layers, x):
        for weights in layers:
            x = wrap(functools.partial(block, on))(x, weights)
        return (x * x).mean()

    return loss


def pendulums(on, wrap, stiffness, forces):
    def step(state, force):
        angle, speed, total = state
        speed = speed + 0.01 * (force - (1 + stiffness * stiffness) * on.xp.sin(angle) - 0.5 * speed)
        return (angle + 0.01 * speed, speed, total + angle * angle), None

    return on.scan(wrap(step), (stiffness * 0 + 1, stiffness * 0, stiffness * 0), forces)[0][2].mean()


def layers(count, *shapes):
    drawn = [w / w[0].size ** 0.5 / 2 ** (len(shapes) > 1) for w in normal(*shapes * count)()]
    return drawn if len(shapes) == 1 else [drawn[n : n + len(shapes)] for n in range(0, len(drawn), len(shapes))]


MODELS = {
    "MLP, 256 layers": (stacked(dense), lambda: (layers(256, (128, 128)), *normal((2048, 128))())),
    "transformer, 12 layers": (
        stacked(transformer),
        lambda: (layers(12, (256, 768), (256, 256), (256, 1024), (1024, 256)), *normal((4, 256, 256))()),
    ),
    "residual CNN, 16 blocks": (
        stacked(residual),
        lambda: (layers(16, *[(64, 64, 3, 3)] * 2), *normal((16, 64, 16, 16))()),
    ),
    "scan, 100,000 steps": (pendulums, normal((128,), (100_000,))),
}


def treadle_plans(loss, arguments):
    """For each plan: its temporaries, and a function that runs it."""
    arguments = td.tree.map(td.asarray, arguments)
    gradient_bytes = sum(x.nbytes for x in td.tree.leaves(arguments[0]))

    def plan(config):
        gradient = td.jit(td.grad(functools.partial(loss, ON_TREADLE, lambda f: f)), sublinear_memory_config=config)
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


def jax_plans(loss, arguments):
    arguments = jax.tree.map(jnp.asarray, arguments)

    def plan(wrap):
        compiled = jax.jit(jax.grad(functools.partial(loss, ON_JAX, wrap))).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes, lambda: jax.block_until_ready(compiled(*arguments))

    return {"JAX": plan(lambda f: f), "jax.checkpoint": plan(jax.checkpoint)}


def compare(name, turns, with_jax):
    """Print a model's table. Gives the memory and the time of each plan."""
    loss, arguments = MODELS[name][0], MODELS[name][1]()
    plans = treadle_plans(loss, arguments) | (jax_plans(loss, arguments) if with_jax else {})
    answers = {label: np.concatenate([np.ravel(x) for x in td.tree.leaves(run())]) for label, (_, run) in plans.items()}
    times = {label: [] for label in plans}
    for _ in range(turns):
        for label, (_, run) in plans.items():
            time.sleep(0.05)  # while the other framework's threads stop spinning
            start = time.perf_counter()
            run()
            times[label].append(time.perf_counter() - start)
    points = {label: (plans[label][0], statistics.median(times[label])) for label in plans}
    print(name)
    for label, (memory, seconds) in points.items():
        error = np.linalg.norm(answers[label] - answers["plain"]) / np.linalg.norm(answers["plain"])
        shares = f"1/{points['plain'][0] / memory:<6.1f} {seconds / points['plain'][1]:5.2f}x"
        print(
            f"  {label:15} {memory / 2**20:8.2f} MiB {seconds * 1e3:7.0f} ms   {shares}   differs by {error:.0e}",
            flush=True,
        )
        assert error < 1e-2, "the gradients differ"
    return points


def planning():
    layer_count = 385
    arguments = td.tree.map(td.asarray, (layers(layer_count, (64, 64)), *normal((512, 64))()))
    gradient = td.grad(functools.partial(stacked(dense), ON_TREADLE, lambda f: f))
    for config in (None, td.SublinearMemoryConfig(), td.SublinearMemoryConfig(16 << 20)):
        start = time.perf_counter()
        program = td.jit(gradient, sublinear_memory_config=config).trace(*arguments)
        peak, seconds = program.peak_memory, time.perf_counter() - start
        label = "plain" if config is None else "with a budget" if config.budget else "automatic"
        nodes = len(program.graph.body)
        print(f"tracing, planning and compiling {nodes:,} nodes, {label}: {seconds:.1f} s, {peak:,} bytes")


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(results), figsize=(3.4 * len(results), 3.2), layout="constrained", squeeze=False
    )
    for panel, (name, points) in zip(panels[0], results.items()):
        budgets = sorted(point for label, point in points.items() if label.startswith(("plain", "budget")))
        series = {"Treadle, by budget": (budgets, "o-"), "Treadle, automatic": ([points["automatic"]], "*")}
        series |= {label: ([point], "s") for label, point in points.items() if "jax" in label.lower()}
        for label, (members, style) in series.items():
            panel.plot([m / 2**20 for m, _ in members], [s * 1e3 for _, s in members], style, label=label)
        panel.set(title=name, xscale="log", xlabel="temporaries (MiB)", ylabel="gradient (ms)", ylim=0)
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
    if not arguments.patterns or "planning" in arguments.patterns:
        planning()
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
