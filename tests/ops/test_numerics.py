"""Large offsets, extreme sizes and switches between formulas, against NumPy in a wider dtype."""

import numpy as np
import pytest
from scipy.special import expit

import treadle as td
from tests.support.helpers import close, normal, same
from treadle import nn


def standardized(x, axes, eps=0.0):
    deviations = x - x.mean(axes, keepdims=True)
    return deviations / np.sqrt((deviations**2).mean(axes, keepdims=True) + eps)


def exact(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).bits == 64:
        pytest.skip("needs a long double with more digits")
    return x.astype(np.clongdouble if x.dtype.kind == "c" else np.longdouble)


#: Each norm of a (batch, channels, length) array, and the axes that it standardizes.
NORMS = {
    "layer": (lambda x, eps: nn.layer_norm(x, eps=eps), (2,)),
    "batch": (lambda x, eps: nn.batch_norm(x, None, None, training=True, eps=eps), (0, 2)),
    "group": (lambda x, eps: nn.group_norm(x, 1, eps=eps), (1, 2)),
    "instance": (lambda x, eps: nn.instance_norm(x, eps=eps), (2,)),
}
SHAPE = (2, 3, 768)
EXTREMES = [(np.float32, size) for size in (1e-36, 1e-23, 1e19, 1e23, 5e37)] + [
    (np.float64, 1e-200),
    (np.float64, 1e200),
]


def around(offset, spread, dtype=np.float32):
    return (offset + spread * normal(*SHAPE, dtype=np.float64)).astype(dtype)


def norm_gradient(x, weights, axes, eps):
    y = standardized(x, axes, eps)
    tangent = weights - weights.mean(axes, keepdims=True) - y * (weights * y).mean(axes, keepdims=True)
    return tangent / np.sqrt(x.var(axes, keepdims=True) + eps)


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_a_constant(name):
    (norm, axes), weights = NORMS[name], normal(*SHAPE, seed=1)
    for value in (17.1, -1e6 / 3, 1e30, 3e38, 0):
        x = np.full(SHAPE, value, np.float32)
        y, pull = td.vjp(lambda x: norm(x, 1e-12), x)
        same(y, np.zeros_like(x))
        close(pull(weights)[0], norm_gradient(exact(x), weights, axes, 1e-12))


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_offset_and_extreme_values(name):
    (norm, axes), weights = NORMS[name], normal(*SHAPE, seed=1)
    outlier = around(0, 1)
    outlier[..., 0] = 1e6
    cases = [(around(1e4, 0.01), 1e-12), (around(-1e12, 1e6), 1e-5), (outlier, 1e-5), (around(0, 1e-30), 1e-5)]
    for x, eps in cases + [(around(0, size, dtype), 1e-5 if size > 1 else 0.0) for dtype, size in EXTREMES]:
        y, pull = td.vjp(lambda x, eps=eps: norm(x, eps), x)
        close(y, standardized(exact(x), axes, eps), 2e-6)
        close(pull(weights.astype(x.dtype))[0], norm_gradient(exact(x), weights, axes, eps))


def test_layer_norm_at_dynamic_sizes():
    traces = []
    norm = td.jit(lambda x: traces.append(x.shape) or nn.layer_norm(x, eps=1e-12), dynamic=True)
    for shape in ((3, 768), (5, 100), (2, 7)):
        x = 1e4 + normal(*shape) / 100
        close(norm(x), standardized(exact(x), 1, 1e-12))
    assert len(traces) == 1


def test_running_statistics_beside_a_large_offset():
    x, layer = around(1e4, 0.01), nn.BatchNorm1d(3, momentum=1.0)
    layer.bias[...] = 0.3
    layer(x)
    close(layer.running_mean[...], exact(x).mean((0, 2)), 1e-7)
    close(layer.running_var[...], exact(x).var((0, 2), ddof=1))
    mean, variance = (exact(ref[...].numpy())[:, None] for ref in (layer.running_mean, layer.running_var))
    close(layer.eval()(x), (x - mean) / np.sqrt(variance + 1e-5) + 0.3)


@pytest.mark.parametrize("name", ["var", "std", "nanvar", "nanstd", "cov", "corrcoef"])
def test_statistics_of_offset_and_extreme_values(name):
    cases = [around(1e4, 0.01), around(1e15, 1, np.float64), around(0, 3e18), around(1e4 + 1e4j, 0.01, np.complex64)]
    if name in ("std", "nanstd", "corrcoef"):
        cases += [around(0, size, dtype) for dtype, size in EXTREMES]
    options = {} if name.startswith("co") else {"axis": 1}
    for x in (case[0] for case in cases):
        shifted = exact(x) - x[:, :1]
        if name.startswith("nan"):
            x[:, 0] = shifted[:, 0] = np.nan
        expected = getattr(np, name)(shifted, **options)
        np.testing.assert_allclose(getattr(td, name)(x, **options), expected, rtol=0, atol=2e-6 * abs(expected).max())


