"""Arithmetic, reductions, views, indexing and products."""

import numpy as np
import scipy.special

import treadle as td
from tests.support.op_table.row import Op, both, named


def updated(x, index, value, add=False):
    x = x.copy()
    np.add.at(x, index, value) if add else x.__setitem__(index, value)
    return x


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def attention(q, k, v):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    visible = np.tri(*scores.shape[-2:], k.shape[2] - q.shape[2], dtype=bool)
    return scipy.special.softmax(np.where(visible, scores, -np.inf), -1) @ v


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


PAIR = ((3, 1, 19), (2, 19))
CUBE = (4, 3, 5)
LABELS = np.array([4, 0, 18])
ROWS = np.array([2, 0, 2, -1])

OPS = {
    **{n: named(n) for n in "negative positive abs sign square exp expm1 sin cos tanh floor ceil trunc round".split()},
    **{n: named(n, positive=True) for n in "reciprocal sqrt log log1p log2 log10".split()},
    **{n: named(n, *PAIR) for n in "add subtract multiply maximum minimum logaddexp".split()},
    **{n: named(n, *PAIR, positive=True) for n in "divide floor_divide remainder pow".split()},
    **{n: named(n, smooth=False) for n in "isnan isinf isfinite logical_not argmax argmin any all".split()},
    **{n: named(n, *PAIR, smooth=False) for n in "equal not_equal less less_equal greater greater_equal".split()},
    **{n: named(n, *PAIR, smooth=False) for n in "logical_and logical_or logical_xor isclose".split()},
    **{n: named(n) for n in "sum mean var std max min tril triu flip transpose matrix_transpose".split()},
    **{
        f"{n} on axes": both(lambda xp, x, n=n: getattr(xp, n)(x, axis=(0, -1), keepdims=True), CUBE)
        for n in "sum prod mean var std max min".split()
    },
    "erf": Op(td.erf, scipy.special.erf),
    "sigmoid": Op(td.sigmoid, scipy.special.expit),
    "rsqrt": Op(td.rsqrt, lambda x: x**-0.5, positive=True),
    "logsumexp": Op(lambda x: td.logsumexp(x, 0), lambda x: scipy.special.logsumexp(x, 0)),
    "operators": both(lambda xp, x, y: (2 - x) * y / 3 + 1 / (y**2 + 1) - abs(-x) ** 3 + 2**x, *PAIR),
    "where": both(lambda xp, x, y: xp.where((x > y) | (y < -1), x, y * 2), *PAIR),
    "clip": both(lambda xp, x: xp.clip(x, -0.5, 0.75)),
    "argmax on an axis": both(lambda xp, x: x.argmax(1), CUBE, smooth=False),
    "var with ddof": both(lambda xp, x: x.var(0, ddof=1)),
    "reshape": both(lambda xp, x: x.T.reshape(2, -1, 3), CUBE),
    "moveaxis": both(lambda xp, x: xp.moveaxis(x, (0, 1), (2, 0)).swapaxes(0, 1), CUBE),
    "expand and squeeze": both(lambda xp, x: xp.expand_dims(x, (0, -1)).squeeze(0)),
    "broadcast_to": both(lambda xp, x: xp.broadcast_to(x, (2, 3, 4, 19)), PAIR[0]),
    "concatenate": both(lambda xp, x, y: xp.concatenate([x, y, x], 1), (3, 2), (3, 17)),
    "stack": both(lambda xp, x, y: xp.stack([x, y], -1), (3, 2), (3, 2)),
    "split": both(lambda xp, x: xp.split(x, [2, 9], 1)[1]),
    "unstack": both(lambda xp, x: xp.unstack(x, axis=1)[2], CUBE),
    "pad": both(lambda xp, x: xp.pad(x, ((1, 0), (2, 3)), constant_values=0.5)),
    "slices": both(lambda xp, x: x[1:, None, ::-2, 4:0:-3], CUBE),
    "index arrays": both(lambda xp, x: x[ROWS, :, ROWS], CUBE),
    "take": both(lambda xp, x: xp.take(x, ROWS, axis=1), CUBE),
    "take_along_axis": both(lambda xp, x: xp.take_along_axis(x, LABELS[:, None], 1)),
    "set": Op(lambda x, y: x.at[ROWS].set(y), lambda x, y: updated(x, ROWS, y), ((3, 19), (4, 19))),
    "set a slice": Op(lambda x, y: x.at[:, 1::2].set(y), lambda x, y: updated(x, np.s_[:, 1::2], y), ((3, 19), (9,))),
    "add at": Op(lambda x, y: x.at[ROWS].add(y), lambda x, y: updated(x, ROWS, y, add=True), ((3, 19), (4, 1))),
    "matmul": named("matmul", (3, 19), (19, 5)),
    "matmul, batched": named("matmul", (2, 1, 3, 4), (3, 4, 5)),
    "matmul, matrix and vector": named("matmul", CUBE, (5,)),
    "matmul, vector and matrix": named("matmul", (3,), CUBE),
    "dot": named("dot", (2, 3), CUBE),
    "outer": named("outer", (2, 3), (4,)),
    "relu": Op(td.nn.relu, lambda x: np.maximum(x, 0)),
    "gelu": Op(td.nn.gelu, lambda x: x * scipy.special.ndtr(x)),
    "gelu by tanh": Op(lambda x: td.nn.gelu(x, "tanh"), gelu_tanh),
    "silu": Op(td.nn.silu, lambda x: x * scipy.special.expit(x)),
    "softmax": Op(td.nn.softmax, lambda x: scipy.special.softmax(x, -1)),
    "log_softmax": Op(lambda x: td.nn.log_softmax(x, 0), lambda x: scipy.special.log_softmax(x, 0)),
    "layer_norm": Op(td.nn.layer_norm, layer_norm, ((3, 19), (19,), (19,))),
    "rms_norm": Op(td.nn.rms_norm, lambda x, w: x * w / np.sqrt((x * x).mean(-1, keepdims=True)), ((3, 19), (19,))),
    "attention": Op(
        lambda *xs: td.nn.attention(*xs, causal=True), attention, ((2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 7))
    ),
    "cross_entropy": Op(
        lambda x: td.nn.cross_entropy(x, LABELS),
        lambda x: -scipy.special.log_softmax(x, 1)[range(3), LABELS].mean(),
    ),
    "mse_loss": Op(td.nn.mse_loss, lambda x, y: ((x - y) ** 2).mean(), ((3, 4), (3, 4))),
}
