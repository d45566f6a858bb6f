"""Choosing what to compute again. Estimates guide the search, and real buffer plans decide it."""

from __future__ import annotations

import bisect
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from treadle.compiler.memory.recomputation import Chain, Choice
from treadle.compiler.pipeline import Draft
from treadle.compiler.stages.kernel import Schedule
from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.ir.errors import MemoryBudgetError
from treadle.ir.graph.graph import Graph
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import hint
from treadle.rewrites.chunking import has_reversed_scans, in_chunks
from treadle.rewrites.inlining import inline_calls

#: A plan must need less than this share of the plain one's memory to be worth any time.
_WORTHWHILE = 0.95
#: About how many stages may be put through real plans in one round of a search.
_EFFORT = 6000
_MAX_SCAN_LEVELS = 3


class _Plan(NamedTuple):
    peak: int
    cycles: int
    schedule: Schedule


def plan_for_memory(
    graph: Graph, config: SublinearMemoryConfig, draft: Callable[..., Draft], measure: Callable[[Schedule], int]
) -> Schedule:
    """The best schedule under `config`. `draft` is `draft_of` with the caller's options, and `measure` gives a peak."""
    target = config.lb_memory_mb << 20 if config.budget is None else config.budget
    plans: list[_Plan] = []

    def measured(schedule: Schedule) -> _Plan:
        plans.append(_Plan(measure(schedule), _cycles(schedule), schedule))
        return plans[-1]

    for variant in _variants(inline_calls(graph), config, draft):
        if measured(variant.finished()).peak > target:
            _Search(variant, config, measured).run(target)
        if fitting := [plan for plan in plans if plan.peak <= target]:
            return min(fitting, key=lambda plan: (plan.cycles, plan.peak)).schedule
    best = min(plans, key=lambda plan: (plan.peak, plan.cycles))
    if config.budget is not None:
        raise MemoryBudgetError(
            f"No plan fits the budget of {config.budget:,} bytes. The smallest peak found is {best.peak} bytes "
            f"({best.peak / 2**20:,.1f} MiB). Raise the budget to that, or use a smaller batch.{here()}",
            best.peak,
        )
    return (best if best.peak < _WORTHWHILE * plans[0].peak else plans[0]).schedule


def _variants(graph: Graph, config: SublinearMemoryConfig, draft: Callable[..., Draft]) -> Iterator[Draft]:
    """Drafts of the graph that recompute more and more inside loops and branches."""
    yield draft(graph)
    gains = []

    def thrifty(body: Draft) -> Schedule:
        chain = Chain(body.stages, body.external)
        choice = min(_by_thresholds(chain, config.thresh_nr_try), key=chain.outcome)
        gains.append(chain.outcome(choice).peak < _WORTHWHILE * chain.outcome(Choice(())).peak)
        return body.finished(chain.applied(choice) if gains[-1] else None)

    if any(body is not graph for body in graph.graphs()):
        variant = draft(graph, finish_body=thrifty)
        yield from [variant] * any(gains)
    deepest = 1 if config.budget is None else _MAX_SCAN_LEVELS
    for levels in range(1, deepest + 1 if has_reversed_scans(graph) else 1):
        yield draft(in_chunks(graph, levels), finish_body=thrifty)


def _cycles(schedule: Schedule) -> int:
    return sum(hint(stage.cycles) for stage in schedule.stages)


def _by_thresholds(chain: Chain, count: int) -> list[Choice]:
    """The choice of no cuts, then `count` segment sizes around the one at which segments and cuts take equal memory."""
    crossings = [size for size in chain.crossing if size]
    if not crossings:
        return [Choice(())]
    balanced = math.sqrt(chain.saved[-1] * statistics.median_low(crossings))
    factors = [4 ** (2 * (n + 0.5) / count - 1) for n in range(count)]
    return list(dict.fromkeys([Choice(()), *(Choice(chain.cuts_at(balanced * factor)) for factor in factors)]))


class _Search:
    def __init__(self, draft: Draft, config: SublinearMemoryConfig, measured: Callable[[Schedule], _Plan]) -> None:
        self.config, self.chain = config, Chain(draft.stages, draft.external)
        self.outcome = cache(self.chain.outcome)
        self.peak = cache(lambda choice: measured(draft.finished(self.chain.applied(choice))).peak)
        self.effort = max(2, _EFFORT // (len(draft.stages) + 1) // 2)

    def run(self, target: int) -> None:
        """Measure the plans that promise most."""
        chain, choices = self.chain, _by_thresholds(self.chain, self.config.thresh_nr_try)
        smallest = min(self._finalists(choices), key=self.peak)
        if self.config.genetic_nr_iter and smallest.cuts:
            choices += (bred := self._bred(choices))
            smallest = min([smallest, *self._finalists(bred)], key=self.peak)
        if self.config.budget is not None and chain.saved[-1]:
            finest = [chain.cuts_at(chain.saved[-1] / parts) for parts in (16, 64, chain.split)]
            choices += [Choice(finest[-1], keeps_products=True), Choice(finest[0], keeps_products=True)]
            if self.peak(smallest) > target:
                nested = [
                    Choice(cuts, fanout) for cuts in finest for fanout in (2, 3, 4, 6, 8, 16) if fanout < len(cuts)
                ]
                choices += nested
                smallest = min([smallest, *self._finalists(nested)], key=self.peak)
        if self.peak(smallest) <= target:
            self._spend(target, choices, self.peak(smallest) - self.outcome(smallest).peak)

    def _finalists(self, choices: Iterable[Choice]) -> list[Choice]:
        return sorted(choices, key=self.outcome)[: self.effort]

    def _spend(self, target: int, choices: list[Choice], error: int) -> None:
        """Use up the room below the target, by keeping as much of the end of the forward pass as fits."""
        for _ in range(min(self.effort + 1, 8)):
            fitting = [self._shortened(c, target - error) for c in choices if self.outcome(c).peak <= target - error]
            if not fitting:
                return
            cheapest = min(fitting, key=lambda choice: self.outcome(choice)[::-1])
            found = self.peak(cheapest) - self.outcome(cheapest).peak
            if self.peak(cheapest) <= target and found >= error:
                return
            error = found

    def _shortened(self, choice: Choice, room: int) -> Choice:
        def with_cuts(count: int) -> Choice:
            return choice._replace(cuts=choice.cuts[:count])

        counts = range(len(choice.cuts))
        return with_cuts(bisect.bisect_left(counts, True, key=lambda n: self.outcome(with_cuts(n)).peak <= room))

    def _bred(self, parents: list[Choice]) -> list[Choice]:
        """A genetic search. A child is a crossover of two parents' cuts, with one cut moved, added or removed."""
        rng, size, split = random.Random(0), max(self.config.genetic_pool_size, 1), self.chain.split
        pool = sorted(parents, key=self.outcome)[:size]
        for _ in range(self.config.genetic_nr_iter):
            children = []
            for _ in range(size):
                point, (mother, father) = rng.randint(1, split), rng.choices(pool, k=2)
                cuts = [cut for cut in mother.cuts if cut < point] + [cut for cut in father.cuts if cut >= point]
                removed = cuts.pop(rng.randrange(len(cuts))) if cuts and rng.random() < 0.8 else rng.randint(1, split)
                if rng.random() < 0.8:
                    cuts.append(min(max(removed + round(rng.gauss(0, split / (4 * len(cuts) + 4))), 1), split))
                children.append(Choice(tuple(sorted(set(cuts)))))
            pool = sorted(dict.fromkeys(pool + children), key=self.outcome)[:size]
        return pool
