"""The programs of a scientist, in float64, each written once for Treadle, JAX and NumPy.

A program is a function of a `Dialect` and of its inputs. `PROGRAMS` gives each its inputs, and says whether NumPy can
run it, with no derivatives and no `vmap`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Dialect(NamedTuple):
    """The names in which the frameworks differ. NumPy's loops are Python's, and it is helped out by SciPy."""

    xp: Any
    linalg: Any  # with SciPy's functions
    fft: Any
    special: Any
    scan: Callable[..., Any]
    #: `(grid, values)`, giving the grid with those inside its border.
    set_inside: Callable[..., Any]
    #: `(target, index, values)`, giving the array with the values added there.
    add_at: Callable[..., Any]
    segment_sum: Callable[..., Any]
    while_loop: Any = None
    grad: Any = None
    vmap: Any = None


def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate(shapes)]


def near_identity(count: int, n: int) -> np.ndarray:
    return np.eye(n) + normal((count, n, n))[0] * (0.3 / n)


def covariance(n: int) -> np.ndarray:
    (x,) = normal((n, n))
    return x @ x.T / n + np.eye(n)


def repeated(on: Dialect, step: Callable[[Any], Any], state: Any, count: int) -> Any:
    return on.scan(lambda state, _: (step(state), None), state, None, length=count)[0]


def kalman_gradient(on: Dialect, transition: Any, sensor: Any, observations: Any) -> Any:
    xp, states, seen = on.xp, len(transition), len(sensor)

    def loss(transition: Any) -> Any:
        def step(state: Any, y: Any) -> Any:
            mean, spread = transition @ state[0], transition @ state[1] @ transition.T + 0.1 * xp.eye(states)
            error, innovation = y - sensor @ mean, sensor @ spread @ sensor.T + 0.5 * xp.eye(seen)
            gain = xp.linalg.solve(innovation, sensor @ spread).T
            lower = xp.linalg.cholesky(innovation)
            white = on.linalg.solve_triangular(lower, error, lower=True)
            surprise = white @ white / 2 + xp.log(xp.diagonal(lower)).sum()
            return (mean + gain @ error, spread - gain @ innovation @ gain.T), surprise

        return on.scan(step, (xp.zeros(states), xp.eye(states)), observations)[1].sum()

    return on.grad(loss)(transition)


def kalman_inputs(steps: int, states: int, seen: int) -> list[np.ndarray]:
    return [0.8 * near_identity(1, states)[0], *normal((seen, states), (steps, seen))]


def elastic_stress(on: Dialect, deformations: Any) -> Any:
    """Of a neo-Hookean material."""

    def energy(f: Any) -> Any:
        log_volume = on.xp.log(on.xp.linalg.det(f))
        return (on.xp.trace(f.T @ f) - 3) / 2 - log_volume + 2 * log_volume**2

    return on.vmap(on.grad(energy))(deformations)


def gaussian_process(on: Dialect, x: Any, y: Any, scales: Any) -> Any:
    """The negative log-likelihood."""
    xp = on.xp
    squares = (((x[:, None] - x[None]) / scales) ** 2).sum(-1)
    lower = xp.linalg.cholesky(xp.exp(-squares / 2) + 0.1 * xp.eye(len(x)))
    return y @ on.linalg.cho_solve((lower, True), y) / 2 + xp.log(xp.diagonal(lower)).sum()


def gaussian_process_gradient(on: Dialect, x: Any, y: Any, scales: Any) -> Any:
    return on.grad(partial(gaussian_process, on, x, y))(scales)


def navier_stokes(on: Dialect, vorticity: Any) -> Any:
    """Twenty pseudo-spectral steps on a torus."""
    xp, n = on.xp, len(vorticity)
    kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)
    squares, kept = kx**2 + ky**2, xp.asarray((abs(kx) < n / 3) & (abs(ky) < n / 3))
    dx, dy, inverse, decay = map(xp.asarray, (1j * kx, 1j * ky, 1 / np.maximum(squares, 1), np.exp(-1e-5 * squares)))

    def step(w: Any) -> Any:
        u, v, wx, wy = (on.fft.irfft2(z) for z in (dy * w * inverse, -dx * w * inverse, dx * w, dy * w))
        return (w - 0.01 * kept * on.fft.rfft2(u * wx + v * wy)) * decay

    return on.fft.irfft2(repeated(on, step, on.fft.rfft2(vorticity), 20))


def molecular_dynamics(on: Dialect, positions: Any, first: Any, second: Any) -> Any:
    """Ten steps under Lennard-Jones forces, over a list of pairs."""

    def step(state: Any) -> Any:
        x, v = state
        apart = x[first] - x[second]
        inverse = 1 / (apart * apart).sum(-1, keepdims=True)
        force = 24 * inverse**4 * (2 * inverse**3 - 1) * apart
        v = v + 1e-3 * on.add_at(on.add_at(on.xp.zeros_like(x), first, force), second, -force)
        return x + 1e-3 * v, v

    return repeated(on, step, (positions, on.xp.zeros_like(positions)), 10)[0]


def lattice(side: int) -> list[np.ndarray]:
    """Jiggled atoms on a cubic lattice, and their pairs with the nearest in each direction."""
    cells = np.indices((side,) * 3).reshape(3, -1).T
    others = cells[:, None] + (np.indices((3,) * 3).reshape(3, -1).T - 1)[14:]
    first, which = np.nonzero(((others >= 0) & (others < side)).all(-1))
    second = np.ravel_multi_index(others[first, which].T, (side,) * 3)
    return [1.1 * cells + 0.02 * normal(cells.shape)[0], first, second]


def edit_distance(on: Dialect, first: Any, second: Any) -> Any:
    xp = on.xp

    def next_row(above: Any, letter: Any) -> Any:
        def next_cell(left: Any, inputs: Any) -> Any:
            diagonal, up, other = inputs
            cell = xp.minimum(xp.minimum(left, up) + 1, diagonal + (letter != other))
            return cell, cell

        _, cells = on.scan(next_cell, above[0] + 1, (above[:-1], above[1:], second))
        return xp.concat([above[:1] + 1, cells]), None

    return on.scan(next_row, xp.arange(len(second) + 1), first)[0][-1]


def adaptive_ode(on: Dialect, starts: Any) -> Any:
    """Lorenz's equations up to time 1, by Bogacki and Shampine's pair."""
    xp = on.xp

    def slope(y: Any) -> Any:
        return xp.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    def step(state: Any) -> Any:
        t, y, h = state
        h = xp.minimum(h, 1 - t)
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + 3 * h / 4 * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = h * (-5 / 72 * k1 + k2 / 12 + k3 / 9 - slope(new) / 8)
        ratio = xp.sqrt(((error / (1e-5 * (1 + abs(y)))) ** 2).mean())
        grown = h * xp.clip(0.9 * (ratio + 1e-12) ** (-1 / 3), 0.2, 5)
        return xp.where(ratio <= 1, t + h, t), xp.where(ratio <= 1, new, y), grown

    def solve(y: Any) -> Any:
        return on.while_loop(lambda state: state[0] < 1, step, (xp.zeros(()), y, xp.full((), 0.01)))[1]

    return on.vmap(solve)(starts)


def double_pendulum(on: Dialect, start: Any) -> Any:
    """20,000 Runge-Kutta steps of one small system."""
    xp = on.xp

    def slope(y: Any) -> Any:
        c, s = xp.cos(y[0] - y[1]), xp.sin(y[0] - y[1])
        f, g = -s * y[3] ** 2 - 2 * xp.sin(y[0]), s * y[2] ** 2 - xp.sin(y[1])
        return xp.stack([y[2], y[3], (f - c * g) / (2 - c * c), (2 * g - c * f) / (2 - c * c)])

    def step(y: Any, h: float = 1e-3) -> Any:
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))

    return repeated(on, step, start, 20_000)


def leapfrog(on: Dialect, starts: Any, features: Any, counts: Any) -> Any:
    """A trajectory of Hamiltonian Monte Carlo for each chain, in a negative binomial regression."""
    xp, gammaln = on.xp, on.special.gammaln

    def log_density(q: Any) -> Any:
        r, logits = xp.exp(q[0]), features @ q[1:] - q[0]
        each = gammaln(counts + r) - gammaln(r) + counts * logits - (counts + r) * xp.logaddexp(0, logits)
        return each.sum() - q @ q / 2

    def step(state: Any) -> Any:
        momentum = state[1] + 0.01 * on.grad(log_density)(state[0])
        return state[0] + 0.01 * momentum, momentum

    return on.vmap(lambda q: repeated(on, step, (q, xp.zeros_like(q)), 20)[0])(starts)


def wave_equation(on: Dialect, u: Any) -> Any:
    def step(state: Any) -> Any:
        u, before = state
        around = sum(on.xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return 2 * u - before + 0.2 * (around - 4 * u), u

    return repeated(on, step, (u, u), 40)[0]


def heat_equation(on: Dialect, u: Any) -> Any:
    def step(u: Any) -> Any:
        inside = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return on.set_inside(u, inside)

    return repeated(on, step, u.copy(), 40)


def pinn_gradient(on: Dialect, points: Any, first: Any, second: Any, last: Any) -> Any:
    """Of the residual of Poisson's equation, for the middle layer of a small network."""
    xp = on.xp

    def loss(second: Any) -> Any:
        slope = on.grad(lambda x: xp.tanh(xp.tanh(x @ first) @ second / 8) @ last)

        def residual(x: Any) -> Any:
            return sum(on.grad(lambda x, i=i: slope(x)[i])(x)[i] for i in range(2)) + xp.sin(math.pi * x).prod()

        return (on.vmap(residual)(points) ** 2).mean()

    return on.grad(loss)(second)


