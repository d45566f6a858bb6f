"""Seeded random programs, run on the CPU backend and on the reference.

`python -m tests.fuzz.random_programs FIRST LAST` tries a range of seeds. To cover a new feature, add a
generator marked `@step`, or a transform to `TRANSFORMS`. A seed also picks the machine to compile
for, the number of threads, and how the whole is run: as it is, with dynamic sizes, or from a dump.

Rounding differs between the backends, so each value knows whether it is `exact` (the same bits on both).
Only exact values reach an operation that jumps, such as a comparison.
"""

import math
import random
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import assert_agree, check_seeds, on_threads, reference
from tests.support.quantized import random_weights
from treadle.nn.convolution import conv1d, conv2d

SIZES = [1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 31, 32, 48, 64, 65, 130, 256, 515]
INTEGERS = [td.int8, td.uint8, td.int16, td.uint16, td.int32, td.uint32, td.int64, td.uint64]
STEPS = []


class Unsuitable(Exception):
    """The step has nothing to work on."""


@dataclass
class Value:
    position: int
    array: td.Array  # as the reference computes it
    exact: bool

    @property
    def shape(self):
        return self.array.shape

    @property
    def ndim(self):
        return self.array.ndim

    @property
    def is_float(self):
        return self.array.dtype in (td.float32, td.float64)


def step(weight):
    def register(generator):
        STEPS.extend([generator] * weight)
        return generator

    return register


class Program:
    def __init__(self, seed, may_call_back=False):
        self.may_call_back = may_call_back  # which no exporter takes
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.rng.choice([td.float32, td.float32, td.float64])
        self.most = self.rng.choice([60, 3000, 300_000])
        self.unrolled = True
        self.has_fixed_blocks = self.factorizes = self.calls_back = False
        self.values, self.steps, self.inputs = [], [], []
        with reference():
            self.new_input(self.shape())
            for _ in range(self.rng.randint(2, 14)):
                try:
                    self.rng.choice(STEPS)(self, self.rng)
                except Unsuitable:
                    continue
        self.outputs = sorted({len(self.values) - 1, *self.rng.choices(range(len(self.values)), k=2)})

    def shape(self):
        while True:
            shape = [self.rng.choice(SIZES) for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
            if shape and self.rng.random() < 0.03:
                shape[self.rng.randrange(len(shape))] = 0
            if self.most // 300 <= math.prod(shape) <= self.most or 0 in shape:
                return tuple(shape)

    def draw(self, shape):
        return np.asarray(self.numbers.integers(-32, 33, shape) / 16, self.dtype)

    def resized_inputs(self):
        """Inputs in which one of the sizes is another throughout. The steps may not take them."""
        old = self.rng.choice([size for x in self.inputs for size in x.shape] or [0])
        new = max(self.rng.choice([1, old // 2, old - 1, old + 1, old + 16, 2 * old]), 0)
        shapes = [[new if size == old else size for size in x.shape] for x in self.inputs]
        if self.has_fixed_blocks or max(map(math.prod, shapes)) > 4 * self.most:
            return self.inputs
        return list(map(self.draw, shapes))

    def new_input(self, shape):
        if math.prod(shape) > 2 * self.most:
            raise Unsuitable
        self.inputs.append(self.draw(shape))
        self.steps.append((None, [len(self.inputs) - 1], f"input {shape}"))
        self.values.append(Value(len(self.values), td.asarray(self.inputs[-1]), True))
        return self.values[-1]

    def pick(self, suits=lambda value: True):
        fitting = [value for value in self.values if suits(value)]
        if not fitting:
            raise Unsuitable
        return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)

    def partner(self, value):
        """A float that broadcasts to the value's shape."""
        if self.rng.random() < 0.6:
            return self.pick(lambda other: other.is_float and other.shape == value.shape[value.ndim - other.ndim :])
        shape = [size if self.rng.random() < 0.7 else 1 for size in value.shape]
        return self.new_input(tuple(shape[self.rng.randint(0, len(shape)) :]))

    def add(self, note, function, *operands, exact=True):
        array = function(*(operand.array for operand in operands))
        if array.size > 2 * self.most:
            raise Unsuitable
        self.steps.append((function, [operand.position for operand in operands], note))
        value = Value(len(self.values), array, exact and all(operand.exact for operand in operands))
        self.values.append(value)
        if value.is_float and (peak := np.abs(np.asarray(array)).max(initial=0)) > 4:
            scale = 2.0 ** -math.ceil(math.log2(peak))  # so that errors stay small beside the values
            value = self.add("rescale", lambda x: x * scale, value)
            self.values[-2] = value
        return value

    def __call__(self, *inputs):
        values = []
        for function, operands, _ in self.steps:
            values.append(function(*(values[p] for p in operands)) if function else inputs[operands[0]])
        return [values[position] for position in self.outputs]

    def __str__(self):
        lines = [f"{n}: {note} {operands}" for n, (_, operands, note) in enumerate(self.steps)]
        return "\n".join([*lines, f"outputs {self.outputs} in {self.dtype}"])


def is_float(value):
    return value.is_float


def is_exact_float(value):
    return value.is_float and value.exact


def has_axes(value):
    return value.ndim > 0


SMOOTH = {
    "exp": td.exp,
    "expm1": td.expm1,
    "tanh": td.tanh,
    "sin": td.sin,
    "cos": td.cos,
    "erf": td.erf,
    "atan": td.atan,
    "asinh": td.asinh,
    "log": lambda x: td.log(x * x + 1),
    "log1p": lambda x: td.log1p(x * x),
    "rsqrt": lambda x: td.rsqrt(x * x + 1),
    "pow": lambda x: (x * x + 1) ** 0.7,
    "cbrt": lambda x: td.cbrt(x * x + 1),
    "ndtr": td.special.ndtr,
    "gammaln": lambda x: td.special.gammaln(x * x / 4 + 1),
    "gelu": td.nn.gelu,
    "sigmoid": td.sigmoid,
}
JUMPING = {"abs": abs, "floor": td.floor, "round": td.round, "sign": td.sign, "relu": td.nn.relu}
ARITHMETIC = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / (y * y + 1),
    "affine": lambda x, y: 0.5 * x - y + 1,
}
CHOOSING = {
    "maximum": td.maximum,
    "minimum": td.minimum,
    "where": lambda x, y: td.where(x > y, x, -y),
    "remainder": lambda x, y: x % (y * y + 0.5),
}
ON_INTEGERS = [
    td.add, td.subtract, td.multiply, td.floor_divide, td.remainder, td.maximum, td.pow, td.less,
    td.bitwise_and, td.bitwise_xor, td.bitwise_left_shift, td.bitwise_right_shift,
]  # fmt: skip


@step(3)
def smooth(p, rng):
    p.add(*rng.choice(list(SMOOTH.items())), p.pick(is_float), exact=False)


@step(1)
def jumping(p, rng):
    p.add(*rng.choice(list(JUMPING.items())), p.pick(is_exact_float))


@step(6)
def arithmetic(p, rng):
    x = p.pick(is_float)
    p.add(*rng.choice(list(ARITHMETIC.items())), x, p.partner(x))


@step(2)
def choosing(p, rng):
    x = p.pick(is_exact_float)
    if (y := p.partner(x)).exact:
        p.add(*rng.choice(list(CHOOSING.items())), x, y)


@step(2)
def integers(p, rng):
    x, dtype, op = p.pick(is_exact_float), rng.choice(INTEGERS), rng.choice(ON_INTEGERS)
    if (y := p.partner(x)).exact:
        whole = p.add(f"{op.__name__} {dtype}", lambda x, y: op((x * 99).astype(dtype), (y * 5).astype(dtype)), x, y)
        p.add("to float", lambda n: (n.astype(td.int64) % 7).astype(p.dtype), whole)


@step(1)
def narrow(p, rng):
    dtype = rng.choice([td.float16, td.bfloat16])
    # With no gradient, which would be rounded to a narrow float, and so jump.
    p.add(
        str(dtype),
        lambda x: (td.stop_gradient(x).astype(dtype) * 1.3 + 0.1).astype(p.dtype),
        p.pick(is_exact_float),
    )


#: Each keeps every bit in any dtype, and so does a sum of integers, which wraps.
REARRANGING = {
    "sort": lambda x, axis: td.sort(x, axis),
    "least": lambda x, axis: td.sort(x)[..., :2],
    "max": lambda x, axis: td.maximum(x, td.pad(x, 1).max(axis, keepdims=True)[(slice(1),) * x.ndim]),
    "cummin": td.cummin,
    "roll": lambda x, axis: td.roll(x, 3, axis),
    "turned": lambda x, axis: td.where(x > 0, x, td.flip(x, axis)).swapaxes(axis, -1),
    "strided": lambda x, axis: td.concatenate([x[..., ::2], x[..., ::-3]], -1),
    "padded": lambda x, axis: td.pad(x, (1, 2)),
    "scattered": lambda x, axis: x.at[td.arange(len(x)) // 2].max(x),
    "gathered": lambda x, axis: td.take_along_axis(x, td.argsort(td.flip(x, axis), axis), axis),
}
ON_WHOLE_NUMBERS = {
    "sum": lambda x, axis: x.sum(axis, dtype=x.dtype),
    "cumsum": lambda x, axis: td.cumsum(x, axis, dtype=x.dtype),
    "gram": lambda x, axis: td.atleast_2d(x)[..., :40].mT @ td.atleast_2d(x)[..., :17],
    "added": lambda x, axis: x.at[td.arange(len(x)) // 3].add(x),
}


@step(4)
def in_another_dtype(p, rng):
    x = p.pick(lambda value: is_exact_float(value) and value.ndim > 0)
    dtype, axis = rng.choice([*INTEGERS, td.bool, td.float16, td.bfloat16]), rng.randrange(x.ndim)
    name, op = rng.choice([*REARRANGING.items(), *(ON_WHOLE_NUMBERS.items() if dtype in INTEGERS else ())])
    y = p.add(f"{name} {axis} in {dtype}", lambda x: op(td.stop_gradient(x * 48).astype(dtype), axis), x)
    p.add("to float", lambda y: (y.astype(td.int64) % 7).astype(p.dtype), y)


@step(3)
def reshape(p, rng):
    x = p.pick(lambda value: value.array.size > 0)
    rest, shape = x.array.size, []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, min(rest, 300) + 1) if rest % n == 0]))
        rest //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rest)
    p.add(f"reshape {shape}", lambda x: x.reshape(shape), x)


