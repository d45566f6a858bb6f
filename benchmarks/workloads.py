"""The inputs of the rows, and the code that the frameworks share. `rows.py` lists the rows."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

HEADS, LAYERS = 4, 4
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
CNN_WIDTHS = (64, 128, 256)
STENCIL_STEPS = 20
CHAIN_ROUNDS = 50  # of four ops each

JITTED = "jax.jit"  # in a row of eager code


def oscillators(xp: Any, scan: Callable[..., Any]) -> Callable[..., Any]:
    """The loss of a row of driven, damped pendulums. Treadle and JAX spell it alike."""

    def loss(stiffness: Any, forces: Any) -> Any:
        def step(state: Any, force: Any) -> Any:
            angle, speed = state
            speed = speed + 0.01 * (force - (1 + stiffness * stiffness) * xp.sin(angle) - 0.5 * speed)
            angle = angle + 0.01 * speed
            return (angle, speed), (angle * angle).sum()

        return scan(step, (xp.ones_like(stiffness), xp.zeros_like(stiffness)), forces)[1].mean()

    return loss


def rnn(xp: Any, scan: Callable[..., Any]) -> Callable[..., Any]:
    def loss(weights: Any, inputs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            state = xp.tanh(weights @ state * 0.1 + x)
            return state, (state * state).sum()

        return scan(step, xp.zeros_like(inputs[0]), inputs)[1].mean()

    return loss


def normal(*shapes: tuple[int, ...]) -> Callable[[], tuple[np.ndarray, ...]]:
    return lambda: tuple(np.random.default_rng(n).standard_normal(s, np.float32) for n, s in enumerate(shapes))


def cotangent_of(shape: tuple[int, ...]) -> np.ndarray:
    """Unlike any input. That of a norm would have next to no gradient if it were."""
    return np.random.default_rng(100).standard_normal(shape, np.float32)


def integers(count: int, *shapes: tuple[int, ...]) -> Callable[[], tuple[np.ndarray, ...]]:
    return lambda: tuple(np.random.default_rng(n).integers(count, size=s) for n, s in enumerate(shapes))


def gpt_inputs(batch: int, context: int, width: int, vocabulary: int = 103) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Weights for examples/gpt.py, and a batch of token windows."""
    rng = np.random.default_rng(0)
    shapes = {
        "tokens": (vocabulary, width),
        "positions": (context, width),
        "norm": (width,),
        "head": (vocabulary, width),
    }
    for layer in range(LAYERS):
        for name, (rows, columns) in {"qkv": (3, 1), "mix": (1, 1), "up": (4, 1), "down": (1, 4)}.items():
            shapes[f"blocks.{layer}.{name}"] = (rows * width, columns * width)
        shapes |= {f"blocks.{layer}.{name}_norm": (width,) for name in ("attention", "mlp")}
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = (len(shape) == 1) + 0.05 * rng.standard_normal(shape, np.float32)
        if name not in ("tokens", "positions", "head"):
            weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    return weights, rng.integers(vocabulary, size=(batch, context + 1), dtype=np.int32)


def cnn_inputs(batch: int, side: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Filters for a stem, and for three stages of a strided convolution and a residual block. Then images."""
    shapes = [(CNN_WIDTHS[0], 3)]
    for before, width in zip((CNN_WIDTHS[0], *CNN_WIDTHS), CNN_WIDTHS):
        shapes += [(width, before), (width, width), (width, width)]
    *filters, images = normal(*((*shape, 3, 3) for shape in shapes), (batch, 3, side, side))()
    return [w / w[0].size ** 0.5 for w in filters], images


def cnn(conv: Callable[..., Any], norm: Callable[..., Any], relu: Callable[..., Any]) -> Callable[..., Any]:
    def features(filters: Any, x: Any) -> Any:
        x = relu(norm(conv(x, filters[0], 1)))
        for stage in range(len(CNN_WIDTHS)):
            first, second, third = filters[1 + 3 * stage : 4 + 3 * stage]
            x = relu(norm(conv(x, first, 2 if stage else 1)))
            x = relu(x + norm(conv(relu(norm(conv(x, second, 1))), third, 1)))
        return x.mean((2, 3))

    return features


def all_pairs(xp: Any) -> Callable[..., Any]:
    def forces(points: Any, masses: Any) -> Any:
        apart = points[None, :, :] - points[:, None, :]
        squared = (apart * apart).sum(-1) + 0.01
        return (apart * (masses / (squared * xp.sqrt(squared)))[:, :, None]).sum(1)

    return forces


def pull(xp: Any, apart: list[Any], masses: Any) -> list[Any]:
    """The force along each coordinate, from the separation along each."""
    dx, dy, dz = apart
    squared = dx * dx + dy * dy + dz * dz + 0.01
    strength = masses / (squared * xp.sqrt(squared))
    return [d * strength for d in apart]


def all_pairs_by_coordinate(xp: Any) -> Callable[..., Any]:
    """With no axis of length 3 among the pairs, which the peers vectorise badly."""

    def forces(points: Any, masses: Any) -> Any:
        apart = [c[None, :] - c[:, None] for c in points.T]
        return xp.stack([force.sum(1) for force in pull(xp, apart, masses)], 1)

    return forces


def relaxed(u: Any) -> Any:
    """The inside of a grid, after one step of the five-point stencil."""
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def mlp_inputs(batch: int, *widths: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Weights and biases in turn, a batch, and its labels."""
    *weights, x = normal(*(shape for a, b in pairwise(widths) for shape in ((b, a), (b,))), (batch, widths[0]))()
    return [w / w.shape[-1] ** 0.5 for w in weights], x, np.arange(batch, dtype=np.int32) % widths[-1]


def mlp(relu: Callable[..., Any], weights: Any, x: Any) -> Any:
    for layer in range(0, len(weights), 2):
        x = (relu(x) if layer else x) @ weights[layer].T + weights[layer + 1]
    return x


def ghost_clipping(xp: Any, grad: Callable[..., Any], relu: Callable[..., Any], loss: Callable[..., Any]) -> Any:
    """The mean of the clipped gradients of an MLP, with no gradient for each example.

    That of a layer is the outer product of its input and its cotangent, so its norm is the product of theirs.
    """

    def tapped(taps: Any, weights: Any, x: Any, labels: Any) -> Any:
        inputs = []
        for layer, tap in enumerate(taps):
            inputs.append(relu(x) if layer else x)
            x = inputs[-1] @ weights[2 * layer].T + weights[2 * layer + 1] + tap
        return loss(x, labels) * len(x), inputs

    def mean_gradient(weights: Any, x: Any, labels: Any) -> Any:
        taps = [xp.zeros((len(x), len(bias))) for bias in weights[1::2]]
        layers = list(zip(*grad(tapped, has_aux=True)(taps, weights, x, labels)))
        norms = xp.sqrt(sum((g * g).sum(1) * ((a * a).sum(1) + 1) for g, a in layers))
        scales = 1 / (xp.clip(norms, 1, None)[:, None] * len(x))
        return [part for g, a in layers for part in ((g * scales).T @ a, (g * scales).sum(0))]

    return mean_gradient
