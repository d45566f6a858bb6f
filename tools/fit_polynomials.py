"""Writes src/treadle/backends/cpu/math/polynomials.py. Run `ruff format` on that afterwards.

Each polynomial is a Chebyshev fit, which is within a bit of the best of its degree.
"""

import inspect
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TINY = mp.mpf(10) ** -20
HALF_LN2 = 1.001 * mp.log(2) / 2
EIGHTH_TURN_SQUARED = (1.02 * mp.pi / 4) ** 2  # the quadrant of a large angle can be off by a little
# mpmath 1.3 has only this order, and later releases want it asked for.
DESCENDING = {"asc": False} if "asc" in inspect.signature(mp.chebyfit).parameters else {}


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def odd_series(function):
    """The P of `function(x) = x + x**3 * P(x**2)`."""
    return of_root(lambda x: (function(x) - x) / x**3)


def erfc_excess(t):
    """The P of `erfc(x) = exp(-x**2) * (1 + u * P(2u - 1)) / (1 + 2x)`, where `u = x / (x + 3)`."""
    u = (t + 1) / 2
    x = 3 * u / (1 - u)
    return (mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x) - 1) / u


# name: (function, interval in float32, interval in float64, terms in float32, terms in float64)
FITS = {
    "exp": (lambda r: mp.hyp1f1(1, 3, r) / 2, [-HALF_LN2, HALF_LN2], None, 6, 11),
    "log": (of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3), [TINY, 0.02944], None, 3, 7),
    "sin": (odd_series(mp.sin), [TINY, EIGHTH_TURN_SQUARED], None, 4, 7),
    "cos": (of_root(lambda r: (mp.cos(r) - 1) / r**2), [TINY, EIGHTH_TURN_SQUARED], None, 4, 7),
    "tan": (odd_series(mp.tan), [TINY, EIGHTH_TURN_SQUARED], None, 7, 15),
    "asin": (odd_series(mp.asin), [TINY, 0.25], None, 6, 13),
    "atan": (odd_series(mp.atan), [TINY, 1], None, 9, 20),
    "sinh": (odd_series(mp.sinh), [TINY, 1], None, 4, 7),
    "erf": (of_root(lambda x: mp.erf(x) / x - 1), [TINY, 1], None, 7, 13),
    "log_erfc": (lambda t: mp.log(mp.erfc(1 + t)), [0, 3], [0, 5], 9, 25),
    "erfc": (erfc_excess, [-1, 0.542], [-1, 0.802], 10, 23),
}


#: The Q of `2 atanh(s) = 2s + s**3 * (2/3 + s**2 * Q(s**2))`, for logarithms of more than float64's precision.
LONG_LOG = (of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5), [TINY**0.5, 0.02944], 9)


def pieces(constant, count, dtype):
    """Floats whose sum is the constant to `count` times their precision."""
    found = []
    for _ in range(count):
        found.append(float(dtype(float(constant))))
        constant -= found[-1]
    return tuple(found)


def tables(dtype):
    double = dtype is np.float64
    found = {"ln2": pieces(mp.log(2), 2, dtype), "half_pi": pieces(mp.pi / 2, 3, dtype)}
    for name, (function, interval, wider, *terms) in FITS.items():
        coefficients = mp.chebyfit(function, (double and wider) or interval, terms[double], **DESCENDING)
        found[name] = tuple(float(dtype(float(c))) for c in coefficients)
    if double:
        found["long_log"] = tuple(map(float, mp.chebyfit(*LONG_LOG, **DESCENDING)))
        found["two_thirds"], found["log10_e"] = pieces(mp.mpf(2) / 3, 2, dtype), pieces(1 / mp.log(10), 2, dtype)
    return found


def main():
    lines = [
        '"""Constants in pieces, and coefficients from the highest power down. By tools/fit_polynomials.py."""',
        "",
    ]
    for dtype in (np.float32, np.float64):
        lines.append(f"{dtype.__name__.upper()}: dict[str, tuple[float, ...]] = {tables(dtype)}")
    path = Path(__file__).parents[1] / "src/treadle/backends/cpu/math/polynomials.py"
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
