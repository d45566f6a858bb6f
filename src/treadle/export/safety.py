"""Checking a loaded node for the invariants beyond types that tracing ensures and the compiler relies on."""

from __future__ import annotations

import itertools
import math
import re
from string import Formatter

from treadle.ir.errors import GraphError
from treadle.ir.graph import limits
from treadle.ir.graph.node import Node, result
from treadle.ir.shapes.sizes import at_most, require
from treadle.primitives.checks import Clamp
from treadle.primitives.effects import debug_print
from treadle.primitives.views import empty, zeros_like
from treadle.rewrites.call import call
from treadle.rewrites.cond import cond
from treadle.rewrites.grid.index_maps import survey
from treadle.rewrites.grid.launch import Launch, Tiling
from treadle.rewrites.grid.primitive import kernel
from treadle.rewrites.nested import Nested
from treadle.rewrites.while_loop import while_

#: `str.format` follows any attribute, and from an array's those it could reach the whole process.
_FIELD = re.compile(r"(\w*)(\.(shape|dtype|ndim|size|real|imag|T)|\[\d+\])*")
#: A format specification with no field inside it, and no width that would fill memory.
_SPECIFICATION = re.compile(r"(?!.*\d{5})[^{}]*", re.DOTALL)
#: The most numbers that checking one index map may compute.
_MAX_INDEX_WORK = 1 << 24


def check_safety(results: list[Node]) -> list[Node]:
    """The results of one application, or safe ones in their place."""
    if not results:
        return results  # nothing can use it
    node = results[0].inputs[0] if results[0].op is result else results[0]
    if node.op is empty:  # nothing shows that it is written before it is read
        return [zeros_like(node)]
    if node.op is debug_print:
        _check_template(node)
    elif node.op is while_ and node.attrs[3] is not None:
        raise GraphError("A while loop says how many steps it takes, which only the compiler may.")
    elif isinstance(node.op, Clamp):
        low, high = node.attrs[:2]
        if not at_most(low, -1) and 0 not in node.shape and not require(low, high):
            raise GraphError(f"No index can be in the range from {low} to {high}.{node.place()}")
    elif node.op is kernel:
        launch = Launch.of(node.attrs)
        limits.check_shape(launch.grid)
        for tiling, operand in zip(launch.tilings, node.inputs):
            _check_tiling(tiling, operand, launch.grid)
    return results


def _check_template(node: Node) -> None:
    template, keywords = node.attrs
    positional, automatic = len(node.inputs) - 2 - len(keywords), itertools.count()

    def is_value(name: str) -> bool:
        return name in keywords if name.isidentifier() else int(name or next(automatic)) < positional

    for _, field, specification, _ in Formatter().parse(template):
        found = _FIELD.fullmatch(field or "")
        if field is not None and not (found and is_value(found[1]) and _SPECIFICATION.fullmatch(specification or "")):
            raise GraphError(
                f"The format {template!r:.80} of a debug_print may show only its values, their elements, "
                f"shapes and dtypes, with a fixed and modest width.{node.place()}"
            )


def _check_tiling(tiling: Tiling, operand: Node, grid: tuple[int, ...]) -> None:
    """Every block must be inside its array, or the compiler would take unwritten parts to be written."""
    if not all(size == length or require(1, size) for size, length in zip(tiling.sizes, operand.shape)):
        raise GraphError(f"A kernel cannot cut {operand.shape} into blocks of {tiling.block}.")
    nodes = [node for node in tiling.index_map.nodes() if node.inputs]
    if any(x.shape or x.op is debug_print or (isinstance(x.op, Nested) and x.op not in (call, cond)) for x in nodes):
        raise GraphError("The index map of a kernel may only do arithmetic on scalars.")
    limits.at_most(_MAX_INDEX_WORK, len(nodes) * math.prod(grid), "steps in checking a kernel's index map")
    if 0 not in grid:
        for (least, greatest), count in zip(survey(tiling.index_map, grid).ranges, tiling.counts(operand.shape)):
            if least < 0 or not require(greatest + 1, count):
                raise GraphError(f"The index map of a kernel picks a block outside an array of {operand.shape}.")
