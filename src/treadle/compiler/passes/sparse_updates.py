"""Sparse updates: an array that is changed by a row-sparse value is changed in the written rows only.

With `g = scatter_add(zeros, v, i)`, and `rows` the distinct indices in `i`:

    w - lr * g      becomes      scatter(w, w[rows] - lr * g[rows], rows)

`g[rows]` sums the duplicates in their old order, so no bit changes. Nor may one in the other rows, where `w - lr * 0`
is not always `w`: `lr` may be infinite, and `-0.0 - -0.0` is `0.0`. Unless constants settle that, a branch tests the
background when the program runs, and makes the dense pass if it must.

The same goes for `w + g` and `where(g, new, w)`. A sum over the rows of `g` visits the written ones only. A
result that is computed from `g` row by row, such as `g` in a narrower dtype, is a fill and then the written rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from treadle.ir.dtypes import accumulator, int64, is_complex, is_float
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, rewrite
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, next_serial, reapply_with
from treadle.ir.trace import extract
from treadle.primitives.arithmetic import copysign, mul, sub
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import Scatter, scatter
from treadle.primitives.logic import and_, eq, gt, lt, not_
from treadle.primitives.reductions import reduce_min, reduce_sum
from treadle.primitives.views import broadcast, reshape
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import types_of
from treadle.rewrites.sparsity import Compact, Sparsity, WrittenRows, background, on_rows, row_cone, row_operands

#: Folds the constants in the nodes that lead to this one, from a serial number on.
Fold = Callable[[Node, int], Node]


def with_sparse_updates(graph: Graph, fold: Fold) -> Graph:
    """A simplified graph with its updates made sparse. It is the same object if it has no row-sparse value."""
    if not any(map(_has_sparse_value, graph.graphs())):
        return graph
    sparsity, written_by, masked, results = Sparsity(), cache(WrittenRows), _masked(graph), set(graph.outputs)

    def rule(original: Node, inputs: list[Node]) -> Any:
        attrs = map_bodies(original.attrs, lambda body: with_sparse_updates(body, fold))
        node = reapply_with(original.op, inputs, attrs)
        if not isinstance(node, Node):
            return node
        sparsity.add(node)
        if node.op is reduce_sum and 0 in attrs[0] and (scatters := sparsity.few_scatters(inputs[0])):
            return _summed(node, written_by(scatters))
        for array, sparse, keeps in () if node in sparsity.scatters or original in masked else _as_updates(node):
            if scatters := sparsity.few_scatters(sparse):
                start = next_serial()
                is_kept = fold(keeps(background(sparse)), start)
                if _known(is_kept) is not False:
                    return _updated(node, array, is_kept, written_by(scatters), sparsity)
        if original in results and not isinstance(node.op, Scatter) and (scatters := sparsity.few_scatters(node)):
            return Compact.of(node, written_by(scatters)).expanded(node.shape)
        return node

    return rewrite(graph, rule)


def _has_sparse_value(graph: Graph) -> bool:
    scatters = [node for node in graph.body if isinstance(node.op, Scatter)]
    return bool(scatters) and any(map(Sparsity(graph.body).few_scatters, scatters))


def _masked(graph: Graph) -> set[Node]:
    """The values that a row-sparse condition chooses between. It is the choice that should become an update."""
    sparsity = Sparsity(graph.body)
    choices = [node for node in graph.body if node.op is select and sparsity.few_scatters(node.inputs[0])]
    return {x for node in choices for x in node.inputs[1:]}


def _as_updates(node: Node) -> Iterator[tuple[Node, Node, Callable[[Node], Node]]]:
    """The ways to see a node as an update of a stored array: that array, the operand that changes it, and a function
    which tests where a value of that operand leaves the array as it is."""
    wide = node.inputs[0] if node.op is cast and node.inputs[0].dtype is accumulator(node.dtype) else node
    roles: list[tuple[int, int, Callable[[Node], Node]]] = []
    if wide.op is select:
        roles = [(2, 0, not_), (1, 0, lambda condition: condition)]
    elif wide.op is sub and not is_complex(wide.dtype):
        roles = [(0, 1, lambda x: _is_zero(x, 1))]
    elif wide.op is add and not is_complex(wide.dtype):
        roles = [(n, 1 - n, lambda x: _is_zero(x, -1)) for n in (0, 1)]
    for kept, changing, keeps in roles:
        array = wide.inputs[kept]
        array = array.inputs[0] if wide is not node and array.op is cast else array  # it is widened and narrowed again
        if array.type == node.type and not array.op.is_fusible and changing in (row_operands(wide) or ()):
            yield array, wide.inputs[changing], keeps


def _is_zero(x: Node, sign: int) -> Node:
    return and_(eq(x, 0), eq(copysign(1, x), sign)) if is_float(x.dtype) else eq(x, 0)


def _known(flags: Node) -> bool | None:
    """The value of booleans that are one constant."""
    flag = flags.inputs[0] if flags.op in (broadcast, reshape) else flags
    return bool(flag.attrs[0].value) if flag.op is constant else None


def _updated(node: Node, array: Node, is_kept: Node, written: WrittenRows, sparsity: Sparsity) -> Node:
    """The node, which equals `array` outside the written rows if `is_kept` is all true."""
    rows = written.of(node)
    if not _known(is_kept):
        start = next_serial()
        dense, others = extract([array], [_unwritten(node, written, sparsity)], lambda made: made.serial > start)
        nothing = build_graph(types_of(dense.inputs), lambda inputs: inputs[:1])
        index = cast.to(reshape(reduce_min(is_kept, range(len(is_kept.shape))), ()), int64)
        (array,) = cond.apply([index, array, *others], (dense, nothing), ())
    updated = scatter(array, rows, [written.indices], unique=True, padded=True)
    written.values[updated] = rows
    return updated


def _unwritten(root: Node, written: WrittenRows, sparsity: Sparsity) -> Node:
    """A copy of the node that is right in every row but the written ones, and needs no dense form of their values."""

    def is_sparse(node: Node) -> bool:
        return node in sparsity.scatters and set(sparsity.scatters[node]).issubset(written.scatters)

    values: dict[Node, Node] = {}
    for node in row_cone(root, lambda node: is_sparse(node) or isinstance(node.op, Scatter)):
        if is_sparse(node):
            values[node] = broadcast(background(node), node.shape)
        elif isinstance(node.op, Scatter) or row_operands(node) is None:
            values[node] = node
        else:
            values[node] = on_rows(node, values, node.shape[0])
    return values[root]


def _summed(node: Node, written: WrittenRows) -> Node:
    """A sum over rows, as that of the written ones plus a multiple of the background's."""
    (sparse,), (axes,) = node.inputs, node.attrs
    is_row = reshape(lt(written.indices, sparse.shape[0]), (written.count, *(1 for _ in sparse.shape[1:])))
    others = sub(sparse.shape[0], reduce_sum(cast.to(is_row, int64), [0]))
    rest = mul(reduce_sum(background(sparse), axes), cast.to(others, node.dtype))
    return add(reduce_sum(select(is_row, written.of(sparse), 0), axes), select(gt(others, 0), rest, 0))
