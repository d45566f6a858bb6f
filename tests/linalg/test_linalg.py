"""`td.linalg` against NumPy and finite differences. The op table has the plain real cases."""

import math
from itertools import permutations

import numpy as np
import pytest
import scipy.linalg

import treadle as td
from tests.support.helpers import normal, reference, same
from treadle import linalg

REAL_AND_COMPLEX = pytest.mark.parametrize("dtype", [np.float64, np.complex128])
SHAPES = pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)], ids=str)
STEP = 1e-6


def draw(*shape, dtype=np.float64, seed=0):
    x = normal(*shape, dtype=np.float64, seed=seed)
    return (x + 1j * normal(*shape, dtype=np.float64, seed=seed + 100) if np.dtype(dtype).kind == "c" else x).astype(
        dtype
    )


def adjoint(x):
    return np.asarray(x).conj().mT


def positive(x):
    return x @ adjoint(x) + np.eye(x.shape[-1], dtype=x.dtype)


def agree(actual, expected, tolerance=1e-11):
    assert np.shape(actual) == np.shape(expected)
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def check_derivatives(function, x, order=2):
    """Both modes against finite differences, and then the same for the pullback, and so on."""
    direction = draw(*x.shape, dtype=x.dtype, seed=order)
    ahead, behind = (td.tree.leaves(function(td.asarray(x + sign * STEP * direction))) for sign in (1, -1))
    slopes = [(a.numpy() - b.numpy()) / (2 * STEP) for a, b in zip(ahead, behind)]
    weights = [draw(*slope.shape, dtype=slope.dtype, seed=7) for slope in slopes]

    def leaves(x):
        return td.tree.leaves(function(x))

    def pulled(x):
        return td.vjp(leaves, x)[1](weights)[0]

    for tangent, slope in zip(td.jvp(leaves, (x,), (direction,))[1], slopes, strict=True):
        agree(tangent, slope, 1e-6)
    expected = sum((w * slope).real.sum() for w, slope in zip(weights, slopes))
    assert (pulled(x).numpy() * direction).real.sum() == pytest.approx(expected, rel=1e-5, abs=1e-6)
    if order > 1:
        check_derivatives(pulled, x, order - 1)


@pytest.mark.parametrize("name", "inv det slogdet cholesky eigvalsh svdvals pinv qr cond matrix_rank".split())
def test_complex_values(name, mode):
    x = draw(2, 3, 3, dtype=np.complex128)
    x = positive(x) if name in ("cholesky", "eigvalsh") else x
    found, expected = mode(getattr(linalg, name))(x), getattr(np.linalg, name)(x)
    assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
    for actual, wanted in zip(td.tree.leaves(found), td.tree.leaves(expected), strict=True):
        agree(actual, wanted)
        assert actual.dtype == (td.int32 if name == "matrix_rank" else wanted.dtype)


@REAL_AND_COMPLEX
@SHAPES
@pytest.mark.parametrize("full", [False, True])
def test_svd_and_qr_rebuild_the_matrix(dtype, shape, full):
    x = draw(2, *shape, dtype=dtype)
    u, s, vh = map(np.asarray, linalg.svd(x, full_matrices=full))
    q, r = map(np.asarray, linalg.qr(x, mode="complete" if full else "reduced"))
    expected = [*np.linalg.svd(x, full), *np.linalg.qr(x, "complete" if full else "reduced")]
    assert [(y.shape, y.dtype) for y in (u, s, vh, q, r)] == [(y.shape, y.dtype) for y in expected]
    agree(u[..., : min(shape)] * s[:, None] @ vh[:, : min(shape)], x)
    agree(q @ r, x)
    same(r, np.triu(r))
    for basis in (u, adjoint(vh), q):
        agree(adjoint(basis) @ basis, np.stack([np.eye(basis.shape[-1])] * 2))


@REAL_AND_COMPLEX
def test_eigenvectors(dtype):
    x = draw(2, 4, 4, dtype=dtype)
    for a, (w, v) in ((x, linalg.eig(x)), (positive(x), linalg.eigh(positive(x)))):
        agree(a @ v.numpy(), v.numpy() * w.numpy()[:, None])
        agree(np.linalg.norm(v.numpy(), axis=-2), np.ones((2, 4)))
    agree(linalg.eigvals(x), np.linalg.eigvals(x))
    agree(linalg.cholesky(positive(x), upper=True), np.linalg.cholesky(positive(x), upper=True))


