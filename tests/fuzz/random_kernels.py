"""Seeded random kernels, run compiled, interpreted, and as a Python loop over the grid.

`python -m tests.fuzz.random_kernels FIRST LAST` tries a range of seeds. To cover a new feature, add a generator to
`STATEMENTS`. A statement is a function of a step, which is a `KernelStep` or the `PlainStep` that is its oracle.

Branches and computed indices depend only on the program ids and on an operand of integers, so rounding cannot
change the course of a kernel.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

import treadle as td
from tests.support.helpers import assert_agree, check_seeds, reference
from treadle import kernel as tk

CHOICES = 4  # the length of the operand of integers


class KernelStep:
    def __init__(self, ids, choices, blocks):
        self.ids, self.choices, self.blocks = ids, choices, blocks

    def write(self, number, index, value):
        self.blocks[number][index] = value

    def branch(self, condition, first, second):
        if second:
            td.cond(condition, first, second)
        else:
            tk.when(condition)(first)

    def loop(self, count, most, body):
        td.fori_loop(0, count, lambda i, _: body(i), None)


class PlainStep:
    """Its blocks are arrays, its ids are Python ints, and it takes both sides of a branch."""

    def __init__(self, ids, choices, blocks, masks):
        self.ids, self.choices, self.blocks, self.masks = ids, choices, blocks, masks

    def write(self, number, index, value):
        self.blocks[number] = td.where(self.masks[number], self.blocks[number].at[index].set(value), 0)

    def branch(self, condition, first, second):
        before = list(self.blocks)
        first()
        taken, self.blocks = self.blocks, before
        if second:
            second()
        self.blocks = [td.where(condition, new, old) for new, old in zip(taken, self.blocks)]

    def loop(self, count, most, body):
        for i in range(most):
            self.branch(i < count, lambda i=i: body(i), None)


@dataclass
class Operand:
    kind: str
    dtype: object
    shape: tuple
    block: tuple
    #: The index map, as the text of a tuple in terms of `ids`, or None if there is no spec.
    numbers: str | None
    alias: int | None = None

    @property
    def seen(self):
        return tuple(size for size in self.block if size is not None)

    def index_map(self, *ids):
        return eval(self.numbers, {"ids": ids}) if self.numbers else (0,) * len(self.shape)

    @property
    def spec(self):
        return tk.BlockSpec(self.block, self.index_map) if self.numbers else None

    def part(self, ids):
        """The slices of the array that are in a step's block, and the padding that fills the block out."""
        sizes = [size or 1 for size in self.block]
        slices = [slice(n * size, (n + 1) * size) for n, size in zip(self.index_map(*ids), sizes)]
        return tuple(slices), [(0, max(part.stop - length, 0)) for part, length in zip(slices, self.shape)]


