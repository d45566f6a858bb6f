"""Making the types of branches, and of a loop's carry, agree. Errors name the leaf that does not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import wrap, wrap_argument
from treadle.core.convert import as_argument, as_node, common_dtype
from treadle.core.ref import Ref
from treadle.ir.dtypes import KIND, promote_weak
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import plain
from treadle.ir.trace import Closure, stage
from treadle.rewrites.derived import types_of
from treadle.transforms.flattening import numeric_leaves

_KEEP_SHAPE = "Start it at its final shape, and fill it with x.at[i].set(value). To collect values, use scan's y."
_KEEP_DTYPE = "Start it in the dtype that the body gives, or convert the result with astype."


class Leaves:
    """A tree as nodes, where Python numbers are still weak."""

    def __init__(self, name: str, value: Any) -> None:
        leaves, self.structure = numeric_leaves(name, value)
        pairs = list(map(as_argument, leaves))
        self.nodes, self.weak = [node for node, _ in pairs], [weak for _, weak in pairs]

    def strong(self) -> list[Node]:
        return [as_node(wrap(node, weak)) for node, weak in zip(self.nodes, self.weak)]

    def described(self, position: int) -> str:
        leaf = wrap(self.nodes[position], self.weak[position])
        return f"{leaf.dtype} of shape {tuple(map(plain, leaf.shape))}"


def _mismatch(first: Leaves, second: Leaves, position: int) -> type[Exception]:
    return ShapeError if first.nodes[position].shape != second.nodes[position].shape else DTypeError


def agreed_types(name: str, returned: Mapping[str, Leaves]) -> tuple[list[Type], list[bool]]:
    """The types of what the branches return, and which are still weak. A Python number takes an array's dtype."""
    (first_label, first), *_ = returned.items()
    for label, leaves in returned.items():
        if leaves.structure != first.structure:
            raise ShapeError(
                f"The branches of {name} must return one structure, but {first_label} gives {first.structure} "
                f"and {label} gives {leaves.structure}.{here()}"
            )
    types, weak = [], []
    for position, path in enumerate(first.structure.paths()):
        best_label, best = min(returned.items(), key=lambda item: item[1].weak[position])
        shape, dtype = best.nodes[position].type
        if best.weak[position]:
            dtype = common_dtype(name, [leaves.nodes[position].dtype for leaves in returned.values()], [])
        for label, leaves in returned.items():
            node = leaves.nodes[position]
            if (node.shape, promote_weak(dtype, KIND[node.dtype]) if leaves.weak[position] else node.dtype) != (
                shape,
                dtype,
            ):
                raise _mismatch(best, leaves, position)(
                    f"The branches of {name} must agree, but result{path} is {best.described(position)} from "
                    f"{best_label} and {leaves.described(position)} from {label}. "
                    f"Make them alike, with astype or td.broadcast_to.{here()}"
                )
        types.append(Type(shape, dtype))
        weak.append(best.weak[position])
    return types, weak


class Carry(Leaves):
    """What a loop carries. A Python number in it takes the dtype that the body returns for it."""

    def __init__(self, name: str, init: Any) -> None:
        if any(isinstance(leaf, Ref) for leaf in tree.leaves(init)):
            raise TypeError(f"{name} cannot carry a Ref. Use it in the body directly, or carry ref[...].{here()}")
        super().__init__(name, init)
        self.name = name

    def arguments(self, nodes: Sequence[Node]) -> Any:
        return tree.unflatten(self.structure, map(wrap_argument, nodes, self.weak))

    def final(self, results: Sequence[Node]) -> Any:
        return tree.unflatten(self.structure, [wrap(as_node(wrap(x, weak))) for x, weak in zip(results, self.weak)])

    def advance(self, returned: Leaves) -> None:
        """Become what a step that ran in Python has returned."""
        changes = self._changes(returned)
        for position, old in enumerate(self.nodes):
            dtype, self.weak[position] = changes.get(position, (old.dtype, self.weak[position]))
            self.nodes[position] = as_node(wrap(returned.nodes[position], returned.weak[position]), dtype)

    def trace(
        self,
        step: Callable[[Any, list[Node]], tuple[Any, list[Node]]],
        extras: Sequence[Type],
        names: tuple[str, ...] = (),
    ) -> Closure:
        """Trace `step(carry, extras) -> (carry, more)`, again if that settles the dtype of a number."""
        count = len(self.nodes)
        adopted: dict[int, tuple[Any, bool]] = {}

        def body(inputs: list[Node]) -> list[Node]:
            value, more = step(self.arguments(inputs[:count]), inputs[count:])
            returned = Leaves(self.name, value)
            adopted.update(self._changes(returned))
            dtypes = [adopted.get(n, (x.dtype,))[0] for n, x in enumerate(self.nodes)]
            return [as_node(wrap(x, w), dtype) for x, w, dtype in zip(returned.nodes, returned.weak, dtypes)] + more

        while True:
            closure = stage(self.name, names, [*types_of(self.nodes), *extras], body)
            if not adopted:
                return closure
            for position, (dtype, weak) in adopted.items():
                self.nodes[position] = as_node(wrap(self.nodes[position], weak=True), dtype)
                self.weak[position] = weak
            adopted.clear()

    def _changes(self, returned: Leaves) -> dict[int, tuple[Any, bool]]:
        """For each Python number that the body turns into something else, that dtype and its weakness."""
        if returned.structure != self.structure:
            raise ShapeError(
                f"The body of {self.name} must return a carry like the one it was given, but got "
                f"{self._shown(self.structure)} and returned {self._shown(returned.structure)}.{here()}"
            )
        changes = {}
        for position, (old, new) in enumerate(zip(self.nodes, returned.nodes)):
            was_weak, is_weak = self.weak[position], returned.weak[position]
            keeps = promote_weak(old.dtype, KIND[new.dtype]) is old.dtype if is_weak else old.dtype is new.dtype
            adopts = was_weak and not (keeps and is_weak) and promote_weak(new.dtype, KIND[old.dtype]) is new.dtype
            if old.shape != new.shape or not (keeps or adopts):
                path = self.structure.paths()[position]
                raise _mismatch(self, returned, position)(
                    f"The body of {self.name} must keep the type of its carry, but carry{self._path(path)} goes from "
                    f"{self.described(position)} to {returned.described(position)}. "
                    f"{_KEEP_SHAPE if old.shape != new.shape else _KEEP_DTYPE}{here()}"
                )
            if adopts:
                changes[position] = (new.dtype, is_weak)
        return changes

    # `fori_loop` carries its counter first, which error messages should not show.
    def _shown(self, structure: tree.Structure) -> tree.Structure:
        return structure.children[1] if self.name == "fori_loop" else structure

    def _path(self, path: str) -> str:
        return path.removeprefix("[1]") if self.name == "fori_loop" else path
