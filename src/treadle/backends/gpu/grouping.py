"""Which stages share a launch. A work-group takes a block of rows through them all, as a thread does on the CPU."""

from __future__ import annotations

from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.nest import Nest
from treadle.compiler.stages.stage import Stage
from treadle.ir.shapes.sizes import hint, product

#: OpenCL promises a kernel 1,024 bytes of arguments.
MAX_TENSORS = 120
#: Each stage brings barriers, and some compilers take time exponential in those: PoCL needs minutes for 30.
_MAX_STAGES = 12
#: One work-group does this many points sooner than a second launch would start.
_TINY_POINTS = 1 << 13
_ENOUGH_ROWS = 256


def shares_launch(kernel: Kernel, stage: Stage) -> bool:
    nests = [member for member in (*kernel.stages, stage) if isinstance(member, Nest)]
    if len(nests) <= len(kernel.stages) or len(nests) > _MAX_STAGES:
        return False
    if len({tensor for nest in nests for tensor, _ in nest.accesses}) > MAX_TENSORS:
        return False
    if all(hint(product(nest.extents)) <= _TINY_POINTS for nest in nests):
        return True
    return hint(kernel.rows_with(stage)) >= _ENOUGH_ROWS and not any(
        nest.collides or nest.walk.is_tiled for nest in nests
    )
