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
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from treadle.compiler.stages.nest import Instruction, Nest, Result
from treadle.compiler.stages.stage import Access, Index, Stage, Tensor
from treadle.ir.dtypes import DType, bool_
from treadle.ir.graph.leaves import Literal
from treadle.ir.loops.language import Expression
from treadle.ir.shapes.sizes import Size, exact_quotient, hint, product, same
from treadle.primitives.elementwise import select
from treadle.primitives.logic import and_

#: A row of up to this many elements may become scalars. That of a 4x4 matrix does.
MAX_COMPONENTS = 16
#: A last loop this short leaves vectors mostly empty.
_SHORT = 4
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
    def size(self) -> int:
        return hint(product(self.nest.extents[1:])) * len(self.nest.body)

    @property
    def accesses(self) -> int:
        points = hint(product(self.nest.extents[1:]))
        return sum(points if at.loaded or any(at.strides[1:]) else 1 for _, at in self.nest.accesses)


def with_components_as_scalars(
    stages: Sequence[Stage], kept: Collection[Tensor], untouched: Collection[Tensor], *, in_loop: bool
) -> list[Stage]:
    """The stages, with chains of nests joined. `kept` tensors are stored, and writes to the `untouched` stay apart."""
    nests = [x for x in stages if isinstance(x, Nest) and _can_unroll(x) and x.target not in untouched]
    batches = [*dict.fromkeys(x.extents[0] for x in nests if _has_components(x)), *[1] * in_loop]
    result = list(stages)
    for count in batches:
        rows = {x: found for x in nests if (found := _as_rows(x, count))}
        users = Counter(tensor for stage in result for tensor in {*(x for x, _ in stage.accesses)})
        users.update(kept)
        result = list(_chained(result, rows, users))
    return result


def _can_unroll(nest: Nest) -> bool:
    return not (nest.collides or nest.is_running or nest.can_fail or nest.accesses[0].at.loaded) and nest.guard is None


def _has_components(nest: Nest) -> bool:
    """Whether the nest has a batch, and a short last loop or a stride that picks one component of each row."""
    if not nest.free_axes or hint(nest.extents[0]) < _MIN_BATCH:
        return False
    if len(nest.extents) > 1:
        return all(
            isinstance(n, int) and n <= _SHORT for n in (nest.extents[-1], *nest.extents[1:][: nest.free_axes - 1])
        )
    strides = ((x, at.strides[0]) for x, at in nest.accesses)
    return any(step in range(2, MAX_COMPONENTS + 1) and same(step * nest.extents[0], x.size) for x, step in strides)


def _as_rows(nest: Nest, count: Size) -> _Rows | None:
    """The nest with a first loop of this many steps, if what is left is short."""
    first = nest.extents[0] if nest.free_axes else 1
    inner = exact_quotient(first, count)
    points = None if inner is None else inner * product(nest.extents[bool(nest.free_axes) :])
    if (
        not isinstance(inner, int)
        or not isinstance(points, int)
        or points > MAX_COMPONENTS * (_SHORT if nest.reduced else 1)
    ):
        return None
    if same(count, 1):
        if points > 1 and points * max(nest.arithmetic, _SHORT) > _MAX_SCALAR_WORK:
            return None
    elif any(at.loaded for _, at in nest.accesses):  # a row is one load, and its components would be a gather each
        return None

    def split(at: Index) -> Index:
        strides = at.strides if nest.free_axes else (0, *at.strides)
        return at._replace(strides=(0 if same(count, 1) else strides[0] * inner, *strides))

    rows = nest.with_indices(split)
    rows.extents = (count, inner, *nest.extents[bool(nest.free_axes) :])
    gains = not nest.extents if same(count, 1) else inner == 1 and _has_components(nest)
    return _Rows(rows, gains)


