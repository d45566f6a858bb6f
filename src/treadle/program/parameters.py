"""What a program captured, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.core.array import Array, wrap
from treadle.core.cells import lane_salt
from treadle.core.convert import as_written
from treadle.core.writes import write_ref
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ir.trace import Cell, Setting
from treadle.program.signature import living


class Held(NamedTuple):
    """A ref or an array that a program captured, with its value at one moment."""

    #: None if it is no parameter: one of the library's cells, or a frozen array.
    name: str | None
    #: None for an array.
    cell: Cell | None
    value: Node


def is_own(need: Cell | Node) -> bool:
    """Whether `need` is one of the library's cells, and no concern of the user's."""
    return isinstance(need, Cell) and (need.shared or need.original is not None or need is lane_salt)


def names_for(needs: Sequence[Cell | Node]) -> list[str | None]:
    """Name each captured ref as the module that holds the most of them does. The others are numbered."""
    wanted, names = set(needs), dict[Cell | Node, str]()
    tables = [owner._refs() for owner in list(living.values())]
    tables = [{name: ref for name, ref in table.items() if ref._cell in wanted} for table in tables]
    for table in sorted(tables, key=lambda table: (-len(table), -sum(map(len, table)))):
        if set(names.values()).isdisjoint(table):
            names = {ref._cell: name for name, ref in reversed(table.items())} | names
    numbered = (name for number in range(2 * len(needs)) if (name := f"p{number}") not in names.values())
    return [None if is_own(need) else names.get(need) or next(numbered) for need in needs]


class Parameters(Mapping[str, Array]):
    """A program's captured refs and arrays, by name.

    Assigning to a ref's name writes the ref. Assigning to an array's replaces it, for this program alone.
    """

    def __init__(
        self, names: Sequence[str | None], cells: Sequence[Cell], captures: list[Node], edition: Setting[int]
    ) -> None:
        self._cells, self._captures, self._edition = cells, captures, edition
        self._positions = {name: position for position, name in enumerate(names) if name is not None}

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, name: str) -> Array:
        if name not in self._positions:
            raise KeyError(f"The program has no parameter {name!r}. It has {', '.join(self) or 'none'}.")
        position = self._positions[name] - len(self._cells)
        return wrap(self._cells[position].read() if position < 0 else self._captures[position])

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign several parameters. If any value is invalid, none is assigned."""
        nodes = {name: as_written(value, self[name].dtype) for name, value in values.items()}
        for name, node in nodes.items():
            if node.shape != self[name].shape:
                raise ShapeError(f"The parameter {name!r} has the shape {self[name].shape}, not {node.shape}.{here()}")
        for name, node in nodes.items():
            position = self._positions[name] - len(self._cells)
            if position < 0:
                write_ref(self._cells[position], node)
            else:
                self._captures[position] = node
                if not ((trace := current.get().trace) and trace.staging):  # or that trace would never serve again
                    self._edition.value += 1

    def __repr__(self) -> str:
        return f"<parameters {', '.join(f'{name}: {self[name]._node.type}' for name in self)}>"
