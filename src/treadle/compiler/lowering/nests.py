"""Giving a nest its final loops: ordered, merged where they can be, and with long reductions split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from treadle.compiler.lowering.nest_builder import Builder
from treadle.compiler.lowering.transposition import is_reused
from treadle.compiler.stages.stage import Access, Index, Instruction, Nest, Tensor
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import Affine, Counter, Expression
from treadle.ir.shapes.sizes import Shape, Size, at_most, exact_quotient, hint, product, strides_of

#: The most elements that are reduced whole, and how many one partial result covers otherwise, when vector lanes run
#: along the reduction and across it. Even with AVX2, a lane then adds 64 terms in a row, which keeps long sums
#: accurate. These depend on nothing but the sizes, so results do not depend on the number of threads.
_CHUNKS_ALONG = 8192, 2048
_CHUNKS_ACROSS = 128, 64
_LONG_SIZE = 1 << 16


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

    def index(address: Affine) -> Index:
        loaded = tuple((numbers[c.position], scale) for c, scale in address.terms.items() if c.loaded)
        return Index(tuple(address.terms.get(loop[-1], 0) for loop in loops), address.offset, loaded)

    accesses = [Access(target, index(write.address))]
    body = []
    for step in (builder.body[old] for old in live):
        detail: Any = index(step.detail) if step.has_index else step.detail
        if step.kind == "load":
            accesses.append(Access(detail[0], index(detail[1])))
            detail = len(accesses) - 1
        body.append(Instruction(step.kind, step.dtype, tuple(numbers[x] for x in step.operands), detail))

    shape = tuple(product(counter.extent for counter in loop) for loop in loops)
    nest = Nest(tuple(builder.fused), shape, tuple(accesses), tuple(body), numbers[write.value], write.combine)
    nest.reduced, nest.guard = len(inner), next((numbers[x] for x in write.guard), None)
    nest.along_reduction = _runs_along_reduction(nest)
    nest.collides = not inner and not _is_one_to_one(accesses[0].at, shape)
    return nest


def copy_nest(node: Node, target: Tensor, source: Tensor) -> Nest:
    accesses = (Access(target, Index((1,))), Access(source, Index((1,))))
    return Nest((node,), (target.size,), accesses, (Instruction("load", target.dtype, (), 1),), 0)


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
    """Whether each loop steps over all that the finer ones reach. A loaded term stays put, or is no help."""
    reach: Size = 0
    steps = [(s if at_most(0, s) else -s, extent) for s, extent in zip(index.strides, extents)]
    for stride, extent in sorted(steps, key=lambda step: hint(step[0])):
        if not at_most(reach + 1, stride):
            return False
        reach = reach + stride * (extent - 1)
    return not index.loaded


def _runs_along_reduction(nest: Nest) -> bool:
    free = len(nest.extents) - nest.reduced
    if not nest.reduced or not free:
        return bool(nest.reduced)

    def cost(axis: int) -> float:
        reads = enumerate(nest.reads, 1)
        gathers = sum(at.strides[axis] not in (0, 1) and not is_reused(nest, n) for n, (_, at) in reads)
        return (len(nest.body) + 16 * gathers) / min(hint(nest.extents[axis]), 16)

    return cost(-1) < cost(free - 1) or (cost(-1) == cost(free - 1) and hint(nest.extents[-1]) >= 64)


def split_reduction(nest: Nest) -> list[Nest]:
    """A long reduction as one nest for partial results, and more to combine them."""
    free = len(nest.extents) - nest.reduced
    whole, limit = _CHUNKS_ALONG if nest.along_reduction else _CHUNKS_ACROSS
    # A named size may be long, which only a row that lanes share can bear unsplit.
    length = partial(hint, at_least=1 if nest.along_reduction and free else _LONG_SIZE)
    if nest.is_running or length(product(nest.extents[free:])) <= whole:
        return [nest]
    axis = len(nest.extents) - 1
    while length(product(nest.extents[axis:])) <= limit:
        axis -= 1
    extent = nest.extents[axis]
    ideal = limit // length(product(nest.extents[axis + 1 :]))
    even = (n for n in range(ideal, ideal // 2, -max(ideal // 64, 1)) if exact_quotient(extent, n))
    step = next(even, ideal)
    chunks = (*nest.extents[free:axis], (extent + step - 1) // step)

    def arranged(kept: Shape, chunked: Shape) -> Shape:
        """The loops of the partial results, in the order that follows memory."""
        return (*kept, *chunked) if nest.along_reduction else (*chunked, *kept)

    def restride(index: Index) -> Index:
        s = index.strides
        return index._replace(strides=(*arranged(s[:free], (*s[free:axis], s[axis] * step)), *s[axis:]))

    outer, inner = arranged(nest.extents[:free], chunks), (step, *nest.extents[axis + 1 :])
    partials = Tensor(nest.target.dtype, product(outer))
    first = nest.with_indices(restride)
    first.extents, first.reduced = outer + inner, len(inner)
    first.accesses = (Access(partials, Index(strides_of(outer) + (0,) * len(inner))), *first.reads)
    if exact_quotient(extent, step) is None:
        first.ragged = (len(outer) - 1 if nest.along_reduction else len(chunks) - 1, extent)

    count, kept = product(chunks), nest.extents[:free]
    strides = strides_of((*kept, count)) if nest.along_reduction else (*strides_of(kept), product(kept))
    written = Access(nest.target, Index((*nest.accesses[0].at.strides[:free], 0)))
    load = Instruction("load", partials.dtype, (), 1)
    accesses = (written, Access(partials, Index(strides)))
    second = Nest(nest.nodes[:1], (*kept, count), accesses, (load,), 0, nest.combine, 1, nest.along_reduction)
    return [first, *split_reduction(second)]
