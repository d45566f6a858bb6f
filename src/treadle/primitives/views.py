"""Views, which move or repeat elements. Fused, each is only a change of coordinates."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import DType, Number, int64, is_inexact
from treadle.ir.errors import ShapeError
from treadle.ir.graph.leaves import Literal, constant
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.loops.language import ZERO, Affine, Expression, NestBuilder, StageBuilder
from treadle.ir.shapes.sizes import Shape, Size, example, larger, product, require, same, same_shape


class Linear(Primitive):
    """Linear in its one operand, so that its transpose, `vjp`, is all that it need say of derivatives."""

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return self.bind([tangent for tangent in tangents if tangent is not None], *out.attrs)


class View(Linear):
    is_view = True
    is_fusible = True


class Identity(View):
    """A new node for the same value, which lets one differentiation tell its argument from other uses."""

    name = "identity"

    def __call__(self, x: Node) -> Node:
        return self.bind((x,))

    def infer(self, inputs: Sequence[Node]) -> tuple[Shape, DType]:
        (x,) = inputs
        return x.shape, x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        return x

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0]

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        return cotangent

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(inputs)

    def simplify(self, inputs: Sequence[Node]) -> Node | None:
        return inputs[0]


class StopGradient(Identity):
    """The same value, through which differentiation does not look."""

    name = "stop_gradient"


class Unmasked(Identity):
    """The same value, whose derivatives leave their masks here. Through a norm, those of a ReLU would cost a pass."""

    name = "unmasked"
    is_internal = True

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and self(tangents[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        return self(cotangent)


class Reshape(View):
    name = "reshape"
    attr_names = ("shape",)

    def __call__(self, x: Node, shape: Shape) -> Node:
        return x if same_shape(x.shape, shape) else self.bind((x,), shape)

    def infer(self, inputs: Sequence[Node], shape: Shape) -> tuple[Shape, DType]:
        (x,) = inputs
        if product(shape) != product(x.shape) or not all(require(0, size) for size in shape):
            raise ShapeError(
                f"reshape must keep the number of elements, but got {x.shape} -> {shape}. "
                "One size may be -1, which stands for what the others leave."
            )
        return shape, x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        return x.reshape(node.attrs[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return self(cotangent, inputs[0].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(inputs[0], (size, *node.shape))

    def simplify(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        (x,) = inputs
        if x.op is broadcast and product(x.inputs[0].shape) == 1:
            return broadcast(self(x.inputs[0], ()), shape)
        return self(x.inputs[0], shape) if x.op is self else None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.read_reshaped(node.inputs[0], node.shape, at)


class Transpose(View):
    name = "transpose"
    attr_names = ("axes",)

    def __call__(self, x: Node, axes: Sequence[int]) -> Node:
        axes = tuple(axes)
        return x if axes == tuple(range(len(x.shape))) else self.bind((x,), axes)

    def infer(self, inputs: Sequence[Node], axes: tuple[int, ...]) -> tuple[Shape, DType]:
        (x,) = inputs
        if sorted(axes) != list(range(len(x.shape))):
            raise ShapeError(
                f"transpose needs each axis of {x.shape} once, but got {axes}. To exchange two, use swapaxes."
            )
        return tuple([x.shape[axis] for axis in axes]), x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        return x.transpose(node.attrs[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return self(cotangent, inverse_permutation(out.attrs[0]))

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(inputs[0], (0, *(axis + 1 for axis in node.attrs[0])))

    def simplify(self, inputs: Sequence[Node], axes: tuple[int, ...]) -> Node | None:
        (x,) = inputs
        if x.op is self:
            return self(x.inputs[0], [x.attrs[0][axis] for axis in axes])
        moved = [axis for axis in axes if x.shape[axis] != 1]
        return reshape(x, tuple([x.shape[axis] for axis in axes])) if moved == sorted(moved) else None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.read(node.inputs[0], [at[axis] for axis in inverse_permutation(node.attrs[0])])


class Broadcast(View):
    name = "broadcast"
    attr_names = ("shape",)

    def __call__(self, x: Node, shape: Shape) -> Node:
        return x if same_shape(x.shape, shape) else self.bind((x,), shape)

    def infer(self, inputs: Sequence[Node], shape: Shape) -> tuple[Shape, DType]:
        (x,) = inputs
        if broadcast_shapes(x.shape, shape) != shape or not all(require(0, size) for size in shape):
            raise ShapeError(f"broadcast cannot stretch the shape {x.shape} to {shape}.")
        return shape, x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        return np.broadcast_to(x, node.attrs[0])

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        # Broadcasting and summing are each other's transposes, so one module must import the other late.
        from treadle.primitives.reductions import sum_to

        return sum_to(cotangent, inputs[0].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(align_batch(inputs[0], len(node.shape)), (size, *node.shape))

    def simplify(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        (x,) = inputs
        if x.op is self:
            return self(x.inputs[0], shape)
        return reshape(x, shape) if product(shape) == product(x.shape) else None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return read_broadcast(nest, node.inputs[0], at)


class Slice(View):
    """Element `i` of each axis is the operand's `start + i * step`. A step may be negative."""

    name = "slice"
    attr_names = ("starts", "steps", "shape")

    def __call__(self, x: Node, starts: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]) -> Node:
        if same_shape(tuple(shape), x.shape) and all(step == 1 for step in steps) and _are_zero(starts):
            return x
        return self.bind((x,), tuple(starts), tuple(steps), tuple(shape))

    def along(self, x: Node, axis: int, start: Size, size: Size, step: int = 1) -> Node:
        rank = len(x.shape)
        starts, steps = replaced((0,) * rank, axis, start), replaced((1,) * rank, axis, step)
        return self(x, starts, steps, replaced(x.shape, axis, size))

    def infer(self, inputs: Sequence[Node], starts: Shape, steps: tuple[int, ...], shape: Shape) -> tuple[Shape, DType]:
        (x,) = inputs
        for start, step, size, limit in zip(starts, steps, shape, x.shape, strict=True):
            first, last = (start, start + step * (size - 1))[:: 1 if step > 0 else -1]
            fits = same(size, 0) or (require(0, first) and require(last + 1, limit)) or size == 0
            if not (step and require(0, size) and fits):
                raise ShapeError(f"slice of {shape} from {starts} by {steps} does not fit in {x.shape}.")
        return shape, x.dtype

    def reference(self, node: Node, x: NDArray) -> Any:
        for axis, (start, step, size) in enumerate(zip(*node.attrs)):
            x = x.take(start + step * np.arange(size), axis)
        return x

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        if any(same(size, 0) for size in out.shape):
            return None
        before = []
        for axis, (start, step, size) in enumerate(zip(*out.attrs)):
            if step < 0:
                cotangent = flipped(cotangent, axis)
                start, step = start + step * (size - 1), -step
            cotangent = spread(cotangent, axis, step)
            before.append(start)
        return pad(cotangent, before, inputs[0].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        starts, steps, shape = node.attrs
        return self(inputs[0], (0, *starts), (1, *steps), (size, *shape))

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        starts, steps, _ = node.attrs
        return nest.read(node.inputs[0], [i * step + start for i, start, step in zip(at, starts, steps)])


class Pad(Linear):
    """The operand, placed at `starts` in an array of zeros."""

    name = "pad"
    attr_names = ("starts", "shape")
    is_fusible = True
    cost = 4  # for the masks, so that it is stored if windows would read it many times

    def __call__(self, x: Node, starts: Sequence[Size], shape: Shape) -> Node:
        return x if same_shape(shape, x.shape) and _are_zero(starts) else self.bind((x,), tuple(starts), shape)

    def infer(self, inputs: Sequence[Node], starts: Shape, shape: Shape) -> tuple[Shape, DType]:
        (x,) = inputs
        for start, size, limit in zip(starts, x.shape, shape, strict=True):
            if not (require(0, start) and require(start + size, limit)):
                raise ShapeError(f"pad cannot place {x.shape} at {starts} within {shape}.")
        return shape, x.dtype

    def reference(self, node: Node, x: NDArray) -> NDArray:
        starts, shape = node.attrs
        padded = np.zeros(shape, x.dtype)
        padded[tuple(slice(start, start + size) for start, size in zip(starts, x.shape))] = x
        return padded

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node:
        return slice_(cotangent, out.attrs[0], (1,) * len(out.shape), inputs[0].shape)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self(inputs[0], (0, *node.attrs[0]), (size, *node.shape))

    def simplify(self, inputs: Sequence[Node], starts: Shape, shape: Shape) -> Node | None:
        return full(shape, 0, inputs[0].dtype) if 0 in inputs[0].shape else None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        inner = [i + -start for i, start in zip(at, node.attrs[0])]
        return nest.read_padded(node.inputs[0], inner, nest.literal(Literal.of(0, node.dtype)))


class Iota(Primitive):
    """0, 1, 2 and so on, as int64."""

    name = "iota"
    attr_names = ("size",)
    is_fusible = True

    def __call__(self, size: Size, trailing_axes: int = 0) -> Node:
        return reshape(self.bind((), size), (size,) + (1,) * trailing_axes)

    def infer(self, inputs: Sequence[Node], size: Size) -> tuple[Shape, DType]:
        return (size,), int64

    def reference(self, node: Node) -> Any:
        return np.arange(node.attrs[0], dtype=int64)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.position(at[0])


class SizeValue(Primitive):
    """A size as an int64 scalar."""

    name = "size"
    attr_names = ("size",)
    is_fusible = True

    def __call__(self, size: Size) -> Node:
        return constant(size, int64) if isinstance(size, int) else self.bind((), size)

    def infer(self, inputs: Sequence[Node], size: Size) -> tuple[Shape, DType]:
        return (), int64

    def reference(self, node: Node) -> NDArray:
        return np.array(node.attrs[0], int64)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.position(ZERO + node.attrs[0])


class Empty(Primitive):
    """An array whose elements will be written before they are read, or never used."""

    name = "empty"
    attr_names = ("shape", "dtype")
    is_fusible = True

    def __call__(self, shape: Shape, dtype: DType) -> Node:
        return self.bind((), shape, dtype)

    def infer(self, inputs: Sequence[Node], shape: Shape, dtype: DType) -> tuple[Shape, DType]:
        return shape, dtype

    def reference(self, node: Node) -> NDArray:
        return np.zeros(*node.attrs)

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        return nest.literal(Literal.of(0, node.dtype))

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        """There is nothing to write."""


identity = Identity()
stop_gradient = StopGradient()
unmasked = Unmasked()
reshape = Reshape()
transpose = Transpose()
broadcast = Broadcast()
slice_ = Slice()
pad = Pad()
iota = Iota()
size_value = SizeValue()
empty = Empty()


def is_differentiable(node: Node) -> bool:
    """Whether a derivative can pass through the node from its operands."""
    return is_inexact(node.dtype) and node.op is not stop_gradient


def full(shape: Shape, value: Number, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def _are_zero(starts: Sequence[Size]) -> bool:
    return all(same(start, 0) for start in starts)


def replaced(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def inverse_permutation(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(destination, source)
    return transpose(x, axes)


def flipped(x: Node, axis: int) -> Node:
    return slice_.along(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def positions_along(shape: Shape, axis: int) -> Node:
    """Each element's coordinate on one axis, in a shape that broadcasts to this one."""
    return iota(shape[axis], len(shape) - 1 - axis)


def broadcast_shapes(first: Shape, second: Shape) -> Shape | None:
    """The shape that two shapes broadcast to by NumPy's rules, or None."""
    if first is second or not second:
        return first
    if len(first) < len(second):
        first, second = second, first
    shape = list(first)
    for axis, size in enumerate(second, len(first) - len(second)):
        own = shape[axis]
        if own is size:
            continue
        if same(own, 1):
            shape[axis] = size
        elif same(size, 1) or (example(own) == example(size) and own == size):
            continue  # named sizes that are both 1 are taken to be equal, and not to be stretched
        elif example(own) == 1 and own == 1:
            shape[axis] = size
        elif size != 1:
            return None
    return first if all(map(operator.is_, shape, first)) else tuple(shape)


def common_shape(name: str, operands: Sequence[Node]) -> Shape:
    shape: Shape | None = operands[0].shape
    for operand in operands[1:]:
        shape = None if shape is None else broadcast_shapes(shape, operand.shape)
    if shape is None:
        shapes = " and ".join(str(operand.shape) for operand in operands)
        raise ShapeError(
            f"{name} needs shapes that broadcast together, but got {shapes}. "
            "Counting from the last axis, sizes must be equal or 1."
        )
    return shape


def read_broadcast(nest: NestBuilder, x: Node, at: Sequence[Affine]) -> Expression:
    return nest.read(x, broadcast_coordinates(x, at))


def broadcast_coordinates(x: Node, at: Sequence[Affine]) -> list[Affine]:
    """Where an element of a broadcast of `x` comes from."""
    return [ZERO if size == 1 else i for size, i in zip(x.shape, at[len(at) - len(x.shape) :])]


def align_batch(x: Node, rank: int) -> Node:
    """Insert axes after a batch axis, so that what follows it broadcasts against `rank` axes."""
    return reshape(x, (x.shape[0], *(1,) * (rank + 1 - len(x.shape)), *x.shape[1:]))


def with_batch(x: Node, mapped: bool, size: Size) -> Node:
    return x if mapped else broadcast(x, (size, *x.shape))


def spread(x: Node, axis: int, step: int) -> Node:
    """Put `step - 1` zeros between neighbours along an axis."""
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if step == 1 or same(size, 1):
        return x
    x = pad(reshape(x, (*before, size, 1, *after)), (0,) * (len(x.shape) + 1), (*before, size, step, *after))
    return slice_.along(reshape(x, (*before, size * step, *after)), axis, 0, larger((size - 1) * step + 1, 0))
