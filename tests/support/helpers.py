import faulthandler
import os
import subprocess
import sys
import textwrap
import traceback
from contextlib import contextmanager
from functools import cache

import numpy as np

import treadle as td
from treadle.backends import load_backend


@cache
def _reference_stream():
    return td.Stream(td.cpu, load_backend("reference"))


def reference():
    """A context in which work runs on the NumPy backend."""
    return td.stream(_reference_stream())


@contextmanager
def on_threads(count):
    before = load_backend("cpu").runtime.threads
    td.set_num_threads(count)
    try:
        yield
    finally:
        td.set_num_threads(before)


def compiled_modules():
    """How many modules LLVM has compiled or fetched for this process."""
    return load_backend("cpu").linker.linked


def close(actual, expected, tolerance=1e-5):
    """The same shape, and values within a tolerance that is relative to the largest expected."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def same(actual, expected):
    """The same shape, dtype and values."""
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def python_command(code):
    return [sys.executable, "-c", "import numpy as np, treadle as td\n" + textwrap.dedent(code)]


def run_python(code, **environment):
    """The output of a script in a fresh process, which must succeed and write no errors."""
    done = subprocess.run(
        python_command(code), env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def assert_agree(actual, wanted, tolerance, message):
    """Floats must agree to this share of the largest value, and anything else exactly."""
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), message
    if wanted.dtype.kind == "f":
        scale = max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, wanted, err_msg=message)


def check_seeds(check):
    """For a script whose arguments are the first seed, the seed after the last, and perhaps "gpu"."""
    td.set_default_device(getattr(td, [*sys.argv[3:], "cpu"][0]))
    faulthandler.enable()
    failed = []
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, end="\r", file=sys.stderr, flush=True)  # in case it ends the process
        try:
            check(seed)
        except Exception:
            failed.append(seed)
            print(f"Seed {seed} failed.\n{traceback.format_exc(-4)}", flush=True)
    print(f"Failed seeds: {failed}")
    sys.exit(bool(failed))
