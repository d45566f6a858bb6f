"""Nests with several results: a short axis as scalars, and siblings that share a pass over their operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.compiler.stages.nest import Instruction, Nest
from treadle.compiler.stages.stage import Access, Index
from treadle.ir.loops.language import Expression


def joined(parts: Sequence[Nest]) -> Nest:
    """One nest with the results of all these, which have the same loops and checks. Common work is done once."""
    written = sum(part.written for part in parts)
    reads: dict[Access, int] = {}
    body: dict[Instruction, Expression] = {}
    writes, results = [], []
    for part in parts:
        numbers: list[Expression] = []

        def renumbered(at: Index, numbers: list[Expression] = numbers) -> Index:
            return at._replace(loaded=tuple((numbers[value], scale) for value, scale in at.loaded))

        for step in part.body:
            detail = renumbered(step.detail) if step.has_index else step.detail
            if step.kind == "load":
                tensor, at = part.accesses[step.detail]
                detail = reads.setdefault(Access(tensor, renumbered(at)), written + len(reads))
            operands = tuple(numbers[operand] for operand in step.operands)
            numbers.append(body.setdefault(step._replace(operands=operands, detail=detail), len(body)))
        writes += [Access(tensor, renumbered(at)) for tensor, at in part.writes]
        results += [result._replace(value=numbers[result.value]) for result in part.results]
    nodes = tuple(dict.fromkeys(node for part in parts for node in part.nodes))
    return replace(parts[0], nodes=nodes, accesses=(*writes, *reads), body=tuple(body), results=tuple(results))


def scalarized(nest: Nest, axis: int, extent: int) -> Nest:
    """Unroll a short loop, so that the nest has a result for each of its steps.

    for i, c:                               for i:
        y[i, c] = x[i, c] * s[i]     ->         t = s[i]
                                                y[i, 0], y[i, 1], y[i, 2] = x[i, 0] * t, x[i, 1] * t, x[i, 2] * t
    """
    others = [other for other in range(len(nest.extents)) if other != axis]

    def at_step(step: int) -> Nest:
        return nest.with_indices(lambda at: at._replace(offset=at.offset + at.strides[axis] * step)).with_loops(others)

    return joined(list(map(at_step, range(extent))))
