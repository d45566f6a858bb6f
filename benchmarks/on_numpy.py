"""The scientist's programs on NumPy, with SciPy's factorisations, special functions and threaded FFT."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy
from science import Dialect

to_numpy = np.asarray
_FACTORIZATIONS = "cholesky", "cho_solve", "lu_factor", "solve_triangular"


def _scan(step, state, _, length):
    for _ in range(length):
        state, _ = step(state, None)
    return state, None


def _set_inside(u, values):
    u[1:-1, 1:-1] = values
    return u


def _add_at(x, index, values):
    return x + np.stack([np.bincount(index, column, len(x)) for column in values.T], 1)


def program(function, *inputs):
    unchecked = {name: partial(getattr(scipy.linalg, name), check_finite=False) for name in _FACTORIZATIONS}
    on = Dialect(
        np,
        SimpleNamespace(**unchecked),
        scipy.fft,
        scipy.special,
        _scan,
        _set_inside,
        _add_at,
        lambda x, ids, count: np.bincount(ids, x, count),
    )

    def run():
        with scipy.fft.set_workers(int(os.environ["OMP_NUM_THREADS"])):
            return function(on, *inputs)

    return run
