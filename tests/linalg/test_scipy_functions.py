"""The functions that `td.linalg` has from SciPy, against SciPy's."""

import mpmath
import numpy as np
import pytest
import scipy.linalg

import treadle as td
from tests.linalg.test_linalg import REAL_AND_COMPLEX, agree, check_derivatives, draw, positive
from tests.support.helpers import reference, same
from treadle import linalg


@REAL_AND_COMPLEX
@pytest.mark.parametrize("n", [4, 50])
def test_solving_from_factors(n, dtype):
    a, b = draw(2, n, n, dtype=dtype), draw(n, 2, dtype=dtype)
    factors = scipy.linalg.lu_factor(a)
    with reference():
        agree(linalg.lu_factor(a).lu, factors[0])
    for trans, matrix in enumerate((a, a.mT, a.conj().mT)):
        agree(linalg.lu_solve(factors, b, trans), np.linalg.solve(matrix, b))
    for lower in (False, True):
        factor = scipy.linalg.cho_factor(positive(a[0]), lower)
        agree(linalg.cho_solve(factor, b[:, 0]), scipy.linalg.cho_solve(factor, b[:, 0]))


def test_a_singular_matrix_has_factors():
    a = np.array([[0.0, 1, 2], [0, 2, 4], [0, 4, 1]])
    with pytest.warns(scipy.linalg.LinAlgWarning):
        td.tree.map(agree, tuple(linalg.lu_factor(a)), scipy.linalg.lu_factor(a))


def test_complex_derivatives():
    def results(x):
        factors = linalg.lu_factor(x)
        return factors.lu, linalg.lu_solve(factors, x[0], 2), linalg.cho_solve(x, x[1]), linalg.tridiagonal_solve(*x, x)

    check_derivatives(results, draw(3, 3, dtype=np.complex128), 1)


@REAL_AND_COMPLEX
def test_expm_of_every_size_in_one_stack(dtype):
    a = draw(6, 5, 5, dtype=dtype) * np.array([0, 1e-9, 0.3, 1, 9, 60])[:, None, None]
    for found, expected in zip(linalg.expm(a), scipy.linalg.expm(a)):
        agree(found, expected, 1e-12)
    a[1, 0, 0] = np.inf
    assert np.isnan(linalg.expm(a)).all((1, 2)).tolist() == [False, True, False, False, False, False]


def test_expm_of_stiff_matrices():
    for a in [[-1e9, 0], [1e9, -1]], [[1, 1e12], [0, -1]], [[-1e20, 0], [0, -1]], [[-300, 1], [0, -200]]:
        with mpmath.workdps(200):
            exact = np.array(mpmath.expm(mpmath.matrix(a)).tolist(), np.float64)
        np.testing.assert_allclose(linalg.expm(np.array(a, np.float64)), exact, 1e-12)


def test_derivatives_of_a_singular_tridiagonal_system_raise(mode):
    def solved(b):
        return linalg.tridiagonal_solve(*td.zeros((3, 4)), b)

    for derivative in td.grad(lambda b: solved(b).sum()), lambda b: td.jvp(solved, (b,), (b,))[1]:
        with pytest.raises(linalg.LinAlgError):
            td.eval(mode(derivative)(td.ones(4)))


def test_expm_has_the_frechet_derivative():
    a, direction = 4 * draw(20, 20), draw(20, 20, seed=1)
    agree(td.jvp(linalg.expm, (a,), (direction,))[1], scipy.linalg.expm_frechet(a, direction)[1])
    agree(td.grad(lambda a: (linalg.expm(a) * direction).sum())(a), scipy.linalg.expm_frechet(a.T, direction)[1])


@pytest.mark.parametrize("n", [1, 2, 300])
def test_tridiagonal_systems_that_need_pivoting(n):
    (dl, d, du), b = draw(3, 2, n), draw(n, 3)
    d[0, 1:] = 0
    d[0, 0] *= 1e-18 if n == 300 else 1
    dense = np.stack([np.diag(x[1:], -1) + np.diag(y) + np.diag(z[:-1], 1) for x, y, z in zip(dl, d, du)])
    dl[:, 0] = du[:, -1] = np.nan
    x = linalg.tridiagonal_solve(dl, d, du, b).numpy()
    assert (abs(dense @ x - b).max((1, 2)) <= 1e-15 * abs(x).max((1, 2)) * abs(dense).max()).all()
    same(linalg.tridiagonal_solve(dl, d, du, b[:, 0]), x[..., 0])


def test_empty_systems():
    empty = np.zeros((2, 0, 0))
    assert linalg.expm(empty).shape == linalg.lu_solve(linalg.lu_factor(empty), empty).shape == (2, 0, 0)
    assert linalg.tridiagonal_solve(*np.zeros((3, 0)), np.zeros(0)).numpy().shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: linalg.lu_factor(x[:2]), td.ShapeError, "square"),
        (lambda x: linalg.lu_solve(x, x), TypeError, "the pair"),
        (lambda x: linalg.lu_solve((x, x[0]), x), td.DTypeError, "integer pivots"),
        (lambda x: linalg.lu_solve((x, [0, 1]), x), td.ShapeError, "a pivot for each row"),
        (lambda x: linalg.lu_solve((x, [0, 1, 2]), x, 3), ValueError, "trans"),
        (lambda x: td.eval(linalg.lu_solve((x, [0, 7, 2]), x)), IndexError, "7"),
        (lambda x: linalg.cho_solve((x, True), x[:2]), td.ShapeError, "right-hand side"),
        (lambda x: linalg.expm(x[0]), td.ShapeError, "square"),
        (
            lambda x: linalg.tridiagonal_solve(x[0, 1:], x[0], x[0, 1:], x),
            td.ShapeError,
            "three diagonals of one shape",
        ),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=rf"{text}.*test_scipy_functions\.py"):
        call(td.eye(3))
