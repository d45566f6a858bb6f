"""Branches and loops that compile. Their functions are traced once, and may read and write any ref."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import tree
from treadle.core.array import Array, wrap, wrap_argument
from treadle.core.cells import Row
from treadle.core.convert import as_node, weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.ir.dtypes import bool_, int64, is_integer
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic, plain
from treadle.ir.trace import Closure, stage
from treadle.ops import elementwise
from treadle.ops.arguments import ArrayLike, as_size, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
from treadle.ops.datatypes import result_type
from treadle.ops.index_parser import as_int64
from treadle.primitives.elementwise import cast
from treadle.primitives.views import iota, reshape
from treadle.rewrites import cond as branching
from treadle.rewrites import scan as scanning
from treadle.rewrites.call import call
from treadle.rewrites.derived import types_of
from treadle.rewrites.unrolled_scan import unrolled
from treadle.rewrites.while_loop import while_
from treadle.transforms import python_flow
from treadle.transforms.agreement import Carry, Leaves, agreed_types
from treadle.transforms.debugging import runs_in_python
from treadle.transforms.environment import Environment
from treadle.transforms.flattening import Mixed, is_numeric, require_callable
from treadle.transforms.naming import named_scope


def _scalar(what: str, value: ArrayLike) -> Node:
    node = as_node(value, int64 if weak_kind(value) == "i" else None)
    if any(size != 1 for size in node.shape):
        raise ShapeError(
            f"{what} must be a scalar, but has the shape {node.shape}. Reduce it with any or all, or to "
            f"choose element by element use td.where.{here()}"
        )
    return reshape(node, ())


def cond(pred: ArrayLike, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`. Only the branch that is taken has effects."""
    index = cast.to(cast.to(_scalar("The predicate of cond", pred), bool_), int64)
    return _branch("cond", index, {"false_fn": false_fn, "true_fn": true_fn}, operands)


def switch(index: ArrayLike, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the index clamped to the branches that there are."""
    node, named = _scalar("The index of switch", index), {f"branch {n}": f for n, f in enumerate(branches)}
    if not is_integer(node.dtype) or not named:
        raise DTypeError(f"switch needs an integer and some branches, but got {node.dtype} and {len(named)}.{here()}")
    return _branch("switch", elementwise.maximum(wrap(as_int64(node)), 0)._node, named, operands)


def _branch(name: str, index: Node, functions: dict[str, Callable[..., Any]], operands: tuple[Any, ...]) -> Any:
    if runs_in_python():
        return python_flow.called(name, [*functions.values()][min(int(wrap(index)), len(functions) - 1)], operands, {})
    returned: dict[str, Leaves] = {}
    arguments = Mixed(operands, lambda leaf: is_numeric(leaf) and not isinstance(leaf, Ref))

    def traced(label: str) -> Closure:
        def body(_: list[Node]) -> list[Node]:
            returned[label] = Leaves(name, functions[label](*arguments.rebuilt(arguments.nodes)))
            return returned[label].nodes

        require_callable(name, functions[label])
        return stage(name, (), (), body)

    closures = list(map(traced, functions))
    (types, weak), environment = agreed_types(name, returned), Environment(*closures)
    constants, state = environment.read()

    def branch(closure: Closure) -> Callable[[list[Node]], list[Node]]:
        def body(xs: list[Node]) -> list[Node]:
            results, after = environment.run(closure, (), xs[len(state) :], xs[: len(state)])
            return [*after, *(as_node(wrap(x, x.dtype is not t.dtype), t.dtype) for x, t in zip(results, types))]

        return body

    graphs = tuple(build_graph(types_of([*state, *constants]), branch(closure)) for closure in closures)
    shared = tuple((n, n) for n, cell in enumerate(environment.written) if cell.shared)
    results = environment.apply(branching.cond, [index, *state, *constants], (graphs, shared), old=1, new=0)
    return tree.unflatten(next(iter(returned.values())).structure, map(wrap, results, weak))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Gives the last carry, and the `y`s stacked.

    For a ref among the `xs`, each step gets a ref to its own row. `unroll` is how many steps make one pass of the
    compiled loop, or True for all. It is ignored if the length is dynamic.
    """
    if not isinstance(unroll, bool) and as_size("The unroll of scan", unroll) < 1:
        raise ValueError(f"scan needs unroll to be at least 1, but got {unroll}.{here()}")
    return _scan("scan", f, init, xs, length, reverse, unroll)


def _scan(
    name: str, f: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool, unroll: int | bool = 1
) -> tuple[Any, Any]:
    require_callable(name, f)
    leaves, structure = tree.flatten(xs)
    stacks = [as_node(leaf) for leaf in leaves if not isinstance(leaf, Ref)]
    count = _length(
        [sizes_of(x) for x in stacks] + [sizes_of(leaf) for leaf in leaves if isinstance(leaf, Ref)], length
    )
    if len(stacks) < len(leaves):
        stacks.append(iota(count))
    carry = Carry(name, init)
    outputs: list[Leaves] = []

    def step(value: Any, rows: list[Node]) -> tuple[Any, list[Node]]:
        remaining = iter(rows)
        row = [_row(x, rows[-1]) if isinstance(x, Ref) else wrap_argument(next(remaining)) for x in leaves]
        pair = f(value, tree.unflatten(structure, row))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"The function of scan must return (carry, y), where y may be None.{here()}")
        outputs[:] = [Leaves(name, pair[1])]
        return pair[0], outputs[0].strong()

    if runs_in_python() and count:
        order = range(count)[:: -1 if reverse else 1]
        last, ys = python_flow.scanned(carry, lambda value, n: step(value, [wrap(x)[n]._node for x in stacks]), order)
        return last, tree.unflatten(outputs[0].structure, map(wrap, ys))
    closure = carry.trace(step, [Type(x.shape[1:], x.dtype) for x in stacks])
    environment = Environment(closure)
    constants, state = environment.read()
    first, second = len(constants), len(constants) + len(state)

    def body(xs: list[Node]) -> list[Node]:
        results, after = environment.run(closure, xs[second:], xs[:first], xs[first:second])
        return [*after, *results]

    graph = build_graph(types_of([*constants, *state, *closure.graph.inputs[: len(carry.nodes) + len(stacks)]]), body)
    attrs = (graph, first, len(state) + len(carry.nodes), count, bool(reverse))
    inputs, steps = [*constants, *state, *carry.nodes, *stacks], count if unroll is True else int(unroll)
    if isinstance(count, int) and min(steps, count) > 1:
        whole = build_graph(types_of(inputs), lambda xs: unrolled(xs, attrs, min(steps, count)))
        results = environment.apply(call, inputs, (whole, ()), old=first, new=0)
    else:
        results = environment.apply(scanning.scan, inputs, attrs, old=first, new=0)
    stacked = tree.unflatten(outputs[0].structure, map(wrap, results[len(carry.nodes) :]))
    return carry.final(results), stacked


