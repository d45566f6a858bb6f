"""The named sizes of one trace, and all that the trace has come to assume about them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from treadle.ir.errors import ShapeError, TraceError
from treadle.ir.scope import here
from treadle.ir.shapes.polynomials import Operation, Terms, as_linear, operations_in, substitute
from treadle.ir.shapes.proofs import Prover
from treadle.ir.shapes.sizes import (
    TYPICAL_SIZE,
    Shape,
    Size,
    Symbolic,
    UserSize,
    at_most,
    exact_quotient,
    example,
    may_be_empty,
    names_in,
    plain,
    resolve,
    same,
    simplest,
    substituted,
    symbol,
    terms_of,
)

#: The first value tried for a name that has no example, and the others to try if the trace cannot go on with that.
_SUPPOSED = 10_007
_CANDIDATES = sorted({*range(2, 600), *(2**n for n in range(40))}, reverse=True)


class RangedName(str):
    """A size's name for a `ShapeDtype`, with the arguments of `ShapeEnv.named`. Importers declare ranges with it."""

    example: int | None
    low: int
    high: int | None

    def __new__(cls, name: str, example: int | None = None, low: int = 1, high: int | None = None) -> Self:
        self = super().__new__(cls, name)
        self.example, self.low, self.high = example, low, high
        return self


class SizeGuard(NamedTuple):
    """The condition `size >= 0` if `is_nonnegative`, and otherwise `size != 0`."""

    size: Size
    is_nonnegative: bool
    text: str


