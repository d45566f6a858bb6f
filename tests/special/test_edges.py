"""The special functions at the edges of their domains, on each backend and exporter, and with bad input."""

import mpmath
import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import reference, same
from tests.support.native_programs import Built, missing_tools
from tests.support.onnx_runs import exported

ARITY = dict.fromkeys(td.special.__all__, 1) | {"betainc": 3}
ARITY |= dict.fromkeys(["polygamma", "betaln", "xlogy", "xlog1py", "gammainc", "gammaincc"], 2)
EDGES = [np.nan, -np.inf, -40, -3, -2.5, -1, -0.25, -0.0, 0, 1e-30, 0.25, 0.5, 1, 2, 2.5, 20, 30, np.inf]


def grid(name, dtype=np.float64):
    """Every combination of the edges. Each operand has an axis of its own, so they broadcast."""
    axes = [[np.nan, -1, 0, 0.5, 1, 2, 3, 9], EDGES] if name == "polygamma" else [EDGES] * ARITY[name]
    return np.meshgrid(*(np.array(axis, dtype) for axis in axes), sparse=True, indexing="ij")


def assert_like_scipy(name, found, operands, tolerance):
    with np.errstate(all="ignore"):
        expected = getattr(scipy.special, name)(*(x.astype(np.float64) for x in operands)).astype(found.dtype)
    floor = tolerance if name in ("betaln", "polygamma") else np.finfo(found.dtype).tiny
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=floor)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", ARITY)
@pytest.mark.any_device
def test_poles_infinities_and_arguments_outside_the_domain(name, dtype, tolerance):
    function, operands = getattr(td.special, name), grid(name, dtype)
    assert_like_scipy(name, function(*operands).numpy(), operands, tolerance)
    with reference():
        assert_like_scipy(name, function(*operands).numpy(), operands, tolerance)


@pytest.mark.parametrize("name", ARITY)
def test_onnx(name):
    assert_like_scipy(name, exported(getattr(td.special, name), *grid(name))[0], grid(name), 1e-12)


def test_polygamma_of_a_fixed_order():
    for order in (0, 1, 2, 9):
        assert_like_scipy(
            "polygamma", td.special.polygamma(order, *grid("gamma")).numpy(), [np.array(order), *grid("gamma")], 1e-12
        )
    # Here 200! overflows, and the sum that it multiplies underflows.
    assert td.special.polygamma(200, np.array(100.0)).item() == pytest.approx(float(mpmath.polygamma(200, 100)), 1e-12)


@pytest.mark.parametrize("name", ["gamma", "polygamma", "betaln", "gammaincc", "betainc"])
def test_an_element_has_the_same_bits_whichever_operand_fills_the_lanes(name):
    function = getattr(td.special, name)
    columns = [np.array([2, 3, 7, 19, 40.0]), np.array([0.1, 1.5, 9, 21, 60]), np.linspace(0.1, 0.9, 5)][: ARITY[name]]
    alone = function(*(column[1, ...] for column in columns)).item()
    for varied in range(len(columns)):
        assert function(*(x if n == varied else x[1, ...] for n, x in enumerate(columns)))[1].item() == alone


def looping(a, x):
    return td.special.gammaincc(a, x) + td.special.gamma(x)


@pytest.mark.parametrize("target", [None, "aarch64"])
def test_native_export(target, tmp_path):
    if missing := missing_tools(target):
        pytest.skip(f"needs {missing}")
    operands = np.array([0.5, 3, 3, 30, 30]), np.array([0.2, 1, 9, 25, -0.5])
    expected = looping(*operands).numpy()
    same(Built(td.jit(looping).trace(*operands), tmp_path, target).run(operands, [expected]).outputs[0], expected)


def test_landmarks_are_exact():
    same(td.special.gamma(np.arange(1.0, 24)), np.cumprod([1.0, *range(1, 23)]))
    same(td.special.gamma(np.arange(1, 15, dtype=np.float32)), np.cumprod([1, *range(1, 14)]).astype(np.float32))
    for zero in (td.zeros((), td.float32), td.zeros((), td.float64)):
        assert td.special.gammaln(np.array([1, 2], zero.dtype)).tolist() == [0, 0]
        assert td.special.ndtr(zero) == 0.5 and td.special.erfcx(zero) == td.special.i0(zero) == 1
        assert td.special.ndtri(zero + 0.5) == td.special.logit(zero + 0.5) == td.special.erfinv(zero) == 0


