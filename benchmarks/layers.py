"""The layers that sweeps.py measures, and the sizes that it draws for each."""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import models
import numpy as np
from models import Build, Library
from workloads import integers, normal

#: A point's forward pass takes this long, at the speeds below. Less would time Python, and more would be slow to run.
MIN_SECONDS, MAX_SECONDS = 2e-5, 8e-3
FLOPS_PER_SECOND, ELEMENTS_PER_SECOND = 2e11, 2.5e9
MODES = ("forward", "gradient")
DTYPES = ("float32", "float64", "bfloat16", "float16")


class Case(NamedTuple):
    """A layer at some sizes. Its float inputs come first."""

    build: Build
    inputs: Callable[[], tuple[np.ndarray, ...]]
    elements: int  # read or written by the forward pass
    flops: int = 0


def linear(rows: int, inputs: int, outputs: int, weight: str) -> Case:
    """The weight is `(outputs, inputs)` with a bias, as in `nn.Linear`, or the right operand of a bare product."""

    def build(lib: Library) -> Any:
        class Product(lib.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weight = lib.nn.Parameter(lib.xp.zeros((inputs, outputs)))

            def forward(self, x: Any) -> Any:
                return x @ self.weight

        return {"out_in": partial(lib.nn.Linear, inputs, outputs), "in_out": Product}[weight]()

    elements = rows * (inputs + outputs) + inputs * outputs
    return Case(build, normal((rows, inputs)), elements, 2 * rows * inputs * outputs)


def batched_matmul(batch: int, m: int, k: int, n: int, right: str) -> Case:
    product, shape = {"kn": (lambda a, b: a @ b, (k, n)), "nk": (lambda a, b: a @ b.mT, (n, k))}[right]
    elements = batch * (m * k + k * n + m * n)
    return Case(lambda _: product, normal((batch, m, k), (batch, *shape)), elements, 2 * batch * m * k * n)


def _on_images(build: Build, batch: int, channels: int, side: int, layout: str, others: int, flops: int = 0) -> Case:
    """Both frameworks take and give their images in this layout. `others` counts the other elements."""

    def channels_last(lib: Library) -> Any:
        class ChannelsLast(lib.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layer = lib.channels_last(build(lib))

            def forward(self, x: Any) -> Any:
                return lib.xp.moveaxis(self.layer(lib.xp.moveaxis(x, 3, 1)), 1, 3)

        return ChannelsLast()

    layer, shape = {"NCHW": (build, (channels, side, side)), "NHWC": (channels_last, (side, side, channels))}[layout]
    return Case(layer, normal((batch, *shape)), batch * math.prod(shape) + others, flops)


def conv(batch: int, inputs: int, outputs: int, side: int, taps: int, layout: str, stride: int, groups: int) -> Case:
    """`inputs` and `outputs` are those of one group."""

    def build(lib: Library) -> Any:
        return lib.nn.Conv2d(groups * inputs, groups * outputs, taps, stride, taps // 2, groups=groups)

    pixels, weights = batch * (-(-side // stride)) ** 2, groups * inputs * outputs * taps**2
    others = pixels * groups * outputs + weights
    return _on_images(build, batch, groups * inputs, side, layout, others, 2 * pixels * weights)


def depthwise(batch: int, channels: int, side: int, taps: int, stride: int, layout: str) -> Case:
    return conv(batch, 1, 1, side, taps, layout, stride, channels)


def conv_transpose(batch: int, inputs: int, outputs: int, side: int, taps: int, layout: str) -> Case:
    """It doubles the side."""

    def build(lib: Library) -> Any:
        return lib.nn.ConvTranspose2d(inputs, outputs, taps, 2, (taps - 1) // 2, taps % 2)

    pixels, weights = batch * side**2, inputs * outputs * taps**2
    return _on_images(build, batch, inputs, side, layout, 4 * pixels * outputs + weights, 2 * pixels * weights)


def conv1d(batch: int, inputs: int, outputs: int, length: int, taps: int, stride: int, dilation: int) -> Case:
    def build(lib: Library) -> Any:
        return lib.nn.Conv1d(inputs, outputs, taps, stride, taps // 2 * dilation, dilation)

    places, weights = batch * -(-length // stride), inputs * outputs * taps
    elements = batch * inputs * length + places * outputs + weights
    return Case(build, normal((batch, inputs, length)), elements, 2 * places * weights)


def attention(batch: int, kv_heads: int, group: int, queries: int, keys: int, dim: int, mask: str) -> Case:
    """Each head of keys serves `group` heads of queries. A padding mask hides the end of each sequence."""
    q, k = (batch, kv_heads * group, queries, dim), (batch, kv_heads, keys, dim)
    masks = {
        "none": lambda: (),
        "causal": lambda: (),
        "padding": lambda: (np.arange(keys) <= integers(keys // 2, (batch, 1, 1, 1))()[0] + keys // 2,),
        "random": lambda: ((integers(4, (queries, keys))()[0] > 0) | (np.arange(keys) == 0),),
    }[mask]

    def build(lib: Library) -> Callable[..., Any]:
        return lambda q, k, v, kept=None: lib.attention(q, k, v, kept, mask == "causal")

    elements = 2 * (math.prod(q) + math.prod(k))
    return Case(build, lambda: (*normal(q, k, k)(), *masks()), elements, 4 * math.prod(q) * keys)


def causal_attention(batch: int, kv_heads: int, group: int, length: int, dim: int) -> Case:
    case = attention(batch, kv_heads, group, length, length, dim, "causal")
    return case._replace(flops=case.flops // 2)


def window_attention(batch: int, kv_heads: int, group: int, length: int, dim: int, window: int) -> Case:
    case = attention(batch, kv_heads, group, length, length, dim, "causal")
    return case._replace(build=lambda lib: lib.window_attention(length, window))


def _on_rows(build: Build, rows: int, width: int) -> Case:
    return Case(build, normal((rows, width)), 2 * rows * width)


def layer_norm(rows: int, width: int) -> Case:
    return _on_rows(lambda lib: lib.nn.LayerNorm(width), rows, width)


def softmax(rows: int, width: int, axis: int) -> Case:
    return _on_rows(lambda lib: lib.nn.Softmax(axis), rows, width)


def cross_entropy(rows: int, classes: int) -> Case:
    def inputs() -> tuple[np.ndarray, ...]:
        return *normal((rows, classes))(), *integers(classes, (rows,))()

    return Case(lambda lib: lib.functional.cross_entropy, inputs, 2 * rows * classes)


def batch_norm(batch: int, channels: int, side: int, layout: str) -> Case:
    """Its forward pass uses the running statistics, and its gradient those of the batch."""
    outputs = batch * channels * side**2
    return _on_images(lambda lib: lib.nn.BatchNorm2d(channels), batch, channels, side, layout, outputs)


def group_norm(batch: int, groups: int, per_group: int, side: int, layout: str) -> Case:
    channels = groups * per_group
    outputs = batch * channels * side**2
    return _on_images(lambda lib: lib.nn.GroupNorm(groups, channels), batch, channels, side, layout, outputs)


def pooling(kind: str, batch: int, channels: int, side: int, taps: int, stride: int, layout: str) -> Case:
    def build(lib: Library) -> Any:
        return getattr(lib.nn, kind)(taps, stride, (taps - 1) // 2)

    return _on_images(build, batch, channels, side, layout, batch * channels * (side // stride) ** 2)


def recurrent(kind: str, batch: int, steps: int, inputs: int, hidden: int, layers: int) -> Case:
    build = partial(models.recurrent, kind=kind, inputs=inputs, hidden=hidden, layers=layers)
    gates = (4 if kind == "LSTM" else 3) * hidden
    weights = gates * (inputs + (2 * layers - 1) * hidden)
    elements = weights + steps * layers * gates * (batch + hidden // 8)  # each step reads weights from the cache
    return Case(build, normal((steps, batch, inputs)), elements, 2 * steps * batch * weights)


def embedding(rows: int, width: int, lookups: int) -> Case:
    return Case(lambda lib: lib.nn.Embedding(rows, width), integers(rows, (lookups,)), 2 * lookups * width)


def embedding_bag(rows: int, width: int, bags: int, per_bag: int, reduction: str) -> Case:
    def build(lib: Library) -> Any:
        return lib.nn.EmbeddingBag(rows, width, mode=reduction)

    return Case(build, integers(rows, (bags, per_bag)), bags * (per_bag + 1) * width)


def top_k(rows: int, length: int, k: int) -> Case:
    """No two values of a row tie. The gradient, which is taken in training mode, leaves out the indices."""

    def build(lib: Library) -> Any:
        class TopK(lib.nn.Module):
            def forward(self, x: Any) -> Any:
                values, indices = lib.top_k(x, min(k, length))
                return values if self.training else (values, indices)

        return TopK()

    def inputs() -> tuple[np.ndarray, ...]:
        return (np.random.default_rng(0).permuted(np.tile(np.arange(length, dtype=np.float32), (rows, 1)), axis=1),)

    return Case(build, inputs, 4 * rows * length)


class Sizes(NamedTuple):
    """Log-uniform. Half of the draws are rounded to a power of two or 1.5 times one, as most sizes in use are."""

    low: int
    high: int

    def draw(self, rng: random.Random) -> int:
        size = int(self.low * ((self.high + 1) / self.low) ** rng.random())
        low_bits = max(size.bit_length() - 2, 0) * (rng.random() < 0.5)
        return max(size >> low_bits << low_bits, self.low)


class Sweep(NamedTuple):
    case: Callable[..., Case]
    settings: dict[str, Sizes | list[Any]]  # what to draw each of its arguments from
    dtypes: list[str]
    modes: tuple[str, ...]


def _sweep(case: Callable[..., Case], dtypes: list[str], modes: tuple[str, ...] = MODES, **settings: Any) -> Sweep:
    """A setting is a range, a list of choices, or a constant."""
    drawn = {name: each for name, each in settings.items() if isinstance(each, Sizes | list)}
    fixed = {name: each for name, each in settings.items() if name not in drawn}
    in_order = {name: drawn[name] for name in inspect.signature(case).parameters if name in drawn}
    return Sweep(partial(case, **fixed), in_order, dtypes, modes)


WIDE = ["float32"] * 5 + ["float64"]
#: Few processors have float16 products, and PyTorch's stand-in for them can take seconds.
PRODUCTS = [*WIDE, "bfloat16", "bfloat16"]
ALL = [*PRODUCTS, "float16"]

IMAGES = {"batch": Sizes(1, 64), "side": Sizes(7, 256), "layout": ["NCHW", "NHWC"]}
CHANNELS = {"inputs": Sizes(16, 512), "outputs": Sizes(16, 512)}
CONV = IMAGES | CHANNELS | {"taps": [3, 3, 3, 5, 7], "stride": 1, "groups": 1}
HEADS = {"batch": Sizes(1, 32), "kv_heads": Sizes(1, 16), "group": [1, 1, 1, 2, 4], "dim": Sizes(16, 128)}
RECURRENT = {"batch": Sizes(1, 128), "steps": Sizes(4, 256), "inputs": Sizes(8, 1024), "hidden": Sizes(16, 1024)}
TABLE = {"rows": Sizes(100, 65536), "width": Sizes(8, 256)}

SWEEPS = {
    "linear": _sweep(
        linear,
        PRODUCTS,
        rows=Sizes(1, 8192),
        inputs=Sizes(16, 8192),
        outputs=Sizes(8, 8192),
        weight=["out_in", "in_out"],
    ),
    "linear_few_rows": _sweep(
        linear,
        PRODUCTS,
        rows=Sizes(1, 16),
        inputs=Sizes(256, 8192),
        outputs=Sizes(256, 8192),
        weight=["out_in", "in_out"],
    ),
    "batched_matmul": _sweep(
        batched_matmul, PRODUCTS, batch=Sizes(2, 1024), **dict.fromkeys("mkn", Sizes(4, 512)), right=["kn", "nk"]
    ),
    "conv": _sweep(conv, PRODUCTS, **CONV),
    "conv_1x1": _sweep(conv, PRODUCTS, **CONV | {"taps": 1} | dict.fromkeys(CHANNELS, Sizes(16, 2048))),
    "conv_strided": _sweep(conv, PRODUCTS, **CONV | {"taps": [1, 3, 3, 5], "stride": [2, 2, 3]}),
    "conv_few_inputs": _sweep(
        conv, PRODUCTS, **CONV | {"inputs": Sizes(1, 4), "outputs": Sizes(4, 96), "stride": [1, 2]}
    ),
    "conv_few_outputs": _sweep(
        conv, PRODUCTS, **CONV | {"inputs": Sizes(4, 128), "outputs": Sizes(1, 8), "taps": [1, 3]}
    ),
    "conv_grouped": _sweep(conv, PRODUCTS, **CONV | dict.fromkeys(CHANNELS, Sizes(2, 64)) | {"groups": Sizes(2, 32)}),
    "conv_transpose": _sweep(conv_transpose, PRODUCTS, **IMAGES, **CHANNELS, taps=[2, 3, 4]),
    "conv1d": _sweep(
        conv1d,
        PRODUCTS,
        batch=Sizes(1, 64),
        **dict.fromkeys(CHANNELS, Sizes(4, 512)),
        length=Sizes(32, 16384),
        taps=[1, 3, 3, 5, 9],
        stride=[1, 1, 2],
        dilation=[1, 1, 1, 2, 4],
    ),
    "depthwise": _sweep(depthwise, PRODUCTS, **IMAGES, channels=Sizes(16, 1024), taps=[3, 3, 5, 7], stride=[1, 1, 2]),
    "attention": _sweep(
        attention, PRODUCTS, **HEADS, queries=Sizes(16, 4096), keys=Sizes(16, 4096), mask=["none", "padding", "random"]
    ),
    "causal_attention": _sweep(causal_attention, PRODUCTS, **HEADS, length=Sizes(16, 4096)),
    "window_attention": _sweep(window_attention, PRODUCTS, **HEADS, length=Sizes(256, 4096), window=Sizes(16, 256)),
    "decoding_attention": _sweep(
        attention, PRODUCTS, ("forward",), **HEADS, queries=1, keys=Sizes(32, 16384), mask=["none", "padding"]
    ),
    "layer_norm": _sweep(layer_norm, ALL, rows=Sizes(1, 32768), width=Sizes(16, 8192)),
    "batch_norm": _sweep(batch_norm, ALL, **IMAGES, channels=Sizes(3, 1024)),
    "group_norm": _sweep(group_norm, ALL, **IMAGES, groups=Sizes(1, 32), per_group=Sizes(1, 64)),
    "softmax": _sweep(softmax, ALL, rows=Sizes(2, 32768), width=Sizes(4, 65536), axis=[1, 1, 1, 0]),
    "cross_entropy": _sweep(cross_entropy, PRODUCTS, rows=Sizes(1, 32768), classes=Sizes(2, 65536)),
    "pooling": _sweep(
        pooling, ALL, kind=["MaxPool2d", "AvgPool2d"], **IMAGES, channels=Sizes(3, 512), taps=[2, 3], stride=[2, 2, 1]
    ),
    "lstm": _sweep(recurrent, PRODUCTS, kind="LSTM", **RECURRENT, layers=[1, 2]),
    "gru": _sweep(recurrent, PRODUCTS, kind="GRU", **RECURRENT, layers=[1, 2]),
    "embedding": _sweep(embedding, ALL, **TABLE, lookups=Sizes(64, 131072)),
    "embedding_bag": _sweep(
        embedding_bag, ALL, **TABLE, bags=Sizes(8, 8192), per_bag=Sizes(2, 100), reduction=["sum", "mean"]
    ),
    "top_k": _sweep(top_k, WIDE, rows=Sizes(1, 8192), length=Sizes(8, 262144), k=Sizes(1, 256)),
}


class Point(NamedTuple):
    """One measurement. As text, it is `softmax forward float32 dynamic rows=3 width=193 axis=1`."""

    sweep: str
    mode: str
    dtype: str
    sizes: str  # "fixed" or "dynamic"
    settings: dict[str, int | str]

    def __str__(self) -> str:
        return " ".join([*self[:4], *(f"{name}={value}" for name, value in self.settings.items())])

    @classmethod
    def parse(cls, text: str) -> Self:
        words = text.split()
        for word, choices in zip([*words, *[""] * 4], (SWEEPS, MODES, DTYPES, ("fixed", "dynamic"))):
            if word not in choices:
                raise ValueError(f"a point has {word!r} where it needs one of {', '.join(choices)}")
        given = {name: int(x) if x.isdigit() else x for name, _, x in (word.partition("=") for word in words[4:])}
        if given.keys() != (wanted := SWEEPS[words[0]].settings).keys():
            raise ValueError(f"a point of {words[0]} needs a value for each of {', '.join(wanted)}, and no other")
        return cls(*words[:4], given)

    @property
    def case(self) -> Case:
        return SWEEPS[self.sweep].case(**self.settings)

    @property
    def is_worth_timing(self) -> bool:
        """Products in any dtype but float32 may be several times slower."""
        arithmetic, traffic = self.case.flops / FLOPS_PER_SECOND, self.case.elements / ELEMENTS_PER_SECOND
        slowdown = 1 if self.dtype == "float32" else 4
        return arithmetic + traffic >= MIN_SECONDS and slowdown * arithmetic + traffic <= MAX_SECONDS


def points(name: str, mode: str, seed: int) -> Iterator[Point]:
    """The endless sequence for a seed, whose shapes are the same in each mode. A quarter have dynamic sizes."""
    sweep, rng = SWEEPS[name], random.Random(f"{name} {seed}")

    def draw(source: Sizes | list[Any]) -> Any:
        return source.draw(rng) if isinstance(source, Sizes) else rng.choice(source)

    for number in itertools.count():
        point = Point(name, mode, draw(sweep.dtypes), "dynamic" if number % 4 == 3 else "fixed", {})
        while not (point.settings and point.is_worth_timing):
            point = point._replace(settings={key: draw(source) for key, source in sweep.settings.items()})
        yield point
