"""The transforms of Winograd's convolution. Each takes a square tile `t` of vectors of channels to `M @ t @ M.T`.

One side is images `(n, y, x, channels)`, on which tiles lie `step` apart, and may overhang. The other is *planes*
`(blocks, positions in a tile, tiles in a block, channels)`, between which the products are a batch of GEMMs.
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
from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node
from treadle.ir.loops.language import ZERO, Affine, flatten
from treadle.ir.shapes.sizes import Shape, Size, hint, product

Matrix = tuple[tuple[float, ...], ...]


class Tiling(NamedTuple):
    matrix: Matrix
    step: int
    #: The tiles down and across an image, and how far the first begins before it.
    counts: Shape
    before: Shape
    block: Size
    #: The shape of the images, if they are the result.
    images: Shape | None = None


class TileTransform(Lowered):
    name = "winograd"
    attr_names = Tiling._fields

    def infer(self, inputs: Sequence[Node], *attrs: Any) -> tuple[Shape, DType]:
        (x,), tiling = inputs, Tiling(*attrs)
        if tiling.images:
            return tiling.images, x.dtype
        tiles = x.shape[0] * product(tiling.counts)
        blocks = (tiles + tiling.block - 1) // tiling.block if isinstance(tiling.block, int) else 1
        return (blocks, len(tiling.matrix) ** 2, tiling.block, x.shape[-1]), x.dtype


transform_tiles = TileTransform()


@dataclass(eq=False)
class Transform(StridedRoutine):
    """The loops are `(blocks, tiles in a block)`, which number the rows, and then the images' axes."""

    op = transform_tiles
    core_axes = 6

    @classmethod
    def lower(cls, lowering: Lowering, node: Node) -> Self:
        (x,), tiling = node.inputs, Tiling(*node.attrs)
        images, planes = (node, x) if tiling.images else (x, node)

        def locate(builder: Builder, at: list[Affine]) -> list[Operand]:
            result, in_planes = lowering.results_of(node)[0], flatten([at[0], ZERO, at[1], ZERO], planes.shape)
            if tiling.images:
                return [Operand(result, flatten(at[2:], images.shape)), Operand(lowering.in_memory(x), in_planes)]
            return [Operand(result, in_planes), image(builder, x, at[2:], axes=4)]

        return cls.over(lowering, node, (planes.shape[0], tiling.block, *images.shape), locate)

    @property
    def tiling(self) -> Tiling:
        return Tiling(*self.nodes[0].attrs)

    @property
    def row_axes(self) -> int:
        return 2

    @property
    def planes(self) -> Access:
        return self.accesses[bool(self.tiling.images)]

    @property
    def cycles(self) -> Size:
        return self.planes.tensor.size

    def alignment(self, access: Access) -> Size:
        return self.extents[0] if access is self.planes else 1

    def touched(self, access: Access) -> Size:
        return access.tensor.size

    def min_block(self, machine: Machine) -> int:
        return machine.l1_budget * hint(self.rows) // hint(self.cycles) + 1
