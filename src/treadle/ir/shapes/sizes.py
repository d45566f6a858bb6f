"""Sizes: plain ints, or polynomials in named sizes that are known only when a program runs.

A named size stands for an integer of at least 1, unless it is declared to include 0. There are three ways to ask:

- `same`, `at_most`, `exact_quotient` and `common_factor` answer only what they can prove. They suit a choice
  between two ways that are both right, which is every choice that the compiler makes.
- `require` is for what an operation cannot do without.
- Python's operators always give the true answer, for the sizes of the call that is being traced.

The last two leave a guard in the sizes' `ShapeEnv`, so a trace is only ever used where its answers hold.
`smaller` and `larger` ask nothing: they give a size that is right either way.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.ir.shapes import polynomials
from treadle.ir.shapes.polynomials import Extremum, add, as_constant, constant, multiply, rejoined, show
from treadle.ir.shapes.polynomials import Terms as Terms
from treadle.ir.shapes.polynomials import evaluate as evaluate
from treadle.ir.shapes.polynomials import names_in as names_in
from treadle.ir.shapes.proofs import Prover

if TYPE_CHECKING:
    from treadle.ir.shapes.shape_env import ShapeEnv

#: What heuristics assume of a named size that has no example.
TYPICAL_SIZE = 256


class Symbolic:
    """A polynomial with integer coefficients. `ops.methods` adds arithmetic with floats and arrays, as for a Python
    int."""

    __slots__ = ("_terms", "_version", "shape_env")

    def __init__(self, terms: Terms, shape_env: ShapeEnv | None) -> None:
        self._terms, self.shape_env = terms, shape_env
        self._version = len(shape_env.replacements) if shape_env else 0

    @property
    def terms(self) -> Terms:
        """The polynomial in the names that are still free, since a trace may solve one name in terms of others."""
        shape_env = self.shape_env
        if shape_env and self._version != len(shape_env.replacements):
            self._terms = polynomials.substitute(self._terms, shape_env.replacements)
            self._version = len(shape_env.replacements)
        return self._terms

    @property
    def is_live(self) -> bool:
        return self.shape_env is not None and self.shape_env.is_live

    def _otherwise(self, operator: str, other: Any) -> Any:
        """Apply an operator whose other operand is not a size."""
        return NotImplemented

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, _SIZES):
            return self._otherwise("__add__", other)
        if type(other) is int and other == 0:
            return simplest(self)
        return _derived(add(self.terms, terms_of(other)), self, other)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, _SIZES):
            return self._otherwise("__mul__", other)
        if type(other) is int and 0 <= other <= 1:
            return other and simplest(self)
        return _derived(multiply(self.terms, terms_of(other)), self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __sub__(self, other: Size) -> Size:
        if not isinstance(other, _SIZES):
            return self._otherwise("__sub__", other)
        return _derived(add(self.terms, terms_of(other), -1), self, other)

    def __rsub__(self, other: Size) -> Size:
        return _derived(add(constant(other), self.terms, -1), self) if isinstance(other, int) else -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        if not isinstance(divisor, _SIZES):
            return self._otherwise("__floordiv__", divisor)
        if isinstance(divisor, Symbolic) and (exact := exact_quotient(self, divisor)) is not None:
            return exact
        if isinstance(divisor, Symbolic) and isinstance(factor := common_factor(self, divisor), Symbolic):
            return self // factor // (divisor // factor)
        if (divisor := int(divisor)) == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        return -self // -divisor if divisor < 0 else _derived(polynomials.quotient(self.terms, divisor), self)

    def __rfloordiv__(self, dividend: int) -> Size:
        if not isinstance(dividend, int):
            return self._otherwise("__rfloordiv__", dividend)
        if dividend == 0 or not self.is_live or is_supposed(self) or example(self) <= 0:
            return dividend and dividend // int(self)
        # Guard the quotient, which holds for more sizes than this one.
        quotient = dividend // example(self)
        _is_nonnegative(dividend - quotient * self)
        _is_nonnegative((quotient + 1) * self - dividend - 1)
        return quotient

    def __mod__(self, divisor: Size) -> Size:
        if not isinstance(divisor, _SIZES):
            return self._otherwise("__mod__", divisor)
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Size:
        if not isinstance(dividend, int):
            return self._otherwise("__rmod__", dividend)
        return dividend - dividend // self * self

    def __divmod__(self, divisor: Size) -> tuple[Size, Size]:
        return self // divisor, self % divisor

    def __pow__(self, exponent: int) -> Size:
        is_polynomial = isinstance(exponent, int) and exponent >= 0
        return product([self] * exponent) if is_polynomial else self._otherwise("__pow__", exponent)

    def __rpow__(self, base: Any) -> Any:
        return base ** int(self) if isinstance(base, int) else self._otherwise("__rpow__", base)

    def __truediv__(self, other: Any) -> Any:
        return self._otherwise("__truediv__", other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._otherwise("__rtruediv__", other)

    def at_most(self, limit: Size) -> Size:
        """The smaller of the two, with no guard."""
        return self if at_most(self, limit) else limit if at_most(limit, self) else self._extremum("min", limit)

    def at_least(self, limit: Size) -> Size:
        """The larger of the two, with no guard."""
        return self if at_most(limit, self) else limit if at_most(self, limit) else self._extremum("max", limit)

    def _extremum(self, kind: Extremum, other: Size) -> Size:
        return _derived(polynomials.extremum(kind, self.terms, terms_of(other)), self, other)

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, _SIZES):
            return (
                self.is_live and other.is_integer() and self == int(other)
                if isinstance(other, float | np.integer)
                else NotImplemented
            )
        terms, others = self.terms, terms_of(other)
        if terms == others or polynomials.equal(terms, others):
            return True
        if self.is_live:
            return _is_zero(self - other)
        # Solving for a name can leave a quotient in another form than the one that replaying its operation gives.
        is_related = not isinstance(other, Symbolic) or other.shape_env is self.shape_env
        return is_related and self.shape_env is not None and self.shape_env.prover.is_zero(add(terms, others, -1))

    def __le__(self, other: Size) -> bool:
        if isinstance(other, float):
            return other > 0 if not math.isfinite(other) else self <= math.floor(other)
        return _is_nonnegative(other - self) if isinstance(other, _SIZES) else self._otherwise("__le__", other)

    def __ge__(self, other: Size) -> bool:
        return -self <= -other if isinstance(other, int | float | Symbolic) else self._otherwise("__ge__", other)

    def __lt__(self, other: Size) -> bool:
        return not self >= other if isinstance(other, int | float | Symbolic) else self._otherwise("__lt__", other)

    def __gt__(self, other: Size) -> bool:
        return not self <= other if isinstance(other, int | float | Symbolic) else self._otherwise("__gt__", other)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        size = simplest(self)
        if isinstance(size, int):
            return size
        if self.shape_env is None:
            raise TypeError(f"The size {self} has no value.")
        return self.shape_env.pin(size)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        value = as_constant(terms := rejoined(self.terms))
        return hash(terms if value is None else value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """Behave as a Python int in NumPy's ufuncs, so that no dtype is widened."""
        return getattr(ufunc, method)(*(int(x) if isinstance(x, Symbolic) else x for x in operands), **options)

    def __round__(self, digits: int | None = None) -> Size:
        return self if digits is None else round(int(self), digits)

    def _printed(self) -> int | str:
        return show(self.terms)

    def __format__(self, spec: str) -> str:
        return format(self._printed(), spec)

    def __repr__(self) -> str:
        return str(self._printed())


