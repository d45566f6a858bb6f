"""Fit a noisy, damped oscillator to measurements of its position, by differentiating through its Kalman filter."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from plotting import plot_path

import treadle as td

NAMES = ("frequency", "damping", "forcing", "sensor noise")
TRUTH, FIRST_GUESS = (2.0, 0.4, 1.0, 0.5), (1.0, 1.0, 0.5, 1.0)
STEP, STEPS = 0.1, 10_000


def model(parameters: td.Array) -> tuple[td.Array, td.Array]:
    """How the position and the velocity move over a step, and the covariance that the forcing adds to them."""
    frequency, damping, forcing, _ = parameters
    drift = td.asarray([[0, 1], [-(frequency**2), -damping]])
    return td.linalg.expm(STEP * drift), td.diag(td.asarray([0, STEP * forcing**2]))


def simulate() -> tuple[np.ndarray, np.ndarray]:
    """The true positions, and their measurements."""
    (transition, forcing), keys = model(td.asarray(TRUTH)), td.random.split(td.random.key(0))
    kicks = td.random.normal((STEPS, 2), key=keys[0]) @ td.sqrt(forcing)
    _, positions = td.scan(lambda state, kick: (transition @ state + kick, state[0]), td.zeros(2), kicks)
    return positions.numpy(), (positions + TRUTH[3] * td.random.normal((STEPS,), key=keys[1])).numpy()


def kalman_filter(parameters: td.Array, measured: td.Array) -> tuple[td.Array, td.Array, td.Array]:
    """For each measurement: its negative log-likelihood, and the mean and variance of the position after it."""
    (transition, forcing), sensor = model(parameters), td.eye(1, 2)

    def step(belief: tuple[td.Array, td.Array], y: td.Array) -> tuple[tuple[td.Array, ...], ...]:
        mean, covariance = belief
        error, spread = y - sensor @ mean, sensor @ covariance @ sensor.T + parameters[3] ** 2
        factor = td.linalg.cholesky(spread)
        gain = td.linalg.cho_solve(factor, sensor @ covariance).T
        mean, covariance = mean + gain @ error, covariance - gain @ spread @ gain.T
        surprise = (error @ td.linalg.cho_solve(factor, error) + td.linalg.slogdet(2 * math.pi * spread)[1]) / 2
        predicted = transition @ mean, transition @ covariance @ transition.T + forcing
        return predicted, (surprise, mean[0], covariance[0, 0])

    return td.scan(step, (td.zeros(2), td.eye(2)), measured)[1]


def fit(measured: np.ndarray, iterations: int = 600) -> td.Array:
    logs = td.nn.Parameter(td.log(td.asarray(FIRST_GUESS)))
    optimizer = td.optim.Adam({"logs": logs}, td.optim.cosine_decay(0.1, iterations))

    @td.jit
    def step() -> None:
        optimizer.step({"logs": td.grad(lambda logs: kalman_filter(td.exp(logs), measured)[0].mean())(logs[...])})

    for _ in range(iterations):
        step()
    return td.exp(logs)


def plot(positions: np.ndarray, measured: np.ndarray, parameters: td.Array, path: Path, shown: int = 250) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, times = figure.subplots(), STEP * np.arange(shown)
    _, mean, variance = (x.numpy() for x in kalman_filter(parameters, td.asarray(measured[:shown])))
    axes.plot(times, measured[:shown], ".", color="grey", markersize=3, label="measured")
    axes.plot(times, positions[:shown], color="black", linewidth=1, label="true")
    axes.fill_between(times, mean - 2 * variance**0.5, mean + 2 * variance**0.5, alpha=0.4, label="filtered, 95%")
    axes.set(xlabel="time", ylabel="position", title="An oscillator, fitted through its Kalman filter")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)


def main() -> None:
    path = plot_path(__doc__, "fit_kalman.png")
    td.set_default_dtype(td.float64)
    positions, measured = simulate()
    parameters = fit(measured)
    for name, value, truth in zip(NAMES, parameters.tolist(), TRUTH):
        print(f"{name:14} {value:.3f}  (true {truth})")
    plot(positions, measured, parameters, path)
    print(f"Drew {path}")


if __name__ == "__main__":
    main()