@pytest.mark.parametrize("name", "inv det slogdet cholesky eigh eigvalsh eig svdvals".split())
def test_complex_derivatives(name):
    x = draw(3, 3, dtype=np.complex128)
    check_derivatives(getattr(linalg, name), positive(x) if name == "cholesky" else x)


@REAL_AND_COMPLEX
@SHAPES
@pytest.mark.parametrize(
    "function", [linalg.qr, lambda x: linalg.svd(x, full_matrices=False), linalg.pinv], ids=["qr", "svd", "pinv"]
)
@pytest.mark.slow
def test_derivatives_of_every_shape(function, shape, dtype):
    check_derivatives(function, draw(*shape, dtype=dtype), 1 if shape == (3, 3) else 2)


def test_derivatives_of_complex_eigenvalues_of_a_real_matrix():
    check_derivatives(linalg.eig, np.array([[0.3, -2, 0.1], [1, 0.2, 0.4], [0.5, 0.1, 3]]))


def test_derivatives_of_complex_systems():
    def systems(x):
        a, b = x[:, :3], x[:, 3:]
        return linalg.solve(a, b), linalg.solve_triangular(a, b, unit_diagonal=True), linalg.lstsq(b, a)[:2]

    check_derivatives(systems, draw(3, 5, dtype=np.complex128))


def leibniz(x):
    """The determinant as a polynomial."""
    size = len(x)
    terms = (
        round(np.linalg.det(np.eye(size)[list(p)])) * math.prod(x[i, j] for i, j in enumerate(p))
        for p in permutations(range(size))
    )
    return sum(terms)


@REAL_AND_COMPLEX
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_det_has_every_derivative_at_singular_matrices(rank, dtype):
    exact = np.diag([2, -3, 0]).astype(dtype) * (np.arange(3) < rank)
    for x in (exact, draw(3, rank, dtype=dtype) @ draw(rank, 3, dtype=dtype)):
        check_derivatives(linalg.det, x, 4)


def test_hessian_of_det_in_a_stack_with_singular_and_badly_scaled_matrices():
    x = np.stack([np.ones((3, 3)), draw(3, 3), np.arange(9.0).reshape(3, 3)])
    agree(td.vmap(td.hessian(linalg.det))(x), td.vmap(td.hessian(leibniz))(x).numpy())
    x[1] *= [1e-30, 1e30, 1]
    np.testing.assert_allclose(td.vmap(td.grad(linalg.det))(x), td.vmap(td.grad(leibniz))(x), 1e-12, 1e-40 + 1e-14)


@pytest.mark.parametrize(
    "values",
    [linalg.eigvalsh, linalg.svdvals, lambda x: linalg.eigh(x).eigenvalues, lambda x: linalg.svd(x).S],
    ids=["eigvalsh", "svdvals", "eigh", "svd"],
)
def test_repeated_values_have_gradients(values, mode):
    x = np.eye(3) * 2 + 1
    agree(mode(td.grad(lambda x: (values(x) ** 2).sum()))(x), 2 * x)


def test_vectors_of_repeated_values_have_no_finite_gradient():
    assert not np.isfinite(td.grad(lambda x: linalg.eigh(x).eigenvectors.sum())(np.eye(2))).all()


def test_pinv_at_repeated_values_and_at_a_lower_rank():
    check_derivatives(linalg.pinv, np.eye(3, 2))
    check_derivatives(lambda x: linalg.pinv(x, rtol=1e-3), np.eye(3, 2), 1)
    check_derivatives(lambda x: linalg.pinv(x[:4] @ x[4:].T), draw(7, 2))


@REAL_AND_COMPLEX
@pytest.mark.parametrize("shape", [(4, 3), (3, 4)])
def test_pinv_that_drops_a_large_value(shape, dtype):
    u, _, vh = np.linalg.svd(draw(*shape, dtype=dtype), full_matrices=False)
    x = u * [3, 2, 1] @ vh
    agree(linalg.pinv(x, rtol=0.5), np.linalg.pinv(x, rtol=0.5))
    check_derivatives(lambda x: linalg.pinv(x, rtol=0.5), x)


