"""The error of each elementary function. docs/numerics.md quotes `python -m tests.backends.test_vector_math`."""

import sys

import mpmath
import numpy as np
import pytest
import scipy.special

import treadle as td

NAMES = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split()
FUNCTIONS = {name: getattr(np, name) for name in NAMES} | {"erf": scipy.special.erf, "erfc": scipy.special.erfc}
BINARY = ["atan2", "hypot"]
SPECIAL = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    1e-45,
    -1e-45,
    3.4e38,
    -3.4e38,
    88.72,
    88.73,
    -103.9,
    -104,
]


def worst_ulps(actual, exact):
    """Of float32 results against float64 ones. Infinities, NaN and the signs of zeros must match."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
        spacing = np.ldexp(1.0, np.maximum(np.frexp(exact[finite])[1], -125) - 24)
        return (np.abs(actual[finite] - exact[finite]) / spacing).max(initial=0)


def single_error(name, x):
    with np.errstate(all="ignore"):
        return worst_ulps(getattr(td, name)(x).numpy(), FUNCTIONS[name](x.astype(np.float64)))


def double_ulps(name, *operands):
    """Of float64 results against mpmath."""
    actual = getattr(td, name)(*operands).tolist()
    oracle = {"log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}.get(name) or getattr(mpmath, name)
    with mpmath.workprec(120):
        exact = [oracle(*map(mpmath.mpf, point)) for point in zip(*operands)]
        return np.max([float(abs(e - a) / np.spacing(abs(float(e)))) for e, a in zip(exact, actual)])


def double_error(name, count):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-limit, limit, count) for limit in (1e-5, 1, 7, 700)])
    if name not in ("exp", "expm1", "erf", "tanh", "sinh", "cosh", "erfc"):
        x = np.concatenate([x, 10 ** rng.uniform(-320, 308, count), np.pi / 2 * rng.integers(1, 10**8, count)])
    if name in ("asin", "acos", "atanh", "acosh"):
        near_one = 1 + rng.choice([-1, 1], 2 * count) * 10 ** rng.uniform(-15, 0, 2 * count)
        x = np.concatenate([x, near_one, -near_one])
        x = x[x > 1] if name == "acosh" else x[abs(x) < 1]
    if name in ("sinh", "cosh", "erfc"):
        x = np.concatenate([x, rng.uniform(*((0, 28) if name == "erfc" else (700, 710.47)), count)])
    x = np.abs(x) if name in ("log", "log2", "log10", "sqrt") else x[x > -1] if name == "log1p" else x
    return double_ulps(name, x)


def pairs(dtype, count):
    """Of any sizes, and of similar sizes, from the subnormals to the largest."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    apart = rng.integers(info.minexp - info.nmant + 4, info.maxexp - 1, (2, count))
    close = apart[0] - rng.integers(0, 4, (2, count))
    exponents = np.concatenate([apart, close], axis=1)
    return np.ldexp(rng.uniform(1, 2, exponents.shape) * rng.choice([-1, 1], exponents.shape), exponents).astype(dtype)


def binary_errors(name, singles, doubles):
    x, y = pairs(np.float32, singles)
    single = worst_ulps(getattr(td, name)(x, y).numpy(), getattr(np, name)(x.astype(float), y.astype(float)))
    return single, double_ulps(name, *pairs(np.float64, doubles))


def edges(dtype):
    """The values at which the array API standard has special cases, their neighbours, and the ends of the range."""
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.smallest_normal, info.max]
    sizes = np.array([np.nan, np.inf, 0, 1, 1 - info.epsneg, 1 + info.eps, 2, *ends], dtype)
    return np.concatenate([sizes, -sizes])


def assert_alike(actual, exact):
    """Within 4 ulp, with the same NaNs, infinities, zeros and signs."""
    actual = actual.numpy()
    expected = exact.astype(actual.dtype)
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(actual.dtype).eps)
    np.testing.assert_array_equal(*(np.signbit(value[~np.isnan(expected)]) for value in (actual, expected)))


def power_error(count):
    rng = np.random.default_rng(0)
    special = np.meshgrid(*[[*SPECIAL, 0.5, -0.5, 2, -2, 3, -3]] * 2)
    x = np.concatenate([special[0].ravel(), 10 ** rng.uniform(-9, 9, count), rng.uniform(-2, 2, count)])
    y = np.concatenate([special[1].ravel(), rng.uniform(-5, 5, count), rng.integers(-150, 150, count)])
    x, y = x.astype(np.float32), y.astype(np.float32)
    with np.errstate(all="ignore"):
        return worst_ulps(td.pow(x, y).numpy(), x.astype(np.float64) ** y.astype(np.float64))