@pytest.mark.parametrize("size", [1e8, 1e16, 2.0**90, 2.0**1000])
def test_huge_parameters_tend_to_the_normal_distribution(size):
    """The first correction is the skewness, of the order of `1 / sqrt(size)`."""
    z = np.linspace(-5, 5, 21)
    x, tolerance = size + z * size**0.5, 50 / size**0.5 + 1e-13
    np.testing.assert_allclose(td.special.gammainc(size, x), scipy.special.ndtr((x - size) / size**0.5), tolerance)
    x = 0.25 + z * (deviation := (3 / 64 / size) ** 0.5)
    np.testing.assert_allclose(
        td.special.betainc(size, 3 * size, x), scipy.special.ndtr((x - 0.25) / deviation), tolerance
    )


def test_a_beta_with_one_huge_parameter_is_a_gamma():
    a, x = np.meshgrid([1e-9, 0.3, 2, 50, 1e4], [1e-3, 0.7, 1, 1.03, 2])
    x = x * (a + 1)
    np.testing.assert_allclose(
        td.special.betainc(a, 2.0**80, x * 2.0**-80), scipy.special.gammainc(a, x), 1e-11, 1e-300
    )


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    x = td.linspace(0.1, 9, 50).astype(dtype)
    for function in (td.special.gammaln, lambda x: td.special.xlogy(x, x), lambda x: td.special.gammainc(x, 2)):
        same(function(x), function(x.astype(td.float32)).astype(dtype).numpy())


def test_integers_become_the_default_float():
    assert td.special.gammaln(td.arange(3)).dtype == td.special.betaln(2, 3).dtype == td.float32
    with td.default_dtype(td.float64):
        assert td.special.gamma(0.5).item() == pytest.approx(np.pi**0.5, rel=1e-15)


def test_bad_input():
    with pytest.raises(td.DTypeError, match=r"(?s)gammaln needs real numbers.*test_edges"):
        td.special.gammaln(1j)
    with pytest.raises(td.ShapeError, match=r"(?s)xlogy.*test_edges"):
        td.special.xlogy(td.ones(2), td.ones(3))


def test_log_ndtr_has_its_curvature_at_the_infinities():
    def curvature(*x):
        return td.hessian(lambda m: td.special.log_ndtr(td.asarray(x) - m).sum())(0.0).item()

    assert curvature(np.inf, 1.0) == pytest.approx(float(mpmath.diff(lambda x: mpmath.log(mpmath.ncdf(x)), 1, 2)))
    assert curvature(-np.inf, np.inf) == -1


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float32, 1e-39), (np.float64, 1e-310)])
def test_gamma_overflows_beside_zero(dtype, tiny):
    x = np.array([-tiny, tiny, -1e-25], dtype)
    np.testing.assert_allclose(td.special.gamma(x).numpy(), [-np.inf, np.inf, -1e25], rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("n", [200, 201])
def test_polygamma_where_its_terms_overflow(n):
    x = np.array([-2.75, -2.5, -2.25, -0.5, 2.5])
    with mpmath.workdps(300):
        expected = [float(mpmath.polygamma(n, point)) for point in x]
    for order in (n, np.array([n])):
        np.testing.assert_allclose(td.special.polygamma(order, x).numpy(), expected, rtol=1e-12)


def test_polygamma_does_not_round_its_order():
    found = td.special.polygamma(td.asarray([257]), td.asarray([96], td.bfloat16))
    assert found.dtype == td.bfloat16
    assert found.item() == pytest.approx(float(mpmath.polygamma(257, 96)), rel=2**-8)


@pytest.mark.parametrize(
    ("name", "x", "signs"),
    [
        ("erfcx", [-26.6, -27, -1e5, -np.inf], [-1, 1]),
        ("i1", [715, 1e5], [1, 1]),
        ("i1", [-715, -1e5], [1, -1]),
    ],
)
def test_derivatives_overflow_to_infinities(name, x, signs):
    function = getattr(td.special, name)
    for sign in signs:
        function = td.grad(lambda x, inner=function: inner(x).sum())
        assert function(np.array(x)).tolist() == [sign * np.inf] * len(x)


@pytest.mark.parametrize(
    ("namespace", "name", "advice"),
    [
        (td.special, "logsumexp", "It is td.logsumexp"),
        (td.special, "softmax", r"It is td\.(nn\.)?softmax"),
        (td.special, "beta", "betaln"),
        (td.linalg, "kron", "It is td.kron"),
        (td.fft, "hanning", "It is td.hanning"),
    ],
)
def test_a_name_that_is_elsewhere_gets_advice(namespace, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(namespace, name)
