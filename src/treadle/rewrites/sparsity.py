"""Row-sparse values: those whose rows are all one *background* row, except where a scatter has written.

The gradient of an embedding is one, and so is whatever is computed from it row by row. Such a value can be computed
on the background and on the written rows alone, with the same arithmetic in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from treadle.ir.dtypes import int64, uint32
from treadle.ir.graph.graph import by_serial
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape, Size, at_most, hint, product, same
from treadle.primitives.arithmetic import maximum, minimum, sub
from treadle.primitives.cumulative import cumulative_sum, delayed
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.indexing import Scatter, concatenate, gather, scatter
from treadle.primitives.logic import eq, ne
from treadle.primitives.reductions import Reduction
from treadle.primitives.sorting import sorting_order
from treadle.primitives.views import broadcast, full, reshape, size_value, slice_

#: What working by rows costs, in elements of a dense pass: once, for each index, and for each element of its row.
_FIXED_COST, _INDEX_COST, _ELEMENT_COST = 1 << 15, 64, 4


def row_operands(node: Node) -> list[int] | None:
    """The positions of the operands whose row `i` goes into the node's row `i` alone. Every row reads the others.

    None if the node mixes rows. A scatter into rows counts as a function of its array.
    """
    op, inputs = node.op, node.inputs
    if not (node.shape and inputs):
        return None
    if isinstance(op, Elementwise) or op is broadcast:
        return [n for n, x in enumerate(inputs) if len(x.shape) == len(node.shape) and not same(x.shape[0], 1)]
    if isinstance(op, Reduction) or op is reshape:
        return [0] if inputs[0].shape and same(inputs[0].shape[0], node.shape[0]) else None
    return [0] if isinstance(op, Scatter) and len(inputs) == 3 else None


def row_cone(root: Node, is_leaf: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes that the root is computed from row by row, in order, and ending with itself."""
    found, stack = {root}, [root]
    while stack:
        node = stack.pop()
        fresh = set() if is_leaf(node) else {node.inputs[n] for n in row_operands(node) or ()} - found
        found |= fresh
        stack += fresh
    return sorted(found, key=by_serial)


def on_rows(node: Node, values: dict[Node, Node], height: Size) -> Node:
    """The node's operation on `height` other rows, which `values` has for each of its row operands."""
    positions = row_operands(node) or ()
    operands = [values[x] if n in positions else x for n, x in enumerate(node.inputs)]
    attrs = ((height, *node.shape[1:]),) if node.op in (reshape, broadcast) else node.attrs
    return node.op.bind(operands, *attrs)


def background(sparse: Node) -> Node:
    """The row that a row-sparse value has wherever no scatter wrote, with a first axis of size 1."""
    values: dict[Node, Node] = {}
    for node in row_cone(sparse):
        values[node] = values[node.inputs[0]] if isinstance(node.op, Scatter) else on_rows(node, values, 1)
    return values[sparse]


