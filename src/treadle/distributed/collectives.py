"""The collectives, as users call them. Each takes an array or a tree, and gives one of the same structure."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from treadle import tree
from treadle.core import evaluation
from treadle.core.array import wrap
from treadle.core.cells import effect_token
from treadle.core.convert import as_node
from treadle.core.writes import record_call
from treadle.distributed import primitives
from treadle.distributed.group import init, joined
from treadle.distributed.ordering import baton
from treadle.distributed.primitives import Exchange, Terms
from treadle.ir.dtypes import bool_, int32, is_inexact
from treadle.ir.errors import DTypeError, ShapeError, TraceError
from treadle.ir.graph.graph import build_graph, interned
from treadle.ir.graph.node import Node, edges_lock
from treadle.ir.scope import current, here, is_being_staged
from treadle.ir.trace import Trace
from treadle.primitives.elementwise import cast
from treadle.primitives.views import full, reshape
from treadle.program.examples import Examples
from treadle.transforms.custom_rules import _in_rules
from treadle.transforms.flattening import is_numeric


def all_sum(x: Any) -> Any:
    """The sum of every rank's `x`, with the same bits on each. Booleans are counted, as int32."""
    return _collective(primitives.all_sum, x, _countable)


def all_gather(x: Any) -> Any:
    """Every rank's `x`, in order, joined along the first axis. A scalar counts as one element."""
    return _collective(primitives.all_gather, x, lambda node, path: reshape(node, node.shape or (1,)))


def reduce_scatter(x: Any) -> Any:
    """This rank's part of `all_sum(x)`, when that is split evenly along the first axis."""
    ranks = init().size

    def divisible(node: Node, path: str) -> Node:
        if not node.shape or node.shape[0] % ranks != 0:
            raise ShapeError(
                f"reduce_scatter needs a first axis that splits evenly into {ranks}, one part for each rank, "
                f"but x{path} has the shape {node.shape}. Pad or reshape it.{here()}"
            )
        return _countable(node, path)

    return _collective(primitives.reduce_scatter, x, divisible)


def broadcast(x: Any, root: int = 0) -> Any:
    """The `x` of rank `root`. The other ranks give arrays of the same shapes and dtypes, with any values."""
    ranks = init().size
    if isinstance(root, bool) or not isinstance(root, Integral):
        raise TypeError(f"broadcast needs an int for its root, but got {type(root).__name__}.{here()}")
    if not 0 <= root < ranks:
        raise ValueError(f"broadcast needs a root from 0 to {ranks - 1}, but got {root}.{here()}")
    return _collective(primitives.broadcast, x, lambda node, path: node, operator.index(root))


def average_gradients(gradients: Any) -> Any:
    """The mean over the ranks of each array in a tree. Small arrays of one dtype travel together."""

    def inexact(node: Node, path: str) -> Node:
        if not is_inexact(node.dtype):
            raise DTypeError(
                f"average_gradients needs floats, but gradients{path} is {node.dtype}. "
                f"Convert it with astype, or use all_sum.{here()}"
            )
        return node

    return _collective(primitives.all_mean, gradients, inexact)


def _countable(node: Node, path: str) -> Node:
    return cast.to(node, int32) if node.dtype is bool_ else node


def _collective(op: Exchange, values: Any, prepare: Callable[[Node, str], Node], root: int | None = None) -> Any:
    """Apply a collective to a tree. With one rank, it is the identity on what `prepare` makes of the leaves."""
    leaves, structure = tree.flatten(values)
    paths = tuple(structure.paths())
    for leaf, path in zip(leaves, paths):
        if not is_numeric(leaf):
            raise DTypeError(
                f"{op.name} needs arrays, numbers or a tree of them, "
                f"but got {type(leaf).__name__}{' at ' * bool(path)}{path}.{here()}"
            )
    nodes = list(map(prepare, map(as_node, leaves), paths))
    if world := joined():
        trace, terms = current.get().trace, Terms(world, paths, root)
        nodes = _record(op, nodes, terms, trace) if trace else _start(op, nodes, terms)
    return tree.unflatten(structure, map(wrap, nodes))


def _start(op: Exchange, nodes: Sequence[Node], terms: Terms) -> list[Node]:
    """Record a collective. Outside any transform it starts at once, so that no rank waits on another's laziness."""
    cells = [effect_token, baton]
    body = interned(build_graph([cell.type for cell in cells] + [x.type for x in nodes], lambda xs: op(xs, terms)))
    evaluation.start_deferred()
    with edges_lock:
        results = record_call(body, [*(cell.read() for cell in cells), *nodes], ((0, 0), (1, 1)), cells)
    evaluation.start(())
    return results[2:]


def _record(op: Exchange, nodes: Sequence[Node], terms: Terms, trace: Trace) -> list[Node]:
    if any(outer.transform == "a kernel" for outer in trace.ancestry()):
        raise TraceError(f"{op.name} cannot be called in a kernel. Apply it to the kernel's result.{here()}")
    if isinstance(getattr(trace.example_of, "__self__", None), Examples):
        raise TraceError(
            f"{op.name} cannot be called under jit(symbolic=False), which would run it once more on any rank "
            f"that traces again. Use symbolic=True, or call it outside the function.{here()}"
        )
    # A custom rule that runs on real values may use nothing that is being differentiated, as the baton is.
    has_baton = is_being_staged() or not _in_rules.get()
    held = baton.read() if has_baton else full((), 0, baton.type.dtype)
    token, held, *results = op([effect_token.read(), held, *nodes], terms)
    effect_token.write(token)
    if has_baton:
        baton.write(held)
    return results
