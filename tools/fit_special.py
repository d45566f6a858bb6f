"""Writes src/treadle/special/formulas/coefficients.py, and prints each fit's error."""

from pathlib import Path

import mpmath as mp
import numpy as np
from fit_polynomials import DESCENDING, TINY, erfc_excess, of_root, pieces

DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46)


def stirling(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def erfcinv_of_exp(log):
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) - log, mp.sqrt(-log))


def erfinv_ratio(w):
    """`erfinv(y) / y`, where `w = -log(1 - y**2)`."""
    y = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(y) / y


def bessel(order):
    """The P of `I(x) = exp(x) * P(16 / x - 1) / sqrt(x)`."""
    return lambda t: mp.besseli(order, x := 16 / (t + 1)) * mp.exp(-x) * mp.sqrt(x)


# name: (function, interval, terms in float32, terms in float64)
POLYNOMIALS = {
    "stirling": (of_root(lambda u: stirling(1 / u) / u), [TINY**0.5, 1 / 64], 2, 7),
    "digamma_tail": (of_root(lambda u: (-mp.log(u) - u / 2 - mp.digamma(1 / u)) / u**2), [TINY**0.5, 1 / 64], 3, 7),
    "reciprocal_gamma": (lambda t: (mp.rgamma(1 + t) - 1) / (t * (t - 1)), [TINY, 1 - TINY], 7, 14),
    "sin_pi": (of_root(lambda r: mp.sinpi(r) / r), [TINY, 0.25], 5, 9),
    "atanh": (of_root(lambda s: (mp.atanh(s) - s) / s**3), [TINY, 1 / 9], 5, 11),
    "erfcx": (erfc_excess, [TINY - 1, 1 - TINY**0.5], 12, 27),
    "i0": (bessel(0), [TINY - 1, 1], 7, 26),
    "i1": (bessel(1), [TINY - 1, 1], 7, 26),
}
# name: (function, interval, terms above and below the line in float32, and in float64)
RATIONALS = {
    "log_gamma": (lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), [0.5, 9], (6, 6), (12, 12)),
    "digamma": (lambda x: x * mp.digamma(x) / (x - DIGAMMA_ZERO), [0, 8], (6, 5), (10, 10)),
    "erfinv": (erfinv_ratio, [0, 6.25], (5, 5), (10, 9)),
    "erfcinv": (lambda r: erfcinv_of_exp(-r * r) / r - 1, [2.6, 27.3], (4, 5), (10, 11)),
}


def fit_rational(function, interval, above, below):
    """A numerator, a denominator and their relative error, by least squares at Chebyshev's nodes.

    `P - f * Q` is linear in the coefficients. Each round weights it by the last round's `1 / (f * Q)`, which makes it
    the relative error (Sanathanan and Koerner's iteration).
    """
    (low, high), count = interval, 3 * (above + below)
    xs = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * count))) / 2 for i in range(count)]
    points, denominator = [(x, function(x)) for x in xs], [1]

    def value(coefficients, x):
        return mp.polyval(coefficients, x, **DESCENDING)

    for _ in range(6):
        weights = [1 / (y * value(denominator, x)) for x, y in points]
        rows = [
            [w * x**k for k in reversed(range(above))] + [-w * y * x**k for k in reversed(range(1, below))]
            for w, (x, y) in zip(weights, points)
        ]
        solution = list(mp.qr_solve(mp.matrix(rows), [w * y for w, (_, y) in zip(weights, points)])[0])
        numerator, denominator = solution[:above], [*solution[above:], 1]
    return numerator, denominator, max(abs(value(numerator, x) / value(denominator, x) / y - 1) for x, y in points)


def tables(dtype):
    double, errors = dtype is np.float64, {}
    found = {"digamma_zero": pieces(DIGAMMA_ZERO, 2, dtype)}
    for name, (function, interval, *terms) in POLYNOMIALS.items():
        found[name], errors[name] = mp.chebyfit(function, interval, terms[double], error=True, **DESCENDING)
    for name, (function, interval, *terms) in RATIONALS.items():
        found[f"{name}_above"], found[f"{name}_below"], errors[name] = fit_rational(function, interval, *terms[double])
    if double:
        found["bernoulli"] = [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(1, 10)]
    print(dtype.__name__, {name: mp.nstr(error, 2) for name, error in errors.items()})
    return {name: tuple(float(dtype(float(c))) for c in coefficients) for name, coefficients in found.items()}


def main():
    lines = [
        '"""Coefficients from the highest power down, and some constants. By tools/fit_special.py."""',
        "",
        "# fmt: off",
    ]
    for dtype in (np.float32, np.float64):
        lines.append(f"{dtype.__name__.upper()}: dict[str, tuple[float, ...]] = {{")
        for name, numbers in tables(dtype).items():
            rows = (" ".join(f"{x!r}," for x in numbers[start : start + 4]) for start in range(0, len(numbers), 4))
            lines += [f'    "{name}": (', *(f"        {row}" for row in rows), "    ),"]
        lines.append("}")
    path = Path(__file__).parents[1] / "src/treadle/special/formulas/coefficients.py"
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
