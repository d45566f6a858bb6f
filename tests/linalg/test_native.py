"""The factorisations in generated code, by their backward error beside LAPACK's, on both sides of each threshold."""

import mpmath
import numpy as np
import pytest
import scipy.linalg

import treadle as td
from tests.fuzz import machines
from tests.linalg.test_linalg import adjoint, agree, draw
from tests.support.helpers import on_threads, same
from tests.support.native_programs import Built, missing_tools
from treadle import linalg

EPSILON = np.finfo(np.float64).eps
#: Unrolled and in loops, alone and in lanes, in one block and in several.
SIZES = [((), 1), ((), 5), ((), 12), ((), 13), ((), 49), ((), 203), ((7,), 3), ((2, 3), 9), ((5,), 31), ((3,), 100)]
EACH_SIZE = pytest.mark.parametrize(("stack", "n"), SIZES, ids=str)


def conditioned(stack, m, n, condition, dtype=np.float64):
    u, s, vh = np.linalg.svd(draw(*stack, m, n, dtype=dtype), full_matrices=False)
    return u * np.geomspace(1, 1 / condition, s.shape[-1]) @ vh


def hard(stack, n, dtype=np.float64):
    """Ill conditioned; with a tiny diagonal; a shifted permutation; and with rows of all sizes."""
    x = draw(*stack, n, n, dtype=dtype)
    yield conditioned(stack, n, n, 1e13, dtype)
    yield np.where(np.eye(n), 1e-18 * x, x)
    yield np.roll(np.eye(n), 1, 0) * x + 1e-20 * x
    yield x * np.geomspace(1e-100, 1e100, n)[:, None]


def size(x):
    return abs(np.asarray(x)).sum(-1).max(-1)


def is_as_good(error, lapack):
    """Each matrix's backward error is within a small factor of the worst of LAPACK's, or of one rounding."""
    assert np.max(error) <= 4 * max(np.max(lapack), EPSILON)


def residual(a, x, b):
    wide = np.promote_types(a.dtype, np.longdouble)
    return size(a.astype(wide) @ np.asarray(x, wide) - b) / (size(a) * size(x) + size(b))


@EACH_SIZE
def test_solve_and_lu(stack, n, dtype=np.float64):
    for a in hard(stack, n, dtype):
        for b in (draw(*stack, n, 1, dtype=dtype), draw(n, 6, dtype=dtype)):
            is_as_good(residual(a, linalg.solve(a, b), b), residual(a, np.linalg.solve(a, b), b))
            is_as_good(
                residual(a.mT, linalg.solve(td.asarray(a).mT, b), b), residual(a.mT, np.linalg.solve(a.mT, b), b)
            )
    a = draw(*stack, n, n, dtype=dtype)
    lu, pivots = linalg.lu_factor(a)
    expected = scipy.linalg.lu_factor(a)
    same(pivots, expected[1].astype(np.int32))
    agree(lu, expected[0])
    for actual, wanted in zip((linalg.det(a), *linalg.slogdet(a)), (np.linalg.det(a), *np.linalg.slogdet(a))):
        np.testing.assert_allclose(actual, wanted, 1e-11)


@EACH_SIZE
def test_cholesky(stack, n, dtype=np.float64):
    root = conditioned(stack, n, n, 1e6, dtype)
    a = root @ adjoint(root)
    a = (a + adjoint(a)) / 2
    found, expected = linalg.cholesky(a).numpy(), np.linalg.cholesky(a)
    same(found, np.tril(found))
    is_as_good(*(size(x @ adjoint(x) - a) / size(a) for x in (found, expected)))


@EACH_SIZE
@pytest.mark.parametrize("lower", [False, True])
def test_triangular(stack, n, lower, dtype=np.float64):
    a = draw(*stack, n, n, dtype=dtype) + 3 * np.eye(n)
    for unit, k, view in (False, 1, False), (True, 2, True), (False, 37, True), (True, 5, False):
        b, triangle = draw(*stack, n, k, dtype=dtype), np.tril(a) if lower else np.triu(a)
        littered = np.where((triangle == 0) | (unit & np.eye(n, dtype=bool)), np.nan, a)
        triangle = np.where(unit & np.eye(n, dtype=bool), 1, triangle)
        given = td.asarray(littered.mT).mT if view else littered
        x = linalg.solve_triangular(given, b, lower=lower, unit_diagonal=unit)
        is_as_good(
            residual(triangle, x, b), residual(triangle, scipy.linalg.solve_triangular(triangle, b, lower=lower), b)
        )


