"""The algorithms that sort with `quicksort`, on a backend that has it.

values, in a short row    one quicksort
values, in a long row     a sample sort: splitters, a distribution into buckets, and a quicksort of each
positions                 either of those, on words that hold a key above its position
positions of bytes        a counting sort
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.choosers import chooser
from treadle.compiler.routines.counting_sort import count_bytes, order_bytes
from treadle.compiler.routines.quicksort import (
    CYCLES_PER_KEY,
    MAX_BUCKETS,
    break_ties,
    cached_bytes,
    distribute,
    quicksort,
)
from treadle.ir.dtypes import KIND, accumulator, bool_, float64, int32, int64, uint8, uint32, uint64
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import hint, larger, product
from treadle.primitives.arithmetic import mul, sub
from treadle.primitives.elementwise import bitcast, cast, select
from treadle.primitives.indexing import gather_along
from treadle.primitives.logic import and_, eq, not_, or_, shift_left, shift_right, xor
from treadle.primitives.reductions import reduce_max, reduce_min
from treadle.primitives.sorting import sort_keys, sorting_order
from treadle.primitives.views import full, iota, move_axis, size_value, slice_
from treadle.rewrites.selection import sorted_values

#: The keys that are drawn for each bucket. Its size then varies by a quarter.
_OVERSAMPLING = 16
#: The golden ratio in 31 bits, whose multiples keep the sample out of step with any period in the row.
_GOLDEN = 0x4F1BBCDD
#: A selection leaves most buckets alone, so more than this many would cost more partitions than they save.
_SELECTION_BUCKETS = 8
#: Bytes are sorted by counting, unless this many rows of them fit in L1. Then the counts would outnumber them.
_COUNTED_ROWS = 128
#: In a row of no more bytes than this, positions are found soonest by comparing every pair of keys.
_SHORT_ROW_BYTES = 64


@chooser(sorted_values)
def _choose(backend: Capabilities, inputs: Sequence[Node], axis: int, descending: bool) -> Sequence[Node]:
    if quicksort not in backend.routines:
        return sorted_values.decompose(inputs, axis, descending)
    dtype, last = inputs[0].dtype, len(inputs[0].shape) - 1
    wide = accumulator(dtype) if KIND[dtype] == "f" else dtype if dtype.itemsize >= 4 else int32
    rows, *ranks = (move_axis(x, axis, last) for x in inputs)
    return [move_axis(cast.to(_sorted(backend.machine, cast.to(rows, wide), descending, *ranks), dtype), last, axis)]


def _part_size(machine: Machine, rows: Node) -> int | None:
    """The keys in a task, if a row should be several: to fit the cache, or because threads would be left idle."""
    *batch, length = map(hint, rows.shape)
    cached = max(cached_bytes(machine) // rows.dtype.itemsize, 1)
    worthwhile = max(machine.dispatch_cycles // CYCLES_PER_KEY, 2)
    if product(batch) < 2 * machine.threads and machine.threads > 1 and length >= 8 * worthwhile:
        return min(cached, max(length // (4 * machine.threads), worthwhile))
    return cached if length > 8 * cached else None


def _sorted(machine: Machine, rows: Node, descending: bool, *ranks: Node) -> Node:
    chunk, last, length = _part_size(machine, rows), len(rows.shape) - 1, rows.shape[-1]
    if chunk is None:
        return quicksort.bind([rows, *ranks], descending, bool(ranks))
    buckets = min(1 << (hint(length) // chunk).bit_length(), _SELECTION_BUCKETS if ranks else MAX_BUCKETS)
    fractions = and_(mul(iota(buckets * _OVERSAMPLING), _GOLDEN), 2**31 - 1)
    sample = gather_along(rows, shift_right(mul(fractions, size_value(length)), 31), last)
    sample = quicksort.bind([sample], descending, False)
    splitters = slice_.along(sample, last, _OVERSAMPLING - 1, buckets, _OVERSAMPLING)
    records = distribute.bind([rows, splitters], chunk, descending)
    return quicksort.bind([rows, records, splitters, *ranks], descending, bool(ranks))


def is_short(x: Node, axis: int) -> bool:
    return hint(x.shape[axis]) * max(x.dtype.itemsize, 4) <= _SHORT_ROW_BYTES


def stable_order(backend: Capabilities, rows: Node, descending: bool) -> Node:
    """The positions that sort the last axis, stably."""
    machine, length = backend.machine, hint(rows.shape[-1])
    if quicksort not in backend.routines or is_short(rows, -1):
        return sorting_order(rows, descending)
    keys = not_(sort_keys(rows)) if descending else sort_keys(rows)
    if rows.dtype.itemsize == 1 and length * _COUNTED_ROWS >= machine.l1_budget:
        parts = min(_parts(machine, keys), 4 * machine.threads)
        octets = cast.to(xor(keys, 0x80) if KIND[rows.dtype] == "i" else keys, uint8)
        return order_bytes.bind([octets, count_bytes.bind([octets], parts)], parts)
    if keys.dtype is uint32:
        words = _sorted_words(machine, cast.to(keys, uint64), 32)
        return cast.to(and_(words, 2**32 - 1), int64)
    return _order_of_long_keys(machine, keys)


def _parts(machine: Machine, rows: Node) -> int:
    size = _part_size(machine, rows)
    return hint(rows.shape[-1]) // size if size else 1


def _sorted_words(machine: Machine, keys: Node, position_bits: Node | int) -> Node:
    return _sorted(machine, or_(shift_left(keys, position_bits), cast.to(iota(keys.shape[-1]), uint64)), False)


def _order_of_long_keys(machine: Machine, keys: Node) -> Node:
    """Sort by as many high bits as fit beside a position, and then break the ties."""
    last_position = cast.to(size_value(larger(keys.shape[-1] - 1, 1)), float64)
    bits = sub(shift_right(bitcast.to(last_position, uint64), 52), 1022)  # its exponent
    high, is_exact = shift_right(keys, bits), full((*keys.shape[:-1], 1), False, bool_)
    if (parts := _parts(machine, keys)) > 1:  # keys that lie close together would tie in runs too long for one thread
        least, greatest = (reduce(keys, [len(keys.shape) - 1]) for reduce in (reduce_min, reduce_max))
        spread = sub(greatest, least)
        is_exact = eq(shift_right(shift_left(spread, bits), bits), spread)
        high = select(is_exact, sub(keys, least), high)
    return break_ties.bind([_sorted_words(machine, high, bits), keys, is_exact], parts)
