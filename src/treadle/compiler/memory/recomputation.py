"""Dropping tensors and computing them again, on a list of stages that are already fused and in order.

The stages up to the point where most memory is live count as the *forward* pass, and *cuts* divide that into
segments. What crosses a cut is kept. The rest of a segment is dropped, and made again when a later stage first asks.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.shapes.sizes import hint

#: A tensor this many times smaller than the largest is not worth dropping.
_NEGLIGIBLE = 64


class Choice(NamedTuple):
    #: The first stage of each segment after the first. The last segment is never dropped.
    cuts: tuple[int, ...]
    #: If not 0, segments nest in groups of this many, and only the cuts of the groups around the current one are kept.
    fanout: int = 0
    keeps_products: bool = False


class Outcome(NamedTuple):
    """The estimated cost of a `Choice`. It ignores kernels, and writes in place."""

    peak: int
    cycles: int  # of the work that is repeated


#: A stage's number, and which copy each of its accesses goes to.
_Step = tuple[int, Sequence[int]]


class Chain:
    """The stages and tensors that a search works on. Tensors are numbered, since it simulates the stages many times."""

    def __init__(self, stages: Sequence[Stage], external: Collection[Tensor]) -> None:
        """The `external` tensors take no memory of the plan's, and are never dropped."""
        self.stages = stages
        numbers: dict[Tensor, int] = {}
        self.accesses = [[numbers.setdefault(tensor, len(numbers)) for tensor, _ in s.accesses] for s in stages]
        self.tensors = list(numbers)
        self.sizes = [0 if tensor in external else hint(tensor.nbytes) for tensor in numbers]
        self.cycles = [hint(stage.cycles) for stage in stages]
        self.writers: list[list[int]] = [[] for _ in numbers]
        for position, stage in enumerate(stages):
            for target in stage.targets:
                self.writers[numbers[target]].append(position)
        live = _live_bytes(list(enumerate(self.accesses)), self.sizes)
        self.split = live.index(max(live)) if live else 0

        #: The last stage of the forward pass to touch each tensor.
        self.reach = {tensor: position for position in range(self.split) for tensor in self.accesses[position]}
        needed_later = {tensor for accesses in self.accesses[self.split :] for tensor in accesses}
        largest = max((self.sizes[tensor] for tensor in needed_later.intersection(self.reach)), default=0)
        self.droppable = {t for t in self.reach if self.sizes[t] * _NEGLIGIBLE > largest and self._can_repeat(t)}

        saved, crossing = [0] * (self.split + 1), [0] * (self.split + 2)
        for tensor in self.droppable:
            born, size = self.writers[tensor][-1], self.sizes[tensor]
            saved[born + 1] += size * (tensor in needed_later)
            crossing[born + 1] += size
            crossing[self.reach[tensor] + 1] -= size
        #: For each place to cut: the bytes that the stages before it save for later, and those that cross it.
        self.saved, self.crossing = list(accumulate(saved)), list(accumulate(crossing))

    def _can_repeat(self, tensor: int) -> bool:
        stages = [self.stages[position] for position in self.writers[tensor] if position < self.split]
        is_plain = all(stage.is_repeatable for stage in stages)
        return is_plain and 0 < len(stages) == len(self.writers[tensor])

    def cuts_at(self, threshold: float) -> tuple[int, ...]:
        """Cuts with about this many saved bytes between them, each where little crosses."""
        cuts = [0]
        while (start := self.saved[cuts[-1]]) + threshold < self.saved[-1]:
            first, last = (bisect.bisect_left(self.saved, start + share * threshold) for share in (0.7, 1.3))
            places = range(first, min(last, self.split) + 1)
            cuts.append(min(places, key=lambda p: (self.crossing[p], abs(self.saved[p] - start - threshold), p)))
        return tuple(cuts[1:])

    def _played(self, choice: Choice) -> tuple[list[_Step], list[int]]:
        """Simulate a choice: the steps, and the tensor behind each copy. The first copy has the tensor's own number."""
        cuts, fanout, keeps_products = choice
        segment = {t: bisect.bisect_right(cuts, self.writers[t][-1]) for t in self.droppable}

        def is_kept(tensor: int, present: int) -> bool:
            if segment[tensor] >= present or (keeps_products and self.stages[self.writers[tensor][0]].is_compute_bound):
                return True
            crossed = range(segment[tensor] + 1, min(bisect.bisect_right(cuts, self.reach[tensor]), present) + 1)
            return any(not fanout or _is_on_the_way(cut, present, fanout) for cut in crossed)

        originals = list(range(len(self.sizes)))
        at_hand = {t: t for t in originals if t not in segment or is_kept(t, len(cuts))}
        steps: list[_Step] = list(enumerate(self.accesses[: self.split]))
        for position, accesses in enumerate(self.accesses[self.split :], self.split):
            for wanted in sorted((t for t in accesses if t not in at_hand), reverse=True):
                made = {t: len(originals) + n for n, t in enumerate(self._missing(wanted, at_hand))}
                originals += made
                for writer in sorted(writer for tensor in made for writer in self.writers[tensor]):
                    steps.append((writer, [made[t] if t in made else at_hand[t] for t in self.accesses[writer]]))
                at_hand.update((t, number) for t, number in made.items() if is_kept(t, segment[wanted]))
            steps.append((position, [at_hand[tensor] for tensor in accesses]))
        return steps, originals

    def _missing(self, wanted: int, at_hand: Collection[int]) -> set[int]:
        missing, stack = set(), [wanted]
        while stack:
            if (tensor := stack.pop()) not in at_hand and tensor not in missing:
                missing.add(tensor)
                stack += (read for writer in self.writers[tensor] for read in self.accesses[writer])
        return missing

    def outcome(self, choice: Choice) -> Outcome:
        steps, originals = self._played(choice)
        peak = max(_live_bytes(steps, [self.sizes[tensor] for tensor in originals]), default=0)
        return Outcome(peak, sum(self.cycles[position] for position, _ in steps) - sum(self.cycles))

    def applied(self, choice: Choice) -> list[Stage]:
        steps, originals = self._played(choice)
        tensors = self.tensors + [copy.copy(self.tensors[tensor]) for tensor in originals[len(self.tensors) :]]
        stages, seen = [], set()
        for position, copies in steps:
            stage = self.stages[position]
            if copies != self.accesses[position]:
                stage = stage.on({old: tensors[number] for (old, _), number in zip(stage.accesses, copies)})
                stage.is_repeated = position in seen
            seen.add(position)
            stages.append(stage)
        return stages


def _is_on_the_way(cut: int, present: int, fanout: int) -> bool:
    """Whether the cut divides a group that holds the present segment."""
    group = fanout
    while cut % group == 0:
        group *= fanout
    return cut // group == present // group


def _live_bytes(steps: Sequence[_Step], sizes: Sequence[int]) -> list[int]:
    """The bytes that are live during each step."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, (_, accesses) in enumerate(steps):
        for tensor in accesses:
            first.setdefault(tensor, position)
            last[tensor] = position
    changes = [0] * (len(steps) + 1)
    for tensor, position in first.items():
        changes[position] += sizes[tensor]
        changes[last[tensor] + 1] -= sizes[tensor]
    return list(accumulate(changes[:-1]))