@pytest.mark.parametrize(
    "shape", [(1, 1), (6, 4), (7, 3, 5), (5, 20, 9), (13, 13), (300, 7), (2, 50, 130), (150, 110)], ids=str
)
@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_qr(shape, mode, dtype=np.float64):
    x = draw(*shape, dtype=dtype)
    for actual, expected in zip(linalg.qr(x, mode=mode), np.linalg.qr(x, mode)):
        agree(actual, expected)
    for scale in (1, 1e-290, 1e290):
        a = conditioned(shape[:-2], *shape[-2:], 1e14, dtype) * scale
        a[..., shape[-1] // 2] *= shape[-1] < 3
        pairs = [list(map(np.asarray, linalg.qr(a, mode=mode))), np.linalg.qr(a, mode)]
        is_as_good(*(size(q @ r - a) / size(a) for q, r in pairs))
        is_as_good(*(size(adjoint(q) @ q - np.eye(q.shape[-1])) for q, _ in pairs))


@pytest.mark.parametrize(("stack", "n"), [((), 1), ((), 2), ((50,), 3), ((), 12), ((5,), 16), ((), 25)], ids=str)
def test_eigh(stack, n, dtype=np.float64):
    basis = np.linalg.qr(draw(*stack, n, n, dtype=dtype)).Q
    spectra = np.linspace(-1, 2, n), np.geomspace(1e-15, 1, n), np.arange(n) // 2, np.arange(n) == 0
    for spectrum, scale in zip(spectra, (1, 1e300, 1e-290, 1)):
        a = basis * spectrum @ adjoint(basis) * scale
        a = a / 2 + adjoint(a) / 2
        pairs = [list(map(np.asarray, linalg.eigh(a))), np.linalg.eigh(a)]
        is_as_good(*(size(a @ v - v * w[..., None, :]) / np.maximum(size(a), 1e-300) for w, v in pairs))
        is_as_good(*(size(adjoint(v) @ v - np.eye(n)) for _, v in pairs))
        agree(pairs[0][0] / scale, pairs[1][0] / scale, 1e-14)
        agree(linalg.eigvalsh(a) / scale, pairs[1][0] / scale, 1e-14)


@pytest.mark.parametrize(("stack", "n"), [((), 3), ((5,), 9)], ids=str)
def test_complex_matrices(stack, n):
    test_solve_and_lu(stack, n, np.complex128)
    test_cholesky(stack, n, np.complex128)
    test_triangular(stack, n, True, np.complex128)
    test_qr((*stack, n + 2, n), "reduced", np.complex128)
    test_eigh(stack, n, np.complex128)


@pytest.mark.parametrize("machine", machines.MACHINES[2:], ids=lambda machine: f"{machine.vector_bytes} bytes")
def test_other_machines(machine):
    with machines.compiled_for(machine):
        test_solve_and_lu((2,), 35)
        test_cholesky((), 41)
        test_cholesky((9,), 4)
        test_triangular((), 35, False)
        test_qr((37, 21), "complete")


def test_threads_change_no_bit():
    a, stack = draw(512, 512), draw(5000, 3, 3)
    results = []
    for count in (1, 5):
        with on_threads(count):
            function = td.jit(
                lambda a, s: (linalg.inv(a), linalg.cholesky(a @ a.T), linalg.qr(a), linalg.eigh(s + s.mT))
            )
            results.append([x.numpy().tobytes() for x in td.tree.leaves(function(a, stack))])
    assert results[0] == results[1]


def test_dynamic_sizes():
    def results(a, b):
        return linalg.solve(a, b), linalg.slogdet(a).logabsdet, linalg.cholesky(a @ a.mT), linalg.qr(b).R

    open_sizes, open_stack = td.jit(results, dynamic=True), td.jit(results, dynamic={0: (0,), 1: (0,)})
    for function, count, n in (open_sizes, 2, 30), (open_sizes, 3, 7), (open_stack, 9, 3), (open_stack, 2, 3):
        a, b = draw(count, n, n) + 9 * np.eye(n), draw(count, n, 5)
        expected = np.linalg.solve(a, b), np.linalg.slogdet(a)[1], np.linalg.cholesky(a @ a.mT), np.linalg.qr(b).R
        td.tree.map(agree, function(a, b), expected)


@pytest.mark.parametrize("n", [4, 40])
def test_a_loop_of_factorisations_has_no_host_step_and_factors_once(n):
    def loss(a):
        def step(x, _):
            return linalg.solve(a + td.outer(x, x), x) * linalg.slogdet(a @ a.T + td.diag(x)).sign, None

        return td.scan(step, td.ones(n, a.dtype), length=3)[0].sum()

    assert "host" not in td.jit(td.grad(loss)).trace(draw(n, n)).explain()
    plan = td.jit(td.grad(lambda a: linalg.solve(a, a[0]).sum() * linalg.slogdet(a)[1])).trace(draw(n, n)).explain()
    assert plan.count("blocked_lu [") == (n == 40)


def test_single_precision_is_computed_in_double():
    for n in (6, 30):
        a = conditioned((), n, n, 1e6).astype(np.float32)
        np.testing.assert_allclose(linalg.inv(a), np.linalg.inv(a.astype(np.float64)), 2e-7)


@pytest.mark.parametrize("n", [2, 3, 4, 7, 25])
def test_eigenvectors_have_lapacks_signs(n):
    """Of which a few depend on whether rounding calls for one more step."""
    x = draw(200, n, n)
    for a in (x + x.mT, x @ x.mT, np.diag(np.arange(n) % 3 - 1.0), 2 * np.eye(n) + np.eye(n, k=1) + np.eye(n, k=-1)):
        assert ((linalg.eigh(a).eigenvectors.numpy() * np.linalg.eigh(a).eigenvectors).sum(-2) > 0.99).mean() > 0.97


@pytest.mark.parametrize("options", [{}, {"dynamic": True}], ids=str)
def test_singular_matrices_of_small_integers_are_found(options):
    for a in np.array([[1.0, 2], [3, 6]]), np.array([[2.0, 4], [3, 6]]), np.arange(1.0, 10).reshape(3, 3):
        assert td.jit(linalg.det, **options)(a).item() == td.jit(linalg.slogdet, **options)(a).sign.item() == 0
        with pytest.raises(linalg.LinAlgError):
            td.eval(td.jit(linalg.inv, **options)(a))


def test_small_determinants_near_rank_one():
    """The textbook expansion has no right digit here."""
    a = conditioned((50,), 3, 3, 1, np.float64) * [1, 1e-9, 1e-9] @ conditioned((), 3, 3, 1)
    with mpmath.workdps(60):
        exact = [float(mpmath.det(mpmath.matrix(x.tolist()))) for x in a]
    np.testing.assert_allclose(linalg.det(a), exact, 1e-5)
    np.testing.assert_allclose(linalg.det(np.diag([1e300, 1e-200, 1e-200])), 1e-100, 1e-13)


def test_a_determinant_whose_partial_products_leave_the_range():
    for scales in [1e200, 1e200, 1e-200, -1e-200], [1e-200, 1e-200, 1e200, -1e200]:
        np.testing.assert_allclose(linalg.det(np.stack([np.diag(scales), np.eye(4)] * 3)), [-1, 1] * 3, 1e-12)


@pytest.mark.parametrize("n", [3, 20, 70])
@pytest.mark.parametrize("name", ["inv", "cholesky", "triangular", "lu_solve", "cho_solve", "tridiagonal"])
def test_only_the_bad_matrix_is_spoiled_or_named(name, n):
    function = {
        "triangular": lambda a, **check: linalg.solve_triangular(a, a[..., :1], **check),
        "lu_solve": lambda a, **check: linalg.lu_solve(linalg.lu_factor(a), a, **check),
        "cho_solve": lambda a, **check: linalg.cho_solve(a, a, **check),
        "tridiagonal": lambda a, **check: linalg.tridiagonal_solve(
            *[linalg.diagonal(a) * k for k in (0, 1, 0)], a, **check
        ),
    }.get(name) or getattr(linalg, name)
    good = np.eye(n) * np.arange(1.0, 7).reshape(2, 3, 1, 1)
    a = good.copy()
    a[1, 1:, n - 2, n - 2] = 0
    expected = function(good).numpy().copy()
    expected[1, 1:] = np.nan
    same(function(a, check=False), expected)
    places = {
        "number 4 of the stack is": function,
        "number 1 of the stack in lane 1 is": td.vmap(function),
        "that of lane 4 is": td.jit(td.vmap(td.vmap(function))),
    }
    for words, transformed in places.items():
        with pytest.raises(linalg.LinAlgError, match=rf"{words}.*test_native\.py"):
            td.eval(transformed(a))


@pytest.mark.parametrize("name", "svdvals eigvalsh eigvals pinv cond".split())
def test_iterations_without_a_check(name):
    a = np.stack([np.diag([3.0, 1]), np.full((2, 2), np.nan)])
    found = getattr(linalg, name)(a, check=False).numpy()
    agree(found[0], getattr(np.linalg, name)(a[0]))
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize("target", [None, "aarch64"])
def test_in_c(target, tmp_path):
    if missing := missing_tools(target):
        pytest.skip(f"needs {' and '.join(missing)}")

    def results(xp, large, small):
        squares = large @ large.mT, small @ small.mT
        own = xp.linalg.qr(large)[1], xp.linalg.det(small), xp.linalg.eigvalsh(squares[1])
        return [*map(xp.linalg.inv, (large, small)), *map(xp.linalg.cholesky, squares), *own]

    large, small = draw(70, 70) + 12 * np.eye(70), draw(5, 3, 3)
    built = Built(td.jit(lambda *xs: results(td, *xs)).trace(large, small), tmp_path, target)
    expected = results(np, large, small)
    td.tree.map(agree, list(built.run([large, small], expected).outputs), expected)
    small[3] = 0
    assert built.run([large, small], expected).status != 0
