"""The algorithms for attention: flash attention where there is a routine for it, and otherwise products and a softmax.

Those run whole, in causal bands, or in blocks of queries.
The backward pass is the derivative of the same algorithm. Outside blocks, CSE merges its scores with those of the
forward pass, which are thus kept. Each block is a checkpoint, so its scores are computed again and memory is linear.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes import flash_attention as flash
from treadle.compiler.passes.choosers import chooser
from treadle.ir.dtypes import int64
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Size, at_most, hint, product, same
from treadle.primitives.arithmetic import mul
from treadle.primitives.checks import clamp
from treadle.primitives.elementwise import add
from treadle.primitives.indexing import concatenate, gather
from treadle.primitives.views import iota, move_axis, reshape, size_value, slice_
from treadle.rewrites.attention import Form, Tile, attention, attention_backward
from treadle.rewrites.checkpoint import checkpoint
from treadle.rewrites.derived import types_of
from treadle.rewrites.scan import scan

#: Each band is compiled for its own number of keys, so there are few.
_MAX_BANDS = 4
#: With fewer blocks than this along the queries or the keys, a loop saves too little memory.
_MIN_BLOCKS = 4


@chooser(attention)
def _choose_forward(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Sequence[Node]:
    whole = Tile.whole(inputs, Form(*attrs))
    return flash.forward(whole, backend.machine) if flash.suits(whole, backend) else _tiled(whole, backend.machine)


@chooser(attention_backward)
def _choose_backward(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Sequence[Node]:
    form, active = Form(*attrs[:-1]), attrs[-1]
    whole = Tile.whole(inputs[:-3], form)
    if flash.suits(whole, backend) and not any(active[3:]):
        cotangent, output, statistics = inputs[-3:]
        return flash.backward(whole, backend.machine, cotangent, output, statistics, active[:3])
    return attention_backward.reversing(lambda xs: _tiled(Tile.whole(xs, form), backend.machine), inputs, active)


def _tiled(whole: Tile, machine: Machine) -> Sequence[Node]:
    block = 2 * machine.gemm_rows
    is_long = (
        hint(product(whole.shape)) > machine.max_kept_elements
        and min(map(hint, whole.extent)) >= _MIN_BLOCKS * block
        and at_most(1, whole.extent[0])
    )
    bands = _causal_bands(whole, machine.gemm_rows)
    return _joined([_in_blocks(band, block) if is_long else band.attend()[:2] for band in bands])


def _causal_bands(whole: Tile, least: int) -> list[Tile]:
    """Bands of at least `least` queries, each without the keys that none of them sees."""
    queries, keys = whole.extent
    if not (whole.form.causal and isinstance(queries, int) and isinstance(keys, int) and 2 * least <= queries <= keys):
        return [whole]
    count = min(_MAX_BANDS, queries // least)
    edges = pairwise(queries * band // count for band in range(count + 1))
    return [_first_keys(_sliced(whole, start, stop - start), keys - queries + stop) for start, stop in edges]


def _in_blocks(tile: Tile, block: int) -> Sequence[Node]:
    """A loop over blocks of queries. With a fixed number of them, the rest make one more block after it.

    With a dynamic number, the last block overhangs: its reads are clamped, and its extra rows are dropped.
    """
    queries = tile.shape[-2]
    steps = queries // block if isinstance(queries, int) else (queries + block - 1) // block

    def one_block(xs: list[Node]) -> Sequence[Node]:
        own, start = _with_operands(tile, xs[:-1]), clamp.bind([mul(xs[-1], block)], 0, (steps - 1) * block)
        return _with_queries(own, start, lambda x: _rows_at(x, add(start, iota(block)))).attend()[:2]

    operands = _operands(tile)
    body = build_graph([*types_of(operands), Type((), int64)], lambda xs: _checkpointed(one_block, xs))
    stacks = scan.apply([*operands, iota(steps)], body, len(operands), 0, steps, False)
    results = [reshape(move_axis(x, 0, len(x.shape) - 3), (*x.shape[1:-2], steps * block, x.shape[-1])) for x in stacks]
    if not isinstance(queries, int):
        return [_rows_at(x, iota(queries)) for x in results]
    if not queries % block:
        return results
    rest = queries % block
    last = _checkpointed(lambda xs: _sliced(_with_operands(tile, xs), queries - rest, rest).attend()[:2], operands)
    return _joined([results, last])


def _checkpointed(function: Callable[[list[Node]], Sequence[Node]], operands: Sequence[Node]) -> list[Node]:
    return checkpoint.apply(operands, build_graph(types_of(operands), function), ())


def _joined(parts: Sequence[Sequence[Node]]) -> list[Node]:
    """The results for all the queries, from those of each part."""
    return [concatenate(pieces, len(pieces[0].shape) - 2) for pieces in zip(*parts)]


def _operands(tile: Tile) -> list[Node]:
    return [tile.q, tile.k, tile.v, tile.start, *tile.arguments, *filter(None, [tile.lengths, tile.seed])]


def _with_operands(tile: Tile, operands: Sequence[Node]) -> Tile:
    q, k, v, start, *arguments = operands
    seed = arguments.pop() if tile.seed else None
    lengths = arguments.pop() if tile.lengths else None
    return tile._replace(q=q, k=k, v=v, start=start, arguments=arguments, lengths=lengths, seed=seed)


def _with_queries(tile: Tile, start: Node, rows_of: Callable[[Node], Node]) -> Tile:
    arguments = [rows_of(x) if _varies(x, -2) else x for x in tile.arguments]
    return tile._replace(q=rows_of(tile.q), arguments=arguments, start=add(tile.start, start))


def _sliced(tile: Tile, start: int, count: int) -> Tile:
    return _with_queries(tile, size_value(start), lambda x: _along(x, -2, start, count))


def _first_keys(tile: Tile, count: int) -> Tile:
    arguments = [_along(x, -1, 0, count) if _varies(x, -1) else x for x in tile.arguments]
    return tile._replace(k=_along(tile.k, -2, 0, count), v=_along(tile.v, -2, 0, count), arguments=arguments)


def _varies(x: Node, axis: int) -> bool:
    """Whether `x` is not broadcast along an axis of the scores, counted from the end."""
    return len(x.shape) >= -axis and not same(x.shape[axis], 1)


def _along(x: Node, axis: int, start: Size, count: Size) -> Node:
    return slice_.along(x, len(x.shape) + axis, start, count)


def _rows_at(x: Node, positions: Node) -> Node:
    axis = len(x.shape) - 2
    return move_axis(gather(move_axis(x, axis, 0), [positions]), 0, axis)
