"""Small programs that together use every primitive, each with an oracle in NumPy. store_fixtures.py dumps them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import treadle as td
from treadle import kernel as tk
from treadle import nn
from treadle.core.array import wrap
from treadle.core.convert import as_node
from treadle.primitives.checks import clamp


class Case(NamedTuple):
    function: Callable[..., Any]
    oracle: Callable[..., Any]
    calls: list[tuple[np.ndarray, ...]]  # made in turn on one loaded program. The first is traced.
    options: dict[str, Any] | None = None  # of jit
    for_inference: bool = False
    differentiable: bool = False  # in its first argument


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def alike(function, *calls, **options):
    """For a function of a namespace and arrays, which Treadle and NumPy spell alike."""
    return Case(partial(function, td), partial(function, np), list(calls), **options)


def slope(function, x, *rest, step=1e-6):
    """The gradient by central differences, in float64."""
    x = x.astype(np.float64)
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + nudge, *rest) - function(x - nudge, *rest) for nudge in nudges], x.shape) / (
        2 * step
    )


def floats():
    unary = "abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor negative round sign sin sinh tan tanh trunc"
    positive = "acosh log log10 log1p log2 sqrt"
    binary = "add atan2 copysign divide floor_divide hypot maximum minimum multiply nextafter remainder subtract"
    comparisons = "equal not_equal less less_equal greater greater_equal"

    def function(xp, x, y):
        erf, erfc = (td.erf, td.erfc) if xp is td else map(np.vectorize, (math.erf, math.erfc))
        above_one, z = abs(y) + 1, x + 1j * y
        return [
            xp.stack([getattr(xp, name)(x) for name in unary.split()]),
            xp.stack([getattr(xp, name)(above_one) for name in positive.split()]),
            xp.stack([getattr(xp, name)(x, y) for name in binary.split()]),
            xp.stack([getattr(xp, name)(x, y) for name in comparisons.split()]),
            xp.stack([erf(x), erfc(x), above_one**x, xp.where(x > y, x, 0), xp.real(z * z), xp.imag(z / (z + 2))]),
            xp.conj(z),
            xp.nextafter(x, y) > x,
            xp.signbit(x),
            *(y.astype(dtype) for dtype in (td.float16, td.bfloat16, td.int8)),
        ]

    pairs = {dtype: (np.tanh(normal(7, dtype=dtype)), 2 * normal(7, dtype=dtype, seed=1)) for dtype in "fd"}
    return {"float32": alike(function, pairs["f"]), "float64": alike(function, pairs["d"])}


def integers():
    def function(xp, a, b):
        dtypes = (td.bool, td.int8, td.int16, td.int64, td.uint8, td.uint16, td.uint32, td.uint64)
        results = xp.stack([a & b, a | b, a ^ b, ~a, a << b, a >> b, a // b, a % b, a * b, abs(a)])
        return [results, *(a.astype(dtype) for dtype in dtypes), ~(a > 0) ^ (b > 2)]

    return alike(function, (np.int32([-300, -1, 0, 7, 1000]), np.int32([1, 2, 3, 4, 5])))


def views():
    def function(xp, x):
        return [
            xp.concat([x.T, x.reshape(4, 3)[::-1]], axis=1),
            xp.pad(x[1:, ::2], ((1, 0), (2, 1))),
            xp.broadcast_to(x[0], (2, 4)) + xp.arange(4),
            *(reduce(x, axis=1) for reduce in (xp.sum, xp.max, xp.min, xp.prod, xp.cumsum, xp.cumprod, xp.sort)),
            x @ x.T,
            x.reshape(2, 2, 3) @ x.reshape(2, 3, 2),
        ]

    return alike(function, (normal(3, 4),), differentiable=True)


def indexing():
    def function(x, ids, v):
        updates = [getattr(x.at[ids], name)(v) for name in ("add", "multiply", "min", "max")]
        others = x.at[ids[:2]].set(v[:2]), x[ids], x[td.ds(ids[0], 2)], td.cummax(x, axis=0), td.cummin(x, axis=0)
        return [*updates, *others, td.argsort(x), td.argmax(x), td.searchsorted(td.sort(x), v)]

    def oracle(x, ids, v):
        updates = [x.copy() for _ in range(5)]
        for ufunc, target in zip((np.add, np.multiply, np.minimum, np.maximum), updates):
            ufunc.at(target, ids, v)
        updates[-1][ids[:2]] = v[:2]
        others = x[ids], x[ids[0] : ids[0] + 2], np.maximum.accumulate(x), np.minimum.accumulate(x)
        return [*updates, *others, np.argsort(x), np.argmax(x), np.searchsorted(np.sort(x), v)]

    return Case(function, oracle, [(normal(6), np.int32([3, 0, 3, -1]), normal(4))])


def clamped():
    """Only the compiler records a `clamp`, but the format allows one."""
    calls = [(np.int64([-3, 2, 9]),)]
    return Case(lambda ids: wrap(clamp.bind([as_node(ids)], 1, 5)), lambda ids: ids.clip(1, 5), calls)


def linalg():
    """Vectors appear only in forms that do not depend on their signs."""

    def function(xp, a, tall):
        la, positive = xp.linalg, a @ a.T + xp.eye(3, dtype=a.dtype)
        (q, r), (u, s, vh), (w, v) = la.qr(a), la.svd(a), la.eigh(positive)
        values, vectors = la.eig(a)
        lower = la.cholesky(positive)
        solve = partial(la.solve_triangular, lower=True) if xp is td else la.solve
        return [
            *(lower, solve(lower, a), la.solve(positive, a), la.inv(a), la.det(a), la.slogdet(a)[1]),
            *(q * q, r * r, u * u, s, vh * vh, la.svdvals(a), w, v * v, la.eigvalsh(positive)),
            vectors * values**2 @ la.inv(vectors),
            *(la.pinv(tall @ a), la.pinv(tall @ a, rtol=1e-3)),
            *(la.qr(tall, mode="complete")[0] ** 2, la.svd(tall)[0] ** 2),
        ]

    return alike(function, (normal(3, 3, dtype="d"), normal(4, 3, dtype="d")), differentiable=True)


def fourier():
    def function(xp, x):
        fft, z = xp.fft, x + 1j * x[::-1]
        halves = fft.rfft(x, norm="ortho")
        return [fft.fft(z), fft.ifft(z, axis=0, norm="forward"), halves, fft.irfft(halves), fft.irfft(halves, n=7)]

    return alike(function, (normal(3, 6),), differentiable=True)


def correlated(x, w, stride=1, padding=0, dilation=1):
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
    spans = [(taps - 1) * dilation + 1 for taps in w.shape[2:]]
    patches = sliding_window_view(x, spans, (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
    return np.einsum("ncyxuv,ocuv->noyx", patches, w)


def convolution():
    w, grouped = normal(3, 2, 3, 3), normal(2, 1, 2, 2)

    def forward(x):
        y = nn.conv2d(x, w, stride=2, padding=1)
        return [y, nn.conv2d(x, grouped, dilation=2, groups=2), nn.max_pool2d(x, 3, 2), nn.avg_pool2d(x, 3, 2)]

    def on_numpy(x):
        groups = [correlated(x[:, n : n + 1], grouped[n : n + 1], dilation=2) for n in range(2)]
        windows = sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]
        return [correlated(x, w, 2, 1), np.concat(groups, 1), windows.max((4, 5)), windows.mean((4, 5))]

    def energy(function):
        return lambda x: sum((y * y).sum() for y in function(x))

    return Case(
        lambda x: [*forward(x), td.grad(energy(forward))(x)],
        lambda x: [*on_numpy(x), slope(energy(on_numpy), x)],
        [(normal(1, 2, 5, 5),)],
    )


def panels():
    filters, w, scale = normal(64, 1, 2, 2), normal(128, 3), normal(64, 1, 1)
    return Case(
        lambda x, rows: [nn.relu(nn.conv2d(x, filters) * scale + 1), nn.linear(rows, w)],
        lambda x, rows: [np.maximum(correlated(x, filters) * scale + 1, 0), rows @ w.T],
        [(normal(1, 1, 3, 3), normal(2, 3))],
        for_inference=True,
    )


def control_flow():
    def forward(x):
        last, steps = td.scan(lambda c, row: (td.tanh(c + row), c * row), x[0], x, reverse=True)
        y = td.cond(x.sum() > 0, lambda t: td.sin(t) * t, td.exp, last)
        y = td.switch(td.argmax(y), [td.cos, td.square, td.negative], y)
        y = td.fori_loop(0, 3, lambda i, t: t * 0.5 + i, td.checkpoint(td.jit(td.tanh))(y))
        y = td.while_loop(lambda t: t.sum() > 1, lambda t: t * 0.7, y)
        return y.sum() + td.cumprod(steps, axis=0).sum() + td.linalg.det(x[:3])

    def on_numpy(x):
        y, steps = x[0], []
        for row in x[::-1]:
            y, steps = np.tanh(y + row), [y * row, *steps]
        y = np.sin(y) * y if x.sum() > 0 else np.exp(y)
        y = np.tanh([np.cos, np.square, np.negative][y.argmax()](y))
        for i in range(3):
            y = y * 0.5 + i
        while y.sum() > 1:
            y = y * 0.7
        return y.sum() + np.cumprod(steps, axis=0).sum() + np.linalg.det(x[:3])

    x = normal(4, 3, dtype="d")
    return {
        "control_flow": Case(
            lambda x: td.vmap(forward)(x), lambda x: np.array([*map(on_numpy, x)]), [(np.stack([x, -x]),)]
        ),
        "control_flow_gradient": Case(
            td.value_and_grad(forward), lambda x: (on_numpy(x), slope(on_numpy, x)), [(x,), (-x,)]
        ),
    }


def kernels():
    def tile(x_ref, y_ref, o_ref, total):
        @tk.when(tk.program_id(1) == 0)
        def _():
            total[...] = 0

        total += x_ref[...] @ y_ref[...]
        o_ref[...] = td.tanh(total[...])

    def product(interpret):
        return tk.call(
            tile,
            td.ShapeDtype((5, 3), td.float32),
            grid=(3, 2),
            in_specs=[tk.BlockSpec((2, 2), lambda i, k: (i, k)), tk.BlockSpec((2, 3), lambda i, k: (k, 0))],
            out_specs=tk.BlockSpec((2, 3), lambda i, k: (i, 0)),
            scratch_shapes=[td.ShapeDtype((2, 3), td.float32)],
            interpret=interpret,
        )

    return Case(
        lambda x, y: [product(False)(x, y), product(True)(x, y), td.grad(lambda x: product(False)(x, y).sum())(x)],
        lambda x, y: [np.tanh(x @ y), np.tanh(x @ y), (1 - np.tanh(x @ y) ** 2) @ y.T],
        [(normal(5, 4), normal(4, 3))],
    )


def custom_rules():
    clipped, through = td.custom_vjp(lambda x: x * x), td.custom_jvp(lambda x: td.round(x))
    clipped.defvjp(lambda x: (x * x, x), lambda x, g: (td.clip(2 * x * g, -1, 1),))
    through.defjvp(lambda primals, tangents: (td.round(*primals), 3 * tangents[0]))

    def function(x):
        gradient = td.grad(lambda x: (clipped(x) + through(x) + td.stop_gradient(x)).sum())(x)
        return clipped(x), through(x), gradient

    return Case(function, lambda x: (x * x, np.round(x), np.clip(2 * x, -1, 1) + 3), [(normal(5),)])


def threefry(key, counters):
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = np.uint32([*key, key[0] ^ key[1] ^ 0x1BD11BDA])
    x, y = counters[0] + keys[0], counters[1] + keys[1]
    for group in range(5):
        for bits in ((13, 15, 26, 6), (17, 29, 16, 24))[group % 2]:
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + keys[(group + 1) % 3], y + keys[(group + 2) % 3] + np.uint32(group + 1)
    return x, y


def random_bits():
    def oracle(key):
        high, low = threefry(key, (np.zeros(4, np.uint32), np.arange(4, dtype=np.uint32)))
        return high.astype(np.uint64) << 32 | low

    return Case(lambda key: td.random.bits((4,), dtype=td.uint64, key=key), oracle, [(np.uint32([7, 11]),)])


def state():
    """It has a ref of its own, a Python number for an argument, a check, a print and a draw with no key."""
    calls, counts = td.Ref(td.asarray(10)), iter(range(11, 99))

    def function(x, gain):
        calls[...] += 1
        td.check((x < 100).all(), "too large")
        td.debug_print("call {n}", n=calls[...])
        return {"calls": calls[...], "x": td.assert_equal(x, x) * gain, "draw": td.random.uniform((3,))}

    def oracle(x, gain):
        td.random.seed(0)
        return {"calls": next(counts), "x": x * gain, "draw": td.random.uniform((3,))}

    return Case(function, oracle, [(normal(3), np.array(0.5)), (normal(3), np.array(2.0))])


def guards():
    """Each gives its argument's negation only if the guard holds. test_stored.py also breaks them."""

    def by_size(xp, x):
        n = x.shape[0]
        return [-x if n > 2 and n != 7 else x, x[1::2].sum(0) / n, xp.concat([x, x]) * xp.arange(2 * n)[:, None]]

    def by_value(xp, x):
        return -x if x.sum() > 0 else x

    return {
        "size_guards": alike(by_size, (normal(4, 3),), (normal(9, 3),), (normal(3, 3),), options={"dynamic": True}),
        "value_guard": alike(by_value, (abs(normal(3)),), (np.ones(3, "f"),), options={"symbolic": False}),
    }


def memory_config():
    def loss(w, xs):
        return td.scan(lambda h, x: (td.tanh(h * w + x), None), td.zeros_like(w), xs)[0].sum()

    def on_numpy(w, xs):
        h = np.zeros_like(w)
        for x in xs:
            h = np.tanh(h * w + x)
        return h.sum()

    config = td.SublinearMemoryConfig(budget=16 << 10, thresh_nr_try=3)
    calls = [(normal(16, dtype="d"), normal(203, dtype="d"))]
    options = {"sublinear_memory_config": config}
    return Case(td.grad(loss), partial(slope, on_numpy), calls, options)


def cases() -> dict[str, Case]:
    singles = (integers, views, indexing, linalg, fourier, convolution, panels, kernels, custom_rules, random_bits)
    found = {make.__name__: make() for make in (*singles, clamped, state, memory_config)}
    return found | floats() | control_flow() | guards()
