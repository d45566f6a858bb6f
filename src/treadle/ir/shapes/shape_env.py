"""The named sizes of one trace, and all that the trace has come to assume about them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

from treadle.ir.errors import TraceError
from treadle.ir.scope import PACKAGE, here
from treadle.ir.shapes.sizes import (
    TYPICAL_SIZE,
    Shape,
    Size,
    Symbolic,
    at_most,
    exact_quotient,
    example,
    names_in,
    resolve,
    simplest,
    substituted,
    symbol,
    terms_of,
)

#: The first value tried for a name that has no example, and the others to try if the trace cannot go on with that.
_SUPPOSED = 10_007
_CANDIDATES = sorted({*range(2, 600), *(2**n for n in range(40))}, reverse=True)


class ShapeEnv:
    """An equation is solved for a name, which is thereby gone. So sizes that must be equal are the same polynomial."""

    def __init__(self, *, guards_python: bool = True) -> None:
        """Without `guards_python`, a question that the user's own code asks is answered and forgotten."""
        self.is_live = True
        self.guards_python = guards_python
        self.examples: dict[str, int] = {}
        #: The names whose examples are made up, and may change.
        self.supposed: set[str] = set()
        self.solved: dict[str, Size] = {}
        #: The guards: sizes that must not be negative, and sizes that must not be zero.
        self.nonnegative_guards: list[Size] = []
        self.nonzero: list[Size] = []

    def named(self, name: str, value: int | None = None) -> Symbolic:
        if name not in self.examples:
            self.examples[name] = _SUPPOSED + 2 * len(self.examples) if value is None else value
            self.supposed.update([name] * (value is None))
        return symbol(name, self)

    def fresh(self, value: int | None) -> Symbolic:
        names = (f"n{number}" for number in range(len(self.examples) + 1))
        return self.named(next(name for name in names if name not in self.examples), value)

    def typical(self, name: str) -> int:
        """The value for heuristics to go by."""
        return TYPICAL_SIZE if name in self.supposed else self.examples[name]

    def value_of(self, name: str) -> Size:
        return simplest(self.solved[name]) if name in self.solved else symbol(name, self)

    def specialized(self, fixed: Mapping[str, int], examples: Mapping[str, int]) -> dict[str, Size]:
        """A value for each free name: a constant, or a name with a new example, of which the same is known."""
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
        return self.guards_python or not self.is_asked_by_user()

    @staticmethod
    def is_asked_by_user() -> bool:
        """Whether the question in hand comes straight from the user's code, or by way of `len` or `iter`."""
        frame: FrameType | None = sys._getframe(1)
        modules, methods = (__name__, Symbolic.__module__), ("__len__", "__iter__")
        while frame and (frame.f_globals.get("__name__") in modules or frame.f_code.co_name in methods):
            frame = frame.f_back
        return frame is None or not frame.f_code.co_filename.startswith(PACKAGE)

    def is_nonnegative(self, size: Size, wanted: bool = False) -> bool:
        remembers = self._remembers(size)
        if wanted and example(size) < 0:
            self._suppose_otherwise(size)
        answer = example(size) >= 0
        if remembers:
            self.nonnegative_guards.append(size if answer else -size - 1)
        return answer

    def _suppose_otherwise(self, natural: Size) -> None:
        for name in sorted(names_in(terms_of(natural)) & self.supposed):
            for value in _CANDIDATES:
                values = self.examples | {name: value}
                if resolve(natural, values) >= 0 and self.broken_guard(values) is None:
                    self.examples = values
                    return

    def is_zero(self, size: Size) -> bool:
        answer = example(size) == 0
        if not self._remembers(size):
            return answer
        if answer:
            self._solve(size)
        elif at_most(0, size) or at_most(size, 0):
            self.nonnegative_guards.append((size if at_most(0, size) else -size) - 1)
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
            self._solve(size - value)
        return value

    def _solve(self, zero: Size) -> None:
        """Make a size that is 0 in the example 0 for good, pinning names until the rest can be solved for."""
        while isinstance(zero := simplest(zero), Symbolic):
            newest = max(names_in(zero.terms), key=list(self.examples).index)
            name, value = next(self._solutions(zero), (newest, self.examples[newest]))
            self.solved[name] = value
            if not at_most(1, value):
                self.nonnegative_guards.append(value - 1)

    def _solutions(self, zero: Symbolic) -> Iterator[tuple[str, Size]]:
        for name in reversed(list(self.examples)):
            scale = dict(zero.terms).get((name,), 0)
            rest = zero - symbol(name, self) * scale
            if scale and name not in names_in(terms_of(rest)) and (value := exact_quotient(-rest, scale)) is not None:
                yield name, value
        # What is left may be about divisibility. A name that is a multiple, plus a constant, divides exactly.
        for factor in (factor for monomial, _ in zero.terms for factor in monomial if not isinstance(factor, str)):
            for name in sorted(names_in(factor[0])):
                count, rest = divmod(self.examples[name], factor[1])
                if count:
                    multiple = self.fresh(count)
                    self.supposed.update(names_in(multiple.terms) if name in self.supposed else ())
                    yield name, multiple * factor[1] + rest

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
        values: dict[str, Size] = {}
        for pattern, size in pairs:
            terms = dict(terms_of(pattern))
            offset = terms.pop((), 0)
            match list(terms.items()):
                case [((str(name),), scale)] if name not in values:
                    values[name] = (size - offset) // scale

        if missing := {name for pattern, _ in pairs for name in names_in(terms_of(pattern))}.difference(values):
            return f"no axis gives the size {min(missing)}"
        for pattern, size in pairs:
            if substituted(pattern, values) != size:
                return f"an axis of {size} should be {pattern}" + (f", with {values}" if values else "")
        broken = next((f"{name} >= 1" for name, size in values.items() if size < 1), None) or self.broken_guard(values)
        return values if broken is None else f"it needs {broken}, but has {values}"
