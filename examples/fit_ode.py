"""Fit the four rates of a predator-prey model to noisy counts, by differentiating through its solver."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from plotting import plot_path

import treadle as td

NAMES = ("prey birth", "predation", "predator death", "predator growth")
TRUE_RATES = (1.1, 0.4, 0.4, 0.1)
FIRST_GUESS = (0.8, 0.3, 0.6, 0.2)
START = (10.0, 5.0)
STEP, STEPS, STEPS_PER_COUNT = 0.01, 2000, 40


def solve(rates: td.Array) -> td.Array:
    """The populations after each step of the classical Runge-Kutta method."""

    def slope(state: td.Array) -> td.Array:
        prey, predators = state
        return state * td.stack([rates[0] - rates[1] * predators, rates[3] * prey - rates[2]])

    def advance(state: td.Array, _: None) -> tuple[td.Array, td.Array]:
        k1 = slope(state)
        k2 = slope(state + STEP / 2 * k1)
        k3 = slope(state + STEP / 2 * k2)
        k4 = slope(state + STEP * k3)
        state = state + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return td.scan(advance, td.asarray(START), length=STEPS)[1]


def noisy_counts() -> np.ndarray:
    exact = solve(td.asarray(TRUE_RATES))[::STEPS_PER_COUNT].numpy()
    return exact * np.random.default_rng(0).lognormal(0, 0.1, exact.shape).astype(np.float32)


def fit(counts: np.ndarray, iterations: int = 4000) -> td.Array:
    log_rates = td.nn.Parameter(td.log(td.asarray(FIRST_GUESS)))  # which keeps the rates positive
    optimizer = td.optim.Adam({"log_rates": log_rates}, td.optim.cosine_decay(0.02, iterations))

    def loss(log_rates: td.Array) -> td.Array:
        return td.nn.mse_loss(td.log(solve(td.exp(log_rates))[::STEPS_PER_COUNT]), td.log(counts))

    @td.jit
    def step() -> None:
        optimizer.step({"log_rates": td.grad(loss)(log_rates[...])})

    for _ in range(iterations):
        step()
    return td.exp(log_rates)


def plot(counts: np.ndarray, rates: td.Array, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    times = STEP * np.arange(1, STEPS + 1)
    guessed, fitted = solve(td.asarray(FIRST_GUESS)).numpy(), solve(rates).numpy()
    for column, (species, colour) in enumerate((("prey", "C0"), ("predators", "C1"))):
        axes.plot(
            times[::STEPS_PER_COUNT], counts[:, column], "o", color=colour, markersize=4, label=f"{species}, counted"
        )
        axes.plot(times, guessed[:, column], ":", color=colour, label="first guess")
        axes.plot(times, fitted[:, column], color=colour, label="fitted")
    axes.set(xlabel="time", ylabel="population", title="A Lotka-Volterra model, fitted through its solver")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)


def main() -> None:
    path = plot_path(__doc__, "fit_ode.png")
    counts = noisy_counts()
    rates = fit(counts)
    for name, rate, truth in zip(NAMES, rates.tolist(), TRUE_RATES):
        print(f"{name:16} {rate:.3f}  (true {truth})")
    plot(counts, rates, path)
    print(f"Drew {path}")


if __name__ == "__main__":
    main()
