"""Exported programs, built with a C compiler and run.

`python -m tests.support.native_programs TARGET FIRST LAST` tries a range of random programs. TARGET may be `host`.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import treadle as td
from tests.fuzz import random_programs
from tests.support.helpers import reference

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def tools_for(target):
    """The command that compiles for a target, and the words that go before a program to run it."""
    family = re.match("aarch64|x86_64", target)[0] if target else platform.machine()
    if family == platform.machine():
        return ["gcc"], []
    return [f"{family}-linux-gnu-gcc", "-static"], [f"qemu-{family}"]


def missing_tools(target):
    return [command[0] for command in tools_for(target) if command and not shutil.which(command[0])]


def succeed(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


class Outcome(NamedTuple):
    status: int
    workspace_bytes: int
    message: str
    refs: list
    outputs: list


class Built:
    """A program linked with native_runner.c. All that it knows of the program comes from the header."""

    def __init__(self, program, folder, target=None):
        program.export_native(folder, target=target)
        self.folder, self.header = Path(folder), (Path(folder) / "model.h").read_text()
        compiler, self.emulator = tools_for(target)
        parameters = re.search(r"int model_run\(\n(.*?)\);", self.header, re.DOTALL)[1].split(",\n")
        sizes = [f"sizes[{n}]" for n in range(sum("/*" in parameter for parameter in parameters))]
        arrays = [f"arrays[{n}]" for n in range(len(parameters) - 2 - len(sizes))]
        self.is_const = ["const " in parameter for parameter in parameters[2 + len(sizes) :]]
        self.weights = self.folder / ("weights.in" if "const " in parameters[0] else "weights.state")
        shutil.copy(self.folder / "model.weights", self.weights)
        macros = {"SIZE_COUNT": len(sizes), "SIZES": ",".join(sizes)}
        macros["ARGUMENTS"] = ",".join(["weights", "workspace", *sizes, *arrays])
        source = Path(__file__).with_name("native_runner.c")
        options = [*(f"-D{name}={value}" for name, value in macros.items()), "-std=c99", "-I.", *WARNINGS]
        succeed(*compiler, *options, source, "model.o", "-lm", "-o", "runner", cwd=folder)

    def run(self, inputs, like, sizes=(), refs=()):
        """The outputs have the shapes and dtypes of `like`."""
        arrays = [*map(np.asarray, (*inputs, *refs)), *(np.full(y.shape, 77).astype(y.dtype) for y in like)]
        paths = [self.folder / f"{n}.{'in' if is_const else 'out'}" for n, is_const in enumerate(self.is_const)]
        for path, array in zip(paths, arrays, strict=True):
            path.write_bytes(array.tobytes())
        skew = sum(array.size for array in arrays) % 64
        said = succeed(*self.emulator, self.folder / "runner", skew, self.weights, *sizes, *paths)
        status, needed, message = said.split(" ", 2)
        after = [np.frombuffer(path.read_bytes(), x.dtype).reshape(x.shape) for path, x in zip(paths, arrays)]
        first_output = len(inputs) + len(refs)
        return Outcome(int(status), int(needed), message, after[len(inputs) : first_output], after[first_output:])


def expected_of(function, *inputs):
    with reference():
        return [np.asarray(y) for y in td.tree.leaves(function(*td.tree.map(td.asarray, inputs)))]


def check(seed, target, folder):
    """Raises AssertionError if the export of a random program disagrees with the reference backend."""
    program = random_programs.Program(seed)
    choices = [t for t in random_programs.TRANSFORMS if t is not random_programs.in_place]
    transforms = program.rng.choices(choices, k=program.rng.choice([0, 1, 1, 2]))

    def transformed():
        function = program
        for transform in transforms:
            function = transform(function)
        return function

    expected = expected_of(transformed(), *program.inputs)
    program.unrolled = False
    traced = td.jit(transformed(), dynamic=seed % 2 == 1).trace(*program.inputs)
    built = Built(traced, folder, target)
    sizes = [
        traced._traced.shape_env.examples[name] for name in dict.fromkeys(re.findall(r"/\* (n\d+) ", built.header))
    ]
    outcome = built.run(program.inputs, expected, sizes)
    message = f"seed {seed}, under {[transform.__name__ for transform in transforms]}:\n{program}"
    assert outcome.status == 0, f"{outcome.message}\n{message}"
    tolerance = 1e-4 if program.dtype is td.float32 else 1e-11
    for actual, wanted in zip(outcome.outputs, expected, strict=True):
        if wanted.dtype.kind == "f":
            scale = max(np.abs(wanted).max(initial=0), 1)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale, err_msg=message)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=message)


if __name__ == "__main__":
    import traceback

    failed = []
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            with tempfile.TemporaryDirectory() as scratch:
                check(number, None if sys.argv[1] == "host" else sys.argv[1], scratch)
        except Exception:
            failed.append(number)
            print(f"Seed {number} failed.\n{traceback.format_exc(-4)}", flush=True)
    print(f"Failed seeds: {failed}")
    sys.exit(bool(failed))