class ShapeEnv:
    """The named sizes of a trace, and the guards on them. An equality is solved for one name, which is then eliminated,
    so sizes that must be equal are the same polynomial."""

    def __init__(self, *, guards_python: bool = True) -> None:
        """Unless `guards_python`, comparing a `UserSize` leaves no guard."""
        self.is_live = True
        self.guards_python = guards_python
        self.examples: dict[str, int] = {}
        #: The names whose examples are made up, and may change.
        self.supposed: set[str] = set()
        #: The names whose range includes 0. Any other is at least 1.
        self.may_be_zero: set[str] = set()
        #: The sizes of the axes that those names can make empty.
        self.may_be_empty: list[Size] = []
        self.solved: dict[str, Size] = {}
        #: `solved` as terms, and the operand that a guard has chosen for each minimum or maximum.
        self.replacements: dict[str, Terms] = {}
        #: The guards: sizes that must not be negative, and sizes that must not be zero.
        self.nonnegative_guards: list[Size] = []
        self.nonzero: list[Size] = []
        self._prover, self._prover_version = Prover(), (0, 0, 0)

    def named(self, name: str, value: int | None = None, low: int = 1, high: int | None = None) -> Symbolic:
        """The size of this name. Its first mention declares its example and its range, both ends included."""
        size = symbol(name, self)
        if name in self.examples:
            return size
        if value is None:
            self.supposed.add(name)
            value = max(_SUPPOSED + 2 * len(self.examples), low)
            value = value if high is None else min(value, high)
        if not 0 <= low <= value <= (value if high is None else high):
            raise ShapeError(f"The size {name!r} cannot range from {low} to {high} with the example {value}.{here()}")
        self.examples[name] = value
        if low == 0:
            self.may_be_zero.add(name)
        if low > 1:
            self.nonnegative_guards.append(size - low)
        if high is not None:
            self.nonnegative_guards.append(high - size)
        return size

    def fresh(self, value: int | None, low: int = 1) -> Symbolic:
        names = (f"n{number}" for number in range(len(self.examples) + 1))
        return self.named(next(name for name in names if name not in self.examples), value, low)

    def least(self, name: str) -> int:
        """The name's implicit lower bound, 0 or 1. A greater one is a guard."""
        return int(name not in self.may_be_zero)

    @property
    def version(self) -> tuple[int, int, int]:
        """Changes whenever more can be proved."""
        return len(self.examples), len(self.replacements), len(self.nonnegative_guards)

    @property
    def prover(self) -> Prover:
        if self._prover_version != (version := self.version):
            self._prover = Prover(map(terms_of, self.nonnegative_guards), self.may_be_zero, self.examples)
            self._prover_version = version
        return self._prover

    def typical(self, name: str) -> int:
        """The value for heuristics to go by."""
        return TYPICAL_SIZE if name in self.supposed else self.examples[name]

    def value_of(self, name: str) -> Size:
        return simplest(self.solved[name]) if name in self.solved else symbol(name, self)

    def enlarged(self, values: Mapping[str, int], names: Collection[str], least: int) -> dict[str, int]:
        """The values of these names, each raised to `least` if that breaks no guard and empties no axis."""
        for name in sorted(names):
            trial = {**values, name: max(values[name], least)}
            if self.broken_guard(trial) is None and self.names_to_fix(trial).isdisjoint(names):
                values = trial
        return {name: size for name, size in values.items() if name in names}

    def specialized(self, fixed: Mapping[str, int], examples: Mapping[str, int]) -> dict[str, Size]:
        """A value for each free name: a constant, or a name with a new example, under the same guards."""
        twin = ShapeEnv()
        values: dict[str, Size] = {**fixed, **{name: twin.named(name, size) for name, size in examples.items()}}
        twin.is_live = False
        facts = (substituted(size, values) for size in self.nonnegative_guards)
        twin.nonnegative_guards = [size for size in facts if isinstance(size, Symbolic)]
        return values

    def leak(self, size: Size) -> TraceError:
        return TraceError(
            f"The size {size} leaked out of the dynamic trace that it belongs to, so it has no value. "
            f"Take it from an array's shape inside the function, on each call.{here()}"
        )

    def _remembers(self, size: Size) -> bool:
        if not self.is_live:
            raise self.leak(size)
        return self.guards_python or not isinstance(size, UserSize)

    def is_nonnegative(self, size: Size, wanted: bool = False) -> bool:
        remembers = self._remembers(size)
        if wanted and example(size) < 0:
            self._suppose_otherwise(size)
        answer = example(size) >= 0
        if remembers:
            self._assume(size if answer else -size - 1)
        return answer

    def _assume(self, nonnegative: Size) -> None:
        if not at_most(0, nonnegative):
            self.nonnegative_guards.append(plain(nonnegative))

    def _suppose_otherwise(self, size: Size) -> None:
        """Look for made-up examples that meet the guards, and at which this size is not negative."""
        for name in sorted(names_in(terms_of(size)) & self.supposed):
            for value in _CANDIDATES:
                values = self.examples | {name: value}
                if resolve(size, values) >= 0 and self.broken_guard(values) is None:
                    self.examples[name] = value
                    return

    def is_zero(self, size: Size) -> bool:
        answer = example(size) == 0
        if not self._remembers(size):
            return answer
        size = plain(size)
        if answer:
            self._solve(size)
        elif at_most(0, size) or at_most(size, 0):
            self._assume((size if at_most(0, size) else -size) - 1)
        elif all(terms_of(size) != terms_of(known) for known in self.nonzero):
            self.nonzero.append(size)
        return answer

    def pin(self, size: Size) -> int:
        value, remembers = example(size), self._remembers(size)
        if unknown := names_in(terms_of(size)) & self.supposed:
            raise TraceError(
                f"The size {size} is needed as a Python int here, but {min(unknown)!r} is only a name. Give a "
                f"number in its place, or trace with example arrays and dynamic=True.{here()}"
            )
        if remembers:
            self._solve(plain(size) - value)
        return value

    def _solve(self, zero: Size) -> None:
        """Guard that a size, which is 0 in the example, is always 0. Names are pinned until one can be solved for."""
        while isinstance(zero := simplest(zero), Symbolic):
            if undecided := next(_extrema_in(zero.terms), None):
                self._decide(undecided, zero)
                continue
            newest = max(names_in(zero.terms), key=list(self.examples).index)
            name, value = next(self._solutions(zero), (newest, self.examples[newest]))
            self._assume(value - self.least(name))
            self.solved[name], self.replacements[name] = value, terms_of(value)

    def _decide(self, extremum: Operation, zero: Symbolic) -> None:
        """Guard that a minimum or maximum picks the same operand as in the example. A tie goes to the one that solves
        the equation."""
        sign = 1 if extremum.kind == "max" else -1
        chosen, other = sorted(
            (Symbolic(operand, self) for operand in (extremum.left, extremum.right)),
            key=lambda x: (-sign * example(x), len(substitute(zero.terms, {extremum: x.terms}))),
        )
        self._assume((chosen - other) * sign)
        self.replacements[extremum] = chosen.terms

    def _solutions(self, zero: Symbolic) -> Iterator[tuple[str, Size]]:
        for name in reversed(list(self.examples)):
            scale = dict(zero.terms).get((name,), 0)
            rest = zero - symbol(name, self) * scale
            if scale and name not in names_in(terms_of(rest)) and (value := exact_quotient(-rest, scale)) is not None:
                yield name, value
        # What is left may be about divisibility. A name that is a multiple, plus a constant, divides exactly.
        for quotient in operations_in(zero.terms):
            for name in sorted(quotient.names):
                count, rest = divmod(self.examples[name], quotient.divisor)
                if count:
                    multiple = self.fresh(count, self.least(name))
                    self.supposed.update(names_in(multiple.terms) if name in self.supposed else ())
                    yield name, multiple * quotient.divisor + rest

    def assume_nonempty(self, axes: Sequence[Size]) -> None:
        """Guard that no axis is empty, as the compiler assumes. Those that may be are left to `names_to_fix`."""
        for size in axes:
            if not may_be_empty(size):
                bool(size)
        self.may_be_empty = list(filter(may_be_empty, axes))

    def names_to_fix(self, values: Mapping[str, Size]) -> set[str]:
        """The names that must be constants in the graph that is compiled for these values, as an axis is empty."""
        if not self.may_be_zero:
            return set()
        zeros = {name: terms_of(0) for name, value in values.items() if same(value, 0)}
        empty = [size for size in self.may_be_empty if same(substituted(size, values), 0)]
        return set(zeros).union(*(names_in(substitute(terms_of(size), zeros)) for size in empty))

    def guards(self) -> list[SizeGuard]:
        """What the free names must meet beyond being at least 0 or 1: each once, and none that always holds."""
        guards: dict[tuple[Terms, bool], SizeGuard] = {}
        unguarded = Prover((), self.may_be_zero, self.examples)
        for sizes, is_nonnegative, relation in ((self.nonnegative_guards, True, ">="), (self.nonzero, False, "!=")):
            for size in map(simplest, sizes):
                if isinstance(size, Symbolic) and not unguarded.is_nonnegative(terms_of(size - (not is_nonnegative))):
                    guards[size.terms, is_nonnegative] = SizeGuard(size, is_nonnegative, f"{size} {relation} 0")
        return list(guards.values())

    def conditions(self) -> list[SizeGuard]:
        """All that the free names must meet: their lower bounds, and then the guards."""
        free = {name: self.least(name) for name in self.examples if name not in self.solved}
        bounds = [SizeGuard(symbol(name, self) - low, True, f"{name} >= {low}") for name, low in free.items()]
        return bounds + self.guards()

    def broken_guard(self, values: Mapping[str, Size]) -> str | None:
        """A condition that does not hold for these values of the free names."""
        broken = [f"{size} >= 0" for size in self.nonnegative_guards if substituted(size, values) < 0]
        broken += [f"{size} != 0" for size in self.nonzero if substituted(size, values) == 0]
        return next(iter(broken), None)

    def match(self, patterns: Sequence[Shape], shapes: Sequence[Shape]) -> dict[str, Size] | str:
        """The values of the names that give these shapes, or else why the trace does not serve for them.

        The shapes may be in another trace's sizes, which then takes on the guards.
        """
        pairs = [(simplest(p), size) for pattern, shape in zip(patterns, shapes) for p, size in zip(pattern, shape)]
        defined = definitions([pattern for pattern, _ in pairs])
        values = {name: (pairs[axis][1] - offset) // scale for name, (axis, scale, offset) in defined.items()}
        if missing := {name for pattern, _ in pairs for name in names_in(terms_of(pattern))}.difference(values):
            return f"no axis gives the size {min(missing)}"
        for pattern, size in pairs:
            if substituted(pattern, values) != size:
                return f"an axis of {size} should be {pattern}" + (f", with {values}" if values else "")
        too_small = (f"{name} >= {self.least(name)}" for name, size in values.items() if size < self.least(name))
        broken = next(too_small, None) or self.broken_guard(values)
        return values if broken is None else f"it needs {broken}, but has {values}"


def definitions(axes: Sequence[Size]) -> dict[str, tuple[int, int, int]]:
    """For each name, the first of these axes that is `scale * name + offset`, and that scale and offset."""
    defined: dict[str, tuple[int, int, int]] = {}
    for axis, size in enumerate(axes):
        match as_linear(terms_of(size)):
            case name, scale, offset if not isinstance(name, Operation):
                defined.setdefault(name, (axis, scale, offset))
    return defined


def _extrema_in(terms: Terms) -> Iterator[Operation]:
    """The minima and maxima, from the outside in."""
    pending = list(operations_in(terms))
    for operation in pending:
        if operation.kind != "//":
            yield operation
        pending += [inner for inner in operations_in(operation.left) if inner not in pending]
