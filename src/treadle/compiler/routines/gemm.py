"""Matrix products, whose operands are read where they lie if they are views that a backend can address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.compiler.lowering.nest_builder import Builder, NeedsMemory
from treadle.compiler.stages.stage import PANEL_BYTES, Access, Gemm, Index, Tensor
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, Counter
from treadle.ir.shapes.sizes import Shape, Size, hint, product
from treadle.primitives.views import transpose


class Operand(NamedTuple):
    tensor: Tensor
    address: Affine
    #: Whether the address moves by one fixed stride along the rows, and by one along the columns.
    is_strided: bool = True
    #: The stored scalars that the address depends on, and the stride of each.
    shifts: tuple[tuple[Tensor, Size], ...] = ()


def read_operand(builder: Builder, node: Node, at: Sequence[Affine], is_left: bool) -> Operand:
    """Two views need not be strided: on the left one that is larger than what it views, and on the right panels."""
    step = builder.body[builder.read(node, at)]
    if step.kind != "load" or step.operands:
        is_turned = node.op is transpose and builder.tensor_of(node.inputs[0]) is None
        raise NeedsMemory(node.inputs[0] if is_turned else node)  # a product transposes faster than a nest
    tensor, address = step.detail
    loaded = [(builder.body[counter.position], scale) for counter, scale in address.terms.items() if counter.loaded]
    is_strided = all(_is_strided(address, axis) for axis in at[-2:])
    overlaps = hint(product(node.shape)) > hint(tensor.size)
    is_addressable = is_strided or (
        overlaps if is_left else _is_in_panels(address, at[-2], at[-1], node.dtype.itemsize)
    )
    if not is_addressable or any(x.kind != "load" or x.operands or x.detail[1] != ZERO for x, _ in loaded):
        raise NeedsMemory(node)
    return Operand(tensor, address, is_strided, tuple((x.detail[0], scale) for x, scale in loaded))


def _is_strided(address: Affine, axis: Affine) -> bool:
    stride = next(address.terms.get(counter, 0) for counter, scale in axis.terms.items() if scale == 1)
    return all(address.terms.get(counter, 0) == stride * scale for counter, scale in axis.terms.items())


def _is_in_panels(address: Affine, rows: Affine, columns: Affine, itemsize: int) -> bool:
    return _is_strided(address, rows) and set(columns.terms.values()) == {1, PANEL_BYTES // itemsize}


def finish_product(
    nodes: tuple[Node, ...], domain: Shape, loops: Sequence[tuple[int, Size]], operands: Sequence[Operand]
) -> Gemm:
    """`loops` has the axis of the domain and the extent of each loop that the addresses are written in."""
    counters: list[list[Counter]] = [[] for _ in domain]
    for position, (axis, extent) in enumerate(loops):
        counters[axis].append(Counter(position, extent))
    batch, (rows, columns, inner) = [counter for axis in counters[:-3] for counter in axis], counters[-3:]
    # Each matrix axis is one loop again, with the stride of the innermost that it was split into.
    kept = batch + [axis[-1] for axis in counters[-3:]]
    accesses = [
        Access(x.tensor, Index(tuple(x.address.terms.get(c, 0) for c in kept), x.address.offset)) for x in operands
    ]
    accesses += [Access(tensor, Index((0,) * len(kept))) for x in operands for tensor, _ in x.shifts]
    stage = Gemm(nodes, (*(counter.extent for counter in batch), *domain[-3:]), tuple(accesses))
    stage.shifts = tuple((number, stride) for number, x in enumerate(operands) for _, stride in x.shifts)
    if not operands[1].is_strided:
        strides = operands[1].address.terms
        row_loops, inner_loops = (tuple((c.extent, strides.get(c, 0)) for c in axis) for axis in (rows, inner))
        stage.left_loops = row_loops, inner_loops
    if not operands[2].is_strided:
        stage.panel_stride = operands[2].address.terms.get(columns[0], 0)
    return stage