def test_only_the_vectors_that_complete_a_basis_refuse_a_derivative(mode):
    x = draw(4, 2)
    for function in (
        lambda x: linalg.svd(x).U,
        lambda x: linalg.svd(x.T).Vh,
        lambda x: linalg.qr(x, mode="complete").Q,
    ):
        with pytest.raises(NotImplementedError, match=r"full_matrices=False.*test_linalg\.py"):
            mode(td.grad(lambda x, function=function: function(x).sum()))(x)
        with pytest.raises(NotImplementedError):
            td.jvp(mode(function), (x,), (x,))
    check_derivatives(mode(lambda x: (linalg.svd(x)[1:], linalg.qr(x, mode="complete").R)), x, 1)


def test_gradients_after_a_chain_long_enough_to_be_evaluated_unasked():
    x = positive(draw(3, 3))

    def logdet(x, links):
        for _ in range(links):
            x = x * 1.0
        return 2 * td.log(linalg.diagonal(linalg.cholesky(x))).sum()

    for links in range(480, 516, 5):
        agree(td.grad(logdet)(x, links), np.linalg.inv(x))


def test_inside_a_loop_under_both_transforms():
    def iterate(a):
        return td.scan(
            lambda x, _: (linalg.solve(a, x) * linalg.det(linalg.qr(a).R), None), td.ones(3, a.dtype), length=3
        )[0]

    check_derivatives(td.jit(td.vmap(iterate)), draw(2, 3, 3))


def test_nested_batches_that_share_the_matrix_at_one_level(mode):
    a, b, tolerances = draw(2, 3, 3), draw(2, 3), np.array([0.01, 0.5])

    def total(a, b, rtol):
        return (linalg.solve(a, b) * (linalg.pinv(a, rtol=rtol) @ b)).sum() * linalg.det(a * b)

    def batched(a):
        return td.vmap(td.vmap(total, (None, 0, 0)), (0, None, None))(a, b, tolerances)

    def expected(a, b, rtol):
        return np.linalg.solve(a, b) @ np.linalg.pinv(a, rtol=rtol) @ b * np.linalg.det(a * b)

    agree(mode(batched)(a), np.array([[expected(x, *pair) for pair in zip(b, tolerances)] for x in a]))
    check_derivatives(mode(batched), a, 1)


FAILING = {
    "solve": lambda x: linalg.solve(x, td.ones(2)),
    "solve_triangular": lambda x: linalg.solve_triangular(x, td.ones(2)),
    "inv": linalg.inv,
    "matrix_power": lambda x: linalg.matrix_power(x, -2),
    "cholesky": linalg.cholesky,
}


@pytest.mark.parametrize("name", FAILING)
def test_a_singular_matrix_raises_when_awaited(name, mode):
    x = td.asarray([[[2.0, 0], [0, 1]], [[1, 0], [0, 0]]])
    result = mode(lambda x: FAILING[name](x)[0])(x)
    with pytest.raises(linalg.LinAlgError, match=rf"{name} needs .* number 1 of the stack.*test_linalg\.py:\d+"):
        result.tolist()
    with reference(), pytest.raises(np.linalg.LinAlgError, match="this one"):
        mode(FAILING[name])(x[1]).tolist()


@pytest.mark.parametrize("name", "svd svdvals eigh eigvalsh eig eigvals pinv matrix_rank cond cholesky".split())
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_iterations_refuse_what_is_not_finite(name, value):
    x = np.eye(3)
    x[1, 0] = value
    with pytest.raises(linalg.LinAlgError, match=f"{name} needs a finite"):
        td.eval(getattr(linalg, name)(x))


def test_direct_methods_pass_on_what_is_not_finite():
    x = np.array([[np.nan, 1, 0], [2, np.inf, 0], [0, 0, 1]], np.float32)
    for result in (linalg.det(x), linalg.inv(x), linalg.qr(x).R, td.hessian(linalg.det)(x), linalg.cond(x, 1)):
        assert np.isnan(result).any()
    same(linalg.det(np.eye(2, dtype=np.float32) * 1e30), np.float32(np.inf))
    assert [y.item() for y in linalg.slogdet(np.ones((2, 2)))] == [0, -np.inf]


