"""Running exported programs in ONNX Runtime.

`python -m tests.support.onnx_runs FIRST LAST` tries a range of random ones.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import treadle as td
from tests.fuzz import random_programs
from tests.support.helpers import assert_agree, reference


def load(program):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with tempfile.TemporaryDirectory() as folder:
        program.export_onnx(path := Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(path.read_bytes(), options)


def run(session, *arrays, **state):
    return session.run(
        None, dict(zip((x.name for x in session.get_inputs()), map(np.asarray, arrays), strict=True)) | state
    )


def exported(function, *arrays, **options):
    """The results of the function, as a list, by way of a file."""
    return run(load(td.jit(function, **options).trace(*arrays)), *arrays)


def _without_bfloat16(function):
    """ONNX Runtime cannot hand one to Python."""
    return lambda *xs: [y.astype(td.float32) if y.dtype == td.bfloat16 else y for y in function(*xs)]


def check_random_program(seed):
    """ONNX has no factorisations, so a later seed stands in for a program that has one."""
    program = next(x for x in map(random_programs.Program, itertools.count(seed, 10**6)) if not x.factorizes)
    transforms = program.rng.choices(random_programs.TRANSFORMS, k=program.rng.choice([0, 1, 1, 2, 2, 3]))
    function = program
    for transform in transforms:
        function = transform(function)
    function = _without_bfloat16(function)
    with reference():
        expected = [y.numpy() for y in function(*map(td.asarray, program.inputs))]
    program.unrolled = False
    tolerance = 1e-4 if program.dtype is td.float32 else 1e-11
    message = f"seed {seed}, under {[transform.__name__ for transform in transforms]}:\n{program}"
    traced = td.jit(lambda *xs: function(*xs), dynamic=seed % 4 == 3).trace(*program.inputs)
    for actual, wanted in zip(run(load(traced), *program.inputs), expected, strict=True):
        assert_agree(actual, wanted, tolerance, message)


if __name__ == "__main__":
    failed = []
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check_random_program(number)
        except Exception as error:
            failed.append(number)
            print(f"Seed {number} failed. {type(error).__name__}: {error}", flush=True)
    print(f"Failed seeds: {failed}")
    sys.exit(bool(failed))