@step(3)
def transpose(p, rng):
    x = p.pick(has_axes)
    axes = rng.sample(range(x.ndim), x.ndim)
    p.add(f"transpose {axes}", lambda x: x.transpose(axes), x)


@step(1)
def broadcast(p, rng):
    x = p.pick()
    shape = (rng.choice([1, 2, 5]), *(rng.choice([1, 3, 20]) if size == 1 else size for size in x.shape))
    p.add(f"broadcast {shape}", lambda x: td.broadcast_to(x, shape), x)


def random_index(p, rng, shape):
    """A function that makes the index, since arrays in it must be made on the backend in hand."""
    count, items = rng.choice([1, 3, 20]), []
    for size in shape[: rng.randint(1, len(shape))]:
        kind = rng.choice(["all", "all", "slice", "slice", "int", "numpy", "array", "ds"]) if size else "all"
        if kind == "slice":
            ends = [rng.choice([None, rng.randint(-size, size)]) for _ in range(2)]
            items.append((kind, slice(*ends, rng.choice([1, 1, 2, 3, -1, -2]))))
        elif kind in ("numpy", "array"):
            items.append((kind, p.numbers.integers(-size, size, count)))
        elif kind == "ds":
            length = rng.randint(1, size)
            items.append((kind, (rng.randint(0, size - length), length)))
        else:
            items.append((kind, rng.randrange(-size, size) if kind == "int" else slice(None)))
        items += [("new", None)] * (rng.random() < 0.1)
    made = {"array": td.asarray, "ds": lambda item: td.ds(td.asarray(item[0]), item[1])}
    return items, lambda: tuple(made.get(kind, lambda item: item)(item) for kind, item in items)


@step(4)
def read(p, rng):
    x = p.pick(has_axes)
    items, index = random_index(p, rng, x.shape)
    p.add(f"read {items}", lambda x: x[index()], x)