def test_a_constant_has_no_spread():
    x = np.full((2, 1001), 17.1, np.float32)
    for statistic in (td.var, td.std, td.nanvar, td.nanstd, td.cov):
        assert not statistic(x).any()
        assert not td.grad(lambda x, statistic=statistic: statistic(x).sum())(x).any()
    assert td.isnan(td.corrcoef(x)).all()


def test_gradients_of_the_spread():
    for x in (around(1e4, 0.01), around(0, 1e-25), around(1e25, 1e21)):
        deviations = exact(x) - exact(x).mean()
        close(td.grad(td.std)(x) * 1e4, deviations / deviations.std() / x.size * 1e4)
        close(td.grad(td.var)(x) / deviations.std().astype(np.float32), 2 * deviations / deviations.std() / x.size)
    close(td.hessian(td.var)(td.zeros(3)), 2 / 3 * (np.eye(3) - 1 / 3))


@pytest.mark.parametrize(("dtype", "size"), [*EXTREMES, (np.float16, 1e4)])
def test_lengths_of_extreme_vectors(dtype, size):
    x, tolerance = (np.array([[3, -4, 0, 1, 5]]) * size).astype(dtype), 4 * np.finfo(dtype).eps
    length = np.sqrt((exact(x) ** 2).sum())
    close(nn.rms_norm(x, eps=0.0), x / length * np.sqrt(5), tolerance)
    for p in (0.5, 1, 2, 3, np.inf):
        close(nn.normalize(x, p, eps=0.0), x / np.linalg.norm(exact(x[0]), p), tolerance)
    close(td.grad(td.linalg.norm)(x / 2), x / length, tolerance)
    (clipped, _), norm = td.optim.clip_grad_norm([x[:, :2], x[:, 2:]], 0.5)
    close(exact(clipped.numpy()) / x[:, :2] / min(0.5 / (length + 1e-6), 1), [[1, 1]], tolerance)
    assert norm.dtype == np.promote_types(dtype, np.float32)
    assert np.isinf(norm.item()) if length > np.finfo(norm.dtype).max else abs(norm.item() / length - 1) < tolerance


def test_clipping_complex_and_infinite_gradients():
    np.testing.assert_allclose(td.optim.clip_grad_norm(td.asarray([6e19 + 8e19j]), 1)[0], [0.6 + 0.8j], 1e-6)
    assert td.optim.clip_grad_norm([td.asarray([np.inf, 1])], 1)[1].item() == np.inf
    assert td.optim.clip_grad_norm({}, 1)[1].item() == 0


@pytest.mark.parametrize(("rule", "step"), [(td.optim.Adam, 1), (td.optim.RMSprop, 10)])
def test_a_first_step_does_not_depend_on_the_size_of_the_gradient(rule, step):
    weight = nn.Parameter(td.zeros(2))
    rule({"w": weight}, lr=1.0).step({"w": td.asarray([1.0, 1e20])})
    close(weight[...], [-step, -step])


@pytest.mark.parametrize("beta", [1.0, 3.0, -0.7])
def test_softplus_has_no_step_in_float64(beta):
    x = np.sort(np.add.outer([-40, -20, 0, 20, 30, 40], [-1e-9, -1e-13, 0, 1e-13, 1e-9]).ravel() / beta)
    y, pull = td.vjp(lambda x: nn.Softplus(beta)(x), x)
    np.testing.assert_allclose(y, np.logaddexp(exact(beta * x), 0) / beta, 1e-15)
    np.testing.assert_allclose(pull(np.ones_like(x))[0], expit(beta * x), 1e-15)
    assert (np.diff(y) >= 0).all()


def test_softplus_keeps_a_threshold_that_was_chosen():
    close(nn.softplus(np.array([1.0, 3.0]), threshold=2), [np.logaddexp(1, 0), 3], 1e-15)


@pytest.mark.parametrize("shape", [(1_000_000,), (100_000, 8)])
@pytest.mark.parametrize("change", [1e-4, 5e-3, 0.1])
def test_the_variance_of_values_that_are_equal_but_for_the_first(shape, change):
    x = np.full(shape, 1000.1, np.float32)
    x[0] += change
    close(td.var(td.asarray(x), 0), exact(x).var(0))


def test_a_variance_that_overflows_is_infinite():
    for x in np.array([3e38, 3e38, 1], np.float32), np.array([1e200, 2e200, 4e200]):
        assert td.var(td.asarray(x, x.dtype)).item() == np.inf


def test_a_norm_of_values_that_are_equal_but_for_the_first():
    x = np.full((3, 4096), 1e6 + 0.1, np.float32)
    x[:, 0] += 4
    close(td.nn.layer_norm(td.asarray(x)), standardized(exact(x), -1, 1e-5))
