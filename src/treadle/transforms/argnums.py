"""The numbers by which a transform is told which arguments it applies to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.ir.scope import here
from treadle.ops.arguments import as_ints, as_position


class ArgNums:
    """The arguments that are differentiated. `is_single` says that `argnums` was an int, not a sequence."""

    def __init__(self, transform: str, argnums: int | Iterable[int]) -> None:
        if callable(argnums):
            raise TypeError(
                f"{transform} got a function for argnums. For a module, use td.nn.value_and_grad(model, f).{here()}"
            )
        self.transform, self.numbers = transform, as_ints("argnums", argnums, as_position)
        self.is_single = len(self.numbers) == 1 and not isinstance(argnums, Sequence)

    def among(self, args: Sequence[Any]) -> list[int]:
        """The arguments' positions in a call, counted from the front."""
        shown = self.numbers[0] if self.is_single else self.numbers
        if any(not -len(args) <= number < len(args) for number in self.numbers):
            raise TypeError(
                f"{self.transform} has argnums={shown}, but got {len(args)} positional arguments. "
                f"Pass what is differentiated by position. The first is number 0.{here()}"
            )
        positions = [number % len(args) for number in self.numbers]
        if len(set(positions)) < len(positions):
            raise TypeError(
                f"{self.transform} has argnums={shown}, which repeats argument {max(positions, key=positions.count)}. "
                f"Name each argument once, not twice.{here()}"
            )
        return positions
