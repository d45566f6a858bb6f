"""The functions as users call them. Operands broadcast, and are promoted to one floating-point dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.ir.dtypes import float64
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops import compositions
from treadle.ops.arguments import ArrayLike, require_kind
from treadle.primitives.arithmetic import mul
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import and_, eq, le, or_
from treadle.primitives.transcendental import log, log1p
from treadle.primitives.views import common_shape
from treadle.special import primitives


def _applied(name: str, build: Callable[..., Node], *operands: ArrayLike) -> Array:
    nodes = promote(name, operands, "f")
    require_kind(name, "f", nodes[0].dtype)
    try:
        common_shape(name, nodes)
    except ShapeError as error:  # before a step of `build` gives it under its own name
        raise ShapeError(f"{error}{here()}") from None
    return wrap(compositions.in_float32(build)(*nodes))


def _times_logarithm(logarithm: Callable[[Node], Node], pole: int, x: Node, y: Node) -> Node:
    """Where x is 0 and the logarithm is not finite, it is taken of another number, so the derivatives are 0 too."""
    is_masked = and_(eq(x, 0), or_(le(y, pole), eq(y, math.inf)))
    return add(mul(x, logarithm(select(is_masked, pole + 1, y))), 0)  # which makes -0.0 positive


def gammaln(x: ArrayLike, /) -> Array:
    """`log(abs(gamma(x)))`."""
    return _applied("gammaln", primitives.gammaln, x)


def gamma(x: ArrayLike, /) -> Array:
    """The gamma function, which is `(x - 1)!` at whole numbers."""
    return _applied("gamma", primitives.gamma, x)


def digamma(x: ArrayLike, /) -> Array:
    """The derivative of `gammaln`."""
    return _applied("digamma", primitives.digamma, x)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The nth derivative of `digamma`. It is many times faster if n is a Python int."""
    if isinstance(n, Integral) and 0 <= (order := int(n)) <= primitives.MAX_FIXED_ORDER:
        return _applied(
            "polygamma", lambda y: primitives.polygamma.bind((y,), order) if order else primitives.digamma(y), x
        )

    def of_orders(_: Node, y: Node) -> Node:
        """It takes n as it was given, since the promoted dtype may not hold it."""
        return cast.to(primitives.polygamma_of_orders(as_node(n, float64), cast.to(y, float64)), y.dtype)

    return _applied("polygamma", of_orders, n, x)


def erfinv(x: ArrayLike, /) -> Array:
    """The inverse of `erf`."""
    return _applied("erfinv", primitives.erfinv, x)


def erfcinv(x: ArrayLike, /) -> Array:
    """The inverse of `erfc`."""
    return _applied("erfcinv", primitives.erfcinv, x)


def erfcx(x: ArrayLike, /) -> Array:
    """`exp(x**2) * erfc(x)`, which does not underflow."""
    return _applied("erfcx", primitives.erfcx, x)


def ndtr(x: ArrayLike, /) -> Array:
    """The standard normal distribution function."""
    return _applied("ndtr", primitives.ndtr, x)


def ndtri(x: ArrayLike, /) -> Array:
    """The inverse of `ndtr`."""
    return _applied("ndtri", primitives.ndtri, x)


def log_ndtr(x: ArrayLike, /) -> Array:
    """`log(ndtr(x))`, accurate in both tails."""
    return _applied("log_ndtr", primitives.log_ndtr, x)


def logit(x: ArrayLike, /) -> Array:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    return _applied("logit", primitives.logit, x)


def i0(x: ArrayLike, /) -> Array:
    """The modified Bessel function of the first kind, of order 0."""
    return _applied("i0", primitives.i0, x)


def i1(x: ArrayLike, /) -> Array:
    """The modified Bessel function of the first kind, of order 1."""
    return _applied("i1", primitives.i1, x)


def i0e(x: ArrayLike, /) -> Array:
    """`i0(x) * exp(-abs(x))`."""
    return _applied("i0e", primitives.i0e, x)


def i1e(x: ArrayLike, /) -> Array:
    """`i1(x) * exp(-abs(x))`."""
    return _applied("i1e", primitives.i1e, x)


def expit(x: ArrayLike, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _applied("expit", compositions.sigmoid, x)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log(y)`, and 0 where x is 0."""
    return _applied("xlogy", partial(_times_logarithm, log, 0), x, y)


def xlog1py(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log1p(y)`, and 0 where x is 0."""
    return _applied("xlog1py", partial(_times_logarithm, log1p, -1), x, y)


def betaln(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`log(abs(gamma(a) * gamma(b) / gamma(a + b)))`."""
    return _applied("betaln", primitives.betaln, a, b)


def gammainc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised lower incomplete gamma function: the distribution function of a gamma draw of shape `a`."""
    return _applied("gammainc", primitives.gammainc, a, x)


def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """`1 - gammainc(a, x)`, accurate where that is tiny."""
    return _applied("gammaincc", primitives.gammaincc, a, x)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised incomplete beta function: the distribution function of a beta draw."""
    return _applied("betainc", primitives.betainc, a, b, x)