class UserSize(Symbolic):
    """A size as `Array.shape` gives it, which passes for an int in every way that it can.

    It prints and hashes as its value, at the price of a guard, and `guards=False` forgets what is asked about it.
    Arithmetic keeps the class. The library takes sizes in through `plain`, and reads shapes with `sizes_of`.
    """

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(int(self)) if self.is_live else super().__hash__()

    def _printed(self) -> int | str:
        has_value = self.shape_env and self.is_live and self.shape_env.supposed.isdisjoint(names_in(self.terms))
        return int(self) if has_value else super()._printed()


def _by_value(name: str) -> Callable[..., Any]:
    return lambda size, *others: getattr(int(size), name)(*(int(x) if isinstance(x, Symbolic) else x for x in others))


for _name in ("and", "or", "xor", "lshift", "rshift"):
    setattr(Symbolic, f"__{_name}__", _by_value(f"__{_name}__"))
    setattr(Symbolic, f"__r{_name}__", _by_value(f"__r{_name}__"))
for _name in ("__invert__", "bit_length", "bit_count"):
    setattr(Symbolic, _name, _by_value(_name))


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]

_SIZES = (int, Symbolic)


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Symbolic) else constant(size)


def _derived(terms: Terms, first: Symbolic, second: Size = 0) -> Size:
    """The result of arithmetic on these operands, as an int if it is a constant."""
    if (value := as_constant(terms)) is not None:
        return value
    kind = type(first)
    if isinstance(second, Symbolic):
        if second.shape_env is not first.shape_env and (shape_env := first.shape_env or second.shape_env):
            raise shape_env.leak(first if second.is_live else second)
        if type(second) is not kind:
            kind = Symbolic
    return kind(terms, first.shape_env)


def simplest(size: Size) -> Size:
    """The size, as an int if it has turned out to be a constant."""
    value = as_constant(size.terms) if isinstance(size, Symbolic) else None
    return size if value is None else value


def plain(value: Any) -> Any:
    """A `UserSize` as the library's own kind of size, and anything else as it is."""
    return Symbolic(value.terms, value.shape_env) if type(value) is UserSize else value


def for_user(shape: Shape) -> Shape:
    return tuple([UserSize(x.terms, x.shape_env) if isinstance(x, Symbolic) and x.is_live else x for x in shape])


def symbol(name: str, shape_env: ShapeEnv | None = None) -> Symbolic:
    return Symbolic(polynomials.variable(name), shape_env)


def smaller(first: Size, second: Size) -> Any:
    """`min`, with no guard."""
    return polynomials.apply("min", first, second)


