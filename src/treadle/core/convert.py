"""Converting to nodes what users pass: arrays, refs, NumPy arrays, Python numbers and lists of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treadle.core import backlog
from treadle.core.array import Operand
from treadle.core.foreign_arrays import has_stray_bits, to_numpy
from treadle.core.streams import default_device, gpu
from treadle.ir import dtypes
from treadle.ir.dtypes import DEFAULT, KIND, KIND_RANK, DType, Number
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import Literal, constant, given
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.memo import Memo
from treadle.ir.scope import ROOT, here, is_being_staged, user_source
from treadle.ir.shapes.sizes import Symbolic, example, require
from treadle.ir.trace import usable
from treadle.primitives.arithmetic import maximum, minimum
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import add, as_scalar, cast
from treadle.primitives.indexing import concatenate
from treadle.primitives.views import reshape
from treadle.runtime.buffer import Buffer
from treadle.runtime.state import runtime

#: The dtype that holds a weak value of each kind.
WIDE = {"b": dtypes.bool_, "i": dtypes.int64, "f": dtypes.float64, "c": dtypes.complex128}

_MAX_AXES = 64

scalars: Memo[tuple[Any, DType], Node] = Memo(1024)


def scalar_node(value: Number | Symbolic, dtype: DType) -> Node:
    """A constant. Outside a staged trace it is evaluated too, so that lazy code takes it as an input."""
    if isinstance(value, Symbolic):
        return _size_node(value, dtype)
    if is_being_staged():
        return constant(value, dtype)
    key = (str(value) if not value or isinstance(value, complex) else value, dtype)  # 0.0 == -0.0
    node = scalars.get(key)
    if node is None:
        literal = Literal.of(value, dtype)
        node = Node(constant, (), (literal,), (), dtype, ROOT, user_source(), 0)
        node.data = Buffer.around(literal.array)
        scalars.store(key, node)
    return node


def _size_node(size: Symbolic, dtype: DType) -> Node:
    low, high = dtypes.bounds(dtype) if dtypes.is_integer(dtype) and dtype is not dtypes.int64 else (None, None)
    if size.shape_env and not size.is_live:
        raise size.shape_env.leak(size)
    if low is not None and high is not None and not (require(int(low), size) and require(size, int(high))):
        raise OverflowError(f"The size {example(size)} does not fit in {dtype}.{here()}")
    return as_scalar(size, dtype)


def number_kind(value: object) -> str | None:
    """The kind of a Python number. `np.float64` is one."""
    if isinstance(value, float):
        return "f"
    if isinstance(value, complex):
        return "c"
    return "b" if isinstance(value, bool) else "i" if isinstance(value, int) else None


def weak_kind(value: object) -> str | None:
    if isinstance(value, Operand):
        return KIND[value._node.dtype] if value._weak else None
    return "i" if isinstance(value, Symbolic) else number_kind(value)


def as_node(value: Any, dtype: DType | None = None) -> Node:
    """The node for anything array-like, converted to `dtype` if that is given."""
    if isinstance(value, Operand):
        node = value._node
        if node.scope.trace is not None:
            usable(node)
        if value._weak:
            return _strengthened(node, DEFAULT[KIND[node.dtype]] if dtype is None else dtype)
        return node if dtype is None else cast.to(node, dtype)
    if kind := weak_kind(value):
        return scalar_node(value, DEFAULT[kind] if dtype is None else dtype)
    if isinstance(value, list | tuple | range):
        return _from_sequence(value, dtype)
    if not (hasattr(value, "__array__") or isinstance(value, memoryview)):
        raise _not_an_array(value)
    return _from_numpy(to_numpy(value), dtype)


def _not_an_array(value: object) -> DTypeError:
    advice = ""
    if callable(value):
        advice = " A function, a method or a layer must be called first, as in x.sum() or nn.ReLU()(x)."
    elif isinstance(value, Iterator):
        advice = " Make a list of it first."
    elif isinstance(value, dict):
        advice = " To apply a function to each of its arrays, use td.tree.map."
    elif hasattr(value, "toarray"):
        advice = " Make a sparse array dense first, with toarray."
    found = type(value).__name__
    return DTypeError(f"An array, a number or a list of numbers is needed here, but got {found}.{advice}{here()}")


def as_argument(value: Any) -> tuple[Node, bool]:
    """The node for a leaf that is passed to a transform, and whether it is weak."""
    kind = weak_kind(value)
    return (as_node(value, WIDE[kind]), True) if kind else (as_node(value), False)


def _strengthened(node: Node, dtype: DType) -> Node:
    """A weak value in an array's dtype. As with a Python int, one that does not fit is an error."""
    if node.dtype is dtypes.int64 and dtype is not dtypes.int64 and dtypes.is_integer(dtype):
        low, high = map(int, dtypes.bounds(dtype))
        node = in_range(node, low, min(high, 2**63 - 1), "overflow", f"The Python number {{}} does not fit in {dtype}.")
    return cast.to(node, dtype)


