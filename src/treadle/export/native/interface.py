"""What a C caller sees of a program: its sizes, its arguments and its weights."""

from __future__ import annotations

from typing import NamedTuple

from treadle import random
from treadle.core import evaluation
from treadle.core.cells import effect_token, lane_salt
from treadle.export.native.weights import Weights
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import specialized
from treadle.ir.graph.node import Type
from treadle.ir.scope import here
from treadle.ir.shapes.shape_env import ShapeEnv, SizeGuard
from treadle.ir.shapes.sizes import names_in, symbol, terms_of
from treadle.ir.trace import Cell
from treadle.program.program import Program
from treadle.program.signature import Form
from treadle.runtime.variants import SPAN

RANDOM_STATE = "(random state)"
_OWN_NAMES: dict[Cell | None, str] = {random._state._cell: RANDOM_STATE, lane_salt: "(random salt)"}


class Argument(NamedTuple):
    name: str
    #: Where Python has it, such as `args[0]['mask']`.
    path: str
    type: Type
    is_written: bool


class Interface:
    """The graph takes the `inputs`, and then what it captured. It gives the `outputs`, and then refs' new values."""

    def __init__(self, program: Program, name: str) -> None:
        traced, closure = program._traced, program._closure
        #: The sizes to plan for. There is one schedule for all, so none is taken to be small.
        self.examples = _typical_sizes(traced.shape_env, traced.free_sizes) if traced.shape_env else {}
        self.name, self.function, self.graph = name, traced.name, self._planned(closure.graph)
        #: If Python read values as it was traced, a graph of the same inputs that says whether they are the same.
        self.predicate = program._template.predicate and self._planned(program._template.predicate)
        first_cell = len(self.graph.inputs) - len(closure.needs)
        passed = first_cell + len(traced.stand_ins)
        #: The inputs whose values mean nothing, and need not last from call to call.
        self.blanks = {first_cell + n for n, cell in enumerate(closure.cells) if cell is effect_token or cell.original}
        self.updates = tuple((new, old) for new, old in program._template.attrs[1] if old not in self.blanks)
        written = {old for _, old in self.updates}

        names = [f"input{n}" if n < first_cell else f"ref{n - first_cell}" for n in range(passed)]
        self.inputs = [
            Argument(name, path, node.type, position in written)
            for position, (name, path, node) in enumerate(zip(names, _paths(traced.form), self.graph.inputs))
        ]
        self.outputs = [
            Argument(f"output{position}", f"result{path}", node.type, True)
            for position, (path, node) in enumerate(zip(traced.result_structure.paths(), self.graph.outputs))
        ]

        self.weights = Weights()
        #: For each input that is among the weights, its offset there.
        self.offsets = {
            position: self.weights.add(name or _OWN_NAMES.get(cell, ""), evaluation.read(value), position in written)
            for position, (name, cell, value) in enumerate(program._held(), passed)
            if position not in self.blanks
        }

        sizes = (size for argument in self.inputs for size in argument.type.shape)
        self.sizes = list(dict.fromkeys(name for size in sizes for name in sorted(names_in(terms_of(size)))))
        if missing := traced.free_sizes.keys() - set(self.sizes):
            raise ShapeError(f"export_native cannot export {program!r}: no axis gives {min(missing)}.{here()}")
        self.guards = [SizeGuard(symbol(name) - 1, True, f"{name} >= 1") for name in self.sizes] + traced.size_guards
        for size in traced.shape_env.may_be_empty if traced.shape_env else ():  # the code serves no empty axis
            if str(size) not in self.sizes:
                self.guards.append(SizeGuard(size - 1, True, f"{size} >= 1"))

    def _planned(self, graph: Graph) -> Graph:
        return specialized(graph, {}, self.examples) if self.examples else graph


def _typical_sizes(shape_env: ShapeEnv, examples: dict[str, int]) -> dict[str, int]:
    typical = {name: shape_env.typical(name) for name in examples}
    return shape_env.enlarged(examples if shape_env.broken_guard(typical) else typical, examples, SPAN)


def _paths(form: Form) -> list[str]:
    """The paths of the arrays among the arguments, and then of the distinct refs."""
    paths = [name + path for name, part in zip(("args", "kwargs"), form.whole.children) for path in part.paths()]
    return [paths[n] for n in form.passed]
