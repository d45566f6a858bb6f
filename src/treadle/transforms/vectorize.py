"""`vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import wrap, wrap_argument
from treadle.core.cells import Masked, is_masked, lane_salt, mask_of, substituted
from treadle.core.convert import as_node
from treadle.core.ref import Ref, ref_to
from treadle.core.writes import write_ref
from treadle.ir.dtypes import uint64
from treadle.ir.errors import AxisError, DTypeError, ShapeError, TraceError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size
from treadle.ir.trace import Cell, stage
from treadle.ops.advice import explained
from treadle.ops.arguments import as_axis, as_position
from treadle.ops.quantization import QuantizedArray
from treadle.primitives.elementwise import cast
from treadle.primitives.threefry import threefry
from treadle.primitives.views import iota, move_axis, with_batch
from treadle.rewrites.batching import Lanes, batch
from treadle.rewrites.custom import UNBATCHED_WRITE
from treadle.transforms.flattening import flatten_results, is_numeric, spread_prefix
from treadle.transforms.transformed import Transformed

__all__ = ["vmap"]

_UNMAPPED = "For an argument that all lanes share, put None in in_axes, as in in_axes=(0, None)."
_SHARED_RESULT = "vmap has out_axes=None for a result that differs from lane to lane."


@explained
def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies this one to each slice of its arguments, all at once.

    `in_axes` is the axis to map over, None for an argument that all lanes share, or a tree of those that
    mirrors the arguments. Keyword arguments are mapped over axis 0. `out_axes` places the lanes likewise.
    """
    return _Vectorized(function, in_axes, out_axes)