def _from_numpy(array: NDArray, dtype: DType | None) -> Node:
    try:
        own = dtypes.canonical(array.dtype)
    except DTypeError as error:
        raise DTypeError(f"{error}{here()}") from None
    if own is dtypes.bool_ and has_stray_bits(array):
        array = array.view(np.uint8).astype(bool)
    # To a lower kind, NumPy would neither saturate nor refuse, as `cast` does.
    converts = dtype is not None and KIND_RANK[KIND[own]] <= KIND_RANK[KIND[dtype]]
    node = given(array.shape, dtype if converts and dtype is not None else own)
    space = runtime.gpu.space if runtime.gpu and default_device() == gpu else None
    with np.errstate(all="ignore"):
        node.data = Buffer.copy_of(dtypes.ready_to_round(array, node.dtype), node.dtype, space)
    backlog.note_memory()
    return node if dtype is None else cast.to(node, dtype)


def leaf_types(items: Sequence[Any], depth: int = 0) -> Iterator[type]:
    if depth > _MAX_AXES:
        raise ShapeError(f"A list is nested more than {_MAX_AXES} deep, or contains itself.{here()}")
    kinds = set(map(type, items))
    yield from (kind for kind in kinds if not issubclass(kind, list | tuple | range))
    if any(issubclass(kind, list | tuple | range) for kind in kinds):
        for item in items:
            if isinstance(item, list | tuple | range):
                yield from leaf_types(item, depth + 1)


def _plain_dtype(items: Sequence[Any]) -> DType | None:
    """The default dtype for nested lists, if they hold nothing but Python numbers."""
    kinds = set(leaf_types(items))
    if not all(issubclass(kind, int | float | complex) for kind in kinds):
        return None
    if any(issubclass(kind, complex) for kind in kinds):
        return DEFAULT["c"]
    is_real = not kinds or any(issubclass(kind, float) for kind in kinds)
    return DEFAULT["f" if is_real else "b" if kinds == {bool} else "i"]


def _from_sequence(items: Sequence[Any], dtype: DType | None) -> Node:
    if (default := _plain_dtype(items)) is not None:
        dtype = default if dtype is None else dtype
        try:
            array = np.array(items, dtypes.widest(default if dtypes.is_complex(default) else dtype))
        except OverflowError as error:
            raise OverflowError(f"{error}. Pass a wider dtype.{here()}") from None
        except ValueError as error:
            raise ShapeError(f"This list does not make an array of {dtype}: {error}{here()}") from None
        return _from_numpy(array, dtype)
    first, *others = set(leaf_types(items))
    if issubclass(first, np.generic) and not others:
        return _from_numpy(np.array(items), dtype)
    parts = promote("asarray", items) if dtype is None else [as_node(item, dtype) for item in items]
    return stack_nodes(parts, 0)