def _conflicts(stage: Stage, others: Iterable[Stage]) -> bool:
    """Whether the stage must stay after these. Only the stages that make a tensor write it, and before any reads it."""
    touched = {tensor for tensor, _ in stage.accesses}
    return any(not touched.isdisjoint(other.targets) for other in others)


def _chained(stages: list[Stage], rows: dict[Nest, _Rows], users: Counter[Tensor]) -> Iterator[Stage]:
    """Grow a chain from each nest in turn. The stages that it passes go before it, or after it if they need it."""
    start = 0
    while start < len(stages):
        chain: list[Nest] = []
        before: list[Stage] = []
        after: list[Stage] = []
        end, passed = start + 1, (0, 0)
        for position, stage in enumerate(itertools.islice(stages, start, None), start):
            is_member = isinstance(stage, Nest) and stage in rows and not _conflicts(stage, after)
            if is_member and isinstance(stage, Nest) and _fits(rows[stage], [rows[x] for x in chain]):
                chain.append(stage)
                end, passed = position + 1, (len(before), len(after))
            elif not chain or stage.stands_alone or len(before) + len(after) - sum(passed) >= _MAX_PASSED:
                break
            else:
                (after if _conflicts(stage, [*chain, *after]) else before).append(stage)
        members = [rows[x] for x in chain]
        if any(x.gains for x in members) and (len(chain) > 1 or hint(product(members[0].nest.extents[1:])) > _SHORT):
            inside = Counter(tensor for nest in chain for tensor in {*(x for x, _ in nest.accesses)})
            joined = _Joiner([x.nest for x in members]).nest({x for x in inside if users[x] > inside[x]})
            yield from (*before[: passed[0]], *filter(None, [joined]), *after[: passed[1]])
        else:
            yield from stages[start:end]
        start = end


def _fits(rows: _Rows, chain: Sequence[_Rows]) -> bool:
    """Whether a nest can end a chain: each of its rows must touch only that row of what the chain writes."""
    nests, count = [x.nest for x in (*chain, rows)], rows.nest.extents[0]
    if sum(x.size for x in (*chain, rows)) > _MAX_BODY or sum(x.accesses for x in (*chain, rows)) > _MAX_ACCESSES:
        return False
    written = {nest.target for nest in nests}
    nest = rows.nest
    guards = {step.detail for step in nest.body if step.kind == "load" and step.operands}
    is_decided = not any(
        step.kind == "negative" and (step.detail.loaded or step.detail.strides[0] != 0) for step in nest.body
    )

    def keeps_to_row(position: int, access: Access) -> bool:
        tensor, at = access
        if at.loaded or not all(isinstance(n, int) for n in (at.offset, *at.strides[1:])):
            return False
        if position in guards:
            return is_decided and (same(count, 1) or same(at.strides[0] * count, tensor.size))
        return same(count, 1) or nest.separating_axes(access, 1) == 1

    return all(keeps_to_row(n, access) for n, access in enumerate(nest.accesses) if access.tensor in written)


