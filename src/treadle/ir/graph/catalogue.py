"""Treadle's own primitives. They are found where they are declared, so a new one needs no entry."""

from __future__ import annotations

import sys

from treadle.ir.graph.node import Primitive

#: Each with the dotted name of a variable that holds it, which means the same in any process.
_labels: dict[Primitive, str] = {}


def declared() -> dict[Primitive, str]:
    """The primitives of the modules that have been imported, and their labels."""
    for home, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if home.startswith("treadle.") else ():
            if isinstance(value, Primitive):
                _labels.setdefault(value, f"{home}.{name}")
    return _labels.copy()


def label_of(op: Primitive) -> str:
    """Raises `LookupError` for a primitive from elsewhere."""
    return _labels.get(op) or declared()[op]


def labelled(label: str) -> Primitive:
    """Raises `LookupError` if its module has not been imported."""
    home, _, name = label.rpartition(".")
    op: Primitive = vars(sys.modules[home])[name]
    return op