@step(3)
def write(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    items, index = random_index(p, rng, x.shape)
    update = p.partner(Value(-1, x.array[index()], True))

    def through_ref(x, update):
        ref = td.Ref(x)
        ref[index()] = update
        ref[index()] *= 0.5
        return ref[...]

    way = rng.choice([lambda x, u: x.at[index()].set(u), lambda x, u: x.at[index()].add(u), through_ref])
    p.add(f"write {way.__name__} {items}", way, x, update)


@step(2)
def pad(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    widths, fill = (
        [(rng.choice([0, 0, 1, 3]), rng.choice([0, 0, 1, 17])) for _ in x.shape],
        rng.choice([0, 1.5]),
    )
    p.add(f"pad {widths} {fill}", lambda x: td.pad(x, widths, constant_values=fill), x)


@step(2)
def concatenate(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    axis, y = rng.randrange(x.ndim), p.pick(lambda value: value.is_float and value.shape == x.shape)
    p.add(f"concatenate {axis}", lambda x, y: td.concatenate([x, td.flip(y, axis), y * 2], axis), x, y)


@step(4)
def reduction(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    axes, keep = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim))), rng.random() < 0.5
    count = math.prod(x.shape[axis] for axis in axes)
    if x.exact and count and rng.random() < 0.4:
        op = rng.choice([td.max, td.min, lambda x, axes, keepdims: x.argmax(axes[0], keepdims=keepdims)])
        p.add(f"{op.__name__} {axes} {keep}", lambda x: op(x, axes, keepdims=keep), x)
    else:
        p.add(f"sum {axes} {keep}", lambda x: x.sum(axes, keepdims=keep) / (count or 1), x, exact=False)


@step(2)
def normalize(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and value.array.size > 0)
    axis = rng.choice([-1, -1, 0])
    op = rng.choice([lambda x: td.nn.softmax(x, axis), lambda x: td.nn.layer_norm(x, eps=0.5)])
    p.add(f"normalize {axis}", op, x, exact=False)


@step(3)
def on_images(p, rng):
    """Pooling, normalisation or a transposed convolution, of images whose channels may lie anywhere in memory."""
    x = p.pick(lambda value: is_exact_float(value) and 3 <= value.ndim <= 4 and value.array.size > 0)
    place, rank = rng.choice([1, -1, -1, 0]), x.ndim - 2
    channels, space = x.shape[place], np.moveaxis(np.empty(x.shape), place, 1).shape[2:]
    taps, stride = min(rng.choice([2, 3, 3, 5]), *space), rng.choice([1, 2, 2, 3])
    padding, groups = rng.randint(0, taps // 2), rng.choice([n for n in (1, 2, 3, channels) if channels % n == 0])
    w = p.draw((channels, 2, *[taps] * rank)) / (channels * taps) ** 0.5
    kind, layer = rng.choice(
        [
            ("max_pool", lambda x: getattr(td.nn, f"max_pool{rank}d")(x, taps, stride, padding)),
            ("avg_pool", lambda x: getattr(td.nn, f"avg_pool{rank}d")(x, taps, stride, padding, ceil_mode=True)),
            ("group_norm", lambda x: td.nn.group_norm(x, groups, eps=0.5)),
            ("conv_transpose", lambda x: getattr(td.nn, f"conv_transpose{rank}d")(x, w, None, stride, padding // 2)),
        ]
    )
    note = f"{kind} {place} {taps} {stride} {padding} {groups}"
    p.add(note, lambda x: td.moveaxis(layer(td.moveaxis(x, place, 1)), 1, place), x, exact=kind == "max_pool")


@step(1)
def gated(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and min(value.shape) > 1)
    axis = rng.randrange(x.ndim)
    cut = rng.randrange(1, x.shape[axis])

    def run(x):
        first, second = td.split(x, [cut], axis)
        return td.sin(first).mean(axis, keepdims=True) * td.tanh(second)

    p.add(f"gated {axis} {cut}", run, x, exact=False)


@step(2)
def running(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    axis = rng.randrange(x.ndim)
    if x.exact and rng.random() < 0.6:
        op = rng.choice([td.cummax, td.cummin, td.sort, td.argsort])
        p.add(f"{op.__name__} {axis}", lambda x: op(x, axis), x)
    else:
        op = rng.choice([td.cumsum, lambda x, axis: td.cumprod(1 + x / (8 * x.shape[axis] + 1), axis)])
        p.add(f"{op.__name__} {axis}", lambda x: op(x, axis), x, exact=False)


@step(2)
def top_k(p, rng):
    x = p.pick(lambda value: is_exact_float(value) and value.ndim > 0 and value.array.size > 0)
    x = p.add("flatten", td.ravel, x) if rng.random() < 0.4 else x
    axis, largest = rng.choice([rng.randrange(x.ndim), int(np.argmax(x.shape))]), rng.random() < 0.5
    k, part = min(rng.choice([1, 1, 2, 5, 20]), x.shape[axis]), rng.choice(["values", "indices"])
    p.add(f"top_k {k} {axis} {largest} {part}", lambda x: getattr(td.top_k(x, k, axis, largest=largest), part), x)


@step(2)
def combine(p, rng):
    x = p.pick(lambda value: is_exact_float(value) and value.ndim > 0 and len(value.array) > 0)
    rows, way = (
        p.numbers.integers(-len(x.array) - 2, len(x.array) + 2, 5),
        rng.choice(["set", "multiply", "max", "add"]),
    )
    mode = rng.choice(["clip", "drop"])
    if (update := p.partner(Value(-1, x.array[:1][np.zeros(5, int)], True))).exact:
        p.add(f"{way} {rows} {mode}", lambda x, u: getattr(x.at[rows], way)(u, mode=mode), x, update, exact=False)


@step(3)
def convolution(p, rng):
    if rng.random() < 0.5:  # with enough channels for a GEMM to read its windows in place, or with long rows
        x = p.new_input(rng.choice([(2, 32, 5, 7), (1, 3, 9, 21), (2, 11, 4, 3)]))
    else:
        x = p.pick(lambda value: value.is_float and 3 <= value.ndim <= 4 and value.array.size > 0)
    groups, taps, stride = rng.choice([1, x.shape[1]]), rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 2, 3])
    dilation = rng.choice([1, 1, 2])
    w = p.new_input((groups * rng.choice([1, 1, 2, 17]), x.shape[1] // groups, *[taps] * (x.ndim - 2)))
    op, scale = conv1d if x.ndim == 3 else conv2d, 1 / w.array[0].size ** 0.5
    options = stride, taps // 2 * dilation + rng.randint(0, 1), dilation, groups
    p.add(f"conv {options}", lambda x, w: op(x, w, None, *options) * scale, x, w, exact=False)


@step(1)
def winograd(p, rng):
    x = p.new_input((rng.randint(1, 2), rng.choice([32, 41]), rng.randint(12, 17), rng.randint(14, 19)))
    w, padding = p.new_input((rng.choice([48, 53]), x.shape[1], 3, 3)), rng.randint(0, 2)

    def run(x, w):
        def convolve(x, w):
            return conv2d(x, w, padding=padding)

        return (convolve if p.unrolled else td.jit(convolve, opt_level=1))(x, w) / 32

    p.add(f"winograd {padding}", run, x, w, exact=False)


@step(2)
def attention(p, rng):
    """The reference run writes out the definition, with no composite."""
    x = p.pick(lambda value: value.is_float and 2 <= value.ndim <= 4 and value.array.size > 0)
    if rng.random() < 0.4:  # long enough for a tiny machine to work in blocks
        x = p.new_input((rng.choice([1, 2]), rng.choice([17, 32, 35]), rng.choice([1, 3, 8])))
    (batch, heads, queries, width), keys = (1, 1, *x.shape)[-4:], rng.choice([x.shape[-2], rng.choice(SIZES)])
    if batch * heads * queries * keys > 2 * p.most:
        raise Unsuitable
    kv = p.new_input((batch, rng.choice([1, heads]), keys, width))
    bias = p.new_input(rng.choice([(), (keys,), (queries, keys), (heads, queries, 1)]))
    causal, by_hand, window = rng.random() < 0.5, rng.random() < 0.3, rng.choice([None, None, 1, 4, 30])
    has_learnt_bias = rng.random() < 0.5  # its gradient is not the routine's

    def run(x, k, bias):
        q, v, scale = x[(None,) * (4 - x.ndim)], td.sin(k), 1 / width
        bias = bias if has_learnt_bias else td.stop_gradient(bias)
        if not (p.unrolled or by_hand):
            with td.named_scope("attention"):
                return td.nn.attention(q, k, v, bias, causal, scale, window=window).reshape(x.shape)
        behind = td.arange(q.shape[2])[:, None] + (k.shape[2] - q.shape[2]) - td.arange(k.shape[2])
        is_seen = ((behind >= 0) | (not causal)) & (abs(behind) < (window or 1 << 30))
        scores = td.where(is_seen, q @ k.mT * scale + bias, -1e9)
        weights = td.exp(scores - td.stop_gradient(scores.max(-1, keepdims=True)))
        weights = weights / weights.sum(-1, keepdims=True) if p.unrolled else td.nn.softmax(scores)
        return td.where(is_seen.any(-1, keepdims=True), weights @ v, 0).reshape(x.shape)

    p.add(f"attention {causal} {by_hand} {window} {has_learnt_bias}", run, x, kv, bias, exact=False)


@step(1)
def attention_scale(p, rng):
    """The derivative by the scale, which flash attention leaves to products and a softmax, in blocks if it is long."""
    x, causal = p.new_input((1, 2, rng.choice([17, 35]), rng.choice([1, 3]))), rng.random() < 0.5

    def loss(scale, x):
        if not p.unrolled:
            with td.named_scope("attention"):
                return td.sin(td.nn.attention(x, td.sin(x), x, None, causal, scale)).mean()
        is_seen = (td.arange(x.shape[2]) <= td.arange(x.shape[2])[:, None]) | (not causal)
        weights = td.where(is_seen, td.exp(x @ td.sin(x).mT * scale), 0)
        return td.sin(weights / weights.sum(-1, keepdims=True) @ x).mean()

    p.add(f"attention scale {causal}", lambda x: x * td.grad(loss)(td.full((), 0.25, x.dtype), x), x, exact=False)


@step(1)
def through_complex(p, rng):
    x = p.pick(is_float)
    p.add("complex", lambda x, y: td.imag(td.exp(1j * x) * (y + 2j) / (x + 3j)), x, p.partner(x), exact=False)


@step(4)
def matmul(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    inner, columns = x.shape[-1], rng.choice(SIZES)
    if x.ndim > 1 and 1 < math.prod(x.shape[:-1]) < 16 and 130 * inner <= p.most:
        columns = max(columns, 130)  # so wide that threads share out the columns
    scale = 1 / max(inner, 1) ** 0.5
    if x.ndim > 1 and rng.random() < 0.3:
        y = p.pick(lambda value: value.is_float and value.shape == x.shape)
        p.add("gram", lambda x, y: x.mT @ y / max(x.shape[-2], 1), x, y, exact=False)
    elif rng.random() < 0.5:
        p.add("matmul", lambda x, w: x @ w * scale, x, p.new_input((*x.shape[:-2], inner, columns)), exact=False)
    else:
        p.add("matmul.T", lambda x, w: x @ w.T * scale, x, p.new_input((columns, inner)), exact=False)


@step(2)
def narrow_matmul(p, rng):
    x = p.pick(lambda value: is_exact_float(value) and value.ndim > 1)
    narrow, wide = rng.choice([(td.bfloat16, td.float32), (td.float16, td.float32), (td.int8, td.int32)])
    w, is_turned = p.new_input((rng.choice(SIZES), x.shape[-1])), rng.random() < 0.5

    def run(x, w):
        # Small whole numbers, so that the sums are exact in any order.
        x, w = (td.floor(td.stop_gradient(z) * 4).astype(narrow) for z in (x, w))
        return td.matmul(x, w.T if is_turned else w.reshape(w.shape[::-1]), dtype=wide).astype(p.dtype)

    p.add(f"matmul in {narrow} {is_turned}", run, x, w)


@step(1)
def byte_matmul(p, rng):
    """Bytes of either sign less a zero point, on rows that are repeated until they are not few."""
    x = p.pick(lambda value: is_exact_float(value) and value.ndim > 1)
    w, signs = p.new_input((x.shape[-1], rng.choice(SIZES))), rng.choices([td.int8, td.uint8], k=2)
    zero_point, repeats = rng.randrange(128), rng.choice([1, 17])

    def run(x, w):
        x, w = (td.floor(td.stop_gradient(z) * 4).astype(td.int32).astype(sign) for z, sign in zip((x, w), signs))
        rows = td.stack([x] * repeats).astype(td.int16) - zero_point
        return td.matmul(rows, w, dtype=td.int32)[-1].astype(p.dtype) / 2**16

    p.add(f"matmul in {signs} less {zero_point}, {repeats} times", run, x, w)


@step(2)
def repeated_matmul(p, rng):
    """Weights that stay the same from step to step of a loop, or from call to call, and so are kept packed."""
    x = p.pick(lambda value: value.is_float and value.ndim > 1 and 0 < value.shape[-1] < 140)
    shape, scale = (x.shape[-1],) * 2, 1 / x.shape[-1] ** 0.5
    w, frozen = p.new_input(shape), p.draw(shape)

    def run(x, w):
        def body(_, x):
            return td.tanh(x @ w * scale)

        captured = td.asarray(frozen)
        if p.unrolled:
            return body(1, body(0, x)) @ captured * scale
        return td.jit(lambda x: x @ captured * scale)(td.fori_loop(0, 2, body, x))

    p.add("repeated matmul", run, x, w, exact=False)


@step(2)
def ragged_dot(p, rng):
    """The reference run multiplies every row by every matrix, with no composite."""
    x = p.pick(lambda value: value.is_float and value.ndim == 2)
    (rows, inner), groups = x.shape, rng.choice([1, 2, 3, 7])
    w, scale = p.new_input((groups, inner, rng.choice(SIZES))), 1 / max(inner, 1) ** 0.5
    eighths = np.array([0, *sorted(rng.choices([0, 1, 2, 3, 5, 8, 8], k=groups))])

    def run(x, w):
        bounds = td.asarray(eighths) * x.shape[0] // 8
        if not p.unrolled:
            return td.ragged_dot(x, w, td.diff(bounds)) * scale
        row, bounds = td.arange(x.shape[0])[:, None], bounds[:, None, None]
        is_member = (bounds[:-1] <= row) & (row < bounds[1:])
        return td.where(is_member, x @ w.reshape(groups, x.shape[1], w.shape[2]), 0).sum(0) * scale

    p.add(f"ragged_dot {eighths * rows // 8}", run, x, w, exact=False)


@step(3)
def quantized(p, rng):
    """The reference run multiplies by the weights' values, and rounds the input by hand."""
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and value.array.size > 0)
    bits, group_size, inner = rng.choice([4, 8]), rng.choice([8, 32]), -(-x.shape[-1] // 32) * 32
    (q, values), rounds = random_weights(rng.choice(SIZES), inner, bits, group_size), rng.random() < 0.5 and x.exact
    p.has_fixed_blocks = True

    def run(x):
        x = td.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, inner - x.shape[-1])]) / 2 ** round(math.log2(inner) / 2)
        if not p.unrolled:
            return td.nn.linear(x, td.tree.map(np.asarray, q), activation_bits=8 if rounds else None)
        if rounds:
            groups = td.stop_gradient(x).reshape(*x.shape[:-1], inner // group_size, group_size)
            peaks = td.maximum(abs(groups).max(-1, keepdims=True), 1e-30)
            x = x + (td.round(groups * (127 / peaks)) * (peaks / 127) - groups).reshape(x.shape)
        return x @ values.T.astype(x.dtype)

    p.add(f"quantized {bits} {group_size} {rounds}", run, x, exact=False)


@step(1)
def prepacked(p, rng):
    """Weights that lie in panels, as a dump for inference has them."""
    x = p.pick(lambda value: value.is_float and value.ndim > 1 and 0 < value.shape[-1] < 70)
    panels = p.new_input((2, x.shape[-1], 256 // x.array.itemsize))
    p.add("panels", lambda x, w: x @ w.swapaxes(0, 1).reshape(w.shape[1], -1) / 8, x, panels, exact=False)


@step(2)
def components(p, rng):
    """A short last axis, as that of points in space."""
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    count, y = rng.randint(2, 4), p.partner(x)
    points = p.add("stack", lambda x, y: td.stack([x, x * y, y - x, -x][:count], -1), x, y)
    p.add("scale", lambda points, x: points * x[..., None] + td.flip(points, -1), points, x)


@step(3)
def small_state(p, rng):
    """Steps of a system of a few equations, alone or for each row."""
    x, count = p.pick(lambda value: value.is_float and value.array.size > 0), rng.randint(2, 5)
    is_lone, order = rng.random() < 0.4, rng.choices(range(count), k=count)

    def advance(_, y):
        slope = td.stack([td.sin(y[..., i]) * y[..., j] for i, j in enumerate(order)], -1)
        outer = (slope[..., :, None] * y[..., None, :]).at[..., 0, 1].add(y[..., -1])
        return td.tanh((outer @ outer.mT).mean(-1) / 8 + td.pad(y[..., 1:], [(0, 0)] * (y.ndim - 1) + [(0, 1)]))

    def run(x):
        first = x.flatten()[0] if is_lone else x.flatten()
        y = td.stack([td.cos(first * (n + 1)) for n in range(count)], -1)
        return advance(1, advance(0, y)) if p.unrolled else td.fori_loop(0, 2, advance, y)

    p.add(f"small state {order} {is_lone}", run, x, exact=False)


@step(3)
def stencil(p, rng):
    """Many steps on a tall grid with fixed, zero or periodic borders. The grid before may be a second carry."""
    x = p.pick(lambda value: value.is_float and value.array.size > 50)
    width, steps, reach = rng.choice([1, 5, 17, 40]), rng.choice([4, 9, 16]), rng.randint(1, 2)
    border, leaps = rng.choice(["fixed", "fixed", "zero", "periodic"]), rng.random() < 0.3

    def advance(_, state):
        u, before = state
        if border == "fixed":
            inside = slice(None) if width == 1 else slice(1, -1)
            new = u.at[reach:-1, inside].set(
                (u[: -1 - reach, inside] - u[1 + reach :, inside] + u[reach:-1, inside]) / 3
            )
        elif border == "zero":
            new = (td.pad(u, ((reach, 0), (1, 0)))[:-reach, :-1] + td.pad(u, ((0, 1), (0, 0)))[1:]) / 2
        else:
            new = (td.roll(u, reach, 0) + td.roll(u, -1, 1)) / 2
        return (new * 0.75 - before / 4, u) if leaps else (new, before)

    def run(x):
        u = td.pad(x.flatten(), (0, 4 * width - x.size % width)).reshape(-1, width)
        return (
            reduce(lambda s, i: advance(i, s), range(steps), (u, -u))
            if p.unrolled
            else td.fori_loop(0, steps, advance, (u, -u))
        )[0]

    p.add(f"stencil {width} {steps} {reach} {border} {leaps}", run, x)


@step(1)
def distances(p, rng):
    """A reduction in which each row of two operands meets every row of the other."""
    x = p.pick(lambda value: value.is_float and value.ndim == 2 and 0 < value.array.size < 5000)
    y = p.new_input((rng.choice([17, 65]), x.shape[1]))
    p.add("distances", lambda x, y: ((x[:, None] - y) ** 2).mean(-1), x, y, exact=False)


@step(2)
def fourier(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0)
    axis, n = rng.randrange(x.ndim), rng.choice([1, 6, 15, 64, 131, 131, 257])
    weights = np.cos(np.arange(n // 2 + 1, dtype=np.float32)).reshape(-1, *[1] * (x.ndim - 1 - axis))
    if math.prod(x.shape) // max(x.shape[axis], 1) * n <= p.most:
        p.add("fourier", lambda x: td.fft.irfft(td.fft.rfft(x, n, axis) * weights * 1j, n, axis), x, exact=False)


@step(3)
def long_sorts(p, rng):
    """On one long row: a partition, which selects and then counts, and an argsort of 64-bit keys."""
    x, share = p.pick(lambda value: is_exact_float(value) and value.array.size >= 32), rng.choice([2, 3, 100])

    def rearranged(x):
        parted = td.partition(x, x.size // share, None)
        return parted[td.argsort(td.stop_gradient(x).astype(td.float64), None)].reshape(x.shape)

    p.add(f"partition at 1/{share}", rearranged, x)


def _symmetric(a):
    return a @ a.mT


#: Each takes matrices that are well conditioned, and right-hand sides.
FACTORIZING = {
    "solve": lambda a, b: td.linalg.solve(td.flip(a, -2), b),
    "triangular": lambda a, b: td.linalg.solve_triangular(a.mT, b, lower=True),
    "cholesky": lambda a, b: td.linalg.cho_solve(td.linalg.cholesky(_symmetric(a)), b),
    "lu": lambda a, b: td.linalg.lu_solve(td.linalg.lu_factor(td.roll(a, 1, -2)), b, trans=1),
    "slogdet": lambda a, b: td.linalg.slogdet(a).logabsdet[..., None, None] * b / a.shape[-1],
    "det": lambda a, b: td.linalg.det(a[..., :3, :3])[..., None, None] * b,
    "qr": lambda a, b: td.linalg.qr(a).Q @ b,
    "eigvalsh": lambda a, b: td.linalg.eigvalsh(td.diag(td.arange(a.shape[-1]) * 2) + a)[..., None] * b,
}


@step(4)
def factorize(p, rng):
    b = p.pick(lambda value: value.is_float and value.ndim > 1 and 0 < value.shape[-2] < 70 and value.array.size > 0)
    (*stack, n, _), (name, op) = b.shape, rng.choice(list(FACTORIZING.items()))
    a = p.new_input((*stack * (rng.random() < 0.7), n, n))
    p.factorizes = True
    p.add(name, lambda a, b: op(a / (4 * a.shape[-1]) + td.eye(a.shape[-1]), b), a, b, exact=False)


@step(1)
def histogram(p, rng):
    """A scatter with enough arithmetic to be vectorised."""
    x = p.pick(lambda value: value.is_float and value.array.size > 0)
    p.add(
        "histogram",
        lambda x: td.segment_sum(td.sin(x).flatten(), td.arange(x.size) // 3 % 50, 50) / x.size,
        x,
        exact=False,
    )


@step(1)
def draw(p, rng):
    seed = rng.randrange(1000)
    p.add(
        "uniform",
        lambda x: x + td.random.uniform(x.shape, key=td.random.key(seed), dtype=x.dtype),
        p.pick(is_float),
    )


# The reference run spells control flow out in Python, so that it is an oracle for the rewrites too.


def recurrence(rng):
    mix, squash = rng.choice(list(ARITHMETIC.values())), rng.choice([td.tanh, td.sin])
    return lambda carry, x, weight: squash(mix(carry, x) * 0.5 + weight)


@step(3)
def scan(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and 0 < value.shape[0] < 9)
    row, advance, reverse = Value(-1, x.array[0], True), recurrence(rng), rng.random() < 0.5

    def run(xs, weight, start):
        def body(carry, x):
            new = advance(carry[1], x, weight)
            return (new, carry[0]), new * carry[0]

        carry = (xs[0], td.broadcast_to(start, xs.shape[1:]))
        if not p.unrolled:
            carry, ys = td.scan(body, carry, xs, reverse=reverse)
            return ys + carry[1]
        ys = [None] * len(xs)
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = body(carry, xs[i])
        return td.stack(ys) + carry[1]

    p.add(f"scan {reverse}", run, x, p.partner(row), p.partner(row), exact=False)


@step(2)
def loop_over_a_ref(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and 1 < value.shape[0] < 9)
    advance, among_xs = recurrence(rng), rng.random() < 0.5

    def run(x, weight):
        ref = td.Ref(x)

        def update(i, _):
            ref[i] = advance(ref[i - 1], ref[0], weight)

        if p.unrolled:
            for i in range(len(x)):
                update(i, None)
        elif among_xs:
            row_update = lambda i, row: (i + 1, row.__setitem__(..., advance(ref[i - 1], ref[0], weight)))  # noqa: E731
            td.scan(row_update, 0, ref)
        else:
            td.fori_loop(0, len(x), update, None)
        return ref[...]

    p.add(f"loop over a ref {among_xs}", run, x, p.partner(Value(-1, x.array[0], True)), exact=False)


@step(3)
def branch(p, rng):
    x, chooser = p.pick(is_float), p.pick(lambda value: is_exact_float(value) and value.array.size > 0)
    first, second = recurrence(rng), recurrence(rng)

    def run(x, y, chooser):
        index = td.floor(chooser.flatten()[0] * 2).astype(td.int32) % 3
        branches = [lambda: first(x, y, 0.5), lambda: x, lambda: second(x, x, y)]
        if p.unrolled:
            return td.stack([function() for function in branches])[index]
        return td.cond(index == 1, branches[1], lambda: td.switch(index, [branches[0], branches[2]]))

    p.add("branch", run, x, p.partner(x), chooser, exact=False)


@step(2)
def while_loop(p, rng):
    x, chooser = p.pick(is_float), p.pick(lambda value: is_exact_float(value) and value.array.size > 0)
    advance = recurrence(rng)

    def run(x, chooser):
        x, trips = td.stop_gradient(x), td.floor(chooser.flatten()[0] * 4).astype(td.int32) % 4
        states = [x]
        for _ in range(3):
            states.append(advance(states[-1], x, 0.25))
        return td.stack(states)[trips] if p.unrolled else td.fori_loop(0, trips, lambda _, y: advance(y, x, 0.25), x)

    p.add("while", run, x, chooser, exact=False)


@step(2)
def conditional_writes(p, rng):
    """Writes to rows, under a branch and a loop that each lane may take differently."""
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and value.shape[0] > 3)
    chooser, in_loop = p.pick(lambda value: is_exact_float(value) and value.array.size > 0), rng.random() < 0.5

    def first(x, i):
        x = x.at[i].set(td.sin(x[i + 1]))
        return x.at[0].add(x[i] * 0.5)

    def second(x, i):
        return x.at[i + 1].set(x[0] * x[i])

    def run(x, chooser):
        count = td.floor(chooser.flatten()[0] * 4).astype(td.int32) % 3

        def body(i, x):
            if p.unrolled:
                return td.where((count + i) % 2 == 0, first(x, i), second(x, i))
            return td.cond((count + i) % 2 == 0, first, second, x, i)

        if not in_loop:
            return body(count, x)
        x = td.stop_gradient(x)
        return td.stack([x, body(0, x), body(1, body(0, x))])[count] if p.unrolled else td.fori_loop(0, count, body, x)

    p.add(f"conditional writes {in_loop}", run, x, chooser, exact=False)


@step(3)
def kernel(p, rng):
    """A recurrence over blocks of rows, the last of which may be ragged. tests/fuzz/random_kernels.py goes further."""
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and value.array.size > 0)
    advance, is_carried, is_aliased = recurrence(rng), rng.random() < 0.5, rng.random() < 0.5
    rows = -(-x.shape[0] // rng.choice([1, 2, 3, 5, 7])) + rng.randint(0, 1)
    block, steps = (rows, *x.shape[1:]), -(-x.shape[0] // rows)

    def body(x, weight, o, carried):
        @td.kernel.when((td.kernel.program_id(0) == 0) | (not is_carried))
        def _():
            carried[...] = 0.5

        o[...] = carried[...] = advance(carried[...], x[...], weight[...])

    def run(x, weight):
        if p.unrolled:
            padded, blocks = td.pad(x, [(0, steps * rows - len(x))] + [(0, 0)] * (x.ndim - 1)), []
            for part in padded.reshape(steps, *block):
                blocks.append(advance(blocks[-1] if is_carried and blocks else 0.5, part, weight))
            return td.concatenate(blocks)[: len(x)]
        spec = td.kernel.BlockSpec(block, lambda i: (i, *[0] * (x.ndim - 1)))
        options = {
            "scratch_shapes": [td.ShapeDtype(block, x.dtype)],
            "input_output_aliases": {0: 0} if is_aliased else {},
        }
        return td.kernel.call(body, x, grid=steps, in_specs=[spec, None], out_specs=spec, **options)(x, weight)

    p.has_fixed_blocks = True
    p.add(f"kernel {rows} {is_carried} {is_aliased}", run, x, p.partner(Value(-1, x.array[0], True)), exact=False)


@td.custom_jvp
def custom_product(x, y):
    return td.sin(x) * y


@custom_product.defjvp
def _(primals, tangents):
    (x, y), (dx, dy) = primals, tangents
    return custom_product(x, y), td.cos(x) * y * dx + custom_product(x, dy)


@step(1)
def custom(p, rng):
    x = p.pick(is_float)
    p.add("custom", lambda x, y: td.sin(x) * y if p.unrolled else custom_product(x, y), x, p.partner(x), exact=False)


@td.custom_jvp
def outside_sine(x):
    return td.pure_callback(np.sin, x, x)


@outside_sine.defjvp
def _(primals, tangents):
    return outside_sine(*primals), outside_sine(primals[0] + math.pi / 2) * tangents[0]


@step(1)
def callback(p, rng):
    """Alone, in a branch or in a loop, beside a callback that must see finite values of the right shape."""
    x = p.pick(lambda value: p.may_call_back and value.is_float and value.ndim > 0 and 0 < len(value.array) < 70)
    place = rng.randrange(3)

    def sine(x):
        td.debug_callback(lambda y, rank=x.ndim: np.testing.assert_(y.ndim == rank and np.isfinite(y).all()), x)
        return outside_sine(x)

    ways = [sine, lambda x: td.cond(td.any(x > 9), td.cos, sine, x), lambda x: td.map(sine, x)]
    p.calls_back = True
    p.add(f"callback {place}", lambda x: td.sin(x) if p.unrolled else ways[place](x), x, exact=False)


@step(1)
def over_rows(p, rng):
    x = p.pick(lambda value: value.is_float and value.ndim > 0 and value.array.size > 0)
    reverse, count = rng.random() < 0.5, rng.randint(2, 4)

    def total(x):
        return td.cumsum(x, 0, reverse=reverse)

    def unrolled_total(x):
        return td.scan(lambda carry, row: (carry + row,) * 2, td.zeros_like(x[0]), x, None, reverse, count)[1]

    pairs = {
        "associative_scan": (total, lambda x: td.associative_scan(td.add, x, reverse)),
        "unrolled scan": (total, unrolled_total),
        "map": (td.sin, lambda x: td.map(td.sin, x, count)),
    }
    name = rng.choice(list(pairs))
    p.add(f"{name} {reverse} {count}", lambda x: pairs[name][not p.unrolled](x), x, exact=False)


@step(1)
def implicit(p, rng):
    """A diagonal system, whose solver has no derivative."""
    b, is_root = p.pick(is_float), rng.random() < 0.5

    def run(b, y):
        diagonal = 2 + td.sin(y)
        x = td.stop_gradient(b / diagonal)

        def solve(product, b):
            return td.stop_gradient(b / product(td.ones_like(b)))

        if p.unrolled:
            return b / diagonal
        if is_root:
            return td.custom_root(lambda x: diagonal * x - b, x, lambda f, guess: guess, solve)
        return td.custom_linear_solve(lambda x: diagonal * x, b.astype(x.dtype), solve, solve)

    p.add(f"implicit {is_root}", run, b, p.partner(b), exact=False)


def gradient(function):
    def scalar(inputs):
        outputs = [y for y in function(*inputs) if y.dtype in (td.float32, td.float64)]
        return sum((td.sin(y).sum() / max(y.size, 1) ** 0.5 for y in outputs), td.zeros(()))

    return lambda *inputs: list(td.grad(scalar)(inputs))


def tangent(function):
    return lambda *inputs: td.tree.leaves(td.jvp(function, inputs, [td.cos(x) for x in inputs]))


def batched(function):
    def run(*inputs):
        axes = [[0, None, -1][n % 3] for n in range(len(inputs))]
        stacks = [x if axis is None else td.stack([x, -x, x * 0.5], axis) for x, axis in zip(inputs, axes)]
        return td.vmap(function, axes)(*stacks)

    return run


def in_place(function):
    """Keeps the arguments in refs, and writes back the results that fit."""

    def run(*inputs):
        refs = [td.Ref(x * 1) for x in inputs]

        @td.jit
        def update():
            outputs = function(*(ref[...] for ref in refs))
            for y in outputs:
                for ref in [ref for ref in refs if (ref.shape, ref.dtype) == (y.shape, y.dtype)][:1]:
                    ref[...] = y
            return outputs[1:]

        return [*update(), *(ref[...] for ref in refs)]

    return run


TRANSFORMS = [td.jit, td.jit, gradient, gradient, gradient, tangent, batched, batched, in_place, td.checkpoint]


def with_dynamic_lanes(function):
    return td.jit(function, dynamic=True)


def with_dynamic_sizes(function):
    return td.jit(function, dynamic=True)


def with_less_memory(function):
    return td.jit(function, sublinear_memory_config=td.SublinearMemoryConfig())


def from_a_dump(function):
    def run(*inputs):
        with tempfile.TemporaryDirectory() as folder:
            td.jit(function).trace(*inputs).dump(f"{folder}/program")
            return td.load_program(f"{folder}/program")(*inputs)

    return run


def plainly(function):
    return function


#: How the whole is run. The reference always runs it plainly.
WAYS = [*[plainly] * 6, with_less_memory, with_dynamic_sizes, with_dynamic_sizes, with_dynamic_lanes, from_a_dump]


def results(function, inputs):
    outputs = function(*map(td.asarray, inputs))  # nothing else holds these, so they are donated
    td.eval(outputs)
    return [y.numpy() for y in outputs]


def sensitivity(function, inputs, number):
    """How far a result of the reference moves, as a share of its largest value, if the inputs move in their last bits.

    That is seldom much, but the third derivative of the sine of a large sum has few good digits.
    """
    with reference():
        before, *moved = (
            results(function, [np.asarray(x + n * np.spacing(x)) for x in inputs])[number] for n in (0, 1, -4, 16)
        )
    return np.abs(np.array(moved) - before).max() / max(np.abs(before).max(), 1) if before.dtype.kind == "f" else 0


@contextmanager
def unless_it_does_not_fit():
    """Passes over a mistake of shape or index. A bad index fails at each of its uses, and each failure raises once."""
    try:
        yield
    except (ValueError, IndexError):
        while True:
            with suppress(IndexError):
                td.synchronize()
                return


def check(seed):
    """Raises AssertionError if the backends disagree."""
    program = Program(seed, may_call_back=True)
    transforms = program.rng.choices(TRANSFORMS, k=program.rng.choice([0, 1, 1, 2, 2, 3]))
    way, threads, calls = program.rng.choice(WAYS), program.rng.choice([1, 2, 2, 3, 5]), [program.inputs]
    if way is from_a_dump and program.calls_back:
        way = td.jit
    if way is with_dynamic_lanes:
        transforms.append(td.vmap)
        counts = (2, 5) if program.most < 10_000 else (2,)
        calls = [[np.stack([x, -x, x / 2, x / 4, -x / 2][:lanes]) for x in program.inputs] for lanes in counts]

    def transformed():
        return reduce(lambda function, transform: transform(function), transforms, program)

    with reference():
        expected = [results(transformed(), inputs) for inputs in calls]
        if way is with_dynamic_sizes:  # it must be right whether the first trace serves or a guard asks for another
            with unless_it_does_not_fit():
                wanted = results(transformed(), resized := program.resized_inputs())
                program.unrolled = False  # a loop's body must fit them even if it has no steps
                td.jit(program).trace(*resized)
                expected.append(wanted)
                calls.append(resized)

    program.unrolled = False
    function, tolerance = way(transformed()), 1e-4 if program.dtype is td.float32 else 1e-11
    names = [function.__name__ for function in (*transforms, way)]
    machine = program.rng.choice(MACHINES)
    with on_threads(threads), compiled_for(machine):
        for inputs, wanted in zip(calls, expected, strict=True):
            message = f"seed {seed}, under {names}, on {threads} threads of {machine}"
            message += f", of {[x.shape for x in inputs]}:\n{program}"
            for number, pair in enumerate(zip(results(function, inputs), wanted, strict=True)):
                try:
                    assert_agree(*pair, tolerance, message)
                except AssertionError:
                    doubt = sensitivity(transformed(), inputs, number)
                    assert_agree(*pair, tolerance + min(doubt, 20 * tolerance), message)


if __name__ == "__main__":
    check_seeds(check)