class Kernel:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = rng.choice([td.float32, td.float64, td.float64])
        self.grid = rng.choice([(), (1,), (2,), (3,), (4,), (7,), (2, 2), (3, 2), (1, 3), (2, 4), (3, 3), (2, 2, 2)])
        self.tile = rng.choice([(), (1,), (3,), (70,), (2, 2), (4, 5), (8, 17), (2, 3, 4), (20_000,), (130, 128)])
        self.has_while, self.notes = False, []
        self.operands = [self.operand("input") for _ in range(rng.randint(1, 3))]
        self.operands[0].dtype = self.dtype
        inputs = list(enumerate(self.operands))
        for _ in range(rng.choice([1, 1, 2, 3])):
            output = self.operand("output")
            if inputs and rng.random() < 0.35:
                number, old = inputs.pop(rng.randrange(len(inputs)))
                output = Operand("output", old.dtype, old.shape, old.block, old.numbers, number)
                if old.numbers and rng.random() < 0.4:
                    counts = [-(-length // (size or 1)) for length, size in zip(old.shape, old.block)]
                    output.numbers = as_tuple(f"({self.block_number()}) % {count}" for count in counts)
            self.operands.append(output)
        self.operands += [self.operand("scratch") for _ in range(rng.choice([0, 0, 1, 1, 2]))]
        self.inputs = [self.values(x) for x in self.of("input")]
        self.choices = self.numbers.integers(0, 12, CHOICES, np.int32)
        self.statements = [start(self, rng, n) for n, x in enumerate(self.operands) if x.kind != "input"]
        self.statements += [self.statement(0) for _ in range(rng.randint(1, 4))]
        self.statements += [finish(self, rng, n) for n, x in enumerate(self.operands) if x.kind == "output"]

    def of(self, kind):
        return [x for x in self.operands if x.kind == kind]

    def values(self, operand):
        integers = self.numbers.integers(-32, 33, operand.shape)
        return np.asarray(integers / 16 if operand.dtype == self.dtype else integers).astype(operand.dtype)

    def block_number(self):
        """The text of a function of the ids."""
        if not self.grid:
            return "0"
        a, b = (self.rng.randrange(len(self.grid)) for _ in range(2))
        i, j, m, n = f"ids[{a}]", f"ids[{b}]", self.grid[a], self.grid[b]
        rare = ["0", "1", f"{m - 1} - {i}", f"{i} // 2", f"{i} % 2", f"2 * {i}", f"{i} + {j}", f"{i} * {n} + {j}"]
        return self.rng.choice([i] * 6 + rare + [f"({i} + {j}) % {m}", f"({i} * 5 + 1) % {m}"])

    def operand(self, kind):
        rng = self.rng
        dtype = self.dtype if rng.random() < 0.85 else rng.choice([td.int32, td.int8, td.uint16, td.int64])
        block = list(self.tile if rng.random() < 0.75 else self.tile[rng.randint(0, len(self.tile)) :])
        if kind == "scratch" or rng.random() < 0.15:
            return Operand(kind, dtype, tuple(block), tuple(block), None)
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            block.insert(rng.randint(0, len(block)), None)
        while True:
            texts = [self.block_number() for _ in block]
            if rng.random() < 0.5:  # the usual spec, with an axis of the grid for each of the array
                ids = [f"ids[{axis}]" for axis in range(len(self.grid))] + ["0"] * (len(block) - len(self.grid))
                texts = rng.sample(ids, len(block)) if rng.random() < 0.5 else ids[: len(block)]
            counts = [1 + max(eval(text, {"ids": ids}) for ids in np.ndindex(self.grid)) for text in texts]
            if math.prod(counts) <= 40:
                break
        is_ragged = rng.random() < 0.35
        shape = [
            (count + (rng.random() < 0.1)) * (size or 1) - rng.randrange(size or 1) * (is_ragged and rng.random() < 0.7)
            for count, size in zip(counts, block)
        ]
        return Operand(kind, dtype, tuple(shape), tuple(block), as_tuple(texts))

    def note(self, depth, text):
        self.notes.append("    " * depth + text)

    def statement(self, depth):
        return self.rng.choice(STATEMENTS if depth < 2 else [assignment])(self, self.rng, depth)

    def suite(self, depth):
        statements = [self.statement(depth) for _ in range(self.rng.randint(1, 2))]

        def run(step, counter):
            for statement in statements:
                statement(step, counter)

        return run

    def __str__(self):
        return "\n".join([f"grid {self.grid}", *(f"{n}: {x}" for n, x in enumerate(self.operands)), *self.notes])

    def plain(self, choices, *inputs):
        arrays = [*inputs]
        for x in self.operands[len(inputs) :]:
            arrays.append(td.zeros(x.shape, x.dtype) if x.alias is None else inputs[x.alias])
        for ids in np.ndindex(self.grid):
            parts = [x.part(ids) for x in self.operands]
            blocks, masks = [], []
            for x, array, (slices, widths) in zip(self.operands, arrays, parts):
                for found, part in ((blocks, array[slices]), (masks, td.ones(array[slices].shape, td.bool))):
                    found.append((td.pad(part, widths) if widths else part).reshape(x.seen))
            step = PlainStep(ids, choices, blocks, masks)
            for statement in self.statements:
                statement(step, 0)
            for n, (x, block, (slices, _)) in enumerate(zip(self.operands, step.blocks, parts)):
                block = block.reshape([size or 1 for size in x.block])
                arrays[n] = arrays[n].at[slices].set(block[tuple(map(slice, arrays[n][slices].shape))])
        return [array for array, x in zip(arrays, self.operands) if x.kind == "output"]

    def compiled(self, choices, *inputs):
        return self._call(choices, inputs, interpret=False)

    def interpreted(self, choices, *inputs):
        return self._call(choices, inputs, interpret=True)

    def _call(self, choices, inputs, interpret):
        """The interpreter poisons what the compiler zeroes, so there the zeros are spelled out."""
        outputs, scratch = self.of("output"), self.of("scratch")
        aliases = {x.alias: n for n, x in enumerate(outputs) if x.alias is not None}
        blank = [n for n, x in enumerate(outputs) if x.alias is None and interpret]
        aliases |= {len(inputs) + 1 + position: n for position, n in enumerate(blank)}

        def body(*refs):
            ids = [tk.program_id(axis) for axis in range(len(self.grid))]
            step = KernelStep(ids, refs[len(inputs)], [*refs[: len(inputs)], *refs[len(inputs) + 1 + len(blank) :]])
            for ref in refs[len(refs) - len(scratch) :] if interpret else ():
                tk.when(sum(ids) == 0)(lambda ref=ref: ref.__setitem__(..., 0))
            for statement in self.statements:
                statement(step, 0)

        return tk.call(
            body,
            [td.ShapeDtype(x.shape, x.dtype) for x in outputs],
            grid=self.grid,
            in_specs=[x.spec for x in self.of("input")] + [None] * (1 + len(blank)),
            out_specs=[x.spec for x in outputs],
            scratch_shapes=[td.ShapeDtype(x.shape, x.dtype) for x in scratch],
            input_output_aliases=aliases,
            interpret=interpret,
        )(*inputs, choices, *(td.zeros(outputs[n].shape, outputs[n].dtype) for n in blank))


def as_tuple(texts):
    return f"({''.join(f'{text}, ' for text in texts)})"


# Expressions are text, in terms of a step's `ids`, `choices` and `blocks`, and the counter `i` of the nearest loop.


def evaluated(text, step, counter):
    return eval(text, {"td": td, "s": np.s_, "fit": fit, "i": counter, **vars(step)})


def fit(value, shape):
    """The value, repeated or cut to have a shape that broadcasts to this one."""
    if value.shape == shape[len(shape) - value.ndim :]:
        return value
    return td.tile(value.flatten(), -(-math.prod(shape) // value.size))[: math.prod(shape)].reshape(shape)


def integer(k, rng):
    ids = [f"ids[{axis}]" for axis in range(len(k.grid))]
    terms = [*ids, *ids, "i", "i", f"choices[{rng.randrange(CHOICES)}]", "1"]
    return f"({' + '.join(rng.sample(terms, rng.randint(1, 2)))})"


def index(k, rng, shape):
    """Its text, and the shape that it selects."""
    items, has_array = [], False
    for size in shape[: rng.randint(1, 3)] if rng.random() < 0.6 else ():
        length = rng.randint(1, size)
        options = [":", str(rng.randrange(-size, size)), f"{integer(k, rng)} % {size}", "::-1", "::2", f":{length}"]
        options += [f"td.ds({integer(k, rng)} % {size - length + 1}, {length})", f"{size - length}:"]
        options += [f"(td.arange({min(size, 3)}) + {integer(k, rng)}) % {size}"] * (not has_array)
        items.append(rng.choice(options))
        has_array |= "arange" in items[-1]
    text = f"s[{', '.join(items) or '...'}]"
    with reference():
        return text, td.zeros(shape)[evaluated(text, KernelStep([0] * 3, [0] * CHOICES, []), 0)].shape


def read(k, rng, dtype, shape):
    """Floats never become integers, which would make rounding matter."""
    number = rng.choice([n for n, x in enumerate(k.operands) if dtype == k.dtype or x.dtype != k.dtype] or [None])
    if number is None or rng.random() < 0.08:
        return f"td.asarray({integer(k, rng)} % 3).astype('{dtype}')"
    source = k.operands[number]
    text = f"blocks[{number}][{index(k, rng, source.seen)[0]}]"
    if dtype != source.dtype:
        text = f"({text} % 3).astype('{dtype}')"
    elif dtype == k.dtype and rng.random() < 0.15:
        text += ".mean()"
    return f"fit({text}, {shape})"


def expression(k, rng, dtype, shape):
    x, y = read(k, rng, dtype, shape), read(k, rng, dtype, shape)
    if dtype != k.dtype:
        return rng.choice([x, f"{x} * 3 + {y}", "1"])
    options = [x, x, f"td.sin({x} + {y})", f"td.tanh({x}) * td.cos({y})", f"0.5 * {x} - 0.25", "0.5"]
    if len(shape) == 2:
        square = read(k, rng, dtype, (shape[1], shape[1]))
        left, right = f"td.broadcast_to({x}, {shape})", f"td.broadcast_to({square}, {(shape[1], shape[1])})"
        options += [f"td.sin({left} @ {right} / {4 * shape[1]})"] * 3
    return rng.choice(options)


def write(k, rng, depth, number, place, shape, keeps):
    dtype = k.operands[number].dtype
    value = expression(k, rng, dtype, shape)
    if keeps:
        value = f"blocks[{number}][{place}] * {0.5 if dtype == k.dtype else 3} + {value}"
    k.note(depth, f"blocks[{number}][{place}] = {value}")
    return lambda step, i: step.write(number, evaluated(place, step, i), evaluated(value, step, i))


def assignment(k, rng, depth):
    number = rng.choice([n for n, x in enumerate(k.operands) if x.kind != "input" or rng.random() < 0.1])
    return write(k, rng, depth, number, *index(k, rng, k.operands[number].seen), rng.random() < 0.5)


def conditional(k, depth, condition, first, second=None):
    k.note(depth, f"if {condition}:")
    first = first()
    if second:
        k.note(depth, "else:")
        second = second()
    return lambda step, i: step.branch(
        evaluated(condition, step, i), lambda: first(step, i), second and (lambda: second(step, i))
    )


def branch(k, rng, depth):
    condition = f"{integer(k, rng)} {rng.choice(['% 2 == 0', '% 3 > 0', '== 0', '> 0'])}"
    suites = [lambda: k.suite(depth + 1)] * rng.choice([1, 1, 2])
    return conditional(k, depth, condition, *suites)


def loop(k, rng, depth):
    count = rng.choice(["2", "2", "2", f"{integer(k, rng)} % 3"])
    k.has_while |= count != "2"
    k.note(depth, f"for i in range({count}):")
    body = k.suite(depth + 1)
    return lambda step, i: step.loop(evaluated(count, step, i), 2, lambda i: body(step, i))


def start(k, rng, number):
    """Perhaps overwrite a block, always or at the first step along some axes, as a reduction does."""
    if rng.random() < 0.4:
        return lambda step, i: None
    axes = range(rng.randint(0, len(k.grid)), len(k.grid))
    condition = f"{' + '.join(['0', *(f'ids[{axis}]' for axis in axes)])} == 0"
    return conditional(k, 0, condition, lambda: write(k, rng, 1, number, "...", k.operands[number].seen, False))


def finish(k, rng, number):
    if rng.random() < 0.4:
        return lambda step, i: None
    return write(k, rng, 0, number, "...", k.operands[number].seen, rng.random() < 0.7)


STATEMENTS = [assignment, assignment, assignment, branch, branch, loop]


# A transform takes a seed and a function from arrays to a list of arrays, and gives another such function.


def is_float(x):
    return x.dtype.kind == "f"


def of_some_floats(seed, function, inputs):
    """The function of some of the inputs that are floats, and those."""
    floats = [n for n, x in enumerate(inputs) if is_float(x)]
    rng = random.Random(seed)
    chosen = rng.sample(floats, rng.randint(1, len(floats)))

    def partial(*xs):
        return function(*(dict(enumerate(inputs)) | dict(zip(chosen, xs))).values())

    return partial, [inputs[n] for n in chosen]


def jit(seed, function):
    return td.jit(lambda *inputs: function(*inputs))


def jvp(seed, function):
    def run(*inputs):
        partial, primals = of_some_floats(seed, function, inputs)
        outputs, tangents = td.jvp(partial, primals, [td.cos(x) for x in primals])
        return [*outputs, *(tangent for y, tangent in zip(outputs, tangents) if is_float(y))]

    return run


def grad(seed, function):
    def run(*inputs):
        partial, primals = of_some_floats(seed, function, inputs)

        def scalar(xs):
            outputs = [y for y in partial(*xs) if is_float(y)][seed % 3 == 0 :] or xs
            return sum(td.sin(y).sum() / y.size**0.5 for y in outputs)

        return list(td.grad(scalar)(primals))

    return run


def vmap(seed, function):
    def run(*inputs):
        rng = random.Random(seed)
        axes = [rng.choice([0, -1, None]) for _ in inputs]
        axes[rng.randrange(len(axes))] = 0
        lanes = rng.choice([1, 2, 3])
        stacks = [
            x if axis is None else td.stack([x + lane for lane in range(lanes)], axis) for x, axis in zip(inputs, axes)
        ]
        return td.vmap(function, axes, rng.choice([0, -1]))(*stacks)

    return run


def scan(seed, function):
    """Twice over, with each output in place of an input that is like it."""

    def once(inputs, _):
        outputs = function(*inputs)
        alike = {(y.shape, y.dtype): y for y in outputs if is_float(y)}
        return [alike.get((x.shape, x.dtype), x) for x in inputs], outputs

    return lambda *inputs: td.scan(once, list(inputs), length=2)[1]


def check(seed):
    """Raises AssertionError if a kernel disagrees with its loop."""
    kernel = Kernel(seed)
    rng = kernel.rng
    most = 1 if math.prod(kernel.tile) > 1000 else 3
    options = [jit, jvp, vmap, vmap, scan] + [grad, grad] * (not kernel.has_while)
    transforms = [(transform, rng.randrange(1000)) for transform in rng.choices(options, k=rng.randint(0, most))]
    message = f"seed {seed}, under {[transform.__name__ for transform, _ in transforms]}:\n{kernel}"

    def run(function):
        for transform, number in transforms:
            function = transform(number, function)
        outputs = function(*map(td.asarray, [kernel.choices, *kernel.inputs]))  # nothing else holds these
        td.eval(outputs)
        return [y.numpy() for y in outputs]

    with reference():
        expected = run(kernel.plain)
    tolerance = 2e-4 if kernel.dtype == td.float32 else 1e-11
    for function in (kernel.compiled, kernel.interpreted):
        for actual, wanted in zip(run(function), expected, strict=True):
            complaint = f"{function.__name__}, {message}"
            assert_agree(actual, wanted, tolerance, complaint)


if __name__ == "__main__":
    check_seeds(check)