class _Joiner:
    """Unrolls nests into one body. Until it is finished, the `detail` of a load is its `Access`."""

    def __init__(self, nests: Sequence[Nest]) -> None:
        self.nests, self.has_batch = nests, not same(nests[0].extents[0], 1)
        self.body: list[Instruction] = []
        self.numbers: dict[Instruction, Expression] = {}
        self.stored: dict[Access, Expression] = {}
        self.false, self.true = (self._literal(value, bool_) for value in (False, True))
        for nest in nests:
            self._unroll(nest)

    def _emit(self, step: Instruction) -> Expression:
        if (number := self.numbers.setdefault(step, len(self.body))) == len(self.body):
            self.body.append(step)
        return number

    def _literal(self, value: Any, dtype: DType) -> Expression:
        return self._emit(Instruction("literal", dtype, (), Literal.of(value, dtype)))

    def _load(self, access: Access, guard: tuple[Expression, ...] = ()) -> Expression:
        if self.false in guard:
            return self._literal(0, access.tensor.dtype)
        guard = () if self.true in guard else guard
        if access in self.stored:
            return self.stored[access]
        return self._emit(Instruction("load", access.tensor.dtype, guard, access))

    def _unroll(self, nest: Nest) -> None:
        (target, where), (value, combine) = nest.accesses[0], nest.results[0]
        steps = [range(hint(extent)) for extent in nest.extents[1:]]

        def combined(first: Expression, second: Expression) -> Expression:
            return self._emit(Instruction("apply", target.dtype, (first, second), (combine, ())))

        for free in itertools.product(*steps[: nest.free_axes - 1]):
            terms = [self._values(nest, free + rest)[value] for rest in itertools.product(*steps[nest.free_axes - 1 :])]
            access = Access(target, self._at(where, free, []))
            self.stored[access] = reduce(
                combined, [self._load(access), *terms] if combine and not nest.reduced else terms
            )

    def _at(self, at: Index, point: Sequence[int], values: Sequence[Expression]) -> Index:
        offset = at.offset + sum(stride * step for stride, step in zip(at.strides[1:], point))
        return Index(at.strides[: self.has_batch], offset, tuple((values[x], scale) for x, scale in at.loaded))

    def _values(self, nest: Nest, point: Sequence[int]) -> list[Expression]:
        """The nest's instructions at one point. Tests of position are decided there, so padding costs nothing."""
        values: list[Expression] = []
        for step in nest.body:
            operands = tuple(values[x] for x in step.operands)
            at = self._at(step.detail, point, values) if step.has_index else None
            op = step.detail[0] if step.kind == "apply" else None
            if step.kind == "load":
                tensor, at = nest.accesses[step.detail]
                value = self._load(Access(tensor, self._at(at, point, values)), operands)
            elif step.kind == "negative" and at and isinstance(at.offset, int) and not any((*at.strides, *at.loaded)):
                value = self.true if at.offset < 0 else self.false
            elif op is select and operands[0] in (self.true, self.false):
                value = operands[1 + (operands[0] == self.false)]
            elif op is and_ and {self.true, self.false}.intersection(operands):
                value = self.false if self.false in operands else operands[operands[0] == self.true]
            else:
                value = self._emit(step._replace(operands=operands, detail=at or step.detail))
            values.append(value)
        return values

    def nest(self, needed: Collection[Tensor]) -> Nest | None:
        """The nest that stores the `needed` tensors, with the components of each together and in order."""
        targets = [x for x in dict.fromkeys(nest.target for nest in reversed(self.nests)) if x in needed]
        writes = [x for x in self.stored if x.tensor in needed]
        writes.sort(key=lambda x: (targets.index(x.tensor), hint(x.at.offset)))
        live = {self.stored[access] for access in writes}
        for number, step in reversed(list(enumerate(self.body))):
            at = step.detail.at if step.kind == "load" else step.detail if step.has_index else Index(())
            if number in live:
                live.update(step.operands, (value for value, _ in at.loaded))
        numbers = {old: new for new, old in enumerate(sorted(live))}

        def renumbered(at: Index) -> Index:
            return at._replace(loaded=tuple((numbers[value], scale) for value, scale in at.loaded))

        body, accesses = [], list(writes)
        for step in map(self.body.__getitem__, numbers):
            detail = (
                renumbered(step.detail) if step.has_index else len(accesses) if step.kind == "load" else step.detail
            )
            if step.kind == "load":
                accesses.append(Access(step.detail.tensor, renumbered(step.detail.at)))
            body.append(step._replace(operands=tuple(numbers[x] for x in step.operands), detail=detail))
        nodes = tuple(dict.fromkeys(node for nest in reversed(self.nests) for node in nest.nodes))
        results = tuple(Result(numbers[self.stored[access]]) for access in writes)
        extents = self.nests[0].extents[: self.has_batch]
        return Nest(nodes, extents, tuple(accesses), tuple(body), results) if writes else None
