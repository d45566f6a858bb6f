"""The primitives that a file may name. They are found where they are declared, so a new one needs no entry."""

from __future__ import annotations

import sys
from functools import cache

from treadle.export.sealed import sealed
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
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("treadle.")]
    for op in (value for module in modules for value in list(vars(module).values())):
        if isinstance(op, Primitive) and _is_storable(op) and found.setdefault(op.name, op) is not op:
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
    return not (is_unverifiable or op.is_internal)
