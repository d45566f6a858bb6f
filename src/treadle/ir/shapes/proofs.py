"""Proving that a polynomial is never negative. The search is bounded, and gives up rather than take long."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import repeat

from treadle.ir.shapes.polynomials import (
    Monomial,
    Operation,
    Terms,
    add,
    apply,
    as_linear,
    collect,
    constant,
    divide,
    evaluate,
    multiply,
    names_in,
    operations_in,
    rejoined,
    scaled,
    variable,
    without,
)

#: The most goals that one search may expand.
_MAX_STEPS = 48


class Prover:
    """Proves inequalities from `facts`, each a polynomial that is known to be nonnegative."""

    def __init__(
        self, facts: Iterable[Terms] = (), may_be_zero: Collection[str] = (), example: Mapping[str, int] | None = None
    ) -> None:
        """Names outside `may_be_zero` are at least 1. `example` meets the facts, so a goal that is negative there is
        refuted without a search."""
        self._facts = dict.fromkeys(facts)
        self._may_be_zero, self._example = may_be_zero, example
        self._stated_bounds: dict[str, int] = {}
        self._bounds: dict[str, int] = {}
        self._answers: dict[Terms, bool] = {}
        for fact in self._facts:
            self._learn_bound(fact)

    def is_nonnegative(self, goal: Terms) -> bool:
        answer = self._answers.get(goal)
        if answer is None:
            answer = self._answers[goal] = goal in self._facts or self._prove(rejoined(goal))
        return answer

    def is_zero(self, goal: Terms) -> bool:
        """Whether its quotients, minima and maxima cancel, as in `(n + 3 * (n // 3)) // 6 - n // 3`."""
        if not operations_in(goal):
            return not goal
        for factor in sorted({factor for monomial, _ in goal for factor in monomial}):
            if (rest := divide(goal, variable(factor))) is not None:
                return self.is_zero(rest)
        return self.is_nonnegative(goal) and self.is_nonnegative(scaled(goal, -1))

    def _prove(self, goal: Terms) -> bool:
        if self._is_refuted(goal):
            return False
        names = names_in(goal)
        remainders = (add(goal, fact, -1) for fact in self._facts if not names.isdisjoint(names_in(fact)))
        return self._search(goal, repeat(True, _MAX_STEPS)) or any(
            self._search(remainder, repeat(True, _MAX_STEPS)) for remainder in remainders
        )

    def _is_refuted(self, goal: Terms) -> bool:
        return self._example is not None and evaluate(goal, self._example.__getitem__) < 0

    def _learn_bound(self, fact: Terms) -> None:
        """Record the lower bounds that a fact implies: `n // 4 - 2 >= 0` gives `n // 4 >= 2`, and so `n >= 8`."""
        match as_linear(fact):
            case factor, scale, offset if scale > 0:
                least = -(offset // scale)
                self._stated_bounds[factor] = max(least, self._stated_bounds.get(factor, 0))
                if isinstance(factor, Operation) and factor.kind == "//":
                    self._learn_bound(add(factor.left, factor.right, -least))

    def _lower_bound(self, factor: str) -> int:
        if factor not in self._bounds:
            if isinstance(factor, Operation):  # each grows with the factors of its operands
                least = apply(factor.kind, self._at_bounds(factor.left), self._at_bounds(factor.right))
            else:
                least = int(factor not in self._may_be_zero)
            self._bounds[factor] = max(least, self._stated_bounds.get(factor, 0))
        return self._bounds[factor]

    def _at_bounds(self, terms: Terms) -> int:
        return sum(scale * math.prod(map(self._lower_bound, monomial)) for monomial, scale in terms)

    def _is_plainly_nonnegative(self, goal: Terms) -> bool:
        """Whether no coefficient is negative once each factor is written as its lower bound plus a nonnegative rest."""
        if self._at_bounds(goal) < 0:
            return False
        if all(scale > 0 for monomial, scale in goal if monomial):
            return True
        shifted: list[tuple[Monomial, int]] = []
        for monomial, scale in goal:
            term = constant(scale)
            for factor in monomial:
                term = multiply(term, add(variable(factor), constant(self._lower_bound(factor))))
            shifted += term
        return all(scale > 0 for _, scale in collect(shifted))

    def _search(self, goal: Terms, steps: Iterator[bool]) -> bool:
        """Replace one operation after another by a bound on it, until the goal is plainly nonnegative."""
        if self._is_plainly_nonnegative(goal):
            return True
        operations = operations_in(goal)
        if not operations or not next(steps, False) or self._is_refuted(goal):
            return False
        goal = _in_lowest_terms(goal)
        return any(self._eliminate(operation, goal, steps) for operation in operations)

    def _eliminate(self, operation: Operation, goal: Terms, steps: Iterator[bool]) -> bool:
        # The goal is `weight * operation + rest`.
        weight = collect((without(monomial, operation), scale) for monomial, scale in goal if operation in monomial)
        rest = frozenset([term for term in goal if operation not in term[0]])
        rises = self._is_plainly_nonnegative(weight)
        falls = not rises and self._is_plainly_nonnegative(scaled(weight, -1))
        if operation.kind != "//":
            # A minimum or maximum equals one of its operands. If the other could only make the goal smaller, either
            # will do.
            cases = (self._search(add(rest, multiply(weight, x)), steps) for x in (operation.left, operation.right))
            return any(cases) if (falls if operation.kind == "min" else rises) else all(cases)
        # `divisor * quotient` is at most `slack` below the dividend, and `divisor * goal >= -slack` is enough.
        slack = constant(operation.divisor - 1)
        multiple = add(operation.left, slack, -1) if rises else operation.left
        relaxed = add(add(multiply(weight, multiple), slack), rest, operation.divisor)
        return (rises or falls) and self._search(relaxed, steps)


def _in_lowest_terms(goal: Terms) -> Terms:
    """The same claim about integers, with smaller coefficients: `2 * n + 1 >= 0` is `n >= 0`."""
    common = math.gcd(*(scale for monomial, scale in goal if monomial))
    return collect((monomial, scale // common) for monomial, scale in goal)