def larger(first: Size, second: Size) -> Any:
    """`max`, with no guard."""
    return polynomials.apply("max", first, second)


def is_supposed(size: Size) -> bool:
    """Whether the size's example is made up, because no array gave a value to one of its names."""
    shape_env = size.shape_env if isinstance(size, Symbolic) else None
    return shape_env is not None and not shape_env.supposed.isdisjoint(names_in(terms_of(size)))


def ranges_from_zero(size: Size) -> bool:
    """Whether the size has a name whose declared range includes 0."""
    shape_env = size.shape_env if isinstance(size, Symbolic) else None
    return shape_env is not None and not shape_env.may_be_zero.isdisjoint(names_in(terms_of(size)))


def may_be_empty(size: Size) -> bool:
    """Whether one trace should serve for an axis of this size even when it is 0, as a declared range asks."""
    return ranges_from_zero(size) and not at_most(1, size)


def is_empty_unlike(size: Size, shape: Shape) -> bool:
    """Whether `size` is 0 though this shape has elements. That needs no guard if the two are empty together."""
    if isinstance(size, Symbolic) and may_be_empty(size):
        count, zeros = product(shape), dict.fromkeys(names_in(size.terms), polynomials.ZERO)
        is_name = size.terms == polynomials.variable(min(zeros))
        if exact_quotient(count, size) is not None or (is_name and not polynomials.substitute(terms_of(count), zeros)):
            return False
    return size == 0 and 0 not in shape


def resolve(size: Size, values: Mapping[str, int]) -> int:
    """The value of a size, given those of its names."""
    return evaluate(size.terms, values.__getitem__) if isinstance(size, Symbolic) else size


def substituted(size: Size, values: Mapping[str, Size]) -> Size:
    """As `resolve`, but the values may be sizes of another `ShapeEnv`."""
    return evaluate(size.terms, values.__getitem__) if isinstance(size, Symbolic) else size


def hint(size: Size, at_least: int = 1) -> int:
    """A typical value, which may steer speed but never correctness. Each name counts as its example, or `at_least`."""
    if not isinstance(size, Symbolic):
        return size
    typical = size.shape_env.typical if size.shape_env else lambda _: TYPICAL_SIZE
    return max(evaluate(size.terms, lambda name: max(typical(name), at_least)), 1)


def example(size: Size) -> int:
    """The size's value in the call that is being traced. Unlike `int`, this leaves no guard."""
    return resolve(size, size.shape_env.examples) if isinstance(size, Symbolic) and size.shape_env else hint(size)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    strides: list[Size] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are provably equal."""
    if first is second:
        return True
    if isinstance(first, Symbolic) or isinstance(second, Symbolic):
        return terms_of(first) == terms_of(second)
    return first == second


def same_shape(first: Shape, second: Shape) -> bool:
    return first is second or (len(first) == len(second) and all(map(same, first, second)))


def at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` is certain."""
    gap = high - low
    if not isinstance(gap, Symbolic):
        return gap >= 0
    return (gap.shape_env.prover if gap.shape_env else Prover()).is_nonnegative(gap.terms)


def _is_nonnegative(size: Size) -> bool:
    if not isinstance(size, Symbolic):
        return size >= 0
    if (is_certain := at_most(0, size)) or at_most(size, -1):
        return is_certain
    if size.shape_env is None:
        raise TypeError(f"The size {size} has no value.")
    return size.shape_env.is_nonnegative(size)


def _is_zero(size: Size) -> bool:
    if not isinstance(size, Symbolic):
        return size == 0
    if (value := as_constant(rejoined(size.terms))) is not None:
        return value == 0
    return not (at_most(1, size) or at_most(size, -1)) and size.shape_env is not None and size.shape_env.is_zero(size)


def require(low: Size, high: Size) -> bool:
    """Whether `low <= high`, for an operation that needs it. If so, it becomes a guard of the trace."""
    gap = high - low
    if not isinstance(gap, Symbolic):
        return gap >= 0
    if at_most(0, gap) or gap.shape_env is None:
        return at_most(0, gap)
    # Once the trace is over, rewrites only repeat what it required.
    return not gap.is_live or gap.shape_env.is_nonnegative(plain(gap), wanted=True)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is certainly whole, or else None."""
    if not isinstance(size, Symbolic) and not isinstance(divisor, Symbolic):
        return size // divisor if divisor and size % divisor == 0 else None
    terms = polynomials.divide(terms_of(size), terms_of(divisor))
    if terms is None:
        return None
    return _derived(terms, size, divisor) if isinstance(size, Symbolic) else as_constant(terms)


def common_factor(first: Size, second: Size) -> Size:
    """A size that divides both: for ints, the greatest."""
    if not isinstance(first, Symbolic) and not isinstance(second, Symbolic):
        return math.gcd(first, second)
    for small, large in ((first, second), (second, first)):
        if exact_quotient(large, small) is not None:
            return small
    terms = [*terms_of(first), *terms_of(second)]
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    term = tuple(sorted(shared.elements())), math.gcd(*(scale for _, scale in terms))
    return _derived(frozenset([term]), *(size for size in (first, second) if isinstance(size, Symbolic)))
