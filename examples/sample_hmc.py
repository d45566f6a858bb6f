"""Sample a hierarchical model by Hamiltonian Monte Carlo, with a thousand chains side by side.

Each site has an unknown rate of events, drawn from a gamma distribution whose shape and mean are unknown too.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from plotting import plot_path

import treadle as td

#: Made-up counts of events, and how long each site was watched.
COUNTS = np.array([0, 9, 2, 3, 21, 14, 40, 31, 95, 160])
HOURS = np.array([0.5, 1, 1, 2, 3, 5, 8, 12, 20, 30])
CHAINS, WARMUP, DRAWS, LEAPS = 1000, 200, 200, 24


def log_density(position: td.Array) -> td.Array:
    """Of the logarithms of the shape, the mean and the rates. The first two have standard normal priors."""
    hyper, log_rates = position[:2], position[2:]
    shape, ratios = td.exp(hyper[0]), log_rates - hyper[1]
    prior = shape * (hyper[0] + ratios - td.exp(ratios)) - td.special.gammaln(shape)
    return (prior + COUNTS * log_rates - HOURS * td.exp(log_rates)).sum() - (hyper**2).sum() / 2


def transition(position: td.Array, step: td.Array) -> tuple[td.Array, td.Array]:
    """One chain's next position, and the chance with which it took its proposal."""
    slope, momentum = td.grad(log_density), td.random.normal(position.shape)
    step = step * td.random.uniform((), 0.5, 1.5)

    def leap(_: td.Array, state: tuple[td.Array, td.Array]) -> tuple[td.Array, td.Array]:
        middle = state[0] + step / 2 * state[1]
        kicked = state[1] + step * slope(middle)
        return middle + step / 2 * kicked, kicked

    proposal, last = td.fori_loop(0, LEAPS, leap, (position, momentum))
    gain = log_density(proposal) - log_density(position) - (last @ last - momentum @ momentum) / 2
    chance = td.nan_to_num(td.exp(td.minimum(gain, 0)))
    return td.where(td.random.uniform() < chance, proposal, position), chance


@td.jit
def sample() -> td.Array:
    """The draws, by step, chain and variable. The warm-up tunes one step size, so that 85% of proposals are taken."""
    advance = td.vmap(transition, (0, None))

    def warm(_: td.Array, state: tuple[td.Array, td.Array]) -> tuple[td.Array, td.Array]:
        positions, chances = advance(*state)
        return positions, state[1] * td.exp(chances.mean() - 0.85)

    starts = np.log([1, 1, *(COUNTS + 1) / HOURS]) + td.random.normal((CHAINS, 2 + len(COUNTS))) / 4
    positions, step = td.fori_loop(0, WARMUP, warm, (starts, td.asarray(0.01)))
    return td.exp(td.scan(lambda positions, _: (advance(positions, step)[0],) * 2, positions, length=DRAWS)[1])


def plot(draws: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, sites = figure.subplots(), np.arange(len(COUNTS))
    low, middle, high = np.quantile(draws[..., 2:], [0.05, 0.5, 0.95], axis=(0, 1))
    axes.errorbar(sites, middle, (middle - low, high - middle), fmt="o", label="posterior, 90%")
    axes.plot(sites, COUNTS / HOURS, "x", label="count over hours")
    axes.axhline(np.median(draws[..., 1]), color="grey", linestyle=":", label="mean of all sites")
    axes.set_xticks(sites, [f"{hours:g}" for hours in HOURS])
    axes.set(xlabel="hours watched", ylabel="events an hour", title="Sites with little data shrink toward the mean")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)


def main() -> None:
    path = plot_path(__doc__, "sample_hmc.png")
    td.set_default_dtype(td.float64)
    td.random.seed(0)
    draws = sample().numpy()
    worst = np.sqrt(draws.var((0, 1)) / draws.var(0).mean(0)).max()
    print(f"shape {draws[..., 0].mean():.2f}, mean rate {draws[..., 1].mean():.2f}, largest R-hat {worst:.3f}")
    plot(draws, path)
    print(f"Drew {path}")


if __name__ == "__main__":
    main()
