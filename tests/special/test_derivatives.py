"""Derivatives of the special functions against mpmath's, in the tails and at the ends of their domains too."""

import mpmath as mp
import numpy as np
import pytest

import treadle as td
from tests.special.test_accuracy import CASES, TAILS
from tests.support.helpers import reference
from tests.support.onnx_runs import exported

ORACLES = {case.name: case.oracle for case in CASES + TAILS if not case.leading}
REAL = [-30, -8.5, -1.5, 1e-3, 0.7, 7.9, 8.1, 30]
CHANCES = [1e-20, 1e-3, 0.3, 0.6, 0.9999]
GAMMA = [(1e-8, 0.5), (0.3, 1e-9), (0.5, 3), (1, 1e-8), (1, 4), (3, 2.5), (3, 60), (20, 20), (20, 50), (900, 870)]
BETA = [(1e-6, 2, 0.1), (2, 1e-6, 0.9), (0.7, 0.6, 0.5), (1, 3, 0.2), (3, 2, 0.3), (3, 2, 0.99), (40, 900, 0.05)]
POINTS = {
    **dict.fromkeys(["gammaln", "gamma", "digamma"], (-20.3, -0.4, 1e-4, 1, 2.5, 8, 100)),
    **dict.fromkeys(["i0", "i1", "i0e", "i1e", "expit"], REAL),
    "ndtr": [-30, -1.5, 0.7, 8],
    **dict.fromkeys(["erfinv", "erfcinv", "ndtri", "logit"], CHANCES),
    "erfcx": [-20, -1, 0, 0.5, 5, 100, 1e6],
    "log_ndtr": [-1e3, -40, -3, 0, 2, 30],
    "betaln": [(0.1, 0.2), (3, 3), (1e9, 0.5), (2, 1e-9), (40, 500), (-1.5, 4.2)],
    "gammainc": GAMMA,
    "gammaincc": GAMMA,
    "betainc": [*BETA, (1.2e4, 1e4, 0.546)],
}


def derivative(name, orders):
    """Elementwise, and in the two modes by turns."""

    def forward(f, n):
        return lambda *xs: td.jvp(lambda x: f(*xs[:n], x, *xs[n + 1 :]), [xs[n]], [td.ones_like(xs[n])])[1]

    def backward(f, n):
        return td.grad(lambda *xs: f(*xs).sum(), n)

    function = getattr(td.special, name)
    for turn, position in enumerate(n for n, order in enumerate(orders) for _ in range(order)):
        function = (forward if turn % 2 else backward)(function, position)
    return function


def worst_error(name, orders):
    points = np.array(POINTS[name], np.float64).reshape(len(POINTS[name]), -1)
    with mp.workprec(120):
        exact = [float(mp.diff(ORACLES[name], list(map(mp.mpf, x)), orders)) for x in points]
    return np.max(abs(derivative(name, orders)(*points.T).numpy() / exact - 1))


ORDERS = [
    *((name, (order,)) for name, points in POINTS.items() if np.ndim(points) == 1 for order in (1, 3)),
    *((name, orders) for name in ("betaln", "gammainc") for orders in [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2), (3, 0)]),
    *(("gammaincc", orders) for orders in [(1, 0), (0, 1)]),
    *(("betainc", orders) for orders in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1), (0, 0, 2)]),
]
#: Where a fitted polynomial is differentiated, each order costs about a digit.
BOUNDS = {1: 1e-13, 2: 1e-12, 3: 1e-11}


@pytest.mark.parametrize(("name", "orders"), ORDERS, ids=str)
def test_against_mpmath(name, orders):
    assert worst_error(name, orders) < BOUNDS[sum(orders)]


def at(name, orders, *point):
    return derivative(name, orders)(*(np.array(x, np.float64) for x in point)).tolist()


def test_at_the_ends_of_the_domain():
    assert at("xlogy", (0, 1), [0, 0], [0, 2]) == at("xlog1py", (0, 1), [0, 0], [-1, 2]) == [0, 0]
    assert at("xlogy", (1, 0), [0, 0], [0, 2]) == [0, np.log(2)]
    assert at("log_ndtr", (1,), [-1e200, 50, np.inf]) == pytest.approx([1e200, 0, 0])
    assert at("i1", (1,), 0) == at("i1e", (1,), 0) == at("i0", (2,), 0) == 0.5 and at("i0e", (1,), 0) == 0
    shapes, zeros = [0.5, 1, 2, 3, 30], [0] * 5
    assert at("gammainc", (0, 1), shapes, zeros) == [np.inf, 1, 0, 0, 0]
    assert at("gammainc", (0, 2), shapes[1:], zeros[1:]) == pytest.approx([-1, 1, 0, 0])
    assert at("gammainc", (1, 0), shapes, zeros) == at("gammainc", (1, 0), shapes, [np.inf] * 5) == zeros
    assert at("gammainc", (1, 0), [0, 0], [1, 3]) == pytest.approx([-float(mp.e1(1)), -float(mp.e1(3))])
    assert at("betainc", (0, 0, 1), [1, 2, 3, 3], [4, 4, 1, 20], [0, 0, 1, 1]) == pytest.approx([4, 0, 3, 0])


def test_outside_the_domain_they_are_nan_and_not_zero():
    found = [at("gammainc", orders, [-1, 2], [2, -1]) for orders in [(1, 0), (0, 1)]]
    found += [at("betainc", orders, [-1, 2], [2, 2], [0.5, 2]) for orders in [(1, 0, 0), (0, 0, 1)]]
    assert np.isnan(found).all()


def test_an_array_of_orders_has_derivatives_in_x():
    orders, x = np.arange(4), np.array([0.5, 1, 2, -2.3])
    expected = [float(mp.polygamma(n + 1, y)) for n, y in enumerate(x)]
    np.testing.assert_allclose(td.grad(lambda x: td.special.polygamma(orders, x).sum())(x), expected, 1e-13)


@pytest.mark.any_device
def test_loops_on_jets_agree_on_every_backend(tmp_path):
    function, (a, x) = derivative("gammainc", (1, 0)), np.array(GAMMA).T
    expected = function(a, x).numpy()
    with reference():
        np.testing.assert_allclose(function(a, x), expected, 1e-12)
    np.testing.assert_allclose(exported(lambda a, x: function(a, x), a, x)[0], expected, 1e-12)
    td.jit(function).trace(a, x).dump(tmp_path / "slope")
    np.testing.assert_array_equal(td.load_program(tmp_path / "slope")(a, x), expected)


if __name__ == "__main__":
    for row in ORDERS:
        print(*row, f"{worst_error(*row):.0e}", flush=True)
