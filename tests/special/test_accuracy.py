"""The error of each special function against mpmath. docs/special.md quotes `python -m tests.special.test_accuracy`."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import treadle as td


class Points:
    """Seeded arguments, `count` at a time, whose powers of ten stay within the dtype's range."""

    def __init__(self, dtype, count):
        self.rng, self.count, self.decades = np.random.default_rng(0), count, 300 if dtype is np.float64 else 35

    def between(self, low, high):
        return self.rng.uniform(low, high, self.count)

    def powers(self, low=-300, high=300):
        return 10 ** self.between(max(low, -self.decades), min(high, self.decades))

    def around(self, centre, low=-15, high=0):
        return centre + self.rng.choice([-1, 1], self.count) * self.powers(low, high)

    def positive(self):
        return [
            np.r_[
                self.powers(),
                self.between(0, 10),
                self.between(0, 171),
                self.around(self.rng.choice([1, 1.4616321449683622, 2], self.count)),
            ]
        ]

    def negative(self):
        return [np.r_[-self.powers(high=6), self.between(-10, 0), self.between(-180, 0), self.around(-3)]]

    def real(self, limit):
        return [np.r_[self.around(0, -300, 300), self.between(-10, 10), self.between(-limit, limit)]]

    def chances(self):
        return [np.r_[self.powers(high=0), self.between(0, 1), 1 - self.powers(-16, 0), self.around(0.5, high=-1)]]

    def gamma(self, low, high):
        a = self.powers(low, high)
        return [
            np.r_[a, a, a],
            np.r_[abs(a + np.sqrt(a) * self.between(-6, 6)), a * self.powers(-1, 1), self.powers(-3, 1.5)],
        ]

    def beta(self, low, high):
        a, b = self.powers(low, high), self.powers(-8 if low < 0 else -1, high)
        a, b = np.where(self.between(0, 1) < 0.5, [a, b], [b, a])
        central = (a + np.sqrt(a * b / (a + b + 1)) * self.between(-5, 5)) / (a + b)
        return [np.r_[a, a], np.r_[b, b], np.r_[np.where(abs(central - 0.5) < 0.5, central, 0.5), self.between(0, 1)]]


def erfcx(x):
    return (
        mp.inf if x < -30 else mp.exp(x * x) * mp.erfc(x) if x < 1e9 else (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    )


def log_ndtr(x):
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2 if x < 0 else mp.log1p(-mp.ncdf(-min(x, 50)))


def erfcinv(y):
    if y > 0.1:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))


def polygamma(n, x):
    """mpmath would step a negative argument up one at a time."""
    if x > -50:
        return mp.polygamma(n, x)
    return (-1) ** n * mp.polygamma(n, 1 - x) - mp.pi * mp.diff(lambda t: mp.cot(mp.pi * t), mp.frac(x), n)


def gamma_tail(a, x, upper):
    """From the series with positive terms, at a precision that survives the complement."""
    with mp.extraprec(int(min(1100, 1.5 * max(x - a - a * mp.log(x / a), 0))) * (upper and x > a) + 40):
        if x > a and x - a - a * mp.log(x / a) > 760:
            return mp.mpf(not upper)
        lower = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        return 1 - lower if upper else lower


