"""What an input of a stored program can stand for."""

from __future__ import annotations

from treadle import random
from treadle.core.cells import effect_token, lane_salt
from treadle.ir.graph.leaves import Leaf
from treadle.ir.trace import Cell

#: A graph's stand-in for an array that belongs to the program for good.
frozen = Leaf("constant")

#: The library's own state, by the name of its role. A loaded program uses that of the process that it is in.
OWN_CELLS: dict[str, Cell] = {"effects": effect_token, "lane": lane_salt, "random": random._state._cell}
