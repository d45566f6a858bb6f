"""The table of choosers. Each picks the algorithm for one operation, and is registered beside those algorithms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from treadle.ir.graph.node import Primitive

#: `(backend, inputs, *attrs) -> the result`, or all of them for a composite. It records the algorithm that it picks.
#: Sizes may be dynamic, so it goes by `hint`, and what it records must be right for any sizes.
Chooser = TypeVar("Chooser", bound=Callable[..., Any])

CHOOSERS: dict[Primitive, Callable[..., Any]] = {}


def chooser(op: Primitive) -> Callable[[Chooser], Chooser]:
    def register(function: Chooser) -> Chooser:
        CHOOSERS[op] = function
        return function

    return register
