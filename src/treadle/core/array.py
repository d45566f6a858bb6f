"""`Array`. Its operators and most of its methods are attached by `treadle.ops.methods`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from treadle.core import backlog
from treadle.core.callers import mentioned
from treadle.core.escapes import Protocol, check_escape
from treadle.core.evaluation import read
from treadle.core.item import fetch
from treadle.core.residence import device_of
from treadle.core.warning import warn
from treadle.ir.dtypes import DEFAULT, KIND, DType, is_inexact, is_integer
from treadle.ir.errors import DTypeError, ShapeError, TraceError
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.scope import current, here, is_being_staged
from treadle.ir.shapes.sizes import for_user, product
from treadle.ir.trace import Trace
from treadle.runtime.state import runtime
from treadle.runtime.stream import Device

_Method = Callable[..., "Array"]
_Unary = Callable[[Any], "Array"]
_Binary = Callable[[Any, Any], "Array"]

_FOR_A_BRANCH = "Python's if and while need a value. Their compiled forms are td.cond and td.while_loop."
_FOR_A_COUNT = "A size, an axis or a range needs the value of this integer. For a traced range, use td.fori_loop."
_FOR_A_NUMBER = "A Python number needs a value. To print a traced one, use td.debug_print."
_FOR_NUMPY = "NumPy needs a value. Use Treadle's functions, and to index a NumPy array, convert it with td.asarray."


def _value(node: Node, advice: str) -> NDArray:
    """The node's value. `advice` begins the error for a traced node, which has no value."""
    try:
        value = read(node)
    except TraceError as error:
        if not is_being_staged():
            raise
        raise TraceError(f"{advice} {error}") from None
    if node in runtime.watched and is_inexact(node.dtype) and (trace := current.get().trace):
        for enclosing in trace.ancestry():
            enclosing.float_read = enclosing.float_read or here()
    return value


