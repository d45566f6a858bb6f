"""Unrolling nests over one batch into a single body, in which a load of what was stored is that value."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from treadle.compiler.stages.nest import Instruction, Nest, Result
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.dtypes import DType, bool_
from treadle.ir.graph.leaves import Literal
from treadle.ir.loops.language import Expression
from treadle.ir.shapes.sizes import hint, same
from treadle.primitives.elementwise import select
from treadle.primitives.logic import and_


class UnrolledBody:
    """Each nest has the batch as its first loop. Until it is finished, the `detail` of a load is its `Access`."""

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
        by_cost = sorted(self.nests, key=lambda nest: -nest.arithmetic)  # the first node names it in a profile
        nodes = tuple(dict.fromkeys(node for nest in by_cost for node in nest.nodes))
        results = tuple(Result(numbers[self.stored[access]]) for access in writes)
        extents = self.nests[0].extents[: self.has_batch]
        return Nest(nodes, extents, tuple(accesses), tuple(body), results) if writes else None