class Program(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[[], Any]
    has_numpy: bool = True


def _integers(count: int, *sizes: int) -> list[np.ndarray]:
    return [np.random.default_rng(n).integers(count, size=size) for n, size in enumerate(sizes)]


def _linalg(name: str, inputs: Callable[[], Any]) -> Program:
    return Program(lambda on, *arrays: getattr(on.xp.linalg, name)(*arrays), inputs)


def _fft(name: str, *shape: int) -> Program:
    def inputs() -> list[np.ndarray]:
        x, y = normal(shape, shape)
        return [x if name.startswith("r") else x + 1j * y]

    return Program(lambda on, x: getattr(on.fft, name)(x), inputs)


def _symmetric(x: np.ndarray) -> np.ndarray:
    return x + x.mT


def _process_inputs(n: int) -> list[np.ndarray]:
    return [*normal((n, 3), (n,)), np.array([0.5, 1, 2])]


PROGRAMS = {
    "Kalman gradient 2000x6": Program(kalman_gradient, partial(kalman_inputs, 2000, 6, 3), False),
    "Kalman gradient 500x17": Program(kalman_gradient, partial(kalman_inputs, 500, 17, 7), False),
    "det 400000x3x3": _linalg("det", lambda: [near_identity(400_000, 3)]),
    "elastic stress 100000x3x3": Program(elastic_stress, lambda: [near_identity(100_000, 3)], False),
    "solve 20000x6x6": _linalg("solve", lambda: [near_identity(20_000, 6), *normal((20_000, 6, 1))]),
    "inv 100000x3x3": _linalg("inv", lambda: [near_identity(100_000, 3)]),
    "inv 100x50x50": _linalg("inv", lambda: [near_identity(100, 50)]),
    "eigvalsh 50000x3x3": _linalg("eigvalsh", lambda: [_symmetric(near_identity(50_000, 3))]),
    "Gaussian process 1000": Program(gaussian_process, partial(_process_inputs, 1000)),
    "Gaussian process gradient 700": Program(gaussian_process_gradient, partial(_process_inputs, 700), False),
    "Cholesky 2000": Program(lambda on, a: on.linalg.cholesky(a, lower=True), lambda: [covariance(2000)]),
    "LU 2000": Program(lambda on, a: on.linalg.lu_factor(a)[0], partial(normal, (2000, 2000))),
    "QR 1500x400": Program(lambda on, a: tuple(on.xp.linalg.qr(a)), partial(normal, (1500, 400))),
    "FFT 256x1024": _fft("fft", 256, 1024),
    "FFT 256x1000": _fft("fft", 256, 1000),
    "FFT 1048576": _fft("fft", 1 << 20),
    "real FFT in two dimensions 1000x1000": _fft("rfft2", 1000, 1000),
    "Navier-Stokes 128": Program(navier_stokes, partial(normal, (128, 128))),
    "sort 1000000": Program(lambda on, x: on.xp.sort(x), partial(normal, (10**6,))),
    "median 1000000": Program(lambda on, x: on.xp.median(x), partial(normal, (10**6,))),
    "molecular dynamics 8000": Program(molecular_dynamics, partial(lattice, 20)),
    "segment_sum 4000000": Program(
        lambda on, x, ids: on.segment_sum(x, ids, 1000), lambda: [*normal((4 * 10**6,)), *_integers(1000, 4 * 10**6)]
    ),
    "edit distance 1000": Program(edit_distance, partial(_integers, 4, 1000, 1000), False),
    "adaptive ODE 1000": Program(adaptive_ode, partial(normal, (1000, 3)), False),
    "double pendulum 20000": Program(double_pendulum, lambda: [np.array([0.5, 0.3, 0, 0])], False),
    "HMC 64x500": Program(leapfrog, lambda: [*(x / 4 for x in normal((64, 9), (500, 8))), *_integers(9, 500)], False),
    "wave equation 500": Program(wave_equation, partial(normal, (500, 500))),
    "heat equation 1400": Program(heat_equation, partial(normal, (1400, 1400))),
    "PINN gradient 1000x64": Program(pinn_gradient, partial(normal, (1000, 2), (2, 64), (64, 64), (64,)), False),
}
