"""The rows of the benchmark, by group.

Each `on_*.py` has a function for each kind of workload that it runs. That takes the row's inputs, and returns
a function that does the work once, waits for it, and returns the answer: an array, or several. Where the fastest idiom
is not plain, it returns a dict of such functions, and the fastest of them counts.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import models
import numpy as np
from science import PROGRAMS, Program
from workloads import (
    CHAIN_ROUNDS,
    CNN_WIDTHS,
    JITTED,
    LAYERS,
    STENCIL_STEPS,
    cnn_inputs,
    gpt_inputs,
    integers,
    mlp_inputs,
    normal,
)

COMPILED = ("treadle", "jax", "torch", "torch.compile")
EAGER = ("treadle", "jax", "torch")
PYTORCH = ("treadle", "torch")
OWN = ("treadle", "treadle.built-in")
ONNX_RUNTIME = "treadle.onnxruntime"  # on a model that Treadle exports

Inputs = Callable[[], tuple[Any, ...]]


class Workload(NamedTuple):
    kind: str
    inputs: Inputs
    frameworks: tuple[str, ...] = COMPILED
    flops: float = 0
    traffic: int = 0  # bytes, where that is what limits it
    passes: int = 1  # over the same memory, which make up that traffic
    trains: bool = False
    #: The share of the answer that may differ, where rounding can put a ReLU's input on the other side of zero.
    flips: float = 0
    tolerance: float = 1e-4  # of the answer's largest value
    ops: int = 1  # the time is reported for each of this many
    jit: Mapping[str, Any] = {}  # options for Treadle's
    #: Which mean counts it. "core" is the everyday work of neural networks, and "special" suits a fusing compiler.
    #: "hard" is a layer that needs an algorithm of its own, and "whole" is a network built of modules.
    #: "float64" is a scientist's program.
    mean: str = ""


def counted(mean: str, rows: dict[str, Workload]) -> dict[str, Workload]:
    return {name: workload._replace(mean=mean) for name, workload in rows.items()}


def gpt_step(batch: int, context: int, width: int) -> Workload:
    per_token = LAYERS * (12 * width + 2 * context) * width + 103 * width
    return Workload(
        "gpt_step", lambda: gpt_inputs(batch, context, width), flops=6 * per_token * batch * context, trains=True
    )


def cnn(kind: str, batch: int, side: int) -> Workload:
    sides = [-(-side // 2**stage) for stage in range(len(CNN_WIDTHS))]
    pairs = sum(n * n * w * (before + 2 * w) for n, w, before in zip(sides, CNN_WIDTHS, (CNN_WIDTHS[0], *CNN_WIDTHS)))
    trains = "gradient" in kind
    flops, flips = 18 * batch * pairs * (1 + 2 * trains), trains / CNN_WIDTHS[-1]  # one filter's gradient
    return Workload(kind, lambda: cnn_inputs(batch, side), flops=flops, trains=trains, flips=flips)


def attention(kind: str, length: int) -> Workload:
    return Workload(kind, normal(*[(1, 4, length, 64)] * 3), PYTORCH, flops=16 * 64 * length**2)


def attention_gradient(batch: int, length: int) -> Workload:
    return Workload("attention_gradient", normal(*[(batch, 4, length, 64)] * 4), PYTORCH, 24 * 64 * batch * length**2)


def lanes(*shape: int) -> Workload:
    return Workload("add_one_kernel", lambda: (np.arange(np.prod(shape), dtype=np.int32).reshape(shape),), ("treadle",))


def mlp(kind: str, batch: int, *widths: int) -> Workload:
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


def bfloat16_weights(rows: int) -> Workload:
    """PyTorch cannot mix dtypes, so it rounds its answer to bfloat16."""

    def inputs() -> tuple[np.ndarray, ...]:
        return tuple((x.view(np.uint32) >> 16 << 16).view(np.float32) for x in normal((rows, 4096), (4096, 4096))())

    return Workload("bfloat16_linear", inputs, PYTORCH, tolerance=2**-7)


def module(kind: str, build: models.Build, *inputs: Inputs, frameworks: tuple[str, ...] = PYTORCH) -> Workload:
    return Workload(kind, lambda: (build, *(x for make in inputs for x in make())), frameworks)


def step(build: models.Build, loss: str, optimizer: tuple[str, dict[str, float]], *inputs: Inputs) -> Workload:
    """The last input is the target."""
    return module("step", build, lambda: (loss, *optimizer), *inputs)._replace(trains=True)


ADAM = "Adam", {"lr": 1e-3}


def embedding_step(optimizer: str, lr: float, *sparse_in: str) -> Workload:
    build = partial(models.embedding, rows=1_000_000, width=64, sparse_in=sparse_in)
    return step(build, "mse_loss", (optimizer, {"lr": lr}), integers(1_000_000, (4096,)), normal((4096, 64)))


def image_step(build: models.Build, batch: int, side: int, labels: Inputs, lr: float) -> Workload:
    return step(build, "cross_entropy", ("SGD", {"lr": lr, "momentum": 0.9}), normal((batch, 3, side, side)), labels)


def language_step(model: Callable[..., Any], width: int, *shape: int) -> Workload:
    build = partial(model, vocabulary=2000, width=width)
    return step(build, "cross_entropy", ADAM, integers(2000, shape, (math.prod(shape),)))


def recommender_inputs(batch: int) -> list[Inputs]:
    return [normal((batch, models.DENSE_FEATURES)), integers(models.TABLE_ROWS, (models.TABLES, batch, 20))]


def clicks(batch: int) -> Inputs:
    return lambda: (integers(2, (batch, 1))()[0].astype(np.float32),)


def depthwise(kind: str, taps: int) -> Workload:
    return module(kind, partial(models.depthwise, channels=128, taps=taps), normal((8, 128, 56, 56)))


UNET = partial(models.unet, classes=8)
MIXTURE = partial(models.mixture, width=256, hidden=1024)
LSTM = partial(models.recurrent, kind="LSTM", inputs=256, hidden=256, layers=2)
IMAGE = normal((1, 3, 224, 224))

NETWORK_ROWS = counted(
    "core",
    {
        "MLP step 256x1024": mlp("mlp_step", 256, 784, 1024, 1024, 10),
        "MLP step 1000x193": mlp("mlp_step", 1000, 100, 193, 193, 10),
        "GPT step 32x64x128": gpt_step(32, 64, 128),
        "GPT step 7x193x256": gpt_step(7, 193, 256),
        "CNN inference 1x56": cnn("cnn_inference", 1, 56),
        "CNN inference 1x97": cnn("cnn_inference", 1, 97),
        "CNN gradient 32x32": cnn("cnn_gradient", 32, 32),
        "CNN gradient 13x37": cnn("cnn_gradient", 13, 37),
    },
) | counted(
    "whole",
    {
        "U-Net inference 1x160": module("forward", UNET, normal((1, 3, 160, 160))),
        "U-Net step 4x64": image_step(UNET, 4, 64, integers(8, (4, 64, 64)), 1e-3),
        "MobileNetV2 inference 1x224": module("forward", models.mobilenet, IMAGE),
        # Its gradient is steep. At a larger rate, PyTorch's third loss differs between float32 and float64.
        "MobileNetV2 step 8x96": image_step(models.mobilenet, 8, 96, integers(1000, (8,)), 1e-5),
        "LSTM language model step 20x35x384": language_step(models.lstm_language_model, 384, 35, 20),
        "mixture of experts language model step 8x128x256": language_step(models.mixture_language_model, 256, 8, 128),
        "recommender inference 2048": module("forward", models.recommender, *recommender_inputs(2048)),
        "recommender step 512": step(
            models.recommender,
            "binary_cross_entropy_with_logits",
            ("SGD", {"lr": 0.01}),
            *recommender_inputs(512),
            clicks(512),
        ),
    },
)

LAYER_ROWS = {
    **counted(
        "core",
        {
            "elementwise 2048x2048": streaming("elementwise", 2, (2048, 2048), (2048,)),
            "elementwise 1000x193": streaming("elementwise", 2, (1000, 193), (193,)),
            "softmax 4096x1024": streaming("softmax", 2, (4096, 1024)),
            "softmax 1000x193": streaming("softmax", 2, (1000, 193)),
            **{
                f"layer norm backward {m}x{n}": streaming("layer_norm_backward", 3, (m, n), (n,), (n,), (m, n))
                for m, n in ((4096, 768), (1000, 193))
            },
            "matmul 2048": matmul((2048, 2048), (2048, 2048)),
            "matmul 1000": matmul((1000, 1000), (1000, 1000)),
            "matmul skinny 16x4096x4096": matmul((16, 4096), (4096, 4096)),
            "matmul skinny 10000x193x24": matmul((10000, 193), (193, 24)),
            "matmul batched 64x128x128x128": matmul((64, 128, 128), (64, 128, 128)),
            "matmul batched 193x37x50x45": matmul((193, 37, 50), (193, 50, 45)),
        },
    ),
    **counted(
        "hard",
        {
            "embedding step, Adam, 4096 of 1Mx64": embedding_step("SparseAdam", 1e-3, "treadle", "torch"),
            # The loss is a mean of 262,144 squares, so a smaller rate would not show in it.
            "embedding step, SGD, 4096 of 1Mx64": embedding_step("SGD", 100, "torch"),
            "mixture of experts 2048x256x1024": module("forward", MIXTURE, normal((2048, 256))),
            "mixture of experts step 2048x256x1024": step(MIXTURE, "mse_loss", ADAM, normal(*[(2048, 256)] * 2)),
            "LSTM step 16x100x256": step(LSTM, "mse_loss", ADAM, normal(*[(100, 16, 256)] * 2)),
            "attention 4x1536x64": attention("attention", 1536),
            "attention 4x1537x64": attention("attention", 1537),
            "attention, dynamic, 4x1537x64": attention("dynamic_attention", 1537),
            "causal attention gradient 1x4x3000x64": attention_gradient(1, 3000),
            "depthwise 8x128x56x56": streaming("depthwise", 2, (8, 128, 56, 56), (128, 1, 3, 3), frameworks=EAGER),
            "depthwise gradient 8x128x56x56": depthwise("gradient", 3),
            "depthwise 5x5 8x128x56x56": depthwise("forward", 5),
            "depthwise 5x5 gradient 8x128x56x56": depthwise("gradient", 5),
        },
    ),
    "attention 4x1024x64": attention("attention", 1024),
    "causal attention gradient 2x4x1000x64": attention_gradient(2, 1000),
    "causal attention gradient 1x4x4096x64": attention_gradient(1, 4096),
    "kernel, add one 4x65536x2": lanes(4, 65536, 2),
    "kernel, add one 2x2x65536x2": lanes(2, 2, 65536, 2),
    **{
        f"kernel, tiled product {n}": Workload("tiled_matmul", normal((n, n), (n, n)), OWN, flops=2 * n**3)
        for n in (1024, 1000)
    },
    "kernel, flash 2048": attention("flash_attention", 2048),
}

#: Code with no `jit`, which Treadle fuses and the peers run op by op.
LAZY_ROWS = {
    f"lazy row sum {m}x{n}": streaming("lazy_row_sum", 2, (m, n), (m, n), frameworks=(*EAGER, JITTED))
    for m, n in ((2048, 1024), (1000, 193))
}


def program(each: Program) -> Workload:
    frameworks = ("treadle", "jax", *["numpy"] * each.has_numpy)
    return Workload("program", lambda: (each.function, *each.inputs()), frameworks, tolerance=1e-7, mean="float64")


SCIENCE_ROWS = {
    **{name: program(each) for name, each in PROGRAMS.items()},
    **counted(
        "special",
        {
            "scan gradient, oscillators 4000x32": Workload("scan_oscillators", normal((32,), (4000, 32)), COMPILED[:2]),
            "scan gradient, RNN 5000x37": Workload("scan_rnn", normal((37, 37), (5000, 37)), COMPILED[:2]),
            "clipped gradients 128x256": mlp("clipped_gradients", 128, 256, 256, 256, 10),
            "clipped gradients 100x193": mlp("clipped_gradients", 100, 100, 193, 193, 10),
            "all pairs 2048": Workload("forces", normal((2048, 3), (2048,)), flops=19 * 2048**2),
            "all pairs 1000": Workload("forces", normal((1000, 3), (1000,)), flops=19 * 1000**2),
            "stencil 1024": streaming("stencil", 2 * STENCIL_STEPS, (1024, 1024), passes=STENCIL_STEPS),
            "stencil 193": streaming("stencil", 2 * STENCIL_STEPS, (193, 193), passes=STENCIL_STEPS),
        },
    ),
    "float64 product 1000": matmul((1000, 1000), (1000, 1000), dtype=np.float64),
    "small op, lazy": Workload("lazy_chain", normal((16,), (16,)), EAGER, ops=4 * CHAIN_ROUNDS),
    **LAZY_ROWS,
}

SERVING_ROWS = {
    "ResNet-18": Workload("resnet", IMAGE, ("treadle", ONNX_RUNTIME), flops=3.63e9),
    "ResNet-50": module("dumped", models.resnet50, IMAGE, frameworks=(*PYTORCH, ONNX_RUNTIME))._replace(
        flops=8.18e9, mean="whole"
    ),
    "bfloat16 weights 1x4096x4096": bfloat16_weights(1),
    **counted(
        "hard",
        {
            "bfloat16 weights 2x4096x4096": bfloat16_weights(2),
            "top_k 10 of 32x200000": module("forward", partial(models.top_k, k=10), normal((32, 200_000))),
        },
    ),
    "cached call": Workload("cached_call", normal((16,), (16,)), ("treadle", "jax", "torch.compile")),
    **{
        f"GPT forward, {option}, {batch}x{context}x{width}": Workload(
            f"gpt_{option}", partial(gpt_inputs, batch, context, width), ("treadle", "treadle.plain")
        )
        for option in ("dynamic", "profiling")
        for batch, context, width in ((32, 64, 128), (7, 193, 256))
    },
}

#: These may round differently from the peers, so no mean counts them. Fewer multiplications have no roofline.
OPT_LEVEL_ROWS = {
    f"{name}, opt_level=1": rows[name]._replace(frameworks=frameworks, flops=0, jit={"opt_level": 1}, mean="")
    for name, rows, frameworks in (
        ("ResNet-18", SERVING_ROWS, ("treadle", ONNX_RUNTIME)),
        ("CNN gradient 32x32", NETWORK_ROWS, PYTORCH),
        ("CNN gradient 13x37", NETWORK_ROWS, PYTORCH),
    )
}

GROUPS = {
    "networks": NETWORK_ROWS,
    "layers": LAYER_ROWS,
    "science": SCIENCE_ROWS,
    "serving": SERVING_ROWS,
    "opt_level": OPT_LEVEL_ROWS,
}
WORKLOADS = {name: workload for rows in GROUPS.values() for name, workload in rows.items()}


def counted_by(*means: str) -> list[str]:
    return [name for name, workload in WORKLOADS.items() if workload.mean in means]


#: The rows that meet every peer.
SUITE = counted_by("core", "special")
