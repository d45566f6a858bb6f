"""Attaches the operators and methods of `Array` and `Ref`."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from treadle.core import backlog
from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node
from treadle.core.lost_updates import touch
from treadle.core.ref import Ref
from treadle.core.warning import warn
from treadle.core.writes import note_read, write_ref
from treadle.ir.dtypes import int64
from treadle.ir.errors import AxisError, TraceError
from treadle.ir.scope import current, here
from treadle.ir.shapes.sizes import Symbolic
from treadle.ops import (
    bits,
    conveniences,
    conversion,
    cumulative,
    diagonals,
    dlpack,
    elementwise,
    foreign,
    indexing,
    products,
    reductions,
    searching,
    shapes,
    sorting,
)
from treadle.ops.advice import attribute_advice, explained
from treadle.ops.arguments import Place, as_axis, as_choice
from treadle.ops.datatypes import API_VERSIONS
from treadle.ops.indexing import At, get_item, set_item
from treadle.ops.numpy_protocols import array_function, array_ufunc
from treadle.ops.operators import Operator, binary_operator, is_array_like, unary_operator
from treadle.ops.products import matmul
from treadle.ops.recipes import by_recipe
from treadle.ops.sharing import detached
from treadle.primitives import arithmetic, logic
from treadle.primitives.elementwise import add
from treadle.primitives.transcendental import power
from treadle.runtime.references import TemporaryAwareMethod

_ARITHMETIC = {
    "add": add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "truediv": arithmetic.div,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": power,
    "and": logic.and_,
    "or": logic.or_,
    "xor": logic.xor,
    "lshift": logic.shift_left,
    "rshift": logic.shift_right,
}
_COMPARISONS = (logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge)
#: The functions that are methods too, by module.
_FUNCTIONS = {
    reductions: ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"),
    diagonals: ("diagonal", "trace"),
    elementwise: ("clip", "conj"),
    conveniences: ("round", "conjugate"),
    cumulative: ("cumsum", "cumprod"),
    indexing: ("take",),
    searching: ("nonzero", "repeat"),
    products: ("dot",),
}
_NUMPY_OPTIONS = ("out", "dtype", "kind", "order", "stable")
_advised_attribute = attribute_advice(foreign.ARRAY, has_functions=True)


def _assign_to_array(self: Array, index: Any, value: Any) -> None:
    trace = current.get().trace
    if trace is not None and self._owner is not trace:
        raise TraceError(
            f"Inside {trace.transform}, an argument or a captured array cannot be assigned into. To change "
            f"state, keep it in a td.Ref. For a changed copy, use x.at[index].set(value).{here()}"
        )
    self._node, self._weak = set_item(as_node(self), index, value), False
    backlog.relieve(self._node, self)


def _assign_to_temporary(self: Array, index: Any, value: Any) -> None:
    _assign_to_array(self, index, value)
    if not any(local is self for local in sys._getframe(1).f_locals.values()):
        warn("This writes to a temporary array, since there are no views. For x[i][j] = v, write x[i, j] = v.")


def _array_attribute(self: Array, name: str) -> Any:
    if name == "_node":
        touch(self)
    return _advised_attribute(self, name)


def _assign_to_ref(self: Ref, index: Any, value: Any) -> None:
    write_ref(self._cell, set_item(self._node, index, value))


def _read_from_ref(self: Ref, index: Any) -> Array:
    part = get_item(self._node, index)
    note_read(self._cell, part)
    return wrap(part)


def _in_place(operator: Operator) -> Operator:
    def method(self: Ref, other: Any) -> Any:
        value = operator(self, other)
        if value is NotImplemented:
            return NotImplemented
        self[...] = value
        return self

    return method


def _indexed(self: Operand, index: Any) -> Array:
    return wrap(get_item(as_node(self), index))


_indexed_by_recipe = by_recipe(_indexed)


def _get_item(self: Operand, index: Any) -> Array:
    """How a row is taken depends on whether the array has been evaluated."""
    return _indexed(self, index) if type(index) is int else _indexed_by_recipe(self, index)


def _reshape(self: Operand, /, *shape: Any, order: str = "C", **options: Any) -> Array:
    """The same elements in another shape, which is given as one argument or as several. One size may be -1."""
    as_choice("reshape", "order", order, ("C",))
    return shapes.reshape(self, *((shape,) if len(shape) > 1 else shape), **options)


def _transpose(self: Operand, /, *axes: Any, **options: Any) -> Array:
    """Reorder the axes, which are given as one argument or as several. By default, reverse them."""
    result = shapes.transpose(self, *((axes,) if len(axes) > 1 else axes), **options)
    if len(axes) == 2 and axes[0] % 2 == 0:
        warn(
            f"As in NumPy, transpose{axes} gives the new order of all axes, and so changes nothing. "
            "To exchange two, use swapaxes or x.T."
        )
    return result


def _as_numpy_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that also takes the None options with which `np.sum(x)` and its kin call it."""

    @functools.wraps(function)
    def method(self: Operand, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(self, *args)
        options = {name: value for name, value in kwargs.items() if value is not None or name not in _NUMPY_OPTIONS}
        return function(self, *args, **options)

    return method


def _namespace(self: Operand, /, *, api_version: str | None = None) -> ModuleType:
    """The `treadle` module, which is a namespace of the array API standard."""
    if api_version is not None:
        as_choice("__array_namespace__", "api_version", api_version, API_VERSIONS)
    return sys.modules["treadle"]


def _to_device(self: Operand, device: Place, /, *, stream: Place = None) -> Array:
    """The same value on a device."""
    return conversion.asarray(self, device=device, stream=stream)


def _pickled(self: Operand) -> tuple[Any, ...]:
    maker = type(self) if isinstance(self, Ref) else conversion.asarray
    # A weak value keeps its full precision, and gets its slot back.
    return maker, (wrap(self._node).numpy(),), (None, {"_weak": True}) if self._weak else None


def _copied(self: Array, memo: object = None) -> Array:
    return wrap(detached(self._node), self._weak)


@explained
def flatten(self: Operand, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge a run of axes, by default all, into one."""
    shape = self.shape or (1,)
    first, last = (as_axis("flatten", axis, as_node(self), not self.shape) for axis in (start_axis, end_axis))
    if first > last:
        raise AxisError(f"flatten needs start_axis to come first, but got {start_axis} and {end_axis}.{here()}")
    return shapes.reshape(self, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def _size_as_number(size: Symbolic, operator: str, other: Any) -> Any:
    """Apply an operator to a dynamic size and a value that is no size. The size acts as a traced Python int."""
    if operator == "__mul__" and isinstance(other, Sequence):
        return other * int(size)  # type: ignore[operator]
    return getattr(wrap(as_node(size, int64), weak=True), operator)(other)


def _attach() -> None:
    methods: dict[str, Any] = {
        "__getitem__": _get_item,
        "__matmul__": lambda self, other: matmul(self, other) if is_array_like(other) else NotImplemented,
        "__rmatmul__": lambda self, other: matmul(other, self) if is_array_like(other) else NotImplemented,
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__pos__": lambda self: wrap(self._node, self._weak),
        "__neg__": unary_operator(arithmetic.neg),
        "__abs__": unary_operator(arithmetic.abs_),
        "__invert__": unary_operator(logic.not_),
        "__hash__": None,
        "__getattr__": _advised_attribute,
        "__array_ufunc__": array_ufunc,
        "__array_function__": array_function,
        "__round__": lambda self, ndigits=0: conveniences.round(self, ndigits),
        "__reduce__": _pickled,
        "__array_namespace__": _namespace,
        "__dlpack__": dlpack.to_capsule,
        "__dlpack_device__": lambda self: dlpack.HOST,
        "to_device": _to_device,
        "T": property(shapes.transpose, doc="With all axes reversed."),
        "mT": property(shapes.matrix_transpose),
        "real": property(elementwise.real),
        "imag": property(elementwise.imag),
        "argsort": _as_numpy_calls(sorting.argsort),
        "at": property(At, doc="`x.at[index].set(value)` and its kin, which give a changed copy."),
        "astype": conversion.astype,
        "view": bits.view,
        "copy": conversion.copy,
        "ravel": shapes.ravel,
        "reshape": _reshape,
        "transpose": _transpose,
        "swapaxes": shapes.swapaxes,
        "squeeze": shapes.squeeze,
        "flatten": flatten,
    }
    methods |= {name: _as_numpy_calls(getattr(module, name)) for module, names in _FUNCTIONS.items() for name in names}
    methods |= {f"__{op.name}__": binary_operator(op) for op in _COMPARISONS}
    for name, op in _ARITHMETIC.items():
        least_kind = "f" if op is arithmetic.div else "b"
        methods[f"__{name}__"] = binary_operator(op, least_kind)
        methods[f"__r{name}__"] = binary_operator(op, least_kind, reflected=True)
    for name, method in methods.items():
        setattr(Operand, name, method)
    for name in (*_ARITHMETIC, "matmul"):
        setattr(Ref, f"__i{name}__", _in_place(methods[f"__{name}__"]))
        setattr(Array, f"__i{name}__", methods[f"__{name}__"])  # `x += y` rebinds the name
    for name in ("__copy__", "__deepcopy__"):
        setattr(Array, name, _copied)
    Symbolic._otherwise = _size_as_number  # type: ignore[assignment,method-assign]
    Ref.__getitem__ = _read_from_ref
    Ref.__setitem__ = _assign_to_ref  # type: ignore[method-assign]
    assign = TemporaryAwareMethod(_assign_to_array, _assign_to_temporary)
    for name, method in {"__setitem__": assign, "__getattr__": _array_attribute}.items():
        setattr(Array, name, method)


_attach()