def test_a_gradient_raises_though_the_value_is_unused(mode):
    with pytest.raises(linalg.LinAlgError):
        td.eval(mode(td.grad(lambda b: linalg.solve(td.ones((2, 2)), b).sum()))(td.ones(2)))
    with pytest.raises(linalg.LinAlgError):
        td.eval(mode(td.grad(lambda x: linalg.svdvals(x).sum()))(td.full((2, 2), td.nan)))


@pytest.mark.parametrize("name", ["inv", "cholesky"])
def test_lanes_and_branches_that_are_not_taken_do_not_raise(name, mode):
    def guarded(x):
        return td.cond(x[0, 0] > 0, lambda x: FAILING[name](x).sum(), td.sum, x)

    x = np.stack([np.diag([4.0, 1]), np.zeros((2, 2))])
    agree(mode(guarded)(x[1]), 0.0)
    agree(mode(td.vmap(guarded))(x), np.array([getattr(np.linalg, name)(x[0]).sum(), 0]))
    expected = np.stack([td.grad(guarded)(x[0]), np.ones((2, 2))])
    agree(mode(td.vmap(td.grad(guarded)))(x), expected)
    agree(mode(td.grad(lambda x: td.vmap(guarded)(x).sum()))(x), expected)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0), (0, 3), (2, 3, 0)], ids=str)
def test_empty_shapes(shape, mode):
    x = np.zeros(shape, np.float32)
    square = "inv det slogdet cholesky eigh eigvalsh".split() if shape[-1] == shape[-2] else []
    for name in [*square, *"svd svdvals qr pinv matrix_norm vector_norm".split()]:
        found, expected = mode(getattr(linalg, name))(x), getattr(np.linalg, name)(x)
        for actual, wanted in zip(td.tree.leaves(found), td.tree.leaves(expected), strict=True):
            same(actual, wanted)
    same(linalg.matrix_rank(x), np.zeros(shape[:-2], np.int32))
    if square:
        same(linalg.solve(x, np.ones(shape[-1], np.float32)), np.zeros(shape[:-1], np.float32))
        same(td.grad(lambda x: linalg.det(x).sum())(x), x)
        assert linalg.eig(x).eigenvectors.numpy().shape == shape


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16, td.int8, td.complex64])
def test_dtypes(dtype):
    x = np.array([[100, 20], [20, 90]])
    inexact = td.float32 if dtype is td.int8 else dtype
    real = td.float32 if dtype is td.complex64 else inexact
    for name, wanted in {"inv": inexact, "cholesky": inexact, "eigvalsh": real, "norm": real, "cond": real}.items():
        result = getattr(linalg, name)(td.asarray(x, dtype))
        assert result.dtype == wanted
        np.testing.assert_allclose(result.astype(td.complex128), getattr(np.linalg, name)(x), 2**-8)
    assert linalg.eigvals(td.asarray(x, dtype)).dtype == td.complex64


@pytest.mark.parametrize("lower", [False, True])
def test_large_triangular_systems(lower):
    a, b = draw(150, 150) + 30 * np.eye(150), draw(2, 150, 3)
    expected = np.stack([scipy.linalg.solve_triangular(a, part, lower=lower) for part in b])
    agree(linalg.solve_triangular(a, b, lower=lower), expected)
    agree(linalg.solve_triangular(np.stack([a, a]), b[0], lower=lower), expected[[0, 0]])


@pytest.mark.parametrize("shapes", [((5, 3), (5,)), ((2, 4), (2, 3))], ids=str)
def test_lstsq(shapes):
    a, b = (draw(*shape) for shape in shapes)
    a[:, 1] = a[:, 0]
    found, (x, _, rank, s) = linalg.lstsq(a, b), np.linalg.lstsq(a, b)
    for actual, expected in zip(found, (x, np.atleast_1d(((a @ x - b) ** 2).sum(0)), rank, s), strict=True):
        agree(actual, expected)


def test_lstsq_leaves_a_small_residual_when_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 40), 16)
    assert linalg.lstsq(a, a.sum(1)).residuals.item() < 1e-24


