"""What a C caller sees of a program: its sizes, its arguments and its weights."""

from __future__ import annotations

from typing import NamedTuple

from treadle import random
from treadle.core import evaluation
from treadle.core.cells import effect_token, lane_salt
from treadle.ir.errors import ShapeError
from treadle.ir.node import Node, Type, edges_lock
from treadle.ir.scope import here
from treadle.ir.sizes import Size, Symbolic, names_in, simplest, symbol, terms_of
from treadle.ir.trace import Cell
from treadle.program.program import Program
from treadle.program.signature import Form, Slot
from treadle.shipping.native.weights import Weights

RANDOM_STATE = "(random state)"


class Argument(NamedTuple):
    name: str
    #: Where Python has it, such as `args[0]['mask']`.
    path: str
    type: Type
    is_written: bool


class Guard(NamedTuple):
    """That a size is not negative, or else that it is not zero."""

    size: Size
    is_natural: bool
    text: str


class Interface:
    """The graph takes the `inputs`, and then what it captured. It gives the `outputs`, and then refs' new values."""

    def __init__(self, program: Program, name: str) -> None:
        traced, closure = program._traced, program._closure
        self.name, self.function, self.graph = name, traced.name, closure.graph
        #: If Python read values as it was traced, a graph of the same inputs that says whether they are the same.
        self.predicate = program._template.predicate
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
            position: self.weights.add(name, evaluation.read(node), position in written)
            for position, (name, node) in enumerate(_captured(program), passed)
            if position not in self.blanks
        }

        sizes = (size for argument in self.inputs for size in argument.type.shape)
        self.sizes = list(dict.fromkeys(name for size in sizes for name in sorted(names_in(terms_of(size)))))
        self.guards = [Guard(symbol(name) - 1, True, f"{name} >= 1") for name in self.sizes]
        if universe := traced.universe:
            if missing := universe.examples.keys() - universe.solved.keys() - set(self.sizes):
                raise ShapeError(f"export_native cannot export {program!r}: no axis gives {min(missing)}.{here()}")
            guards = [Guard(simplest(size), True, f"{size} >= 0") for size in universe.naturals]
            guards += [Guard(simplest(size), False, f"{size} != 0") for size in universe.nonzero]
            self.guards += {guard.text: guard for guard in guards if isinstance(guard.size, Symbolic)}.values()


def _paths(form: Form) -> list[str]:
    """Of the arrays among the arguments, and then of the distinct refs."""
    if form.structure is None:
        paths = [f"args[{position}]" for position in range(len(form.leaves))]
    else:
        parts = zip(("args", "kwargs"), form.structure.children)
        paths = [name + path for name, part in parts for path in part.paths()]
    slots = [(slot.ref, path) for slot, path in zip(form.leaves, paths) if isinstance(slot, Slot)]
    refs = {ref: path for ref, path in slots if ref is not None}
    return [*(path for ref, path in slots if ref is None), *refs.values()]


def _captured(program: Program) -> list[tuple[str, Node]]:
    """The name and the present value of each captured ref, and then of each captured array."""
    own: dict[Cell | Node, str] = {random._state._cell: RANDOM_STATE, lane_salt: "(random salt)"}
    names = {position: name for name, position in program.parameters._positions.items()}
    needs: list[Cell | Node] = [*program._captured, *program._captures]
    with edges_lock:  # so that a call in another thread is wholly before this, or wholly after
        return [
            (names.get(position) or own.get(need, ""), need.read() if isinstance(need, Cell) else need)
            for position, need in enumerate(needs)
        ]
