"""Short axes as scalars: the nests that work on the rows of one batch become one, with the batch in the lanes.

    for i: k[i, 0] = -y[i, 1]                           for i:
    for i: k[i, 1] = y[i, 0]                    ->          a, b = y[i, 0], y[i, 1]
    for i, c: z[i, c] = y[i, c] + h * k[i, c]               z[i, 0], z[i, 1] = a + h * -b, b + h * a

Each nest is unrolled over the *components* of a row, and a load of what an earlier one stored is that value. So what
nothing else reads is never in memory. In the body of a loop the same is done with no batch at all, for a small state.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treadle.compiler.schedule.forwarding import UnrolledBody
from treadle.compiler.schedule.loops import MAX_RESULTS
from treadle.compiler.schedule.transposition import is_plain
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Index, Stage, Tensor
from treadle.ir.shapes.sizes import Size, exact_quotient, hint, product, same

#: A row of up to this many elements may become scalars. That of a 4x4 matrix does.
MAX_COMPONENTS = 16
#: A reduction may have this many terms in a row.
_MAX_TERMS = 64
#: The fewest rows to put in lanes.
_MIN_BATCH = 8
#: With no batch, scalars take the place of a vector, so only this many instructions of one nest may be repeated.
_MAX_SCALAR_WORK = 64
#: These bound the time to compile one nest, and the number of its operands.
_MAX_BODY, _MAX_ACCESSES = 1500, 400
#: The most other stages that may be put off for the sake of a longer chain.
_MAX_PASSED = 8


class _Rows(NamedTuple):
    """A nest whose first loop is a batch, and whose others are short."""

    nest: Nest
    #: Whether its vectors would otherwise be short or strided.
    gains: bool

    @property
    def points(self) -> int:
        return hint(product(self.nest.extents[1:]))

    @property
    def accesses(self) -> int:
        return sum(self.points if at.loaded or any(at.strides[1:]) else 1 for _, at in self.nest.accesses)


def with_components_as_scalars(
    stages: Sequence[Stage],
    kept: Collection[Tensor],
    overwrites: Mapping[Tensor, Tensor],
    last: Collection[Tensor],
    *,
    in_loop: bool,
) -> list[Stage]:
    """The stages, with chains of nests joined. The `kept` tensors stay stored, and writes to the `last` stay apart.

    The keys of `overwrites` are to be written over its values.
    """
    nests = [x for x in stages if isinstance(x, Nest) and _can_unroll(x) and x.target not in last]
    batches = [*dict.fromkeys(x.extents[0] for x in nests if _has_components(x)), *[1] * in_loop]
    result = list(stages)
    for count in batches:
        rows: dict[Stage, _Rows] = {x: found for x in nests if (found := _as_rows(x, count))}
        # An update in place must be free to wait for the readers of the old value, so none joins without the rest.
        others = [stage for stage in result if stage not in rows]
        read = {tensor for stage in others for tensor, _ in stage.reads}
        replaced = {overwrites.get(tensor) for stage in others for tensor in stage.targets}
        for nest in list(rows):
            if overwrites.get(nest.target) in read or any(tensor in replaced for tensor, _ in nest.reads):
                del rows[nest]
        result = list(_chained(result, rows, _users(result) + Counter(set(kept))))
    return result


def _can_unroll(nest: Nest) -> bool:
    return not (nest.collides or nest.is_running or nest.can_fail or nest.accesses[0].at.loaded) and nest.guard is None


def _has_components(nest: Nest) -> bool:
    """Whether the nest has a batch, and a short last loop or a stride that picks one component of each row."""
    if not nest.free_axes or hint(nest.extents[0]) < _MIN_BATCH:
        return False
    if len(nest.extents) > 1:
        short = nest.extents[-1], *nest.extents[1 : nest.free_axes]
        return all(isinstance(extent, int) and extent <= MAX_RESULTS for extent in short)
    strides = ((x, at.strides[0]) for x, at in nest.accesses)
    return any(step in range(2, MAX_COMPONENTS + 1) and same(step * nest.extents[0], x.size) for x, step in strides)


def _as_rows(nest: Nest, count: Size) -> _Rows | None:
    """The nest with a first loop of this many steps, if what is left is short."""
    first, *others = nest.extents if nest.free_axes else (1, *nest.extents)
    inner, rest = exact_quotient(first, count), product(others)
    if not (isinstance(inner, int) and isinstance(rest, int)):
        return None
    if (points := inner * rest) > (_MAX_TERMS if nest.reduced else MAX_COMPONENTS):
        return None
    if same(count, 1):
        if points > 1 and points * max(nest.arithmetic, _MAX_SCALAR_WORK // MAX_COMPONENTS) > _MAX_SCALAR_WORK:
            return None
    elif any(at.loaded for _, at in nest.accesses):  # a row is one load, and its components would be a gather each
        return None

    def split(at: Index) -> Index:
        strides = at.strides if nest.free_axes else (0, *at.strides)
        return at._replace(strides=(0 if same(count, 1) else strides[0] * inner, *strides))

    rows = nest.with_indices(split)
    rows.extents = (count, inner, *others)
    gains = not nest.extents if same(count, 1) else inner == 1 and _has_components(nest)
    return _Rows(rows, gains)


def _conflicts(stage: Stage, others: Sequence[Stage]) -> bool:
    """Whether the stage must stay after these. Only the stages that make a tensor write it, and before any reads it."""
    touched = {tensor for tensor, _ in stage.accesses}
    return any(not touched.isdisjoint(other.targets) for other in others)


def _users(stages: Iterable[Stage]) -> Counter[Tensor]:
    return Counter(tensor for stage in stages for tensor in {x for x, _ in stage.accesses})


def _chained(stages: list[Stage], rows: dict[Stage, _Rows], users: Counter[Tensor]) -> Iterator[Stage]:
    """Join the longest chain from each nest in turn. The stages among its members go before it, unless they need it."""
    start = 0
    while start < len(stages):
        chain, after = _longest_chain(itertools.islice(stages, start, None), rows)
        span = stages[start : stages.index(chain[-1], start) + 1 if chain else start + 1]
        members = [rows[x] for x in chain]
        if any(x.gains for x in members) and (len(members) > 1 or members[0].points > MAX_RESULTS):
            needed = {tensor for tensor, count in _users(chain).items() if users[tensor] > count}
            yield from (x for x in span if x not in chain and x not in after)
            yield from filter(None, [UnrolledBody([x.nest for x in members]).nest(needed)])
            yield from (x for x in span if x in after)
        else:
            yield from span
        start += len(span)


def _longest_chain(stages: Iterable[Stage], rows: dict[Stage, _Rows]) -> tuple[list[Stage], list[Stage]]:
    """The nests that can be joined to the first stage, and the other stages on the way that depend on them."""
    chain: list[Stage] = []
    after: list[Stage] = []
    passed = 0
    for stage in stages:
        if stage in rows and not _conflicts(stage, after) and _fits([rows[x] for x in (*chain, stage)]):
            chain.append(stage)
            passed = 0
        elif not chain or stage.stands_alone or (passed := passed + 1) > _MAX_PASSED:
            break
        elif _conflicts(stage, [*chain, *after]):
            after.append(stage)
    return chain, after


def _fits(chain: Sequence[_Rows]) -> bool:
    """Whether the last nest can end the chain: each of its rows must touch only that row of what the chain writes."""
    nest, written = chain[-1].nest, {x.nest.target for x in chain}
    is_small = sum(x.points * len(x.nest.body) for x in chain) <= _MAX_BODY
    shared = (position for position, (tensor, _) in enumerate(nest.accesses) if tensor in written)
    return is_small and sum(x.accesses for x in chain) <= _MAX_ACCESSES and all(_keeps_to_row(nest, n) for n in shared)


def _keeps_to_row(nest: Nest, position: int) -> bool:
    (tensor, at), count = nest.accesses[position], nest.extents[0]
    if at.loaded or not all(isinstance(n, int) for n in (at.offset, *at.strides[1:])):
        return False
    if is_plain(nest, position):
        return same(count, 1) or nest.separating_axes(nest.accesses[position], 1) == 1
    # Padding within a row is decided as the nest is unrolled, and leaves only loads that are in range.
    tests = (step.detail for step in nest.body if step.kind == "negative")
    is_within_row = not any(test.loaded or test.strides[0] != 0 for test in tests)
    return is_within_row and (same(count, 1) or same(at.strides[0] * count, tensor.size))
