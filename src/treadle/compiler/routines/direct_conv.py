"""Direct convolution in two dimensions, for groups with too few filters to fill a GEMM's vectors.

A tile is a run of results along one axis, over which the taps slide, so that each input is loaded once for the tile.
The padding is never stored. There are two layouts, which differ in what lies along the lanes:

| layout | images | filters | lanes | tile |
|---|---|---|---|---|
| channels last, and depthwise | `(n, y, x, c)` | `(taps, taps, c)` | `c` | along `x` |
| planar | `(n, groups, inputs, y, x)` | `(groups, outputs, inputs, taps, taps)` | `x` | along `y` |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from treadle.compiler.lowering.lowering import Lowering
from treadle.compiler.lowering.nest_builder import Builder
from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Lowered
from treadle.compiler.routines.strided import Operand, StridedRoutine, image
from treadle.compiler.stages.stage import Access
from treadle.ir.dtypes import DType, accumulator
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.shapes.sizes import Shape, Size, hint, product


class Stencil(NamedTuple):
    """What the code is specialised for. The pairs are along `y` and `x`."""

    is_planar: bool
    #: Whether it takes the result's cotangent in place of the filters, and gives theirs, in a part for each band.
    is_gradient: bool
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    #: The results in a tile.
    tile: int
    #: The most padding at either end of the tile's axis, if it is known. Inputs further into a tile need no check.
    margin: int | None


class DirectConv(Lowered):
    """`space` is the result's size, `before` the padding at the start of each axis, and `band` the rows in a task."""

    name = "direct_conv"
    attr_names = ("stencil", "space", "before", "band")

    def infer(
        self, inputs: Sequence[Node], stencil: Any, space: Shape, before: Shape, band: int
    ) -> tuple[Shape, DType]:
        (x, other), bands = inputs, (space[0] + band - 1) // band
        dtype = accumulator(x.dtype)
        if not stencil.is_planar:
            return (x.shape[0], *((bands, *stencil.taps) if stencil.is_gradient else space), x.shape[-1]), dtype
        if stencil.is_gradient:
            return (*x.shape[:2], bands, other.shape[2], x.shape[2], *stencil.taps), dtype
        return (*x.shape[:2], other.shape[1], *space), dtype


direct_conv = DirectConv()


@dataclass(eq=False)
class Direct(StridedRoutine):
    """The loops are `(*batch, bands, outputs)`, which number the rows, then the three axes of an image, and then the
    two of a result. The accesses are the result, the images, and the filters or the cotangent."""

    op = direct_conv
    core_axes = 7

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        (x, other), (stencil, space, _, band) = node.inputs, node.attrs
        outputs = other.shape[1 + stencil.is_gradient] if stencil.is_planar else 1

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            *batch, number, output, first, second, third, row, column = at
            if stencil.is_gradient:
                start = [*batch, number, output] if stencil.is_planar else [*batch, number]
                coordinates = [*batch, output, row, column] if stencil.is_planar else [*batch, row, column, third]
                operand = image(builder, other, coordinates)
            else:
                start = [*batch, output, number * band] if stencil.is_planar else [*batch, number * band]
                operand = Operand(
                    lowering.in_memory(other), _start([batch[1], output] if stencil.is_planar else [], other)
                )
            target = Operand(lowering.results_of(node)[0], _start(start, node))
            return [target, image(builder, x, [*batch, first, second, third]), operand]

        domain = (*x.shape[:-3], (space[0] + band - 1) // band, outputs, *x.shape[-3:], *space)
        return cls.over(lowering, node, domain, locate)

    @property
    def stencil(self) -> Stencil:
        stencil: Stencil = self.nodes[0].attrs[0]
        return stencil

    @property
    def row_axes(self) -> int:
        return len(self.extents) - 5

    @property
    def results(self) -> Size:
        """The elements of the convolution's result."""
        channels = self.extents[-6 if self.stencil.is_planar else -3]
        return product((*self.extents[:-7], channels, *self.extents[-2:]))

    @property
    def flops(self) -> Size:
        return 2 * self.results * product(self.stencil.taps) * (self.extents[-5] if self.stencil.is_planar else 1)

    @property
    def cycles(self) -> Size:
        return self.flops * self.target.dtype.itemsize // 64

    def alignment(self, access: Access) -> Size:
        """Only a result with its channels last is written in order. All else is known to be apart by image."""
        if access is self.accesses[0] and not self.stencil.is_planar:
            return self.rows
        is_plain = not self.shifts and access is self.accesses[1]
        return product(self.extents[: self.separating_axes(access, len(self.extents) - 7)]) if is_plain else 1

    def touched(self, access: Access) -> Size:
        return access.tensor.size

    def min_block(self, machine: Machine) -> int:
        return machine.l1_budget * hint(self.rows) // (8 * hint(self.results)) + 1


def _start(leading: Sequence[Affine], node: Node) -> Affine:
    """The position of the first element that has these leading coordinates."""
    return flatten([*leading, *[ZERO] * (len(node.shape) - len(leading))], node.shape)
