"""Sizes: plain ints, or polynomials in named sizes that are known only when a program runs.

A named size stands for an integer of at least 1. There are three ways to ask about sizes:

- `same`, `at_most`, `exact_quotient` and `common_factor` answer only what they can prove. They suit a choice
  between two ways that are both right, which is every choice that the compiler makes.
- `require` is for what an operation cannot do without.
- Python's operators always give the true answer, for the sizes of the call that is being traced.

The last two leave a guard in the sizes' `ShapeEnv`, so a trace is only ever used where its answers hold.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, combinations
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from treadle.ir.shapes.shape_env import ShapeEnv

#: Sorted factors. A factor is a name, or (the terms of a dividend, divisor) for a quotient that is rounded down.
Monomial: TypeAlias = tuple["str | tuple[Terms, int]", ...]
Terms: TypeAlias = frozenset[tuple[Monomial, int]]

#: What heuristics assume of a named size that has no example.
TYPICAL_SIZE = 256


class Symbolic:
    """A polynomial with integer coefficients. `ops.methods` lets it meet floats and arrays, as a Python int does."""

    __slots__ = ("_terms", "_version", "shape_env")

    def __init__(self, terms: Terms, shape_env: ShapeEnv | None) -> None:
        self._terms, self.shape_env = terms, shape_env
        self._version = len(shape_env.solved) if shape_env else 0

    @property
    def terms(self) -> Terms:
        """In the names that are still free, since a trace may find that one is a function of others."""
        shape_env = self.shape_env
        if shape_env and self._version != len(shape_env.solved):
            self._version = len(shape_env.solved)
            self._terms = terms_of(evaluate(self._terms, shape_env.value_of))
        return self._terms

    @property
    def is_live(self) -> bool:
        return self.shape_env is not None and self.shape_env.is_live

    def _otherwise(self, operator: str, other: Any) -> Any:
        """An operator on something that is not a size."""
        return NotImplemented

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return self._otherwise("__add__", other)
        return _collect(chain(self.terms, terms_of(other)), self, other)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return self._otherwise("__mul__", other)
        pairs = ((_sorted(left + right), a * b) for left, a in self.terms for right, b in terms_of(other))
        return _collect(pairs, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Symbolic) else self._otherwise("__sub__", other)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        if not isinstance(divisor, int | Symbolic):
            return self._otherwise("__floordiv__", divisor)
        if (exact := exact_quotient(self, divisor)) is not None:
            return exact
        dividend, divisor = simplest(self), int(divisor)
        if isinstance(dividend, int) or divisor <= 0:
            return -dividend // -divisor if divisor < 0 else int(dividend) // divisor
        if dividend.is_live and dividend < 0:  # so that a quotient is never negative
            return -((divisor - 1 - dividend) // divisor)
        return Symbolic(frozenset([(((dividend.terms, divisor),), 1)]), self.shape_env)

    def __rfloordiv__(self, dividend: int) -> Size:
        if not isinstance(dividend, int):
            return self._otherwise("__rfloordiv__", dividend)
        return dividend and dividend // int(self)

    def __mod__(self, divisor: Size) -> Size:
        if not isinstance(divisor, int | Symbolic):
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

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, int | Symbolic):
            return (
                self.is_live and other.is_integer() and self == int(other)
                if isinstance(other, float | np.integer)
                else NotImplemented
            )
        if self.terms == terms_of(other):
            return True
        return self.is_live and _is_zero(self - other)

    def __le__(self, other: Size) -> bool:
        if isinstance(other, float):
            return other > 0 if not math.isfinite(other) else self <= math.floor(other)
        return _is_nonnegative(other - self) if isinstance(other, int | Symbolic) else self._otherwise("__le__", other)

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
        size = simplest(self)
        if isinstance(size, int) or (self.shape_env and self.is_live and self.shape_env.is_asked_by_user()):
            return hash(int(size))  # as a key of the user's, it must find the int that it equals
        return hash(size.terms)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """To NumPy it is a Python int, which widens nothing."""
        return getattr(ufunc, method)(*(int(x) if isinstance(x, Symbolic) else x for x in operands), **options)

    def __round__(self, digits: int | None = None) -> Size:
        return self if digits is None else round(int(self), digits)

    def _as_text(self) -> int | str:
        """The user's code gets the value, since it may act on that. The library's messages get the names."""
        has_value = self.shape_env and self.is_live and not names_in(self.terms) & self.shape_env.supposed
        is_users = has_value and not sys._getframe(2).f_globals.get("__name__", "").startswith("treadle.")
        return int(self) if is_users else _shown(self.terms)

    def __format__(self, spec: str) -> str:
        return format(self._as_text(), spec)

    def __repr__(self) -> str:
        return str(self._as_text())


def _by_value(name: str) -> Callable[..., Any]:
    return lambda size, *others: getattr(int(size), name)(*(int(x) if isinstance(x, Symbolic) else x for x in others))


for _name in ("and", "or", "xor", "lshift", "rshift"):
    setattr(Symbolic, f"__{_name}__", _by_value(f"__{_name}__"))
    setattr(Symbolic, f"__r{_name}__", _by_value(f"__r{_name}__"))
for _name in ("__invert__", "bit_length", "bit_count"):
    setattr(Symbolic, _name, _by_value(_name))


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def _shown(terms: Terms) -> str:
    def term(monomial: Monomial, scale: int) -> str:
        factors = [f if isinstance(f, str) else f"(({_shown(f[0])})//{f[1]})" for f in monomial]
        return "*".join(factors if scale == 1 and factors else [str(scale), *factors])

    return " + ".join(sorted((term(*item) for item in terms), reverse=True)).replace("+ -", "- ") or "0"


def _sorted(monomial: Iterable[Any]) -> Monomial:
    return tuple(sorted(monomial, key=_factor_key))


def _factor_key(factor: str | tuple[Terms, int]) -> str:
    return factor if isinstance(factor, str) else f"({_shown(factor[0])}){factor[1]}"


def terms_of(size: Size) -> Terms:
    if isinstance(size, Symbolic):
        return size.terms
    return frozenset([((), size)] if size else ())


def _collect(terms: Iterable[tuple[Monomial, int]], *sources: Size) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, scale in terms:
        total[monomial] = total.get(monomial, 0) + scale
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    first, *others = (source for source in sources if isinstance(source, Symbolic))
    for other in others:
        if other.shape_env is not first.shape_env and (shape_env := first.shape_env or other.shape_env):
            raise shape_env.leak(first if other.is_live else other)
    return Symbolic(frozenset(kept), first.shape_env)


def simplest(size: Size) -> Size:
    """An int, if it has turned out to be a constant."""
    return _collect(size.terms, size) if isinstance(size, Symbolic) else size


def symbol(name: str, shape_env: ShapeEnv | None = None) -> Symbolic:
    return Symbolic(frozenset([((name,), 1)]), shape_env)


def names_in(terms: Terms) -> set[str]:
    factors = (factor for monomial, _ in terms for factor in monomial)
    return {name for factor in factors for name in ([factor] if isinstance(factor, str) else names_in(factor[0]))}


def evaluate(terms: Terms, value_of: Callable[[str], Any]) -> Any:
    """In any arithmetic that has `+`, `*` and `//`, and takes ints."""
    total: Any = 0
    for monomial, term in terms:
        for factor in monomial:
            term = term * (value_of(factor) if isinstance(factor, str) else evaluate(factor[0], value_of) // factor[1])
        total = total + term
    return total


def resolve(size: Size, values: Mapping[str, int]) -> int:
    """The value of a size, given those of its names."""
    return evaluate(size.terms, values.__getitem__) if isinstance(size, Symbolic) else size


def substituted(size: Size, values: Mapping[str, Size]) -> Size:
    """The same, where the values may be the sizes of another `ShapeEnv`."""
    return evaluate(size.terms, values.__getitem__) if isinstance(size, Symbolic) else size


def hint(size: Size, at_least: int = 1) -> int:
    """A typical value, which may steer speed but never correctness. Each name counts as its example, or `at_least`."""
    if not isinstance(size, Symbolic):
        return size
    typical = size.shape_env.typical if size.shape_env else lambda _: TYPICAL_SIZE
    return max(evaluate(size.terms, lambda name: max(typical(name), at_least)), 1)


def example(size: Size) -> int:
    """Its value in the call that is being traced. Unlike `int`, this leaves no guard."""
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
    """Whether they are certainly equal."""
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
    facts = gap.shape_env.nonnegative_guards if gap.shape_env else ()
    return _is_plainly_nonnegative(gap) or any(_is_plainly_nonnegative(gap - fact) for fact in facts)


def _is_plainly_nonnegative(size: Size) -> bool:
    if not isinstance(size, Symbolic):
        return size >= 0
    # Write each name as 1 + t with t >= 0. The size cannot be negative if no coefficient then is.
    shifted: Counter[Monomial] = Counter()
    for monomial, scale in size.terms:
        names = [factor for factor in monomial if isinstance(factor, str)]
        quotients = tuple(factor for factor in monomial if not isinstance(factor, str))
        for count in range(len(names) + 1):
            for chosen in combinations(names, count):
                shifted[chosen + quotients] += scale
    if all(scale >= 0 for scale in shifted.values()):
        return True
    # Otherwise bound a quotient by its dividend: `divisor * quotient` is less than `divisor` below that.
    for monomial, scale in sorted(size.terms, key=lambda term: [*map(_factor_key, term[0])]):
        if len(monomial) == 1 and not isinstance(monomial[0], str):
            dividend, divisor = monomial[0]
            rest = size - Symbolic(frozenset([(monomial, scale)]), size.shape_env)
            multiple = Symbolic(dividend, size.shape_env) - (divisor - 1 if scale > 0 else 0)
            return _is_plainly_nonnegative(rest * divisor + multiple * scale + (divisor - 1))
    return False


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
    return not (at_most(1, size) or at_most(size, -1)) and size.shape_env is not None and size.shape_env.is_zero(size)


def require(low: Size, high: Size) -> bool:
    """Whether an operation may go ahead that needs `low <= high`. If so, the trace serves only where that holds."""
    gap = high - low
    if not isinstance(gap, Symbolic):
        return gap >= 0
    if at_most(0, gap) or gap.shape_env is None:
        return at_most(0, gap)
    return not gap.is_live or gap.shape_env.is_nonnegative(gap, wanted=True)  # afterwards, rewrites only repeat it


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is certainly whole, or else None."""
    if not isinstance(size, Symbolic) and not isinstance(divisor, Symbolic):
        return size // divisor if divisor and size % divisor == 0 else None
    # Long division, which ends because each step cancels the leading term of what remains.
    quotient: Size = 0
    if same(divisor, 0):
        return None
    factors, scale = _leading_term(divisor)
    while not same(size, 0):
        monomial, coefficient = _leading_term(size)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale)], size)
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size), key=lambda term: (len(term[0]), list(map(_factor_key, term[0][::-1]))))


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
    return _collect([(_sorted(shared.elements()), math.gcd(*(scale for _, scale in terms)))], first, second)
