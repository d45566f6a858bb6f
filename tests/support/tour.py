"""A short program for each routine of the CPU backend, for platforms that cannot run the whole suite."""

from functools import cache

import numpy as np

import treadle as td
from tests.support.helpers import normal
from treadle import nn


def _bytes(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


@cache
def _quantized(bits):
    return td.quantize(td.asarray(normal(70, 128)), bits=bits)


def _quantized_products(x):
    return [nn.linear(rows, _quantized(bits), activation_bits=8) for bits in (8, 4) for rows in (x, x[:1])]


def _attention_gradient(q):
    return td.grad(lambda q: nn.attention(q, td.sin(q), q * 2, causal=True).sum())(q)


def _convolutions(x, w):
    return nn.conv2d(x, w, None, 1, 1), nn.conv2d(x, w[:18, :1], None, 1, 1, 1, 18)


def _factorizations(a):
    large = a @ a.T / 150 + td.eye(150)
    return (
        td.linalg.cholesky(large),
        td.linalg.solve(large, a[:, :3]),
        td.linalg.inv(a[:, :3].reshape(-1, 3, 3) / 9 + td.eye(3)),
    )


def _loop(x):
    return td.scan(lambda carry, row: (td.tanh(carry + row), carry.sum()), x[0], x)


#: Each function, and its inputs. The sizes leave ragged ends, and the products are shared among threads.
TOUR = {
    "product": (lambda a, b: nn.relu(a @ b), [normal(131, 203), normal(203, 141)]),
    "few rows": (lambda a, b: a @ b.astype(td.float32).T, [normal(3, 203), normal(77, 203, dtype=np.float16)]),
    "bytes": (lambda a, b: td.matmul(a, b, dtype=td.int32), [_bytes(37, 71), _bytes(71, 45)]),
    "quantised": (_quantized_products, [np.round(normal(9, 128) * 8).clip(-15, 15)]),
    "attention": (_attention_gradient, [normal(1, 2, 70, 20)]),
    "convolutions": (_convolutions, [normal(2, 18, 13, 21), normal(20, 18, 3, 3)]),
    "rows": (lambda x: nn.layer_norm(nn.softmax(td.pad(x, 2))), [normal(90, 193)]),
    "elementary": (lambda x: td.sin(x * 1e10) + td.erf(x) * td.log1p(x * x) % 0.3, [normal(77, dtype=np.float64)]),
    "narrow": (lambda x: [(x * 3).astype(kind).astype(td.float32) for kind in (td.float16, td.bfloat16)], [normal(77)]),
    "sorts": (lambda x: (td.sort(x), td.argsort(x[:500]), td.top_k(x, 5)[0]), [normal(20_001)]),
    "fft": (lambda x: abs(td.sqrt(td.fft.rfft(x))), [normal(9, 120)]),
    "factorisations": (_factorizations, [normal(150, 150, dtype=np.float64)]),
    "loop": (_loop, [normal(50, 7)]),
}