class Operand:
    """What an `Array` and a `Ref` have in common: each stands for a node in any operation."""

    __slots__ = ()

    _node: Node
    #: Whether it is weakly typed: a traced Python number, held at full precision until an array decides its dtype.
    _weak: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        shape = self._sizes
        for size in shape:
            if type(size) is not int:
                return for_user(shape)  # type: ignore[return-value]
        return shape

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self._node.shape  # type: ignore[return-value]

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        dtype = self._node.dtype
        return DEFAULT[KIND[dtype]] if self._weak else dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._sizes)

    @property
    def size(self) -> int:
        """The number of elements. For that along one axis, use `shape[axis]`."""
        return product(self.shape)  # type: ignore[return-value]

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all the elements."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        """Where the value is, or will be computed."""
        return device_of(self._node)

    def numpy(self) -> NDArray:
        """The value as a new NumPy array. `np.asarray(x)` gives a read-only view, with no copy."""
        return np.array(self._exported(_FOR_NUMPY), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self._exported(_FOR_NUMPY, "array"), self.dtype if dtype is None else dtype, copy=copy)

    def tolist(self) -> Any:
        """The value as nested lists of Python numbers."""
        return self._exported(_FOR_A_NUMBER).tolist()

    def _exported(self, advice: str, protocol: Protocol | None = None) -> NDArray:
        """The value, for a method that gives it to its caller."""
        value = _value(self._node, advice)
        if runtime.watched:
            check_escape(self._node, sys._getframe(2), protocol)
        return value

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._number()

    def _number(self, protocol: Protocol | None = None) -> Any:
        """The only element, for a method that gives it to its caller."""
        value = self._item(_FOR_A_NUMBER)
        if runtime.watched:
            check_escape(self._node, sys._getframe(2), protocol)
        return value

    def _item(self, advice: str) -> Any:
        if product(self._sizes) != 1:
            raise ShapeError(
                f"Only an array of one element can become a Python value, but this one has the shape "
                f"{self.shape}. Reduce it first, with any, all or sum, or use tolist.{here()}"
            )
        node = self._node
        fetch(node)
        return _value(node, advice).item()

    def __bool__(self) -> bool:
        return bool(self._item(_FOR_A_BRANCH))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self._number("number"))

    def __complex__(self) -> complex:
        return complex(self._number("number"))

    def __index__(self) -> int:
        if not self._is_index():
            # `bytearray` tries this first, and then iterates. It does not look for `__bytes__`.
            if self.itemsize > 1 and is_integer(self.dtype) and id(bytearray) in mentioned(sys._getframe(1)):
                warn("bytearray(x) makes one byte of each element. For the raw bytes, write bytearray(bytes(x)).")
            raise DTypeError(f"An integer is needed here, but got an array of {self._node.type}.{here()}")
        return int(self._item(_FOR_A_COUNT))

    def _is_index(self) -> bool:
        return not self._sizes and is_integer(self.dtype)

    def __bytes__(self) -> bytes:
        """The raw bytes, in row-major order. As in NumPy, a lone integer gives that many zeros instead."""
        return bytes(int(self)) if self._is_index() else np.asarray(self).tobytes()

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError(f"An array with no axes has no length, and cannot be iterated over.{here()}")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: object) -> bool:
        matches = self == value
        return isinstance(matches, Array) and bool(matches.any())

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            text = np.array2string(np.asarray(read(self._node), self.dtype), separator=", ", prefix=f"{name}(")
        except TraceError:
            return f"{name}(traced, shape={self._sizes}, dtype={self.dtype})"
        shape = f", shape={self.shape}" if self.size == 0 else ""
        return f"{name}({text}{shape}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    if TYPE_CHECKING:
        T: Array
        mT: Array
        real: Array
        imag: Array
        at: Any
        __getitem__: ClassVar[_Binary]
        __add__: ClassVar[_Binary]
        __radd__: ClassVar[_Binary]
        __sub__: ClassVar[_Binary]
        __rsub__: ClassVar[_Binary]
        __mul__: ClassVar[_Binary]
        __rmul__: ClassVar[_Binary]
        __truediv__: ClassVar[_Binary]
        __rtruediv__: ClassVar[_Binary]
        __floordiv__: ClassVar[_Binary]
        __rfloordiv__: ClassVar[_Binary]
        __mod__: ClassVar[_Binary]
        __rmod__: ClassVar[_Binary]
        __pow__: ClassVar[_Binary]
        __rpow__: ClassVar[_Binary]
        __matmul__: ClassVar[_Binary]
        __rmatmul__: ClassVar[_Binary]
        __and__: ClassVar[_Binary]
        __rand__: ClassVar[_Binary]
        __or__: ClassVar[_Binary]
        __ror__: ClassVar[_Binary]
        __xor__: ClassVar[_Binary]
        __rxor__: ClassVar[_Binary]
        __lshift__: ClassVar[_Binary]
        __rlshift__: ClassVar[_Binary]
        __rshift__: ClassVar[_Binary]
        __rrshift__: ClassVar[_Binary]
        __lt__: ClassVar[_Binary]
        __le__: ClassVar[_Binary]
        __gt__: ClassVar[_Binary]
        __ge__: ClassVar[_Binary]
        __eq__: ClassVar[_Binary]  # type: ignore[assignment]
        __ne__: ClassVar[_Binary]  # type: ignore[assignment]
        __neg__: ClassVar[_Unary]
        __pos__: ClassVar[_Unary]
        __abs__: ClassVar[_Unary]
        __invert__: ClassVar[_Unary]
        astype: ClassVar[_Method]
        reshape: ClassVar[_Method]
        transpose: ClassVar[_Method]
        swapaxes: ClassVar[_Method]
        flatten: ClassVar[_Method]
        squeeze: ClassVar[_Method]
        clip: ClassVar[_Method]
        sum: ClassVar[_Method]
        prod: ClassVar[_Method]
        mean: ClassVar[_Method]
        var: ClassVar[_Method]
        std: ClassVar[_Method]
        max: ClassVar[_Method]
        min: ClassVar[_Method]
        any: ClassVar[_Method]
        all: ClassVar[_Method]
        argmax: ClassVar[_Method]
        argmin: ClassVar[_Method]
        argsort: ClassVar[_Method]
        conj: ClassVar[_Method]
        conjugate: ClassVar[_Method]
        copy: ClassVar[_Method]
        cumprod: ClassVar[_Method]
        cumsum: ClassVar[_Method]
        diagonal: ClassVar[_Method]
        dot: ClassVar[_Method]
        ravel: ClassVar[_Method]
        repeat: ClassVar[_Method]
        round: ClassVar[_Method]
        take: ClassVar[_Method]
        to_device: ClassVar[_Method]
        trace: ClassVar[_Method]
        nonzero: ClassVar[Callable[..., tuple[Array, ...]]]


class Array(Operand):
    """A lazy n-dimensional array, which behaves as a value. Make one with `asarray`, `zeros` and so on."""

    __slots__ = ("__weakref__", "_node", "_owner", "_untouched", "_weak")

    #: The trace within which `x[i] = v` is allowed.
    _owner: Trace | None
    #: In place of `_node` until the result of an `at` update is first used (`core/lost_updates.py`).
    _untouched: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"Make an Array with td.asarray(value), or with a function such as td.zeros.{here()}")

    if TYPE_CHECKING:

        def __setitem__(self, index: Any, value: Any) -> None: ...


new_object = object.__new__


def wrap(node: Node, weak: bool = False) -> Array:
    """A new handle on a node."""
    array = new_object(Array)
    array._node = node
    array._weak = weak
    array._owner = current.get().trace
    if node.depth > runtime.backlog.depth:
        backlog.relieve(node, array)
    return array


def wrap_argument(node: Node, weak: bool = False) -> Array:
    """A handle for a transform to pass to the user's function, which may not assign into it."""
    array = wrap(node, weak)
    array._owner = None
    return array
