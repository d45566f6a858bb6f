"""The algorithms for `top_k`. Each reads a row a bounded number of times, whatever order its values come in.

k is most of the row      sort the row
k is a small part of it   select k keys, and sort those
k is a tiny part of it    select the k blocks with the largest maxima, select k keys of those, and sort them
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.passes.sample_sorts import is_short, stable_order
from treadle.compiler.passes.value_sorts import sort_values_alone
from treadle.ir.graph.graph import Graph, map_bodies, rewrite
from treadle.ir.graph.node import Node, reapply_with, result
from treadle.ir.shapes.sizes import Size, hint, larger, same, same_shape, smaller
from treadle.primitives.arithmetic import mul
from treadle.primitives.elementwise import add, select
from treadle.primitives.indexing import concatenate, gather, gather_along, indices_along
from treadle.primitives.logic import lt, not_
from treadle.primitives.reductions import reduce_max
from treadle.primitives.sorting import sort_keys
from treadle.primitives.views import iota, move_axis, pad, replaced, reshape, slice_
from treadle.rewrites.selection import selection, top_k

#: Blocks pay in a row that has this many values for each that is taken.
_VALUES_PER_RESULT = 64
_MIN_BLOCK = 16
#: With fewer values than this for each that is read, sorting them all with no positions is quicker than `top_k`.
_VALUES_PER_PREFIX = 16


@chooser(top_k)
def _choose(backend: Capabilities, inputs: Sequence[Node], k: Size, axis: int, descending: bool) -> Sequence[Node]:
    (x,), last, machine = inputs, len(inputs[0].shape) - 1, backend.machine
    length, taken = hint(x.shape[axis]), hint(k)
    is_long = length >= max(_VALUES_PER_RESULT * taken, machine.reduction_chunk)
    # A short row is sorted sooner than two of its values are selected, and a GPU selects by sorting.
    sorts_sooner = (is_short(x, axis) and taken > 1) or 4 * taken > 3 * length or machine.is_simt
    if taken == 0 or (sorts_sooner and not is_long):
        ranking = stable_order(backend, move_axis(x, axis, last), descending)
        return [slice_.along(move_axis(ranking, last, axis), axis, 0, k)]
    rows = move_axis(x, axis, last)
    chosen = _select_by_blocks(x, k, axis, descending) if is_long else selection(_keys(rows, descending), k)
    ranking = stable_order(backend, gather_along(rows, chosen, last), descending)
    return [move_axis(gather_along(chosen, ranking, last), last, axis)]


def _keys(x: Node, descending: bool) -> Node:
    """Unsigned integers that are larger for the values that come first."""
    return sort_keys(x) if descending else not_(sort_keys(x))


def _select_by_blocks(x: Node, k: Size, axis: int, descending: bool) -> Node:
    """A selection that reads most values only once, in a reduction that threads can share. It moves the axis last.

    A key outside the best `k` blocks loses to the best key of each of them, so it need not be looked at again.
    """
    rows, last = move_axis(x, axis, len(x.shape) - 1), len(x.shape) - 1
    *batch, length = rows.shape
    size = max(_MIN_BLOCK, 1 << (hint(length) // hint(k)).bit_length() // 2)
    maxima = move_axis(_block_maxima(x, axis, descending, size), axis, last)
    count = maxima.shape[-1]
    blocks = selection(maxima, kept := smaller(k, count))

    padded = reshape(pad(rows, (0,) * len(x.shape), (*batch, count * size)), (*batch, count, size))
    values = gather(padded, indices_along(blocks.shape, blocks, last))
    positions = add(reshape(mul(blocks, size), (*batch, kept, 1)), iota(size))
    keys = select(lt(positions, length), _keys(values, descending), 0)
    positions, keys = (reshape(node, (*batch, kept * size)) for node in (positions, keys))
    return gather_along(positions, selection(keys, k), last)


def _block_maxima(x: Node, axis: int, descending: bool, size: int) -> Node:
    """The largest key in each block along an axis. The last may be short, and goes apart so that none needs a mask."""

    def maxima(start: Size, count: Size, width: Size) -> Node:
        part = slice_.along(x, axis, start, count * width)
        blocks = reshape(part, (*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
        return reshape(reduce_max(_keys(blocks, descending), [axis + 1]), replaced(x.shape, axis, count))

    length = x.shape[axis]
    leading = (length - 1) // size
    computed = larger(leading, 1)  # a dynamic axis must not be empty, so a lone block is reduced twice
    parts = [maxima(0, computed, smaller(size, length)), maxima(leading * size, 1, length - leading * size)]
    return slice_.along(concatenate(parts, axis), axis, computed - leading, leading + 1)


def shorten_sorts(graph: Graph) -> Graph:
    """Spare each sort the work that nothing reads: its end, its positions, or all but a few ranks."""
    has_sort = any(node.op is top_k for node in graph.nodes())
    return sort_values_alone(_without_ends(graph)) if has_sort else graph


def _without_ends(graph: Graph) -> Graph:
    """Turn `argsort(x)[:k]` into `top_k` where nothing reads the rest, and `sort(x)[:k]` too if `k` is a small part."""
    uses = Counter([operand for node in graph.body for operand in node.inputs] + list(graph.outputs))

    def rule(node: Node, inputs: list[Node]) -> Any:
        path = _path_to_sort(node.inputs[0]) if node.op is slice_ else []
        if path and all(uses[x] == 1 for x in path) and min(node.attrs[1]) > 0:
            axis = path[-1].inputs[0].attrs[1]
            start, step, size = (attribute[axis] for attribute in node.attrs)
            reach = smaller(start + step * size, length := path[0].shape[axis])
            is_whole_sort = len(path) > 1 and same(length, path[-1].inputs[0].inputs[0].shape[axis])
            if not is_whole_sort or hint(reach) * _VALUES_PER_PREFIX <= hint(length):
                return slice_(_shortened(inputs[0], reach), *node.attrs)
        return reapply_with(node.op, inputs, map_bodies(node.attrs, _without_ends))

    return rewrite(graph, rule)


def _path_to_sort(node: Node) -> list[Node]:
    """The node if it is a result of `top_k`, or else the node and that result if it gathers along the sorted axis."""
    if node.op is result:
        return [node] if node.inputs[0].op is top_k else []
    for positions in node.inputs[1:] if node.op is gather and len(node.inputs) > len(node.inputs[0].shape) else ():
        if positions.op is result and _path_to_sort(positions) and same_shape(positions.shape, node.shape):
            behind = len(node.shape) - positions.inputs[0].attrs[1]  # the sorted axis, counted from the end
            others = [x.shape for x in node.inputs[1:] if x is not positions]
            if all(len(shape) < behind or same(shape[-behind], 1) for shape in others):
                return [node, positions]
    return []


def _shortened(source: Node, k: Size) -> Node:
    """The first `k` of a sort's positions or values."""
    positions = _path_to_sort(source)[-1]
    (x,), (_, axis, descending) = positions.inputs[0].inputs, positions.inputs[0].attrs
    first = top_k(x, k, axis, descending)
    if source is positions:
        return first
    return gather.bind([first if operand is positions else operand for operand in source.inputs], *source.attrs)