def double_power_error(count):
    """Results of every size, since the error of the logarithm grows with the result's exponent."""
    rng = np.random.default_rng(0)
    near_one = 1 + rng.choice([-1, 1], count) * 10 ** rng.uniform(-15, -1, count)
    x = np.concatenate([10 ** rng.uniform(-320, 308, count), rng.uniform(0.5, 2, count), near_one] * 2)
    y = np.concatenate([rng.uniform(-745, 709.7, 3 * count), rng.uniform(-3, 3, 3 * count)]) / np.log(x)
    negative, whole = rng.uniform(-9, 0, count), rng.integers(-40, 40, count)
    return double_ulps("pow", np.concatenate([x, negative]), np.concatenate([y, whole]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_is_within_4_ulp_over_the_whole_range(name):
    spread = np.arange(0, 2**32, 1021, dtype=np.uint32).view(np.float32)
    turns = (np.arange(1, 200_000) * (np.pi / 2)).astype(np.float32)
    assert single_error(name, np.concatenate([spread, turns, np.array(SPECIAL, np.float32)])) <= 4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_is_within_4_ulp(name):
    assert double_error(name, 500) <= 4
    x = np.array([*SPECIAL, 5e-324, 1.7e308, -1.7e308, 709.7, 709.9, 710.4, -710.4, 710.5, -745, -746])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(td, name)(x), FUNCTIONS[name](x), rtol=1e-15, atol=5e-324)


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_are_within_4_ulp(name):
    assert np.max(binary_errors(name, 200_000, 1000)) <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*FUNCTIONS, *BINARY])
def test_special_cases(name, dtype):
    if name == "atan2" and np.atan2(5e-324, 2):
        pytest.skip("this C library rounds up what is just under half of the least subnormal")
    operands = np.meshgrid(edges(dtype), edges(dtype)) if name in BINARY else [edges(dtype)]
    with np.errstate(all="ignore"):
        exact = (FUNCTIONS.get(name) or getattr(np, name))(*(x.astype(np.float64) for x in operands))
        assert_alike(getattr(td, name)(*operands), exact)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_landmarks_are_exact(dtype):
    zero, one, inf, pi = np.array([0, 1, np.inf, np.pi], dtype)[:, None]
    assert td.cosh(zero) == td.erfc(zero) == 1 and td.erfc(-inf) == 2
    assert td.asin(one) == td.acos(zero) == td.atan(inf) == td.atan2(one, -zero) == pi / 2
    assert td.acos(-one) == td.atan2(zero, -one) == pi
    assert td.atan(one) == td.atan2(inf, inf) == pi / 4
    x, y = pairs(dtype, 1000)
    np.testing.assert_array_equal(td.hypot(x, 0 * y), abs(x))
    np.testing.assert_array_equal(td.hypot(x, y), td.hypot(y, -x))
    assert td.hypot(3 * one, 4 * one) == 5


def test_power():
    assert power_error(100_000) <= 1
    assert double_power_error(1000) < 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_powers(dtype):
    more = np.array([0.5, 3, 2.5, 1075, 1 / np.finfo(dtype).eps + 1], dtype)
    x, y = np.meshgrid(*[np.concatenate([edges(dtype), more, -more])] * 2)
    with np.errstate(all="ignore"):
        assert_alike(td.pow(x, y), x.astype(np.float64) ** y.astype(np.float64))


def test_powers_that_float64_holds_are_exact():
    cases = [(x, y) for x in range(-40, 41) for y in range(54) if abs(x**y) < 2**53]
    np.testing.assert_array_equal(td.pow(*np.array(cases, np.float64).T), [x**y for x, y in cases])
    exponents, roots = np.arange(-1074, 1024), np.arange(1.0, 3000)
    np.testing.assert_array_equal(td.pow(2, exponents.astype(np.float64)), np.ldexp(1.0, exponents))
    np.testing.assert_array_equal(td.pow(roots**2, 1.5), roots**3)
    np.testing.assert_array_equal(td.log10(np.array([float(f"1e{n}") for n in range(-307, 309)])), range(-307, 309))


def test_a_scalar_gets_the_same_bits_as_a_lane():
    x = np.array([0.3, 2.5, 1e9], np.float32)
    for name in FUNCTIONS:
        np.testing.assert_array_equal([getattr(td, name)(value).item() for value in x], getattr(td, name)(x))


def report(stride=1, *names):
    """Print the errors of these functions, or of all. Float32 is tried at every `stride`th bit pattern."""
    stride = int(stride)
    for name in names or [*FUNCTIONS, *BINARY, "pow"]:
        if name == "pow":
            single, double = power_error(10_000_000), double_power_error(15_000)
        elif name in BINARY:
            single, double = binary_errors(name, 5_000_000, 50_000)
        else:
            starts = range(0, 2**32, 2**22 * stride)
            chunks = (np.arange(start, min(start + starts.step, 2**32), stride, np.uint32) for start in starts)
            single = max(single_error(name, chunk.view(np.float32)) for chunk in chunks)
            double = double_error(name, 20_000)
        print(f"{name}: float32 {single:.2f}, float64 {double:.2f}", flush=True)


if __name__ == "__main__":
    report(*sys.argv[1:])