class Sparsity:
    """Which nodes are row-sparse. It is shown each node after its operands."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        #: The scatters behind each row-sparse node. There are none behind a broadcast row.
        self.scatters: dict[Node, tuple[Node, ...]] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        positions = row_operands(node)
        if positions is not None and all(node.inputs[n] in self.scatters for n in positions):
            found = [link for n in positions for link in self.scatters[node.inputs[n]]]
            self.scatters[node] = tuple(dict.fromkeys([*found, node] if isinstance(node.op, Scatter) else found))

    def few_scatters(self, node: Node) -> tuple[Node, ...]:
        """The scatters behind a node, if they write so few rows that it pays to work by rows. Otherwise none."""
        if not (scatters := self.scatters.get(node)):
            return ()
        height, width = hint(node.shape[0]), hint(product(scatters[0].shape[1:]))
        count = sum(hint(product(index.shape)) for index in {link.inputs[2] for link in scatters})
        return scatters if _FIXED_COST + count * (_INDEX_COST + _ELEMENT_COST * width) <= height * width else ()

    def is_one_gradient(self, node: Node) -> bool:
        """Whether a node has few scatters, all in one chain. A sum of several chains could grow with every step."""
        return sum(not self.scatters[link.inputs[0]] for link in self.few_scatters(node)) == 1


class WrittenRows:
    """The rows that some scatters write, coalesced.

    `indices` names each of those rows once. Its length must not depend on values, so it has an entry for each update,
    and the spare ones are out of range.
    """

    def __init__(self, scatters: Sequence[Node]) -> None:
        self.scatters, height = scatters, scatters[0].shape[0]
        targets = {_target(link): _places(*_target(link), height) for link in scatters}
        places = concatenate(list(targets.values()), 0)
        (self.count,) = places.shape
        #: The value of each node in these rows, as far as it has been recorded.
        self.values: dict[Node, Node] = {}
        first = scatters[0]
        if len(scatters) == 1 and first.op is scatter and first.attrs[0]:  # they are coalesced already
            self.indices, self.values[first] = places, reshape(first.inputs[1], (self.count, *first.shape[1:]))
            return
        self.indices, slots = _unique(places, height)
        starts = accumulate((x.shape[0] for x in targets.values()), initial=0)
        self._slots = {
            key: slice_.along(slots, 0, start, x.shape[0]) for (key, x), start in zip(targets.items(), starts)
        }

    def of(self, root: Node) -> Node:
        """`root[indices]`, computed from those rows of its operands."""

        def is_leaf(node: Node) -> bool:
            return node in self.values or (isinstance(node.op, Scatter) and node not in self.scatters)

        for node in row_cone(root, is_leaf):
            if node in self.values:
                continue
            if is_leaf(node) or row_operands(node) is None:
                self.values[node] = gather(node, [self.indices])
            elif isinstance(node.op, Scatter):
                base, updates, index = node.inputs
                slots = reshape(self._slots[_target(node)], index.shape)
                self.values[node] = node.op.bind([self.values[base], updates, slots], False, False)
            else:
                self.values[node] = on_rows(node, self.values, self.count)
        return self.values[root]


def _target(link: Node) -> tuple[Node, bool]:
    """A scatter's index, and whether it is padded."""
    return link.inputs[2], link.attrs[1]


def _places(index: Node, is_padded: bool, height: Size) -> Node:
    """The row that each update lands in, or `height` for one that is dropped."""
    flat = reshape(index, (product(index.shape),))
    nearest = minimum(maximum(flat, 0), height - 1)
    return select(eq(nearest, flat), flat, height) if is_padded else nearest


def _unique(places: Node, height: Size) -> tuple[Node, Node]:
    """The distinct places followed by copies of `height`, and where among those each place is."""
    order = sorting_order(cast.to(places, uint32) if at_most(height, 2**32 - 1) else places)
    ascending = gather(places, [order])
    is_new = ne(add(ascending, 1), delayed(add(ascending, 1), 0))
    ranks = sub(cumulative_sum(cast.to(is_new, int64), 0), 1)
    distinct = scatter(broadcast(size_value(height), places.shape), ascending, [ranks])
    return distinct, scatter(full(places.shape, 0, int64), ranks, [order], unique=True)


class Compact(NamedTuple):
    """A row-sparse value as small arrays. In that form it can be passed to a call, whose body expands it."""

    background: Node
    indices: Node
    rows: Node

    @classmethod
    def of(cls, node: Node, written: WrittenRows) -> Compact:
        return cls(background(node), written.indices, written.of(node))

    def expanded(self, shape: Shape) -> Node:
        return scatter(broadcast(self.background, shape), self.rows, [self.indices], unique=True, padded=True)


def compacted(node: Node) -> Compact | None:
    """A pending value in compact form, if it is row-sparse enough for that to pay. The caller holds the edges lock."""
    if hint(product(node.shape)) < _FIXED_COST or not (scatters := Sparsity(row_cone(node)).few_scatters(node)):
        return None
    return Compact.of(node, WrittenRows(scatters))
