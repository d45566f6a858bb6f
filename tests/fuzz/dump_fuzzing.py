"""Seeded changes to valid dumps. Each must be refused with a ValueError, or else load and run without a crash.

`make test` tries a few hundred. For more: `python -m tests.fuzz.dump_fuzzing 0 20000`.
"""

import contextlib
import copy
import faulthandler
import io
import json
import math
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import treadle as td
from treadle import nn
from treadle.export.catalogue import primitives
from treadle.export.container import read_dump, write_dump
from treadle.ir.graph.verify import verify
from treadle.ir.shapes.sizes import example

ODDITIES = [
    None,
    True,
    1.5,
    "",
    "n0",
    "{0.__class__}",
    [],
    [[]],
    {},
    -1,
    0,
    2**31,
    2**62,
    -(2**63),
    2**64,
    [0],
    [-1, 1],
]


def read(path):
    with open(path, "rb") as file:
        text, tensors = read_dump(file)
    return json.loads(text), tensors


def write(path, description, tensors):
    """With a checksum that matches."""
    with open(path, "wb") as file:
        write_dump(file, description if isinstance(description, str) else json.dumps(description), tensors)


def programs():
    total, weight = td.Ref(td.zeros(3)), td.asarray(np.eye(3, dtype=np.float32) + 1)

    def views(x):
        y = td.concatenate([x[::-2], td.pad(x, 1)[1:, :3].T.T]).astype(td.float64)
        return td.cumsum(y, 0), td.sort(x, 1).max(0), x[td.argsort(x[:, 0])], x.reshape(-1)[2:]

    def control(x):
        total[...] += x[0]
        td.check(x[0, 0] > -9, "small")
        td.debug_print("{} {y}", x[0], y=x.sum())
        carry, rows = td.scan(lambda c, row: (c * row, c @ weight), x[1], x)
        return {"a": td.cond(carry[0] > 0, td.sin, td.cos, rows), "b": [td.random.uniform((2,))]}

    def images(x):
        return nn.max_pool2d(nn.conv2d(x[None, None], weight[None, None], padding=2, stride=(1, 2)), 2, 1).sum()

    def routines(x):
        return td.linalg.solve(weight, x.T), td.fft.irfft(td.fft.rfft(x), 3), td.grad(td.linalg.det)(x[:3])

    def blocked(x):
        def body(x_ref, out_ref):
            out_ref[...] = x_ref[...] + td.kernel.program_id(0)

        spec = td.kernel.BlockSpec((2, 3), lambda i: (2 - i, 0))
        return td.kernel.call(body, td.ShapeDtype((5, 3), td.float32), grid=(3,), in_specs=[spec], out_specs=spec)(x)

    functions = [views, control, td.grad(images), routines, blocked, td.grad(lambda x: views(x)[2].sum())]
    return [td.jit(f, dynamic=dynamic).trace(td.ones((5, 3))) for f in functions for dynamic in (False, True)]


def slots(value):
    """Every (container, key) in a description, apart from the many that are about source lines."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key not in ("place", "places") or not value[key]:
            yield value, key
            yield from slots(value[key])


def mutate(description, rng):
    everywhere = list(slots(description))
    attributes = [slot for holder, key in everywhere if key == "attrs" for slot in slots(holder[key])]
    holder, key = rng.choice(attributes if attributes and rng.random() < 0.5 else everywhere)
    old, (other, other_key) = holder[key], rng.choice(everywhere)
    choice = rng.random()
    if type(old) is int and choice < 0.75:
        holder[key] = old + rng.choice([-2, -1, -1, 1, 1, 2, 1000])
    elif type(old) is bool and choice < 0.75:
        holder[key] = not old
    elif key == "op":
        alike = [name for name, op in primitives().items() if set(op.attr_names) == set(holder.get("attrs") or ())]
        holder[key] = rng.choice(sorted(alike) or ["grid"])
    elif key == "dtype":
        holder[key] = rng.choice(["bool", "int8", "uint32", "int64", "float16", "float64", "complex64", "object"])
    elif isinstance(old, list) and old and choice < 0.5:
        rng.choice([old.pop, old.reverse, lambda: old.append(copy.deepcopy(old[0]))])()
    elif choice < 0.6:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[other_key] if choice < 0.8 else rng.choice(ODDITIES))


def attempt(path, rng):
    try:
        program = td.load_program(path)
    except ValueError as error:
        assert str(error).startswith(f"Cannot load {str(path)!r}. "), error
        return "refused"
    verify(program.graph)
    if any(math.prod(example(n) or 1 for n in node.shape) > 10**5 for node in program.graph.nodes()):
        return "too large to run"
    shape = [example(size) if isinstance(size, int) else rng.randint(1, 7) for size in program.graph.inputs[0].shape]
    try:
        td.eval(program(td.ones(shape, dtype=program.graph.inputs[0].dtype)))
        td.synchronize()
    except (td.CheckError, IndexError, np.linalg.LinAlgError):  # a guard or a check of its own
        with contextlib.suppress(td.CheckError, IndexError, np.linalg.LinAlgError):
            td.synchronize()
        return "failed a check"
    except MemoryError:
        return "too large to run"
    return "ran"


def main(first, last):
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        path, originals = Path(directory, "program"), []
        for program in programs():
            program.dump(path)
            originals.append((*read(path), path.read_bytes()))
        for seed in range(first, last):
            faulthandler.dump_traceback_later(60, exit=True)
            rng = random.Random(seed)
            description, tensors, whole = rng.choice(originals)
            if seed % 10:
                description = copy.deepcopy(description)
                for _ in range(rng.choice([1, 1, 2])):
                    mutate(description, rng)
                write(path, description, tensors)
            else:
                at = rng.randrange(len(whole))
                path.write_bytes(rng.choice([whole[:at], whole[:at] + rng.randbytes(1) + whole[at + 1 :]]))
            try:
                outcomes[attempt(path, rng)] += 1
            except Exception as error:
                print(f"seed {seed}: {error!r:.300}", file=sys.stderr)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    faulthandler.enable()
    main(*map(int, sys.argv[1:]))
