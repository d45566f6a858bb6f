"""`pure_callback` and `debug_callback`: the user's Python, run on NumPy arrays from inside a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from treadle import tree
from treadle.core import evaluation
from treadle.core.array import wrap
from treadle.core.cells import effect_token
from treadle.core.convert import as_node, scalar_node
from treadle.core.streams import new_stream, stream
from treadle.core.writes import write_ref
from treadle.ir.dtypes import KIND, KIND_RANK, DType, bool_, canonical, is_integer
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node, edges_lock
from treadle.ir.scope import current, here
from treadle.ir.shapes.sizes import Shape, plain
from treadle.rewrites import callback
from treadle.runtime.state import callback_stream
from treadle.runtime.stream import Stream
from treadle.transforms.flattening import name_of, require_callable

#: A callback's own work cannot wait behind the job that called it, so it goes to one of these.
_idle_streams: list[Stream] = []


class _Call:
    """A function, and the trees that it takes and gives. Equal ones share their compiled code."""

    def __init__(self, function: Callable[..., Any], takes: tree.Structure, gives: tree.Structure | None) -> None:
        self._parts = function, takes, gives

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._parts[0] is other._parts[0] and self._parts[1:] == other._parts[1:]

    def __hash__(self) -> int:
        return id(self._parts[0])

    def __repr__(self) -> str:
        return name_of(self._parts[0])

    def __call__(self, arrays: Sequence[NDArray], types: Sequence[tuple[Shape, DType]], node: Node) -> list[NDArray]:
        try:
            own = _idle_streams.pop()
        except IndexError:
            own = new_stream()
        try:
            results = Context().run(self._run, arrays, own)
        except Exception as error:
            error.add_note(f"It was raised in {self!r}, called by {node.op_type}.{node.place()}")
            raise
        finally:
            _idle_streams.append(own)
        return [] if results is None else self._checked(*results, types, node)

    def _run(self, arrays: Sequence[NDArray], own: Stream) -> tuple[list[NDArray], tree.Structure] | None:
        function, takes, gives = self._parts
        args, kwargs = tree.unflatten(takes, map(np.array, arrays))  # copies, which it may keep or change
        callback_stream.set(own)
        with stream(own):
            returned = function(*args, **kwargs)
            is_named = isinstance(returned, tuple) and gives and gives.kind in (tuple, list)
            leaves, structure = tree.flatten(tuple(returned) if is_named else returned)
            evaluation.compute([])
            return None if gives is None else (list(map(np.asarray, leaves)), structure)

    def _checked(
        self, results: list[NDArray], found: tree.Structure, types: Sequence[tuple[Shape, DType]], node: Node
    ) -> list[NDArray]:
        what, gives = f"The function {self!r} of pure_callback must give", self._parts[2]
        if gives is None or found.paths() != gives.paths():
            raise ShapeError(f"{what} the structure {gives}, but gave {found}.{node.place()}")
        for x, (shape, dtype), path in zip(results, types, found.paths()):
            if x.shape != shape:
                raise ShapeError(f"{what} result{path} the shape {shape}, but gave {x.shape}.{node.place()}")
            if x.dtype.kind in "OSUMm" or KIND_RANK[KIND[canonical(x.dtype)]] > KIND_RANK[KIND[dtype]]:
                raise DTypeError(f"{what} result{path} as {dtype}, but gave {x.dtype}.{node.place()}")
            if is_integer(dtype) and (x.astype(dtype) != x).any():
                raise OverflowError(f"{what} result{path} as {dtype}, but its values do not fit.{node.place()}")
        return results


def _operands(name: str, function: Callable[..., Any], arguments: Any) -> tuple[list[Node], tree.Structure]:
    require_callable(name, function)
    leaves, structure = tree.flatten(arguments)
    return [scalar_node(True, bool_), *map(as_node, leaves)], structure


def pure_callback(f: Callable[..., Any], result_shape: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)` on NumPy arrays, as a step of a program. Under `vmap` it is called for each lane.

    `result_shape` is a tree of `ShapeDtype`s or arrays, like the result. `f` must have no effects, since it may be
    called any number of times. Give it a derivative with `custom_jvp`.
    """
    operands, takes = _operands("pure_callback", f, (args, kwargs))
    leaves, gives = tree.flatten(result_shape)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") and str not in map(type, x.shape) for x in leaves):
        raise TypeError(
            f"pure_callback needs td.ShapeDtype or an array for each result, but got {result_shape}.{here()}"
        )
    types = tuple((tuple(map(plain, x.shape)), canonical(x.dtype)) for x in leaves)
    return tree.unflatten(gives, map(wrap, callback.pure_callback.apply(operands, _Call(f, takes, gives), types)))


def debug_callback(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call `f` with these values as NumPy arrays, once they are computed. It is ordered as `debug_print` is."""
    operands, takes = _operands("debug_callback", f, (args, kwargs))
    evaluation.start_deferred()
    with edges_lock:
        write_ref(effect_token, callback.debug_callback.bind([effect_token.read(), *operands], _Call(f, takes, None)))
    if current.get().trace is None:
        evaluation.compute([])
        evaluation.raise_unreported()
