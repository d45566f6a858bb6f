"""The gamma function, its logarithm and the derivatives of that, and the logarithm of the beta function.

Each is a fit below `LARGE`, and Stirling's series above. A negative argument is reflected.
"""

from __future__ import annotations

import math
from typing import Any

from treadle.ir.dtypes import float32
from treadle.ir.loops.scalar import Scalar
from treadle.special.formulas.approximation import (
    divided_difference,
    fitted,
    is_whole,
    patched,
    rational,
    sin_pi,
    table,
)

LARGE = 8
LOG_ROOT_TWO_PI = 0.9189385332046728


def stirling(x: Scalar) -> Scalar:
    """`log(gamma(x))` less `(x - 1/2) log(x) - x + log(2 pi) / 2`, for a large x."""
    u = 1 / x
    return u * fitted("stirling", u * u)


def log_factorial(x: Scalar) -> Scalar:
    """`log(gamma(1 + x))` from -1/2 to `LARGE`. It keeps its digits near 0."""
    return x * (x - 1) * rational("log_gamma", x + 1)


def log_gamma(x: Scalar) -> Scalar:
    size = abs(x)
    log, is_small = size.apply("log"), size < 0.5  # where gamma(x) = gamma(x + 1) / x
    zeros = is_small.select(x * (x - 1), (size - 1) * (size - 2))
    near = zeros.fma(rational("log_gamma", is_small.select(x + 1, size)), is_small.select(-log, 0))
    value = (size < LARGE).select(near, (size - 0.5).fma(log - 1, stirling(size) + (LOG_ROOT_TWO_PI - 0.5)))

    def reflected() -> Scalar:
        found = (math.pi / abs(x * sin_pi(x - x.apply("rint")))).apply("log") - value
        return x.eq(-math.inf).select(x, is_whole(x).select(math.inf, found))

    return patched(value, x <= -0.5, reflected)


def gamma(x: Scalar) -> Scalar:
    # The recurrence goes as far as the factorials are exact. Beyond the second bound, every result is 0 or infinite.
    exact, largest = (15, 45) if x.dtype is float32 else (24, 200)
    size, one = abs(x), x.literal(1)

    def step(_: Scalar, rest: Scalar, product: Scalar) -> list[Scalar]:
        return [rest >= 3, rest - 1, product * (rest - 1)]

    def in_two_factors() -> list[Scalar]:
        """Their product may overflow where the reflection of it does not underflow."""
        bounded = size.at_most(largest)
        root = bounded.apply("pow", bounded.fma(0.5, -0.25))
        scale = stirling(bounded).apply("expm1").fma(math.sqrt(2 * math.pi), math.sqrt(2 * math.pi))
        return [root * (-bounded).apply("exp") * scale, root]

    rest, product = ((size >= 2) & (size < exact)).iterate(step, [size, one], exact)
    t = (size < 1).select(size, rest - 1)
    near = product / ((t * (t - 1)).fma(fitted("reciprocal_gamma", t), 1) * size.at_most(1))
    first, second = (size >= exact).branch(in_two_factors, [near, one])

    def reflected() -> Scalar:
        whole = x.apply("rint")
        sine = sin_pi(is_whole(whole * 0.5).select(x - whole, whole - x))
        found = whole.eq(x).select(math.nan, math.pi / sine / (size * first) / second)
        return (size < 1e-20).select(1 / x, found)  # where `first` may have overflowed

    return patched(first * second, x <= 0, reflected)


def digamma(x: Scalar) -> Scalar:
    y, (zero, zero_low) = (x < 0).select(1 - x, x), table("digamma_zero", x)
    u = 1 / y
    near = ((y - zero) - zero_low) * rational("digamma", y) * u
    value = patched(near, y >= LARGE, lambda: y.apply("log") - u * u.fma(fitted("digamma_tail", u * u), 0.5))

    def reflected() -> Scalar:
        r = x - x.apply("rint")
        return r.eq(0).select(math.nan, value - math.pi * sin_pi(0.5 - abs(r)) / sin_pi(r))

    return patched(value, x < 0, reflected)


def _power(x: Scalar, exponent: Scalar | int) -> Scalar:
    if not isinstance(exponent, int):
        return x.apply("pow", exponent)
    total = x
    for bit in f"{exponent:b}"[1:]:
        total = total * total * x if bit == "1" else total * total
    return total


def _hurwitz(n: Any, root: Any, x: Scalar) -> Scalar:
    """The sum of `(root / (x + k)) ** (n + 1)` over k from 0 up: some terms, and Euler and Maclaurin's for the rest."""
    count, is_number = 9, x.eq(x)

    def step(k: Scalar, total: Scalar) -> list[Scalar]:
        return [is_number, total + _power(root / (x + (count - k)), n + 1)]

    u, bernoulli = 1 / (x + count), table("bernoulli", x)
    rest = x.literal(bernoulli[-1])
    for k in reversed(range(1, len(bernoulli))):
        rest = (u * u * ((n + 2.0 * k) * (n + 2.0 * k + 1))).fma(rest, bernoulli[k - 1])
    # The series is negative only where it diverges. It is negligible there, but must not cancel an infinite term.
    rest = _power(u * root, n) * root * abs(u.fma((u * (n + 1)).fma(rest, 0.5), 1 / n))
    return is_number.iterate(step, [rest], count)[0]


