"""Functions that act on each element. Operands broadcast, and are promoted to one dtype."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Protocol

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, number_kind, promote
from treadle.core.streams import stream as on
from treadle.ir import dtypes
from treadle.ir.dtypes import bool_
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ops import compositions
from treadle.ops.advice import explained
from treadle.ops.arguments import ArrayLike, Place, require_kind
from treadle.ops.compositions import in_float32, logical, rounding
from treadle.ops.recipes import by_recipe
from treadle.ops.shortcuts import binary_shortcut, unary_shortcut
from treadle.primitives import arithmetic, cube_root, logic, transcendental
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.complex import conjugate, real_part
from treadle.primitives.elementwise import add as add_
from treadle.primitives.elementwise import cast, select

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "angle",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "divmod",
    "equal",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "rsqrt",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]


class Unary(Protocol):
    def __call__(self, x: ArrayLike, /, *, stream: Place = None) -> Array: ...


class Binary(Protocol):
    def __call__(self, x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> Array: ...


def _applied(name: str, build: Callable[..., Node], operands: list[Node], kinds: str | None) -> Array:
    """Apply `build`, after checking the dtype's kind against `kinds`, or else against those that a primitive takes."""
    require_kind(name, kinds or getattr(build, "kinds", "biufc"), operands[0].dtype)
    return wrap(build(*operands))


def _unary(
    name: str, summary: str, build: Callable[[Node], Node], least_kind: str = "b", kinds: str | None = None
) -> Unary:
    def function(x: ArrayLike, /, *, stream: Place = None) -> Array:
        if stream is not None:
            with on(stream):
                return function(x)
        return _applied(name, build, promote(name, (x,), least_kind), kinds)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return unary_shortcut(build, function)


