import cmath
import itertools

import mpmath
import numpy as np
import pytest

import treadle as td
from tests.support.helpers import same

UNARY = "negative abs sign square reciprocal sqrt exp expm1 log log1p log2 log10 real imag conj angle".split()
UNARY += "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split()
PROGRAMS = {
    **{name: lambda xp, z, w, name=name: getattr(xp, name)(z) for name in UNARY},
    "arithmetic": lambda xp, z, w: (z + w) * (z - 2j) / (w * w + 5) + z**w + z**3,
    "with reals": lambda xp, z, w: xp.real(z) * w + 1j * xp.abs(w),
    "choice": lambda xp, z, w: xp.where(xp.real(z) > 0, z, w[0]),
    "sums": lambda xp, z, w: xp.sum(z, axis=0) + xp.sum(w, axis=1, keepdims=True),
    "views": lambda xp, z, w: xp.concatenate([xp.pad(z[::-1, 1::2].T, 1), w.T[:11, :1]], 1)[np.array([3, 3, 0])],
    "matmul": lambda xp, z, w: z @ w.T,
}


def draw(seed, dtype=np.complex128):
    parts = np.random.default_rng(seed).standard_normal((2, 3, 19))
    return (parts[0] + 1j * parts[1]).astype(dtype)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex64, 2e-5), (np.complex128, 1e-13)])
def test_values(name, dtype, tolerance, mode):
    z, w = draw(0, dtype), draw(1, dtype)
    actual, expected = mode(lambda z, w: PROGRAMS[name](td, z, w))(*map(td.asarray, (z, w))), PROGRAMS[name](np, z, w)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives(name):
    """The pullback is the transpose under the pairing `real(sum(a * b))`."""
    z, w, dz, dw = map(draw, range(4))
    program, step = PROGRAMS[name], 1e-6
    expected = (program(np, z + step * dz, w + step * dw) - program(np, z - step * dz, w - step * dw)) / (2 * step)
    np.testing.assert_allclose(td.jvp(lambda *xs: program(td, *xs), (z, w), (dz, dw))[1], expected, 1e-5, 1e-6)
    weights = np.cos(expected)
    gz, gw = td.vjp(lambda *xs: program(td, *xs), z, w)[1](weights)
    assert (gz.numpy() * dz + gw.numpy() * dw).sum().real == pytest.approx((weights * expected).sum().real, rel=1e-5)


@pytest.mark.parametrize("name", "abs sqrt exp log sinh cosh tanh asinh acosh atanh acos isnan isinf isfinite".split())
@pytest.mark.posix  # where NumPy makes the same choice of the signs that C leaves open
@pytest.mark.any_device
def test_special_values_and_branch_cuts(name):
    if name in ("asinh", "acosh") and np.isnan(np.errstate(all="ignore")(np.acosh)(complex(0, np.nan)).imag):
        pytest.skip("this NumPy follows an older C standard at NaN")
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5, -2.5, 200.0]
    z = np.array([complex(x, y) for x in values for y in values])
    with np.errstate(all="ignore"):
        actual, expected = getattr(td, name)(z).numpy(), getattr(np, name)(z)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(actual), part(expected), rtol=1e-14)


@pytest.mark.parametrize("name", "sqrt log exp sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split())
@pytest.mark.any_device
def test_each_side_of_every_branch_cut(name):
    values = [sign * size for size in (0.0, 1e-9, 0.5, 2.5, 200.0) for sign in (1, -1)]
    z = [complex(x, y) for x in values for y in values if x or y]
    np.testing.assert_allclose(getattr(td, name)(np.array(z)), list(map(getattr(cmath, name), z)), rtol=1e-15)


@pytest.mark.parametrize("name", "sqrt log exp sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split())
def test_each_part_is_accurate_at_every_size(name):
    sizes = [1e-310, 1e-140, 1e-20, 1e-8, 1e-3, 0.5, 1 - 1e-9, 1, 1 + 1e-9, 2, 50, 709.9, 1e8, 1e9, 1e140, 1.5e308]
    z = np.array([complex(x * (-1) ** n, y) for n, (x, y) in enumerate(itertools.product(sizes, sizes))] + [0.6 + 0.8j])
    z = z[abs(z / 2) < 1e9] if name[0] in "ect" or name.startswith("sin") else z
    with mpmath.workprec(4400):
        expected = np.array([complex(getattr(mpmath, name)(mpmath.mpc(x))) for x in z])
    actual = getattr(td, name)(z).numpy()
    for part in (np.real, np.imag):
        is_tame = np.isfinite(expected)
        np.testing.assert_allclose(part(actual[is_tame]), part(expected[is_tame]), rtol=2e-15, atol=1e-305)


def test_small_arguments_and_extreme_quotients():
    assert td.expm1(np.array(1e-20 + 1e-20j)).item() == td.log1p(np.array(1e-20 + 1e-20j)).item() == 1e-20 + 1e-20j
    assert td.divide(np.array(1e300 + 1e300j), np.array(1e300 - 1e300j)).item() == 1j
    same(td.pow(np.zeros(2, complex), np.array([0, 2], complex)), np.array([1, 0], complex))


def test_promotion():
    assert [(td.ones(1, dtype) * 1j).dtype for dtype in (td.int8, td.bfloat16, td.float64)] == ["c8", "c8", "c16"]
    assert (td.ones(1, td.float64) + td.asarray([1j])).dtype == td.complex128
    assert td.jit(lambda x, s: x * s)(np.ones(()), 0.1j).item() == 0.1j
    assert np.signbit([td.asarray(complex(x, 1)).item().real for x in (0.0, -0.0)]).tolist() == [False, True]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda z: z.astype(td.float32),
        lambda z: td.asarray(z.numpy(), td.float32),
        lambda z: td.asarray([1j], td.float32),
        lambda z: td.asarray(1j, td.int32),
        lambda z: td.zeros(2).at[:].set(z),
        lambda z: z < z,
        td.max,
        td.floor,
        td.grad(td.sum),
    ],
)
def test_an_imaginary_part_is_never_dropped(mistake):
    with pytest.raises(td.DTypeError):
        mistake(td.asarray([1j, 2]))


def test_in_loops_refs_and_scatters(mode):
    def orbit(c):
        total = td.Ref(td.zeros(2, td.complex128))

        def step(i, z):
            total[i % 2] += z
            return z * z + c

        return td.fori_loop(0, 4, step, 0j), total[...]

    z, history = 0, []
    for _ in range(4):
        history.append(z)
        z = z * z + (0.25 + 0.5j)
    last, total = mode(orbit)(np.array(0.25 + 0.5j))
    assert (last.item(), total.tolist()) == (z, [history[0] + history[2], history[1] + history[3]])


def test_the_logarithm_is_accurate_near_the_unit_circle():
    z = np.exp(1j * np.linspace(0.7, 0.87, 300)) * np.linspace(0.98, 0.999, 300)
    with mpmath.workdps(40):
        wanted = [float(mpmath.log(abs(mpmath.mpc(each)))) for each in z]
    np.testing.assert_allclose(td.log(z).real, wanted, rtol=4e-16)
