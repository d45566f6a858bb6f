"""Seeded random programs, each written twice: for Treadle, and for PyTorch in float64, which is the oracle.

`python -m tests.fuzz.against_pytorch FIRST LAST` tries a range of seeds, and compares results and gradients. Unlike
`random_programs.py`, it shares no definition of an op with the code that it tests, and its arrays are large enough to
be blocked and threaded on the real machine.
"""

import math
import random
from operator import attrgetter

import numpy as np
import torch
import torch.nn.functional as F

import treadle as td
from tests.support.helpers import assert_agree, check_seeds, on_threads
from tests.support.quantized import random_weights

MAX_ELEMENTS = 1 << 20
STEPS = []


def step(generator):
    STEPS.append(generator)
    return generator


class Chain:
    """Each link takes the value before it, and inputs of its own."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.rng.choice([np.float32, np.float32, np.float64])
        self.inputs, self.links = [], []
        self.value = torch.tensor(self.new_input(self.sizes(self.rng.randint(2, 4))), dtype=torch.float64)
        self.is_exact = True  # both sides have the same bits, so they may be compared or sorted
        for _ in range(self.rng.randint(2, 7)):
            self.rng.choice(STEPS)(self, self.rng)

    def size(self, least, most):
        return round(least * (most / least) ** self.rng.random())

    def sizes(self, rank, most=MAX_ELEMENTS):
        while not most // 16 < math.prod(shape := [self.size(1, 4096) for _ in range(rank)]) <= most:
            pass
        return shape

    def new_input(self, shape):
        """With no ties, which two libraries may break differently."""
        count = math.prod(shape)
        values = (self.numbers.permutation(count) + 0.3) * (4 / count) - 2
        self.inputs.append(values.reshape(shape).astype(self.dtype))
        return self.inputs[-1]

    def add(self, note, ours, theirs=None, *shapes, exact=False):
        positions = range(len(self.inputs), len(self.inputs) + len(shapes))
        operands = [torch.tensor(self.new_input(shape), dtype=torch.float64) for shape in shapes]
        self.links.append((f"{note} of {tuple(self.value.shape)}", ours, theirs or ours, positions))
        self.value = (theirs or ours)(self.value, *operands)
        self.is_exact &= exact
        if (peak := self.value.abs().max().item()) > 8:
            scale = 2.0 ** -math.floor(math.log2(peak / 2))
            self.add("rescale", lambda x: x * scale, exact=True)

    def resize(self, shape):
        """Repeat or cut the value to this shape, with its axes in any order in memory."""
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.3 else range(len(shape))
        stored, back = [shape[axis] for axis in order], np.argsort(order).tolist()
        count, copies = math.prod(shape), -(-math.prod(shape) // self.value.numel())
        self.add(
            f"resize {stored} {back}",
            lambda x: td.tile(x.reshape(-1), copies)[:count].reshape(stored).transpose(back),
            lambda x: x.reshape(-1).tile(copies)[:count].reshape(stored).permute(back),
            exact=True,
        )

    def take(self, rank=None, most=MAX_ELEMENTS, suits=lambda shape: True):
        """The shape of the value, which is first resized unless it is large, of this rank and suitable."""
        shape = self.value.shape
        if not (most // 64 < math.prod(shape) <= most and len(shape) == (rank or max(len(shape), 2)) and suits(shape)):
            while not suits(shape := self.sizes(rank or self.rng.randint(2, 4), most)):
                pass
            self.resize(shape)
        return tuple(shape)

    @property
    def may_jump(self):
        """In float64, rounding all but never changes an order."""
        return self.is_exact or self.dtype is np.float64

    def run(self, inputs, is_ours):
        x = inputs[0]
        for _, ours, theirs, positions in self.links:
            x = (ours if is_ours else theirs)(x, *(inputs[position] for position in positions))
        return x

    def __str__(self):
        return "\n".join([self.dtype.__name__, *(note for note, *_ in self.links)])


def namesakes(name):
    """The function of this name in each library."""
    ours, theirs = (td.nn, F) if name.startswith("nn.") else (td, torch)
    return (attrgetter(name.removeprefix("nn."))(library) for library in (ours, theirs))


def add_namesake(p, name, call, *shapes, note="", exact=False):
    ours, theirs = namesakes(name)
    p.add(f"{name} {note}", lambda *xs: call(ours, *xs), lambda *xs: call(theirs, *xs), *shapes, exact=exact)


@step
def elementwise(p, rng):
    name = rng.choice("tanh sin erf atan sigmoid nn.gelu nn.silu special.ndtr special.log_ndtr special.i1e".split())
    add_namesake(p, name, lambda f, x: f(x))
    name = rng.choice("log rsqrt special.gammaln special.erfcx".split())
    add_namesake(p, name, lambda f, x: f(x * x + 1) * x)


@step
def broadcasting(p, rng):
    shapes = [[size if rng.random() < 0.6 else 1 for size in p.value.shape] for _ in range(2)]
    p.add(f"scale and shift {shapes}", lambda x, a, b: x * a + b / (a * a + 1), None, *shapes)


@step
def rearranging(p, rng):
    shape = p.take()
    axis, shift, stride = rng.randrange(len(shape)), rng.randint(-9, 9), rng.randint(1, 3)
    ways = {
        "roll": lambda f, x: f(x, shift, axis),
        "flip": lambda f, x: f(x, (axis,))[..., ::stride],
        "swapaxes": lambda f, x: f(x, axis, -1),
        "concatenate": lambda f, x: f([x[..., ::2], x[..., stride:] * 0.5], -1),
    }
    add_namesake(p, *rng.choice(list(ways.items())), note=(axis, shift, stride), exact=True)


@step
def reduction(p, rng):
    shape = p.take()
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1)))
    name = rng.choice(["mean", "var", "logsumexp", *["amax"] * p.may_jump])
    options, is_kept = {"keepdims": True} | ({"correction": 0} if name == "var" else {}), rng.random() < 0.5
    add_namesake(p, name, lambda f, x: f(x, axes, **options) + (x if is_kept else 0), note=(axes, is_kept))


@step
def along_an_axis(p, rng):
    shape = p.take()
    axis = rng.randrange(len(shape))
    name, scale = rng.choice([("cumsum", shape[axis] ** -0.5), ("nn.softmax", shape[axis]), ("nn.log_softmax", 1)])
    add_namesake(p, name, lambda f, x: f(x, axis) * scale, note=axis)


@step
def normalization(p, rng):
    shape = p.take()
    groups = rng.choice([n for n in range(1, shape[1] + 1) if shape[1] % n == 0 and math.prod(shape[1:]) > n] or [0])
    if groups and rng.random() < 0.5:
        add_namesake(p, "nn.group_norm", lambda f, x, w, b: f(x, groups, w, b, 0.1), *[shape[1:2]] * 2, note=groups)
    else:
        p.add(
            "layer_norm",
            lambda x, w, b: td.nn.layer_norm(x, weight=w, bias=b, eps=0.1),
            lambda x, w, b: F.layer_norm(x, shape[-1:], w, b, 0.1),
            *[shape[-1:]] * 2,
        )


@step
def product(p, rng):
    *batch, rows, inner = p.take()
    columns = p.size(1, min(2000, 2 * MAX_ELEMENTS // (math.prod(batch) * rows)))
    batch *= math.prod(batch) * inner * columns < MAX_ELEMENTS and rng.random() < 0.5
    if rng.random() < 0.5:
        p.add(f"matmul {columns}", lambda x, w: x @ w / inner**0.5, None, (*batch, inner, columns))
    else:
        p.add(f"matmul.T {columns}", lambda x, w: x @ w.mT / inner**0.5, None, (*batch, columns, inner))


@step
def quantized(p, rng):
    inner, bits = 32 * p.size(1, 40), rng.choice([4, 8])
    p.resize((p.size(1, 300), inner))
    q, values = random_weights(p.size(8, 1500), inner, bits, 32)
    weights = torch.tensor(values, dtype=torch.float64)
    p.add(
        f"quantized {bits} {q.shape}", lambda x: td.nn.linear(x, q) / inner**0.5, lambda x: x @ weights.T / inner**0.5
    )


@step
def ragged_dot(p, rng):
    rows, inner = p.take(2, MAX_ELEMENTS // 4, lambda shape: shape[1] < 1000)
    counts = p.numbers.multinomial(rows, p.numbers.dirichlet([0.5] * rng.randint(1, 9)))
    p.add(
        f"ragged_dot {counts}",
        lambda x, w: td.ragged_dot(x, w, counts) / inner**0.5,
        lambda x, w: torch.cat([part @ each for part, each in zip(x.split(counts.tolist()), w)]) / inner**0.5,
        (len(counts), inner, p.size(1, min(300, MAX_ELEMENTS // rows))),
    )


def images(p, rank):
    return p.take(rank + 2, MAX_ELEMENTS // 4, lambda shape: shape[1] <= 256 and min(shape[2:]) >= 9)


@step
def convolution(p, rng):
    rank = rng.choice([1, 2, 2])
    shape, taps = images(p, rank), rng.choice([1, 2, 3, 3, 5])
    groups = rng.choice([1, 1, *(n for n in (2, 3, shape[1]) if shape[1] % n == 0)])
    inputs, outputs = shape[1] // groups, p.size(1, min(100, 4 * shape[1] // groups))
    options = {"stride": rng.choice([1, 1, 2]), "padding": rng.randint(0, taps // 2), "groups": groups}
    options["dilation"] = rng.choice([1, 1, 2])
    name, filters = rng.choice([("conv", (groups * outputs, inputs))] * 2 + [("conv_transpose", (shape[1], outputs))])
    scale, shapes = (inputs * taps**rank) ** -0.5, [(*filters, *[taps] * rank), (groups * outputs,)]
    add_namesake(p, f"nn.{name}{rank}d", lambda f, *xs: f(*xs, **options) * scale, *shapes, note=(shapes[0], options))


@step
def pooling(p, rng):
    images(p, 2)
    kind, taps = rng.choice(["avg", *["max"] * p.may_jump]), rng.randint(2, 4)
    options = taps, rng.randint(1, 3), rng.randint(0, taps // 2)
    add_namesake(p, f"nn.{kind}_pool2d", lambda f, x: f(x, *options), note=options, exact=kind == "max")


@step
def attention(p, rng):
    batch, heads, group, width = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 3), p.size(8, 80)
    queries, window = p.size(1, 500), rng.choice([None, None, p.size(1, 300)])
    keys, causal = queries + rng.choice([0, p.size(1, 900)]), rng.random() < 0.5
    p.resize((batch, heads * group, queries, width))
    behind = torch.arange(queries)[:, None] + (keys - queries) - torch.arange(keys)
    is_seen = ((behind >= 0) | (not causal)) & (behind.abs() < (window or keys))
    p.add(
        f"attention {keys} {heads} {causal} {window}",
        lambda q, k, v: td.nn.attention(q, k, v, causal=causal, window=window),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True),
        *[(batch, heads, keys, width)] * 2,
    )


@step
def gather_or_scatter(p, rng):
    rows, *rest = p.take()
    count = p.size(1, 2 * rows)
    if rng.random() < 0.5:
        picked = p.numbers.integers(rows, size=count)
        p.add(f"gather {count}", lambda x: x[picked], exact=True)
    else:
        ids = p.numbers.integers(count, size=rows)
        p.add(
            f"segment_sum {count}",
            lambda x: td.segment_sum(x, ids, count),
            lambda x: x.new_zeros(count, *rest).index_add(0, torch.tensor(ids), x),
        )


@step
def ordering(p, rng):
    if not p.may_jump:
        return
    shape = p.take()
    axis = rng.randrange(len(shape))
    if k := rng.choice([0, p.size(1, min(shape[axis], 100))]):
        p.add(f"top_k {k} {axis}", lambda x: td.top_k(x, k, axis).values, lambda x: x.topk(k, axis).values, exact=True)
    else:
        p.add(f"sort {axis}", lambda x: td.sort(x, axis), lambda x: x.sort(stable=True, dim=axis).values, exact=True)


@step
def fourier(p, rng):
    shape = p.take()
    axis = rng.randrange(len(shape))
    n, bins = shape[axis], (shape[axis] // 2 + 1, *[1] * (len(shape) - 1 - axis))

    def filtered(fft):
        return lambda x, w: fft.irfft(fft.rfft(x, n, axis) * (w + 0.5j), n, axis)

    p.add(f"fourier {axis}", filtered(td.fft), filtered(torch.fft), bins)


@step
def factorization(p, rng):
    n = p.size(2, 300)
    stack = p.size(1, MAX_ELEMENTS // 4 // n**2)
    p.resize((stack, n, p.size(1, n)))
    ways = {
        "solve": lambda linalg, a, b: linalg.solve(a, b),
        "inv": lambda linalg, a, b: linalg.inv(a) @ b,
        "cholesky": lambda linalg, a, b: linalg.cholesky(a @ a.mT) @ b,
        "slogdet": lambda linalg, a, b: linalg.slogdet(a)[1][:, None, None] + b,
        "qr": lambda linalg, a, b: linalg.qr(a)[0] ** 2 @ b,
    }
    name, way = rng.choice(list(ways.items()))
    rows = p.numbers.permutation(n)  # so that it must pivot
    identity = np.eye(n, dtype=p.dtype)[rows]
    p.add(
        name,
        lambda b, a: way(td.linalg, a / (8 * n**0.5) + identity, b),
        lambda b, a: way(torch.linalg, a / (8 * n**0.5) + torch.tensor(identity), b),
        (stack, n, n),
    )


@step
def recurrence(p, rng):
    _, _, width = p.take(3, MAX_ELEMENTS // 4, lambda shape: shape[0] <= 60 and shape[2] <= 400)

    def ours(xs, w):
        return td.scan(lambda h, x: (td.tanh(h @ w / (2 * width**0.5) + x),) * 2, xs[0], xs)[1]

    def theirs(xs, w):
        h = xs[0]
        return torch.stack([h := torch.tanh(h @ w / (2 * width**0.5) + x) for x in xs])

    p.add("recurrence", ours, theirs, (width, width))


@step
def diffusion(p, rng):
    p.take(2, suits=lambda shape: min(shape) > 2)
    steps = rng.randint(2, 9)

    def average(u):
        return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4

    def theirs(u):
        for _ in range(steps):
            u, before = u.clone(), u
            u[1:-1, 1:-1] = average(before)
        return u

    p.add(
        f"diffusion {steps}", lambda u: td.fori_loop(0, steps, lambda _, u: u.at[1:-1, 1:-1].set(average(u)), u), theirs
    )


WAYS = {
    "lazily": lambda function: function,
    "jitted": td.jit,
    "with dynamic sizes": lambda function: td.jit(function, dynamic=True),
    "with less memory": lambda function: td.jit(function, sublinear_memory_config=td.SublinearMemoryConfig()),
}


def check(seed):
    """Raises AssertionError if the libraries disagree."""
    chain = Chain(seed)
    cotangent = chain.numbers.uniform(-1, 1, chain.value.shape).astype(chain.dtype)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in chain.inputs]
    result = chain.run(inputs, is_ours=False)
    wanted = [result, result, *torch.autograd.grad(result, inputs, torch.tensor(cotangent, dtype=torch.float64))]

    def forward(*inputs):
        return chain.run(inputs, is_ours=True)

    def both(cotangent, *inputs):
        result, pull_back = td.vjp(forward, *inputs)
        return result, *pull_back(cotangent)

    (name, way), threads = chain.rng.choice(list(WAYS.items())), chain.rng.choice([2, 2, 3, 5])
    tolerance = 1e-4 if chain.dtype is np.float32 else 1e-10
    with on_threads(threads):
        arrays = list(map(td.asarray, chain.inputs))
        td.eval(alone := way(forward)(*arrays))
        td.eval(together := way(both)(td.asarray(cotangent), *arrays))
    for number, (ours, theirs) in enumerate(zip([alone, *together], wanted, strict=True)):
        message = f"seed {seed}, result {number}, {name} on {threads} threads:\n{chain}"
        assert_agree(ours.numpy(), theirs.detach().numpy().astype(chain.dtype), tolerance, message)


if __name__ == "__main__":
    check_seeds(check)