def test_a_tolerance_for_each_matrix():
    same(linalg.matrix_rank(np.stack([np.diag([4.0, 2, 1])] * 2), rtol=np.array([0.1, 0.6])), np.int32([3, 1]))


@REAL_AND_COMPLEX
def test_norms(dtype):
    x = draw(3, 2, 3, dtype=dtype)
    for order in (0, 1, -1, 2, -2, 3, 0.5, np.inf, -np.inf):
        agree(linalg.vector_norm(x, axis=(2, 0), ord=order), np.linalg.vector_norm(x, axis=(2, 0), ord=order))
    for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf):
        agree(linalg.matrix_norm(x, ord=order), np.linalg.matrix_norm(x, ord=order))
        agree(linalg.norm(x, order, (2, 0), True), np.linalg.norm(x, order, (2, 0), True))
        agree(linalg.cond(x[:, 0], order), np.linalg.cond(x[:, 0], order))
    same(linalg.cond(np.zeros((2, 2), dtype)), np.inf)
    same(linalg.cond(np.ones((2, 2), dtype), "nuc"), np.inf)


def test_norms_at_the_ends_of_the_range():
    x = np.float32([[3e30, 4e30], [3e-30, 4e-30], [5, 12], [0, 0], [np.inf, 1], [np.nan, 1]])
    np.testing.assert_allclose(linalg.norm(x, axis=1), [5e30, 5e-30, 13, 0, np.inf, np.nan], 2e-7)
    np.testing.assert_allclose(linalg.norm(x[:4], 100, 1), [4e30, 4e-30, 12, 0], 1e-6)
    np.testing.assert_allclose(linalg.norm(x[:4], -100, 1), [3e30, 3e-30, 5, 0], 1e-6)
    agree(td.vmap(td.grad(linalg.norm))(x[:4]), np.array([[0.6, 0.8], [0.6, 0.8], [5 / 13, 12 / 13], [0, 0]]), 1e-6)
    agree(td.hessian(linalg.norm)(np.array([2.0, 0])), np.diag([0, 0.5]))


def test_integer_products_stay_exact():
    x = np.array([[1, 1], [1, 0]])
    for n in (0, 1, 6, 89):
        same(linalg.matrix_power(x, n), np.linalg.matrix_power(x, n))
    same(linalg.cross([1, 2, 3], [4, 5, 7]), np.int32([-1, 5, -3]))
    same(linalg.multi_dot([x[0], x, x, x[1]]), x[0] @ x @ x @ x[1])


def test_multi_dot_takes_the_cheap_order():
    tall, wide = td.ones((50, 2)), td.ones((2, 50))
    graph = td.jit(linalg.multi_dot).trace([tall, wide, tall]).graph
    assert [node.shape for node in graph.nodes() if node.op_type == "matmul"] == [(2, 2), (50, 2)]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: linalg.inv(x), td.ShapeError, "square"),
        (lambda x: linalg.svd(x[0]), td.ShapeError, "a matrix"),
        (lambda x: linalg.trace(x[0]), td.ShapeError, "a matrix"),
        (lambda x: linalg.solve(td.ones((2, 3, 3)), x), td.ShapeError, "stack of vectors"),
        (lambda x: linalg.lstsq(x, 1), td.ShapeError, "right-hand side"),
        (lambda x: linalg.qr(x, mode="r"), ValueError, "reduced"),
        (lambda x: linalg.pinv(x, rtol=x), td.ShapeError, "one tolerance"),
        (lambda x: linalg.matrix_power(x[:, :2], 0.5), td.DTypeError, "integer"),
        (lambda x: linalg.matrix_norm(x, ord=3), ValueError, "nuc"),
        (lambda x: linalg.vector_norm(x, ord="fro"), ValueError, "a number"),
        (lambda x: linalg.vector_norm(x[:0], ord=-np.inf), td.ShapeError, "at least one element"),
        (lambda x: linalg.norm(x[None], 2), td.AxisError, "one axis or two"),
        (lambda x: linalg.cross(x, x, axis=0), td.ShapeError, "size 3"),
        (lambda x: linalg.outer(x, x), td.ShapeError, "two vectors"),
        (lambda x: linalg.multi_dot([x, x]), td.ShapeError, "inner sizes"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=rf"{text}.*test_linalg\.py"):
        call(td.ones((2, 3)))
