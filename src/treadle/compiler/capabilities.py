"""What a backend tells the compiler of itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from treadle.compiler.machine import Machine
from treadle.compiler.routines.routine import Routine
from treadle.compiler.schedule.grouping import Grouping
from treadle.ir.graph.node import Node, Primitive


class Capabilities(NamedTuple):
    machine: Machine = Machine()
    #: The routines that the backend has code for.
    routines: Mapping[Primitive, type[Routine]] = {}
    should_fuse: Grouping = lambda kernel, stage: False

    def keeps(self, node: Node) -> bool:
        """Whether a routine computes the node, so that it must not be decomposed."""
        return node.op in self.routines and self.routines[node.op].accepts(node)
