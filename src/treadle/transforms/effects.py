"""Checks and prints that work in compiled code. They happen in program order, and are never dropped."""

from __future__ import annotations

import numpy as np

from treadle.core import evaluation
from treadle.core.array import Array, wrap
from treadle.core.cells import effect_token
from treadle.core.convert import as_node, promote, scalar_node
from treadle.core.writes import write_ref
from treadle.ir.dtypes import bool_
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node, edges_lock
from treadle.ir.scope import current, here
from treadle.ir.shapes.sizes import example
from treadle.ops.arguments import ArrayLike
from treadle.primitives import effects
from treadle.primitives.logic import eq


def _checked(holds: Node, message: str) -> Node:
    evaluation.start_deferred()
    with edges_lock:
        token = effects.check(effect_token.read(), holds, message)
        write_ref(effect_token, token)
    return token


def check(pred: ArrayLike, message: str = "A check failed.") -> None:
    """Raise `CheckError` with this message, when the work is awaited, unless every element is true."""
    holds = as_node(pred)
    if holds.dtype is not bool_ or not isinstance(message, str):
        raise DTypeError(f"check needs booleans and a str, but got {holds.dtype} and {type(message).__name__}.{here()}")
    _checked(holds, message)


def assert_equal(a: ArrayLike, b: ArrayLike) -> Array:
    """`a`, which raises `CheckError` when it is awaited unless it equals `b`, or a scalar `b`, everywhere."""
    first, second = promote("assert_equal", (a, b), compares=True)
    if second.shape not in (first.shape, ()):
        raise ShapeError(f"assert_equal needs equal shapes, but got {first.shape} and {second.shape}.{here()}")
    token = _checked(eq(first, second), "assert_equal found elements that differ.")
    return wrap(effects.after(as_node(a), token))


def debug_print(fmt: str, /, *arrays: ArrayLike, **named: ArrayLike) -> None:
    """Print `fmt.format(...)` of these values when they are computed, and under `vmap` once for each lane."""
    nodes = [as_node(value) for value in (*arrays, *named.values())]
    try:  # now, while the mistake can still be raised where it was made
        blanks = [np.broadcast_to(np.zeros((), x.dtype), tuple(map(example, x.shape)))[()] for x in nodes]
        effects.format_values(fmt, tuple(named), blanks)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"debug_print cannot fill in {fmt!r} from {len(nodes)} values: {error}{here()}") from None
    evaluation.start_deferred()
    with edges_lock:
        operands = [effect_token.read(), scalar_node(True, bool_), *nodes]
        write_ref(effect_token, effects.debug_print.bind(operands, fmt, tuple(named)))
    if current.get().trace is None:
        evaluation.compute([])