class _Vectorized(Transformed):
    __slots__ = ("_in_axes", "_out_axes")

    def __init__(self, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        super().__init__("vmap", function)
        self._in_axes, self._out_axes = _without_booleans("in_axes", in_axes), _without_booleans("out_axes", out_axes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        axes = spread_prefix("in_axes", self._in_axes, structure.children[0])
        axes += [0] * (len(leaves) - len(axes))
        _require_stack_axes((args, kwargs), axes)
        return _Batched(leaves, axes).run(lambda given: _apply(self._function, structure, given), self._out_axes)


def _without_booleans(option: str, axes: Any) -> Any:
    """The tree of axes, with a number and a warning for each boolean."""
    if not any(type(axis) is bool for axis in tree.leaves(axes)):
        return axes
    return tree.map(lambda axis: as_position(option, axis), axes)


def _require_stack_axes(values: Any, axes: Sequence[int | None]) -> None:
    """The last axes of a quantised array's leaves are not those of its weights, so the lanes must come before them."""
    position = 0
    for value in tree.leaves(values, is_leaf=lambda x: isinstance(x, QuantizedArray)):
        is_quantized, axis = isinstance(value, QuantizedArray), axes[position]
        if is_quantized and axis is not None and not 0 <= axis < value._codes.ndim - 3:
            raise AxisError(
                f"vmap can go over only the axes before the last two of a QuantizedArray, counted from the front, "
                f"but got axis {axis}.{here()}"
            )
        position += 1 + is_quantized


def _apply(function: Callable[..., Any], structure: tree.Structure, leaves: list[Any]) -> Any:
    args, kwargs = tree.unflatten(structure, leaves)
    return function(*args, **kwargs)


def _mapped(leaf: Any) -> Node:
    if not is_numeric(leaf):
        raise DTypeError(f"vmap maps over arrays, but got {type(leaf).__name__}. {_UNMAPPED}{here()}")
    node = as_node(leaf)
    if not node.shape:
        raise AxisError(
            f"vmap cannot map over a scalar. {_UNMAPPED} A list is a tree, so convert one with td.asarray.{here()}"
        )
    return node


class _Batched:
    def __init__(self, leaves: list[Any], axes: list[Any]) -> None:
        self.leaves = leaves
        self.axes: dict[int, int] = {}
        self.values: dict[int, Node] = {}  # with the lanes first
        for position, axis in enumerate(axes):
            if axis is not None:
                node = _mapped(leaves[position])
                self.axes[position] = as_axis("vmap", axis, node)
                self.values[position] = move_axis(node, self.axes[position], 0)
        sizes = [node.shape[0] for node in self.values.values()]
        if not sizes:
            raise ValueError(f"vmap needs at least one array to map over, but in_axes names none.{here()}")
        if any(size != sizes[0] for size in sizes):
            found = ", ".join(f"axis {self.axes[p]} of {as_node(leaves[p]).shape}" for p in self.values)
            raise ShapeError(f"vmap needs the mapped axes to have one size, but got {found}. {_UNMAPPED}{here()}")
        self.size: Size = sizes[0]

    def run(self, function: Callable[[list[Any]], Any], out_axes: Any) -> Any:
        arrays = [p for p in self.values if not isinstance(self.leaves[p], Ref)]
        # A mapped ref is stood in for by one that holds a single lane.
        stand_ins = {Masked(placeholder(*self.lane_type(p))): p for p in self.values if p not in arrays}
        callers: dict[Cell, Cell] = {cell: self.leaves[position]._cell for cell, position in stand_ins.items()}
        masks = {
            c: move_axis(mask_of(callers[c]), self.axes[p], 0) for c, p in stand_ins.items() if is_masked(callers[c])
        }
        mapped = [*map(self.values.__getitem__, arrays), *masks.values()]
        structures = []

        def traced(inputs: list[Node]) -> list[Node]:
            for cell, mask in zip(masks, inputs[len(arrays) :]):
                cell.mask = mask
            given = dict(zip(arrays, map(wrap_argument, inputs))) | {p: ref_to(c) for c, p in stand_ins.items()}
            nodes, structure = flatten_results("vmap", function([given.get(*leaf) for leaf in enumerate(self.leaves)]))
            structures.append(structure)
            return nodes

        closure = stage("vmap", (), [Type(x.shape[1:], x.dtype) for x in mapped], traced, list(stand_ins))
        targets = substituted(closure.cells, callers)
        roots = [cell.root for cell in targets]
        if any(roots.count(roots[position]) > 1 for position in closure.written):
            raise TraceError(f"vmap cannot write a ref that it maps over and also knows by another name.{here()}")
        positions: dict[Cell, int] = dict(stand_ins.items())
        positions |= {own: p for cell, p in stand_ins.items() if (own := cell.shadow_in_use)}
        axes = [self.axes[positions[cell]] if cell in positions else None for cell in closure.cells]

        operands: list[Lanes] = [(x, True) for x in mapped]
        operands += map(self.read, targets, axes)
        outputs = batch(closure.graph, operands + [(node, False) for node in closure.captures], self.size)

        places = spread_prefix("out_axes", out_axes, structures[0])
        results = [self.placed(output, axis, _SHARED_RESULT) for output, axis in zip(outputs, places)]
        written = [
            self.placed(output, axes[position], UNBATCHED_WRITE)
            for position, output in zip(closure.written, outputs[len(places) :])
        ]
        for position, value in zip(closure.written, written):
            write_ref(targets[position], value)
        _require_stack_axes(found := tree.unflatten(structures[0], map(wrap, results)), places)
        return found

    def lane_type(self, position: int) -> Type:
        return Type(self.values[position].shape[1:], self.values[position].dtype)

    def read(self, cell: Cell, axis: int | None) -> Lanes:
        if axis is not None:
            return move_axis(cell.read(), axis, 0), True
        if cell is lane_salt:
            return threefry(cell.read(), cast.to(iota(self.size), uint64)), True
        return cell.read(), False

    def placed(self, output: Lanes, axis: int | None, complaint: str) -> Node:
        node, is_mapped = output
        if axis is None:
            if is_mapped:
                raise TraceError(complaint + here())
            return node
        node = with_batch(node, is_mapped, self.size)
        return move_axis(node, 0, as_axis("vmap", axis, node))