def _row(ref: Ref, index: Node) -> Ref:
    return ref_to(Row(ref._cell, index)) if sizes_of(ref)[0] else Ref(zeros(sizes_of(ref)[1:], ref.dtype))


def _length(shapes: list[tuple[int, ...]], length: int | None) -> int:
    if () in shapes:
        raise ShapeError(
            f"scan needs xs with a first axis to go along, but got the shapes {shapes}. "
            f"A list is a tree, so convert one with td.asarray. For a number of steps, pass length=.{here()}"
        )
    lengths = [shape[0] for shape in shapes] + ([] if length is None else [as_size("scan", length)])
    if not lengths or lengths[0] < 0 or any(other != lengths[0] for other in lengths):
        raise ShapeError(f"scan needs one length, but got xs of shapes {shapes} and length={length}.{here()}")
    return lengths[0]


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body_fn(carry)` for as long as `cond_fn(carry)`. Gives the last carry."""
    return _while("while_loop", cond_fn, body_fn, init)


def _while(name: str, cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    require_callable(name, cond_fn)
    require_callable(name, body_fn)
    carry = Carry(name, init)

    def holds(nodes: list[Node]) -> list[Node]:
        return [cast.to(_scalar(f"The condition of {name}", cond_fn(carry.arguments(nodes))), bool_)]

    if runs_in_python():
        return python_flow.repeated(carry, holds, body_fn)
    step = carry.trace(lambda value, _: (body_fn(value), []), (), ("body",))
    test = stage(name, ("cond",), types_of(carry.nodes), holds)
    environment = Environment(step, test)
    constants, state = environment.read()
    first, second = len(constants), len(constants) + 1 + len(state)

    def body(xs: list[Node]) -> list[Node]:
        results, after = environment.run(step, xs[second:], xs[:first], xs[first + 1 : second])
        running, after = environment.run(test, results, xs[:first], after)
        return [*running, *after, *results]

    with named_scope("while"):
        running, state = environment.run(test, carry.nodes, constants, state)
    inputs = [*constants, *running, *state, *carry.nodes]
    shared = tuple(1 + n for n, cell in enumerate(environment.written) if cell.shared)
    attrs = (build_graph(types_of(inputs), body), first, shared, None)
    return carry.final(environment.apply(while_, inputs, attrs, old=first + 1, new=1)[1:])


def fori_loop(lo: ArrayLike, hi: ArrayLike, body_fn: Callable[[Array, Any], Any], init: Any) -> Any:
    """Run `carry = body_fn(i, carry)` for `i` in `range(lo, hi)`.

    With Python ints for bounds it is a `scan`, whose reverse mode is faster. Otherwise it is a `while_loop`.
    """
    require_callable("fori_loop", body_fn)
    lo, hi = (int(x) if isinstance(x, np.integer) else plain(x) for x in (lo, hi))
    dtype = result_type(lo, hi)
    if not is_integer(dtype) or any(getattr(x, "shape", ()) for x in (lo, hi)):
        raise DTypeError(f"fori_loop needs two integers for bounds, but got {lo!r} and {hi!r}.{here()}")
    is_counted = all(isinstance(x, int | Symbolic) for x in (lo, hi))
    if is_counted and (abs(lo) >= 2**31 or abs(hi) >= 2**31):
        dtype = int64

    def step(both: tuple[Array, Any]) -> tuple[Array, Any]:
        return both[0] + 1, body_fn(*both)

    start = (asarray(lo, dtype), init)
    if is_counted:
        count = hi - lo if hi >= lo else 0
        (_, carry), _ = _scan("fori_loop", lambda both, _: (step(both), None), start, None, count, False)
        return carry
    limit = asarray(hi, dtype)  # which raises if the counter could never reach it
    return _while("fori_loop", lambda both: both[0] < limit, step, start)[1]