def stack_nodes(parts: Sequence[Node], axis: int) -> Node:
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"stack needs arrays of one shape, but got {shape} and {part.shape}.{here()}")
    return concatenate([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def promote(name: str, values: Sequence[Any], least_kind: str = "b", *, compares: bool = False) -> list[Node]:
    """The values as nodes of their promoted dtype, whose kind is at least `least_kind`.

    Python numbers, and lists of them, go straight to that dtype, and so lose nothing on the way. With `compares` there
    are two values, and only their order need be preserved.
    """
    weak, strong, nodes = [least_kind], [], []
    for value in values:
        node = None
        if kind := weak_kind(value):
            weak.append(kind)
        elif isinstance(value, list | tuple | range) and (plain := _plain_dtype(value)) is not None:
            strong.append(plain)
        else:
            node = as_node(value)
            strong.append(node.dtype)
        nodes.append(node)
    if compares:
        return _comparable(name, [node or value for node, value in zip(nodes, values)], strong, weak)
    dtype = common_dtype(name, strong, weak)
    return [cast.to(node, dtype) if node else as_node(value, dtype) for node, value in zip(nodes, values)]


def _comparable(name: str, pair: Sequence[Any], strong: Sequence[DType], weak: Sequence[str]) -> list[Node]:
    """Two nodes or weak values in one dtype, where integers compare exactly, whatever their ranges."""

    def converted(value: Any, dtype: DType) -> Node:
        return cast.to(value, dtype) if isinstance(value, Node) else as_node(value, dtype)

    def is_outside(value: Any, dtype: DType) -> bool:
        low, high = dtypes.bounds(dtype)
        return isinstance(value, int) and not low <= value <= high

    kinds = {*weak, *(KIND[dtype] for dtype in strong)}
    if dtypes.uint64 in strong and "i" in kinds and kinds <= set("biu") and not any(map(number_kind, pair)):
        is_unsigned = [isinstance(x, Node) and x.dtype is dtypes.uint64 for x in pair]
        return [_rank(x if unsigned else converted(x, dtypes.int64)) for x, unsigned in zip(pair, is_unsigned)]
    dtype = common_dtype(name, strong, weak)
    if dtypes.is_float(dtype) and any(dtypes.is_integer(x) and x.itemsize >= dtype.itemsize for x in strong):
        dtype = dtypes.float64  # lest neighbouring integers round to one float
    elif dtypes.is_integer(dtype) and "i" in weak:
        if dtype.itemsize < 8 and any(is_outside(x, dtype) or not isinstance(x, Node | int) for x in pair):
            dtype = dtypes.int64
        if is_outside(pair[0], dtype) != is_outside(pair[1], dtype):  # beyond all that the other can be
            pair = [(math.inf if x > 0 else -math.inf) if is_outside(x, dtype) else x for x in pair]
            dtype = dtypes.float64
    return [converted(value, dtype) for value in pair]


def _rank(x: Node) -> Node:
    """A uint64 that orders an int64 against a uint64. Values that only one of the two holds share a rank."""
    clamped = minimum(x, 2**63) if x.dtype is dtypes.uint64 else maximum(x, -1)
    return add(cast.to(clamped, dtypes.uint64), 1)


def common_dtype(name: str, strong: Sequence[DType], weak_kinds: Sequence[str]) -> DType:
    dtype = dtypes.bool_
    for other in sorted(set(strong), key=lambda dtype: -KIND_RANK[KIND[dtype]]):
        promoted = dtypes.promote(dtype, other)
        if promoted is None:
            raise DTypeError(f"{name} has no dtype that holds both {dtype} and {other}. Convert with astype.{here()}")
        dtype = promoted
    for kind in weak_kinds:
        dtype = dtypes.promote_weak(dtype, kind)
    return dtype


def as_written(value: Any, dtype: DType) -> Node:
    """A value that is to be written into an array of `dtype`, which must not be of a lower kind."""
    if isinstance(value, list | tuple | range) and dtypes.is_inexact(dtype):
        return as_node(value, dtype)
    node = None if weak_kind(value) else as_node(value)
    kind = KIND[node.dtype] if node else weak_kind(value)
    if kind and KIND_RANK[kind] > KIND_RANK[KIND[dtype]]:
        source = node.dtype if node else DEFAULT[kind]
        raise DTypeError(f"Writing {source} into {dtype} would lose information. Convert with astype first.{here()}")
    return cast.to(node, dtype) if node else as_node(value, dtype)