def _binary(
    name: str, summary: str, build: Callable[[Node, Node], Node], least_kind: str = "b", kinds: str | None = None
) -> Binary:
    def function(x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> Array:
        if stream is not None:
            with on(stream):
                return function(x, y)
        operands = promote(name, (x, y), least_kind, compares=getattr(build, "result", None) is bool_)
        return _applied(name, build, operands, kinds)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return binary_shortcut(build, function)


negative = _unary("negative", "`-x`.", neg)
positive = _unary("positive", "`+x`.", lambda x: x)
abs = _unary("abs", "The absolute value.", compositions.magnitude)
sign = _unary("sign", "`x / abs(x)`, and 0 for 0.", compositions.sign)
square = _unary("square", "`x * x`.", lambda x: mul(x, x))
reciprocal = _unary("reciprocal", "`1 / x`.", lambda x: div(1, x), "f")
sqrt = _unary("sqrt", "The square root.", transcendental.sqrt, "f")
cbrt = _unary("cbrt", "The real cube root.", cube_root.cbrt, "f")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.", in_float32(lambda x: div(1, transcendental.sqrt(x))), "f")
exp = _unary("exp", "The exponential.", transcendental.exp, "f")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.", transcendental.expm1, "f")
log = _unary("log", "The natural logarithm.", transcendental.log, "f")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.", transcendental.log1p, "f")
log2 = _unary("log2", "The logarithm to base 2.", transcendental.log2, "f")
log10 = _unary("log10", "The logarithm to base 10.", transcendental.log10, "f")
sin = _unary("sin", "The sine.", transcendental.sin, "f")
cos = _unary("cos", "The cosine.", transcendental.cos, "f")
tan = _unary("tan", "The tangent.", transcendental.tan, "f")
sinc = _unary("sinc", "`sin(pi * x) / (pi * x)`, and 1 for 0.", in_float32(compositions.sinc), "f")
asin = _unary("asin", "The inverse sine.", transcendental.asin, "f")
acos = _unary("acos", "The inverse cosine.", transcendental.acos, "f")
atan = _unary("atan", "The inverse tangent.", transcendental.atan, "f")
sinh = _unary("sinh", "The hyperbolic sine.", transcendental.sinh, "f")
cosh = _unary("cosh", "The hyperbolic cosine.", transcendental.cosh, "f")
asinh = _unary("asinh", "The inverse hyperbolic sine.", transcendental.asinh, "f")
acosh = _unary("acosh", "The inverse hyperbolic cosine.", transcendental.acosh, "f")
atanh = _unary("atanh", "The inverse hyperbolic tangent.", transcendental.atanh, "f")
tanh = _unary("tanh", "The hyperbolic tangent.", transcendental.tanh, "f")
erf = _unary("erf", "The error function.", transcendental.erf, "f")
erfc = _unary("erfc", "`1 - erf(x)`, accurate where that is tiny.", transcendental.erfc, "f")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.", in_float32(compositions.sigmoid), "f")
floor = _unary("floor", "Round down.", rounding(arithmetic.floor))
ceil = _unary("ceil", "Round up.", rounding(arithmetic.ceil))
trunc = _unary("trunc", "Round toward 0.", rounding(arithmetic.trunc))
round = _unary("round", "Round to the nearest integer, and halves to the even one.", rounding(compositions.nearest))
isnan = _unary("isnan", "Whether it is NaN.", compositions.isnan)
isinf = _unary("isinf", "Whether it is infinite.", compositions.isinf)
isfinite = _unary("isfinite", "Whether it is finite.", compositions.isfinite)
signbit = _unary("signbit", "Whether its sign is negative, as that of -0.0 is.", compositions.signbit, "f", "f")
real = _unary("real", "The real part.", real_part)
imag = _unary("imag", "The imaginary part.", compositions.imag)
conj = _unary("conj", "The complex conjugate.", conjugate)
angle = _unary("angle", "The phase, from -pi to pi.", compositions.angle, "f")
logical_not = _unary("logical_not", "`not x`.", logical(logic.not_))
bitwise_invert = _unary("bitwise_invert", "`~x`.", logic.not_)

add = _binary("add", "`x + y`.", add_)
subtract = _binary("subtract", "`x - y`.", sub)
multiply = _binary("multiply", "`x * y`.", mul)
divide = _binary("divide", "`x / y`.", div, "f")
floor_divide = _binary("floor_divide", "`x // y`. An integer divided by 0 gives 0.", arithmetic.floor_divide)
remainder = _binary("remainder", "`x % y`, which has the sign of `y`.", arithmetic.remainder)
maximum = _binary("maximum", "The larger, or NaN if either is.", arithmetic.maximum)
minimum = _binary("minimum", "The smaller, or NaN if either is.", arithmetic.minimum)
logaddexp = _binary(
    "logaddexp", "`log(exp(x) + exp(y))`, without overflow.", in_float32(compositions.logaddexp), "f", "f"
)
atan2 = _binary("atan2", "The angle of the point whose ordinate is `x` and abscissa `y`.", transcendental.atan2, "f")
hypot = _binary("hypot", "`sqrt(x**2 + y**2)`, without overflow.", transcendental.hypot, "f")
copysign = _binary("copysign", "The size of `x` with the sign of `y`.", arithmetic.copysign, "f")
nextafter = _binary("nextafter", "The float next to `x` on the way to `y`.", compositions.next_after, "f")
equal = _binary("equal", "`x == y`.", logic.eq)
not_equal = _binary("not_equal", "`x != y`.", logic.ne)
less = _binary("less", "`x < y`.", logic.lt)
less_equal = _binary("less_equal", "`x <= y`.", logic.le)
greater = _binary("greater", "`x > y`.", logic.gt)
greater_equal = _binary("greater_equal", "`x >= y`.", logic.ge)
logical_and = _binary("logical_and", "`x and y`.", logical(logic.and_))
logical_or = _binary("logical_or", "`x or y`.", logical(logic.or_))
logical_xor = _binary("logical_xor", "Whether exactly one is true.", logical(logic.xor))
bitwise_and = _binary("bitwise_and", "`x & y`.", logic.and_)
bitwise_or = _binary("bitwise_or", "`x | y`.", logic.or_)
bitwise_xor = _binary("bitwise_xor", "`x ^ y`.", logic.xor)
bitwise_left_shift = _binary("bitwise_left_shift", "`x << y`.", logic.shift_left)
bitwise_right_shift = _binary("bitwise_right_shift", "`x >> y`.", logic.shift_right)


def raised(base: Node, exponent: Node, written: object) -> Node:
    """A power. A small whole exponent, `written` as a Python number, is done by multiplying."""
    if number_kind(written) and dtypes.is_integer(base.dtype) and exponent.attrs[0].value < 0:
        raise ValueError(f"Integers cannot be raised to the negative power {written}. Convert to floats.{here()}")
    if not (number_kind(written) and written in (1, 2, 3, 4)) or base.dtype is bool_:
        return transcendental.power(base, exponent)

    def multiplied(x: Node) -> Node:
        squared = mul(x, x)
        return squared if written == 2 else mul(squared, x if written == 3 else squared)

    return base if written == 1 else in_float32(multiplied)(base)


def pow(x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> Array:
    """`x ** y`."""
    with on(stream):
        base, exponent = promote("pow", (x, y))
        return wrap(raised(base, exponent, y))


def divmod(x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> tuple[Array, Array]:
    """`(x // y, x % y)`."""
    with on(stream):
        operands = promote("divmod", (x, y))
        quotient, rest = (
            _applied("divmod", op, operands, None) for op in (arithmetic.floor_divide, arithmetic.remainder)
        )
        return quotient, rest


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, *, stream: Place = None) -> Array:
    """`x` where the condition holds, and `y` elsewhere."""
    with on(stream):
        return wrap(select(as_node(condition, bool_), *promote("where", (x, y))))


@by_recipe
@explained
def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None, *, stream: Place = None) -> Array:
    """Limit the values to a range, either end of which may be None."""
    x = positive(x, stream=stream)
    if min is not None or max is not None:
        require_kind("clip", "biuf", x.dtype)
    if dtypes.is_integer(x.dtype):  # a Python int beyond every value of the dtype limits nothing
        low, high = dtypes.bounds(x.dtype)
        min, max = (None if type(min) is int and min < low else min), (None if type(max) is int and max > high else max)
    bounded = x if min is None else maximum(x, min, stream=stream)
    bounded = bounded if max is None else minimum(bounded, max, stream=stream)
    with on(stream):
        return wrap(cast.to(bounded._node, x.dtype)) if dtypes.is_float(x.dtype) else bounded


def isclose(x: ArrayLike, y: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`. An infinity is close only to itself."""
    a, b = (
        wrap(cast.to(node, dtypes.widest(dtypes.promote_weak(node.dtype, "f")))) for node in promote("isclose", (x, y))
    )
    close = ((builtins.abs(a - b) <= atol + rtol * builtins.abs(b)) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close
