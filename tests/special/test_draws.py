"""The draws with shape parameters, against scipy.stats."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import treadle as td
from tests.support.helpers import reference, same
from tests.support.onnx_runs import exported

KEY = np.array([0, 42], np.uint32)
COUNT = 100_000


def draw(name, *parameters, shape=COUNT, dtype=td.float64):
    return getattr(td.random, name)(shape, *parameters, key=KEY, dtype=dtype)


def assert_follows(draws, distribution):
    assert scipy.stats.kstest(np.asarray(draws), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(("gamma", [a]) for a in (0.02, 0.5, 1, 1.01, 7.5, 1e4)),
        *(("beta", pair) for pair in [(0.02, 0.5), (0.5, 0.5), (2, 5), (1e5, 3)]),
        *(("t", [df]) for df in (0.1, 1, 4.5, 1e9, np.inf)),
    ],
    ids=str,
)
def test_continuous_distributions(name, parameters):
    assert_follows(draw(name, *parameters), getattr(scipy.stats, name)(*parameters))


def test_huge_and_tiny_concentrations():
    assert_follows((draw("gamma", 1e22) - 1e22) / 1e11, scipy.stats.norm)
    for scale in (1e-6, 1e-300):  # nearly all the mass is at the corners, in proportion to the concentrations
        assert draw("beta", scale, 3 * scale).mean().item() == pytest.approx(0.25, abs=0.005)
        shares = draw("dirichlet", scale * np.array([1, 3, 4]), dtype=td.float32).numpy()
        np.testing.assert_allclose(shares.mean(0), [0.125, 0.375, 0.5], atol=0.005)


def test_dirichlet_has_beta_marginals():
    alpha = np.array([0.3, 2, 5])
    shares = draw("dirichlet", alpha).numpy()
    np.testing.assert_allclose(shares.sum(-1), 1, 1e-15)
    for column, a in zip(shares.T, alpha):
        assert_follows(column, scipy.stats.beta(a, alpha.sum() - a))


def test_multivariate_normal():
    mean, cov = np.array([1.0, -2]), np.array([[[2, -0.9], [-0.9, 1]], [[1, 0.5], [0.5, 4]]])
    stacked = draw("multivariate_normal", mean, cov, shape=(COUNT, 2)).numpy()
    for draws, matrix in [(draw("multivariate_normal", mean, cov[0]).numpy(), cov[0]), (stacked[:, 1], cov[1])]:
        distances = np.einsum("ni,ij,nj->n", draws - mean, np.linalg.inv(matrix), draws - mean)
        assert_follows(distances, scipy.stats.chi2(2))
        np.testing.assert_allclose(np.cov(draws.T), matrix, atol=0.05)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(("poisson", [lam]) for lam in (1e-3, 1, 9.99, 10, 47.5, 1e4, 1e15)),
        *(("binomial", pair) for pair in [(1, 0.3), (19, 0.5), (20, 0.5), (100, 0.97), (300, 0.8), (10**12, 3e-12)]),
        ("binomial", (10**12, 0.4)),
    ],
    ids=str,
)
def test_counts(name, parameters):
    """In bins of about equal chance, with finer ones in the tails."""
    law = (scipy.stats.poisson if name == "poisson" else scipy.stats.binom)(*parameters)
    draws = draw(name, *parameters, shape=10 * COUNT, dtype=td.int64).numpy()
    edges = np.unique(np.floor(law.mean() + law.std() * np.linspace(-4, 4, 41)))
    edges = edges[(law.cdf(edges) > 1e-5) & (law.sf(edges) > 1e-5)]
    expected = np.diff([0, *law.cdf(edges), 1]) * draws.size
    assert scipy.stats.chisquare(np.bincount(np.searchsorted(edges, draws)), expected).pvalue > 1e-3


def test_certain_counts():
    assert td.random.poisson(9, 0).tolist() == [0] * 9
    assert td.random.binomial(None, [0, 7, 7, 2**31 - 1], [0.5, 0, 1, 1]).tolist() == [0, 0, 7, 2**31 - 1]


def test_a_gamma_draw_moves_with_its_quantile():
    def quantile(a):
        return np.where(lower < 0.5, scipy.special.gammaincinv(a, lower), scipy.special.gammainccinv(a, upper))

    a = np.repeat([0.05, 0.7, 1, 3, 15, 17, 400], 40)
    slope = td.grad(lambda a: draw("gamma", a, shape=None).sum())
    x, step = draw("gamma", a, shape=None).numpy(), 1e-5 * a
    lower, upper = scipy.special.gammainc(a, x), scipy.special.gammaincc(a, x)
    ahead, behind = quantile(a + step), quantile(a - step)
    np.testing.assert_allclose(slope(a), (ahead - behind) / (2 * step), 1e-6)
    ahead, behind = quantile(a + 10 * step), quantile(a - 10 * step)
    curvature = td.jvp(slope, [a], [np.ones_like(a)])[1]
    np.testing.assert_allclose(curvature * a, (ahead - 2 * x + behind) / (100 * step**2) * a, 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("statistic", "at", "expected"),
    [
        (lambda a: draw("gamma", a), 1e12, 1),
        (lambda a: draw("beta", a, 3), 2.0, 3 / 25),
        (lambda a: draw("beta", a, 0.01), 0.01, 25),
        (lambda a: draw("dirichlet", td.stack([a, a * 0 + 1, a * 0 + 2]))[:, 1], 2.0, -1 / 25),
        (lambda df: draw("t", df) ** 2, 10.0, -2 / 64),
        (lambda v: draw("multivariate_normal", [0], v.reshape(1, 1)) ** 2, 3.0, 1),
    ],
)
def test_gradients_are_those_of_the_expectation(statistic, at, expected):
    assert td.grad(lambda x: statistic(x).mean())(np.array(at)).item() == pytest.approx(expected, rel=0.05)


def test_gradients_are_finite_where_draws_underflow():
    for name, more in [("gamma", []), ("beta", [1e-3]), ("dirichlet", [])]:
        gradient = td.grad(lambda a: (draw(name, a, *more, shape=None) ** 2).sum())  # noqa: B023
        assert np.isfinite(gradient(np.repeat([1e-300, 1e-30, 1e-4], 30)).numpy()).all()


def mixture(a, key):
    options = {"shape": (9, 3), "key": key}
    counts = td.random.poisson(lam=a, **options) + td.random.binomial(n=100, p=a / 50, **options)
    return td.random.gamma(a=a, **options) + td.random.beta(a=a, b=2, **options) + td.random.t(df=a, **options), counts


@pytest.mark.any_device
def test_every_way_of_running_gives_the_same_draws(tmp_path):
    a, keys = np.array([0.5, 3, 40], np.float32), td.random.split(KEY).numpy()
    expected = [x.numpy() for x in mixture(a, keys[1])]
    with reference():
        results = [[x.numpy() for x in mixture(a, keys[1])]]
    td.jit(mixture).trace(a, keys[1]).dump(tmp_path / "draws")
    results += [td.load_program(tmp_path / "draws")(a, keys[1]), exported(mixture, a, keys[1])]
    results.append([x[1] for x in td.vmap(mixture, (None, 0))(a, keys)])
    for floats, counts in results:
        np.testing.assert_allclose(floats, expected[0], 1e-6, 1e-6)
        same(counts, expected[1])


def test_shapes_dtypes_and_the_global_state():
    assert td.random.gamma(None, [[1], [2]]).shape == (2, 1) and td.random.beta((), [1, 2], [[1], [2]]).shape == (2, 2)
    assert (
        td.random.dirichlet(4, [1, 2, 3]).shape == td.random.multivariate_normal(4, [0] * 3, td.eye(3)).shape == (4, 3)
    )
    assert (td.random.t(2, 3).dtype, td.random.poisson(2, 3).dtype) == (td.float32, td.int32)
    assert td.random.gamma(2, 3, dtype=td.bfloat16).dtype == td.bfloat16 and td.random.gamma(0, 3).tolist() == []
    assert len(set(td.vmap(lambda a: td.random.gamma((), a))(td.ones(8)).tolist())) == 8


def test_bad_arrays_give_nan_in_floats():
    bad = np.array([0, -1, np.nan, 2])
    for draws in (td.random.gamma(None, bad), td.random.beta(None, 1, bad), td.random.t(None, bad)):
        assert td.isnan(draws).tolist() == [True, True, True, False]
    assert td.isnan(td.random.dirichlet((), bad)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: td.random.gamma(3, 0), ValueError, "gamma needs a finite a above 0, but got 0"),
        (lambda: td.random.t(3, -1.0), ValueError, "t needs df above 0"),
        (lambda: td.random.gamma(3, [1, 2]), td.ShapeError, "broadcast to the shape"),
        (lambda: td.random.dirichlet(3, 1.0), td.ShapeError, "alpha to have 1 or more axes"),
        (lambda: td.random.poisson(3, 1e10), ValueError, "lam from 0 to 2147020237 for int32"),
        (lambda: td.random.poisson(None, np.array([1, np.nan])), ValueError, "poisson needs lam from 0"),
        (lambda: td.random.binomial(3, 2.5, 0.5), ValueError, "a whole n"),
        (lambda: td.random.binomial(None, 2, np.array([0.5, 1.5])), ValueError, "p from 0 to 1"),
        (lambda: td.random.poisson(3, 1, dtype=td.float32), td.DTypeError, "an integer dtype"),
        (lambda: td.random.multivariate_normal(3, [0, 0], td.eye(3)), td.ShapeError, "a 2 x 2 cov"),
        (lambda: td.random.multivariate_normal(3, [0, 0], -td.eye(2)), np.linalg.LinAlgError, "positive"),
        (lambda: td.random.dirichlet(2, [1.0, -1]), ValueError, "dirichlet needs a finite alpha above 0, but got -1"),
        (lambda: td.random.dirichlet(2, np.zeros(0)), td.ShapeError, "dirichlet needs alpha .* not empty"),
        (lambda: td.random.beta(None, 1, [[1], [0]]), ValueError, "finite b above 0, but got 0"),
        (lambda: td.random.gamma(td.random.key(0), 2), TypeError, "takes the key by name"),
    ],
)
def test_bad_parameters_are_refused(call, error, message):
    with pytest.raises(error, match=f"(?s){message}.*test_draws"):
        call().numpy()


def test_the_tiniest_concentrations_keep_their_ratio():
    key, alpha = td.random.key(0), [1e-307, 9e-307]
    for shares in (td.random.beta(10_000, *alpha, key=key), td.random.dirichlet(10_000, alpha, key=key)[:, 0]):
        assert shares.numpy().mean() == pytest.approx(0.1, abs=0.015)  # five standard errors
