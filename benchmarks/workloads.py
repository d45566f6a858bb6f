"""What is measured, and the inputs that every framework gets.

Each `on_*.py` has a function for each kind of workload that it runs. That takes these inputs, and returns
a function that does the work once, waits for it, and returns the answer. Where the fastest idiom is not plain,
it returns a dict of such functions, and the fastest of them counts.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

HEADS, LAYERS = 4, 4
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
CNN_WIDTHS = (64, 128, 256)
STENCIL_STEPS = 20
CHAIN_ROUNDS = 50  # of four ops each

COMPILED = ("treadle", "jax", "torch", "torch.compile")
OWN = ("treadle", "treadle.built-in")
EAGER = ("treadle", "jax", "torch")
JITTED = "jax.jit"  # in a row of eager code


class Workload(NamedTuple):
    kind: str
    inputs: Callable[[], tuple[Any, ...]]
    frameworks: tuple[str, ...] = COMPILED
    flops: float = 0
    traffic: int = 0  # bytes, where that is what limits it
    passes: int = 1  # over the same memory, which make up that traffic
    trains: bool = False
    #: The share of the answer that may differ, where rounding can put a ReLU's input on the other side of zero.
    flips: float = 0
    ops: int = 1  # the time is reported for each of this many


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


def gpt_step(batch: int, context: int, width: int) -> Workload:
    per_token = LAYERS * (12 * width + 2 * context) * width + 103 * width
    return Workload(
        "gpt_step", lambda: gpt_inputs(batch, context, width), flops=6 * per_token * batch * context, trains=True
    )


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


def cnn_workload(kind: str, batch: int, side: int) -> Workload:
    sides = [-(-side // 2**stage) for stage in range(len(CNN_WIDTHS))]
    pairs = sum(n * n * w * (before + 2 * w) for n, w, before in zip(sides, CNN_WIDTHS, (CNN_WIDTHS[0], *CNN_WIDTHS)))
    trains = "gradient" in kind
    flops, flips = 18 * batch * pairs * (1 + 2 * trains), trains / CNN_WIDTHS[-1]  # one filter's gradient
    return Workload(kind, lambda: cnn_inputs(batch, side), flops=flops, trains=trains, flips=flips)


def attention_workload(kind: str, length: int) -> Workload:
    return Workload(kind, normal(*[(1, 4, length, 64)] * 3), ("treadle", "torch"), flops=16 * 64 * length**2)


def lanes(*shape: int) -> Workload:
    return Workload("add_one_kernel", lambda: (np.arange(np.prod(shape), dtype=np.int32).reshape(shape),), ("treadle",))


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


def mlp_workload(kind: str, batch: int, *widths: int) -> Workload:
    products = [2 * batch * a * b for a, b in pairwise(widths)]
    return Workload(kind, lambda: mlp_inputs(batch, *widths), flops=3 * sum(products) - products[0], trains=True)


def matmul(*shapes: tuple[int, ...], dtype: type = np.float32) -> Workload:
    def inputs() -> tuple[np.ndarray, ...]:
        return tuple(x.astype(dtype) for x in normal(*shapes)())

    flops = 2 * math.prod(shapes[0]) * shapes[1][-1] * np.dtype(dtype).itemsize // 4  # in float32's terms
    return Workload("matmul", inputs, flops=flops)


def streaming(kind: str, arrays: int, *shapes: tuple[int, ...], **options: Any) -> Workload:
    """It must move this many arrays of the first shape."""
    return Workload(kind, normal(*shapes), traffic=4 * arrays * math.prod(shapes[0]), **options)


#: The everyday work of neural networks.
CORE = {
    "elementwise 2048x2048": streaming("elementwise", 2, (2048, 2048), (2048,)),
    "elementwise 1000x193": streaming("elementwise", 2, (1000, 193), (193,)),
    "softmax 4096x1024": streaming("softmax", 2, (4096, 1024)),
    "softmax 1000x193": streaming("softmax", 2, (1000, 193)),
    "layer norm backward 4096x768": streaming("layer_norm_backward", 3, (4096, 768), (768,), (768,), (4096, 768)),
    "layer norm backward 1000x193": streaming("layer_norm_backward", 3, (1000, 193), (193,), (193,), (1000, 193)),
    "matmul 2048": matmul((2048, 2048), (2048, 2048)),
    "matmul 1000": matmul((1000, 1000), (1000, 1000)),
    "matmul skinny 16x4096x4096": matmul((16, 4096), (4096, 4096)),
    "matmul skinny 10000x193x24": matmul((10000, 193), (193, 24)),
    "matmul batched 64x128x128x128": matmul((64, 128, 128), (64, 128, 128)),
    "matmul batched 193x37x50x45": matmul((193, 37, 50), (193, 50, 45)),
    "MLP step 256x1024": mlp_workload("mlp_step", 256, 784, 1024, 1024, 10),
    "MLP step 1000x193": mlp_workload("mlp_step", 1000, 100, 193, 193, 10),
    "GPT step 32x64x128": gpt_step(32, 64, 128),
    "GPT step 7x193x256": gpt_step(7, 193, 256),
    "CNN inference 1x56": cnn_workload("cnn_inference", 1, 56),
    "CNN inference 1x97": cnn_workload("cnn_inference", 1, 97),
    "CNN gradient 32x32": cnn_workload("cnn_gradient", 32, 32),
    "CNN gradient 13x37": cnn_workload("cnn_gradient", 13, 37),
}

#: Work that suits a fusing compiler. Its ratios can be large enough to lift a mean, so there is one without it.
SPECIAL = {
    "scan gradient, oscillators 4000x32": Workload("scan_oscillators", normal((32,), (4000, 32)), COMPILED[:2]),
    "scan gradient, RNN 5000x37": Workload("scan_rnn", normal((37, 37), (5000, 37)), COMPILED[:2]),
    "clipped gradients 128x256": mlp_workload("clipped_gradients", 128, 256, 256, 256, 10),
    "clipped gradients 100x193": mlp_workload("clipped_gradients", 100, 100, 193, 193, 10),
    "all pairs 2048": Workload("forces", normal((2048, 3), (2048,)), flops=19 * 2048**2),
    "all pairs 1000": Workload("forces", normal((1000, 3), (1000,)), flops=19 * 1000**2),
    "stencil 1024": streaming("stencil", 2 * STENCIL_STEPS, (1024, 1024), passes=STENCIL_STEPS),
    "stencil 193": streaming("stencil", 2 * STENCIL_STEPS, (193, 193), passes=STENCIL_STEPS),
}

SUITE = CORE | SPECIAL

#: Code with no `jit`, which Treadle fuses and the peers run op by op. No mean counts it.
LAZY = {
    f"lazy row sum {m}x{n}": streaming("lazy_row_sum", 2, (m, n), (m, n), frameworks=(*EAGER, JITTED))
    for m, n in ((2048, 1024), (1000, 193))
}

OTHERS = {
    "float64 product 1000": matmul((1000, 1000), (1000, 1000), dtype=np.float64),
    "ResNet-18": Workload("resnet", normal((1, 3, 224, 224)), ("treadle", "treadle.onnxruntime"), flops=3.63e9),
    "depthwise 8x128x56x56": streaming("depthwise", 2, (8, 128, 56, 56), (128, 1, 3, 3), frameworks=COMPILED[:3]),
    "attention 4x1024x64": attention_workload("attention", 1024),
    **{
        f"causal attention gradient {batch}x4x{length}x64": Workload(
            "attention_gradient",
            normal(*[(batch, 4, length, 64)] * 4),
            ("treadle", "torch"),
            24 * 64 * batch * length**2,
        )
        for batch, length in ((2, 1000), (1, 4096))
    },
    "small op, lazy": Workload("lazy_chain", normal((16,), (16,)), EAGER, ops=4 * CHAIN_ROUNDS),
    "cached call": Workload("cached_call", normal((16,), (16,)), ("treadle", "jax", "torch.compile")),
    "kernel, add one 4x65536x2": lanes(4, 65536, 2),
    "kernel, add one 2x2x65536x2": lanes(2, 2, 65536, 2),
    **{
        f"kernel, tiled product {n}": Workload("tiled_matmul", normal((n, n), (n, n)), OWN, flops=2 * n**3)
        for n in (1024, 1000)
    },
    "kernel, flash 2048": attention_workload("flash_attention", 2048),
    **{
        f"GPT forward, {option}, {batch}x{context}x{width}": Workload(
            f"gpt_{option}", lambda sizes=(batch, context, width): gpt_inputs(*sizes), ("treadle", "treadle.plain")
        )
        for option in ("dynamic", "profiling")
        for batch, context, width in ((32, 64, 128), (7, 193, 256))
    },
}

WORKLOADS = SUITE | LAZY | OTHERS