def betainc(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - betainc(b, a, 1 - x)
    front = x**a * (1 - x) ** b / (a * mp.beta(a, b))
    total, term, k = 0, mp.mpf(1), 0
    while term > total * mp.eps:
        total, term, k = total + term, term * (a + b + k) * x / (a + 1 + k), k + 1
    return front * total


def bessel(order, scaled):
    def oracle(x):
        value = mp.besseli(order, abs(x)) * (mp.sign(x) if order else 1)
        return value * mp.exp(-abs(x)) if scaled else value

    return oracle


def betaln(a, b):
    with mp.extraprec(int(mp.log(max(a, b, 1), 2))):
        return mp.log(abs(mp.beta(a, b)))


class Case(NamedTuple):
    name: str
    where: str
    oracle: Callable
    points: Callable
    bound: float  # in units in the last place
    #: The least size that the error is measured against. Above 0 for a function that is a difference near its zeros.
    floor: Callable = lambda *xs: 0
    leading: tuple = ()  # arguments that come before the arrays


def log_gamma(x):
    return mp.loggamma(x).real


def reflection(x):
    return np.maximum(1, abs(scipy.special.gammaln(1 - x)))


def moderate(p):
    return [np.r_[p.powers(-20, 20), p.between(0, 30)]]


CASES = [
    Case("gammaln", "x > 0", log_gamma, Points.positive, 8),
    Case("gammaln", "x < 0", log_gamma, Points.negative, 8, reflection),
    Case("gamma", "x > 0", mp.gamma, Points.positive, 8),
    Case("gamma", "x < 0", mp.gamma, Points.negative, 10),
    Case("digamma", "x > 0", mp.digamma, Points.positive, 8),
    Case("digamma", "x < 0", mp.digamma, Points.negative, 10, lambda x: np.log(3 - x)),
    Case("polygamma", "n = 1, x > 0", polygamma, Points.positive, 5, leading=(1,)),
    Case("polygamma", "n = 1, x < 0", polygamma, Points.negative, 5, leading=(1,)),
    Case("polygamma", "n = 4, x > 0", polygamma, moderate, 16, leading=(4,)),
    Case(
        "polygamma",
        "an array of n to 30",
        lambda n, x: polygamma(int(n), x),
        lambda p: [np.floor(p.between(0, 31)), p.powers(-2, 3)],
        400,
    ),
    Case(
        "betaln", "a, b > 0", betaln, lambda p: [np.r_[p.powers(), p.powers(-2, 3)] for _ in "ab"], 32, lambda a, b: 1
    ),
    Case("erfinv", "all", mp.erfinv, lambda p: [p.chances()[0] * p.rng.choice([-1, 1], 4 * p.count)], 6),
    Case("erfcinv", "all", erfcinv, lambda p: [2 * p.chances()[0]], 6),
    Case("ndtri", "all", lambda p: -mp.sqrt(2) * erfcinv(2 * p), Points.chances, 7),
    Case("erfcx", "all", erfcx, lambda p: p.real(27), 6),
    Case("ndtr", "all", lambda x: mp.ncdf(max(min(x, 50), -50)), lambda p: p.real(39), 7),
    Case("log_ndtr", "all", log_ndtr, lambda p: p.real(39), 7),
    Case("logit", "all", lambda p: mp.log(p / (1 - p)), Points.chances, 3),
    Case("expit", "all", lambda x: 1 / (1 + mp.exp(-x)), lambda p: p.real(740), 3),
    Case("xlogy", "y > 0", lambda x, y: x * mp.log(y), lambda p: [p.between(-9, 9), p.powers()], 3),
    Case("xlog1py", "y > -1", lambda x, y: x * mp.log1p(y), lambda p: [p.between(-9, 9), p.around(0, -300)], 3),
    *(Case(f"i{n}{e}", "all", bessel(n, e), lambda p: p.real(714), 10) for e in ("", "e") for n in (0, 1)),
]
#: These are exponentials of a sum, so the error is measured against `value * (1 + abs(log(value)))`.
TAILS = [
    Case("gammainc", "a from 1e-10 to 20", lambda a, x: gamma_tail(a, x, False), lambda p: p.gamma(-10, 1.3), 40),
    Case("gammainc", "a from 1 to 1e6", lambda a, x: gamma_tail(a, x, False), lambda p: p.gamma(0, 6), 40),
    Case("gammaincc", "a from 1e-10 to 20", lambda a, x: gamma_tail(a, x, True), lambda p: p.gamma(-10, 1.3), 40),
    Case("gammaincc", "a from 1 to 1e6", lambda a, x: gamma_tail(a, x, True), lambda p: p.gamma(0, 6), 40),
    Case("betainc", "a, b from 1e-8 to 30", betainc, lambda p: p.beta(-2, 1.5), 100),
    Case("betainc", "a, b from 0.1 to 1e4", betainc, lambda p: p.beta(0, 4), 100),
]


def worst_error(case, dtype, count):
    """The worst error, in units in the last place."""
    with np.errstate(all="ignore"), mp.workprec(130):
        xs = [x.astype(dtype) for x in case.points(Points(dtype, count))]
        usable = np.isfinite(getattr(scipy.special, case.name)(*case.leading, *xs))  # leave out poles and overflow
        xs = [x[usable] for x in xs]
        exact = [case.oracle(*case.leading, *map(mp.mpf, point)) for point in zip(*(x.tolist() for x in xs))]
        size = np.maximum(np.abs(np.array(exact, float)), case.floor(*(x.astype(float) for x in xs)))
        unit = np.spacing(size.astype(dtype)).astype(float)
        unit *= 1 + abs(np.log(np.maximum(size, 5e-324))) if case in TAILS else 1
        found = getattr(td.special, case.name)(*case.leading, *xs).tolist()
        return np.max([float(abs(e - y) / u) for e, y, u in zip(exact, found, unit) if np.isfinite(u)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES + TAILS, ids=lambda case: f"{case.name}, {case.where}")
def test_errors_are_within_their_bounds(case, dtype):
    assert worst_error(case, dtype, 8 if case.name == "betainc" else 25) <= case.bound


def report(count=300, *names):
    """Print the errors of these functions, or of all, with `count` points in each part of the domain."""
    for case in CASES + TAILS:
        if case.name in names or not names:
            single, double = (worst_error(case, dtype, int(count)) for dtype in (np.float32, np.float64))
            print(f"{case.name}, {case.where}: float32 {single:.1f}, float64 {double:.1f}", flush=True)


if __name__ == "__main__":
    report(*sys.argv[1:])
