"""Networks and layers, each written once: `td.nn` and `torch.nn` have the same names.

Each function takes a `Library`, and builds a module or a plain function in it.
"""

import math
import zlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

EXPERTS, EXPERTS_PER_TOKEN = 16, 2
DENSE_FEATURES, TABLES, TABLE_ROWS = 13, 8, 100_000


class Library(NamedTuple):
    """A framework, and the few things that each spells in its own way."""

    xp: Any
    nn: Any
    functional: Any
    attention: Callable[..., Any]  # of q, k, v, mask and causal
    window_attention: Callable[[int, int], Any]  # for a length and a window, a causal function of q, k and v
    top_k: Callable[..., Any]
    experts: Callable[[np.ndarray, np.ndarray], Any]  # a module of the tokens, their experts and their gates
    channels_last: Callable[[Any], Any]  # prepares a module for images that lie so in memory


Build = Callable[[Library], Any]


def seeded(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Weights that depend only on their name and shape, and keep the activations near 1."""
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    values -= 0.5
    if len(shape) == 1:
        return 0.2 * values + name.endswith(("weight", "running_var"))
    values *= ((12 if len(shape) == 2 else 24) / math.prod(shape[1:])) ** 0.5
    return values


def instance(lib: Library, build: Build) -> Any:
    """A module with the same weights in every framework."""

    class Function(lib.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return built(*inputs)

    built = build(lib)
    if not isinstance(built, lib.nn.Module):
        return Function()
    state = {
        name: lib.xp.asarray(seeded(name, tuple(value.shape)))
        for name, value in built.state_dict().items()
        if name.rpartition(".")[2].startswith(("weight", "bias", "running"))
    }
    built.load_state_dict(state, strict=False)
    return built


def _conv_norm(nn: Any, inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def _residual(nn: Any, body: list[Any], shortcut: list[Any]) -> Any:
    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

        def forward(self, x: Any) -> Any:
            return self.body(x) + self.shortcut(x)

    return Residual()


def _classifier(nn: Any, width: int) -> list[Any]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def resnet50(lib: Library) -> Any:
    nn, inputs = lib.nn, 64
    layers = [*_conv_norm(nn, 3, inputs, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            body = [*_conv_norm(nn, inputs, width, 1), nn.ReLU(inplace=True)]
            body += [*_conv_norm(nn, width, width, 3, stride), nn.ReLU(inplace=True)]
            body += _conv_norm(nn, width, 4 * width, 1)
            shortcut = _conv_norm(nn, inputs, 4 * width, 1, stride) if inputs != 4 * width else []
            layers += [_residual(nn, body, shortcut), nn.ReLU(inplace=True)]
            inputs = 4 * width
    return nn.Sequential(*layers, *_classifier(nn, inputs))


def mobilenet(lib: Library) -> Any:
    """MobileNetV2, without the dropout before its classifier."""
    nn, inputs = lib.nn, 32
    layers = [*_conv_norm(nn, 3, inputs, 3, 2), nn.ReLU6(inplace=True)]
    for width, blocks, first_stride in zip(
        (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1)
    ):
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = inputs if width == 16 else 6 * inputs
            body = [*_conv_norm(nn, inputs, hidden, 1), nn.ReLU6(inplace=True)] if hidden != inputs else []
            body += [*_conv_norm(nn, hidden, hidden, 3, stride, groups=hidden), nn.ReLU6(inplace=True)]
            body += _conv_norm(nn, hidden, width, 1)
            layers.append(_residual(nn, body, []) if inputs == width else nn.Sequential(*body))
            inputs = width
    return nn.Sequential(*layers, *_conv_norm(nn, inputs, 1280, 1), nn.ReLU6(inplace=True), *_classifier(nn, 1280))


def unet(lib: Library, classes: int, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> Any:
    nn = lib.nn

    def block(inputs: int, outputs: int) -> Any:
        first, second = _conv_norm(nn, inputs, outputs, 3), _conv_norm(nn, outputs, outputs, 3)
        return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoders = nn.ModuleList([block(a, b) for a, b in pairwise((3, *widths))])
            self.ups = nn.ModuleList([nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1])])
            self.decoders = nn.ModuleList([block(2 * width, width) for width in widths[-2::-1]])
            self.pool, self.head = nn.MaxPool2d(2), nn.Conv2d(widths[0], classes, 1)

        def forward(self, x: Any) -> Any:
            skips = []
            for encoder in self.encoders:
                skips.append(encoder(self.pool(skips[-1]) if skips else x))
            x = skips.pop()
            for up, decoder in zip(self.ups, self.decoders):
                x = decoder(lib.xp.concat([skips.pop(), up(x)], 1))
            return self.head(x)

    return UNet()


def recurrent(lib: Library, kind: str, inputs: int, hidden: int, layers: int) -> Any:
    """An LSTM or a GRU over `(seq, batch, inputs)`, which gives only its outputs."""

    class Recurrent(getattr(lib.nn, kind)):
        def forward(self, x: Any) -> Any:
            return super().forward(x)[0]

    return Recurrent(inputs, hidden, layers)


def lstm_language_model(lib: Library, vocabulary: int, width: int) -> Any:
    nn, lstm = lib.nn, recurrent(lib, "LSTM", width, width, 2)
    return nn.Sequential(nn.Embedding(vocabulary, width), lstm, nn.Flatten(0, 1), nn.Linear(width, vocabulary))


def mixture(lib: Library, width: int, hidden: int) -> Any:
    """Each token goes to the experts that a router picks for it, and none is dropped."""

    class Mixture(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            up, down = seeded("up", (EXPERTS * hidden, width)), seeded("down", (EXPERTS * width, hidden))
            self.experts = lib.experts(up.reshape(EXPERTS, width, hidden), down.reshape(EXPERTS, hidden, width))
            self.router = lib.nn.Linear(width, EXPERTS, bias=False)

        def forward(self, x: Any) -> Any:
            tokens = x.reshape(-1, width)
            scores, chosen = lib.top_k(self.router(tokens), EXPERTS_PER_TOKEN)
            return self.experts(tokens, chosen, lib.functional.softmax(scores, -1)).reshape(x.shape)

    return Mixture()


def mixture_language_model(lib: Library, vocabulary: int, width: int, heads: int = 4) -> Any:
    """A decoder of two blocks, with a mixture of experts for each MLP."""
    nn = lib.nn

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)

        def forward(self, x: Any) -> Any:
            qkv = lib.xp.moveaxis(self.qkv(x).reshape(*x.shape[:2], 3, heads, -1), 1, 3)
            return self.mix(lib.attention(*(qkv[:, n] for n in range(3)), None, True).swapaxes(1, 2).reshape(x.shape))

    layers = [layer for _ in range(2) for layer in (Attention(), mixture(lib, width, 2 * width))]
    blocks = [_residual(nn, [nn.LayerNorm(width), layer], []) for layer in layers]
    head = [nn.LayerNorm(width), nn.Flatten(0, 1), nn.Linear(width, vocabulary)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)


def recommender(lib: Library, width: int = 64) -> Any:
    """As in DLRM: an MLP over the dense features, a bag from each table, and an MLP over their dot products."""
    nn, xp = lib.nn, lib.xp
    below_diagonal = xp.asarray(np.flatnonzero(np.tri(TABLES + 1, k=-1)))

    def mlp(*widths: int) -> list[Any]:
        return [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU(inplace=True))]

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(
                [nn.EmbeddingBag(TABLE_ROWS, width, mode="sum", sparse=True) for _ in range(TABLES)]
            )
            self.bottom = nn.Sequential(*mlp(DENSE_FEATURES, 512, 256, width))
            self.top = nn.Sequential(*mlp(width + len(below_diagonal), 512, 256), nn.Linear(256, 1))

        def forward(self, dense: Any, bags: Any) -> Any:
            x = self.bottom(dense)
            features = xp.stack([x, *(table(bags[n]) for n, table in enumerate(self.tables))], 1)
            products = (features @ features.mT).reshape(x.shape[0], -1)[:, below_diagonal]
            return self.top(xp.concat([x, products], 1))

    return Recommender()


def embedding(lib: Library, rows: int, width: int, sparse_in: tuple[str, ...]) -> Any:
    """Only the frameworks that are named ask for sparse gradients."""
    return lib.nn.Embedding(rows, width, **{"sparse": True} if lib.xp.__name__ in sparse_in else {})


def depthwise(lib: Library, channels: int, taps: int) -> Any:
    return lib.nn.Conv2d(channels, channels, taps, padding=taps // 2, groups=channels, bias=False)


def top_k(lib: Library, k: int) -> Callable[..., Any]:
    return lambda x: tuple(lib.top_k(x, k))
