"""The error of each elementary function. docs/numerics.md quotes `python tests/test_vector_math.py`."""

import mpmath
import numpy as np
import pytest
import scipy.special

import treadle as td

FUNCTIONS = {
    name: getattr(np, name) for name in ("exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "sqrt")
}
FUNCTIONS["erf"] = scipy.special.erf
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


def double_error(name, count):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-limit, limit, count) for limit in (1e-5, 1, 7, 700)])
    if name not in ("exp", "expm1", "erf", "tanh"):
        x = np.concatenate([x, 10 ** rng.uniform(-320, 308, count), np.pi / 2 * rng.integers(1, 10**8, count)])
    x = np.abs(x) if name in ("log", "log2", "log10", "sqrt") else x[x > -1] if name == "log1p" else x
    with mpmath.workprec(120):
        exact = [getattr(mpmath, name)(mpmath.mpf(value)) for value in x]
        errors = [abs(e - a) / np.spacing(abs(float(e))) for e, a in zip(exact, getattr(td, name)(x).tolist())]
    return float(max(errors))


def power_error(count):
    rng = np.random.default_rng(0)
    special = np.meshgrid(*[[*SPECIAL, 0.5, -0.5, 2, -2, 3, -3]] * 2)
    x = np.concatenate([special[0].ravel(), 10 ** rng.uniform(-9, 9, count), rng.uniform(-2, 2, count)])
    y = np.concatenate([special[1].ravel(), rng.uniform(-5, 5, count), rng.integers(-150, 150, count)])
    x, y = x.astype(np.float32), y.astype(np.float32)
    with np.errstate(all="ignore"):
        return worst_ulps(td.pow(x, y).numpy(), x.astype(np.float64) ** y.astype(np.float64))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_is_within_4_ulp_over_the_whole_range(name):
    spread = np.arange(0, 2**32, 1021, dtype=np.uint32).view(np.float32)
    turns = (np.arange(1, 200_000) * (np.pi / 2)).astype(np.float32)
    assert single_error(name, np.concatenate([spread, turns, np.array(SPECIAL, np.float32)])) <= 4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_is_within_4_ulp(name):
    assert double_error(name, 500) <= 4
    x = np.array([*SPECIAL, 5e-324, 1.7e308, -1.7e308, 709.7, 709.9, -745, -746])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(td, name)(x), FUNCTIONS[name](x), rtol=1e-15, atol=5e-324)


def test_power():
    assert power_error(100_000) <= 1


def test_a_scalar_gets_the_same_bits_as_a_lane():
    x = np.array([0.3, 2.5, 1e9], np.float32)
    for name in FUNCTIONS:
        assert [getattr(td, name)(value).item() for value in x] == getattr(td, name)(x).tolist()


if __name__ == "__main__":
    for function in FUNCTIONS:
        chunks = (np.arange(start, start + 2**22, dtype=np.uint32) for start in range(0, 2**32, 2**22))
        single = max(single_error(function, chunk.view(np.float32)) for chunk in chunks)
        print(f"{function}: float32 {single:.2f}, float64 {double_error(function, 20_000):.2f}", flush=True)
    print(f"pow: float32 {power_error(10_000_000):.2f}")
