"""The primitives that a file may name."""

from __future__ import annotations

from functools import cache

from treadle.export.sealed import sealed
from treadle.ir.graph.catalogue import declared
from treadle.ir.graph.leaves import Leaf
from treadle.ir.graph.node import Primitive, result
from treadle.rewrites.collective import Collective
from treadle.rewrites.composite import DeferredTransform
from treadle.rewrites.custom import Custom
from treadle.rewrites.while_loop import independent_steps


@cache
def primitives() -> dict[str, Primitive]:
    """The storable primitives, by name. Importing Treadle imports every module that declares one."""
    found: dict[str, Primitive] = {sealed.name: sealed}
    for op in filter(_is_storable, declared()):
        if found.setdefault(op.name, op) is not op:
            raise RuntimeError(f"Two primitives have the name {op.name!r}.")
    return found


def _is_storable(op: Primitive) -> bool:
    """Whether a file may name the primitive. A parallel loop cannot be verified, and a custom derivative is Python.

    A collective belongs to the processes of one job. A transformed composite is stored as its decomposition.
    """
    is_unverifiable = isinstance(op, Leaf | Custom | Collective | DeferredTransform) or op in (
        result,
        independent_steps,
    )
    return not (is_unverifiable or op.is_internal or op.calls_back)
