"""Finishing a nest: dead code is dropped, reduced loops go last, and loops are merged where they can be."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from treadle.compiler.lowering.nest_builder import Builder
from treadle.compiler.stages.nest import Instruction, Nest, Result
from treadle.compiler.stages.stage import Access, Index, Tensor
from treadle.ir.graph.graph import by_serial
from treadle.ir.loops.language import Affine, Counter, Expression
from treadle.ir.shapes.sizes import Shape, Size, at_most, hint, product


def finish_nest(builder: Builder, target: Tensor, extents: Sequence[Size]) -> Nest:
    write = builder.write
    live = _live_instructions(builder)
    numbers = {old: new for new, old in enumerate(live)}
    addresses = [write.address, *filter(None, (_address(builder.body[old]) for old in live))]

    counters = [Counter(position, extent) for position, extent in enumerate(extents)]
    reduced = [counter for counter in counters if write.reduces and counter not in write.address.terms]
    reduced += [counter for counter in counters if write.running and counter in write.running.terms]
    inner = _merged(reduced, addresses)
    loops = _merged([counter for counter in counters if counter not in reduced], addresses) + inner

    def index(address: Affine, block: Size | None = None) -> Index:
        loaded = tuple((numbers[c.position], scale) for c, scale in address.terms.items() if c.loaded)
        return Index(tuple(address.terms.get(loop[-1], 0) for loop in loops), address.offset, loaded, block)

    accesses = [Access(target, index(write.address, write.block))]
    body, checks = [], sorted({step.detail for step in builder.body if step.kind == "require"}, key=by_serial)
    for old in live:
        step = builder.body[old]
        detail: Any = index(step.detail) if step.has_index else step.detail
        if step.kind == "load":
            accesses.append(Access(detail[0], index(detail[1], builder.blocks.get(old))))
            detail = len(accesses) - 1
        elif step.kind == "require":
            detail = checks.index(detail)
        body.append(Instruction(step.kind, step.dtype, tuple(numbers[x] for x in step.operands), detail))

    shape = tuple(product(counter.extent for counter in loop) for loop in loops)
    nest = Nest(
        tuple(builder.fused), shape, tuple(accesses), tuple(body), (Result(numbers[write.value], write.combine),)
    )
    nest.checks, nest.reduced, nest.guard = tuple(checks), len(inner), next((numbers[x] for x in write.guard), None)
    nest.collides = not inner and not _is_one_to_one(accesses[0].at, shape)
    return nest


def _address(step: Instruction) -> Affine | None:
    address: Affine | None = step.detail[1] if step.kind == "load" else None
    return step.detail if step.has_index else address


def _live_instructions(builder: Builder) -> list[Expression]:
    def loaded(address: Affine | None) -> list[Expression]:
        return [counter.position for counter in address.terms if counter.loaded] if address else []

    live = {builder.write.value, *builder.write.guard, *loaded(builder.write.address)}
    for number in reversed(range(len(builder.body))):
        step = builder.body[number]
        if number in live or step.kind == "require":
            live.update([number], step.operands, loaded(_address(step)))
    return sorted(live)


def _merged(counters: list[Counter], addresses: list[Affine]) -> list[list[Counter]]:
    """Runs of neighbouring loops that every address treats as one."""
    runs = [counters[:1]] if counters else []
    for outer, inner in pairwise(counters):
        if all(a.terms.get(outer, 0) == a.terms.get(inner, 0) * inner.extent for a in addresses):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return runs


def _is_one_to_one(index: Index, extents: Shape) -> bool:
    """Whether no two points share an address: each loop's stride must exceed the span of the finer loops."""
    reach: Size = 0
    is_in_block = index.block is not None
    strides = [stride if at_most(0, stride) else -stride for stride in index.strides]
    for axis in sorted(range(len(strides)), key=lambda axis: (index.picks_block(axis), hint(strides[axis]))):
        if is_in_block and index.picks_block(axis):
            is_in_block, reach = False, (index.block or 1) - 1
        if not at_most(reach + 1, strides[axis]):
            return False
        reach = reach + strides[axis] * (extents[axis] - 1)
    return not index.loaded
