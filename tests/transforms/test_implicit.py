"""`custom_root` and `custom_linear_solve`, against closed forms and NumPy."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal


def bisect(f, guess):
    """A solver whose own derivative is zero."""

    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        return td.where(f(middle) < 0, middle, ends[0]), td.where(f(middle) < 0, ends[1], middle)

    return td.fori_loop(0, 60, halve, (0 * guess, 10 * guess))[0]


def cube_root(a):
    return td.custom_root(lambda x: x**3 - a, td.ones_like(a), bisect, lambda g, y: y / g(1.0))


@pytest.mark.parametrize("outer", [td.grad, td.jacfwd])
@pytest.mark.parametrize("inner", [td.grad, td.jacfwd])
def test_a_root_has_the_derivatives_of_its_equation(inner, outer, mode):
    a = np.array([8.0, 3.0])
    close(mode(td.vmap(cube_root))(a), np.cbrt(a), 1e-12)
    close(mode(td.vmap(inner(cube_root)))(a), np.cbrt(a) / (3 * a), 1e-12)
    close(mode(outer(inner(cube_root)))(np.array(3.0)), -2 / 9 * a[1] ** (-5 / 3), 1e-12)
    close(td.grad(lambda a: td.vmap(mode(cube_root))(a).sum())(a), np.cbrt(a) / (3 * a), 1e-12)


def test_a_root_of_a_tree_with_aux_a_ref_and_a_solver_in_scipy(mode):
    from scipy.optimize import fsolve

    scale = td.Ref(np.array(2.0))

    def solution(p):
        def by_scipy(p):
            return dict(zip("xy", fsolve(lambda v: [v[0] * v[1] - p, v[0] - 2 * v[1]], [1, 1], xtol=1e-13)))

        def dense(g, y):
            matrix = td.jacfwd(lambda v: td.stack([*g({"x": v[0], "y": v[1]}).values()]))(td.zeros(2, td.float64))
            return dict(zip("xy", td.linalg.solve(matrix, td.stack([*y.values()]))))

        root, aux = td.custom_root(
            lambda v: {"x": v["x"] * v["y"] - p, "y": v["x"] - scale * v["y"]},
            {"x": p, "y": p},
            lambda f, guess: (td.pure_callback(by_scipy, guess, p), "ab".count("a")),
            dense,
            has_aux=True,
        )
        return root["x"], aux

    slope, aux = mode(td.grad(solution, has_aux=True))(np.array(3.0))
    close(slope, 1 / np.sqrt(6), 1e-9)
    assert aux.item() == 1


def iterated(matvec, b):
    """Richardson's iteration, for matrices near the identity. It stops by a test, which is no linear function of b."""
    return td.while_loop(lambda x: abs(b - matvec(x)).max() > 1e-14, lambda x: x + b - matvec(x), td.zeros_like(b))


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_linear_solve_has_the_derivatives_of_its_system(symmetric, mode):
    base, change, b = (normal(*shape, dtype=np.float64, seed=n) for n, shape in enumerate([(4, 4), (4, 4), (4,)]))
    base, change = ((x + x.T if symmetric else x) / 20 for x in (base, change))
    base += np.eye(4)

    def solved(t):
        options = {"symmetric": True} if symmetric else {"transpose_solve": iterated}
        return td.custom_linear_solve(lambda x: (base + t * change) @ x, td.exp(t) * b, iterated, **options).sum()

    x = np.linalg.solve(base, b)
    dx = np.linalg.solve(base, b - change @ x)
    ddx = np.linalg.solve(base, b - 2 * change @ dx)
    zero = td.zeros((), td.float64)
    close(mode(solved)(zero), x.sum(), 1e-12)
    for inner in (td.grad, td.jacfwd):
        close(mode(td.vmap(inner(solved)))(np.zeros(2)), [dx.sum()] * 2, 1e-11)
        for outer in (td.grad, td.jacfwd):
            close(mode(outer(inner(solved)))(zero), ddx.sum(), 1e-11)
    lanes = td.grad(lambda t: td.vmap(lambda t: td.cond(t < 1, solved, lambda t: t, t))(t).sum())
    close(mode(lanes)(np.array([0.0, 1e3])), [dx.sum(), 1], 1e-11)


def test_mistakes_are_named():
    def solved(b, solve=lambda matvec, b: b / 2, **options):
        return td.custom_linear_solve(lambda x: 2 * x, b, solve, **options).sum()

    b = td.ones(3)
    assert td.jvp(solved, (b,), (b,))[1].item() == 1.5
    with pytest.raises(td.TraceError, match="needs transpose_solve"):
        td.grad(solved)(b)
    with pytest.raises(td.ShapeError, match=r"solve of custom_linear_solve must give .*\[3\].*\[2\]"):
        solved(b, lambda matvec, b: b[1:])
    with pytest.raises(TypeError, match=r"\(result, aux\)"):
        solved(b, has_aux=True)
    with pytest.raises(td.TraceError, match="cannot write refs"):
        td.jit(lambda b: solved(b, lambda matvec, b: td.debug_print("") or b))(b)
    with pytest.raises(td.DTypeError, match="needs floats"):
        td.custom_root(lambda x: x, 1, bisect, bisect)