def polygamma(n: Scalar | int, x: Scalar) -> Scalar:
    """The nth derivative of `digamma` in float64, for n of 1 or more: `(-1)**(n + 1) * n! * zeta(n + 1, x)`."""
    # The factorial goes inside the powers, since either may be out of range alone.
    if isinstance(n, int):
        root: Any = math.exp(math.lgamma(n + 1) / (n + 1))
        sign = x.literal(1 if n % 2 else -1)
    else:
        root, sign = (log_gamma(n + 1) / (n + 1)).apply("exp"), is_whole(n * 0.5).select(-1, n.literal(1))
    value = _hurwitz(n, root, (x < 0).select(1 - x, x))

    def reflected() -> Scalar:
        """The sum over all k, less that over the negative ones."""
        left, right = x - x.apply("floor"), x.apply("ceil") - x
        poles = _hurwitz(n, root, left) + sign * _hurwitz(n, root, right)
        found = ((sign < 0) & left.eq(right)).select(0, poles) - sign * value
        of_nearest_pole = (left < right).select(1, sign) * math.inf  # which decides between sums that overflow
        return is_whole(x).select(math.inf, found.eq(found).select(found, of_nearest_pole))

    return sign * patched(value, x < 0, reflected)


def polygamma_of_orders(n: Scalar, x: Scalar) -> Scalar:
    value = patched(polygamma(n, x), n.eq(0), lambda: digamma(x))
    return ((n >= 0) & (n < math.inf) & is_whole(n)).select(value, math.nan)


def _stirling_drop(x: Scalar, step: Scalar) -> Scalar:
    """`stirling(x) - stirling(x + step)`, which keeps its digits for a tiny step."""
    u, v = 1 / x, 1 / (x + step)
    value, slope = divided_difference(table("stirling", x), u * u, v * v)
    return step * v * u * (v * (u + v)).fma(slope, value)


def log_rising(x: Scalar, step: Scalar) -> Scalar:
    """`log(gamma(x + step) / gamma(x))`, where both arguments are large."""
    return (x - 0.5) * (step / x).apply("log1p") + step * ((x + step).apply("log") - 1) - _stirling_drop(x, step)


def log_beta(a: Scalar, b: Scalar) -> Scalar:
    low, high = (a < b).select(a, b), (a < b).select(b, a)
    # At whole numbers, the pole of gamma(low) may cancel that of gamma(low + high).
    cancels = is_whole(low) & is_whole(high) & (high > 0) & (low + high <= 0) & (low > -math.inf)
    mirror = 1 - low - high
    low, high = cancels.select(high.at_most(mirror), low), cancels.select(high.at_least(mirror), high)
    total, first = low + high, log_gamma(low)

    def both_large() -> Scalar:
        ratio = low / high
        main = (low - 0.5) * ratio.apply("log") - (total - 0.5) * ratio.apply("log1p") - 0.5 * high.apply("log")
        return main + (stirling(low) + _stirling_drop(high, low) + LOG_ROOT_TWO_PI)

    is_large = (high >= LARGE) & (total >= LARGE)
    value = patched(total, ~is_large, lambda: first + (log_gamma(high) - log_gamma(total)))
    value = patched(value, is_large & (low < LARGE), lambda: first - log_rising(high, low))
    value = patched(value, is_large & (low >= LARGE), both_large)
    value = (high.eq(math.inf) & (low < high)).select(-low * high, value)
    return (((low <= 0) & is_whole(low)) | ((high <= 0) & is_whole(high))).select(math.inf, value)


def log_beta_slope(a: Scalar, b: Scalar) -> Scalar:
    """`digamma(a) - digamma(a + b)`, in a form that does not cancel when b is much less than a."""
    total = a + b
    is_positive = (a > 0) & (total > 0) & (total < math.inf)

    def step(k: Scalar, found: Scalar) -> list[Scalar]:
        return [is_positive, found + b / (total + (LARGE - k)) / (a + (LARGE - k))]

    u, v = 1 / (a + LARGE), 1 / (total + LARGE)
    _, slope = divided_difference([*table("digamma_tail", a), 0], u * u, v * v)
    shifted = (b * u).apply("log1p") + b * v * u * (u + v).fma(slope, 0.5)
    return patched(-is_positive.iterate(step, [shifted], LARGE)[0], ~is_positive, lambda: digamma(a) - digamma(total))
