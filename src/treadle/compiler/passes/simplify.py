"""Rewrites that keep every value, NaN, infinities and signed zeros included, but for the order of additions.

That order may change in a matrix product or a reduction: `(a @ b).T` becomes `b.T @ a.T`, which is blocked differently.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.compiler.passes.bounds_checks import without_needless_checks
from treadle.compiler.passes.deferred_products import expanded_scan
from treadle.compiler.passes.padded_sums import as_concatenation
from treadle.compiler.passes.sparse_updates import with_sparse_updates
from treadle.ir.graph.graph import Graph, map_bodies, reachable, rewrite
from treadle.ir.graph.leaves import Literal, constant
from treadle.ir.graph.node import Bundle, Node, next_serial, reapply, result
from treadle.ir.shapes.sizes import at_most
from treadle.primitives.arithmetic import mul
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.indexing import concatenate, scatter_chain
from treadle.primitives.matmul import matmul, transposed
from treadle.primitives.views import broadcast, full, inverse_permutation, iota, replaced, reshape, slice_, transpose
from treadle.rewrites.composite import Composite
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.nested import Nested
from treadle.rewrites.predication import predicated
from treadle.rewrites.scan import scan

#: NumPy and generated code agree exactly on primitives this cheap, so folding them changes nothing.
_EXACT_COST = 8


def simplify(graph: Graph) -> Graph:
    graph = simplify_inlined(inline_calls(graph))
    unchecked = without_needless_checks(graph)
    # What no longer has a check can be hoisted out of its loop.
    has_more = unchecked is not graph and any(isinstance(node, Bundle) for node in graph.body)
    graph = simplify_inlined(unchecked) if has_more else unchecked
    sparse = with_sparse_updates(graph, _Builder().absorb)
    return graph if sparse is graph else simplify_inlined(sparse)


def simplify_inlined(graph: Graph) -> Graph:
    """`simplify`, for a graph that has no calls and whose nodes have their full names."""
    is_due = any(isinstance(node, Bundle) for node in graph.body)
    while is_due:  # each step may bring nodes out of a nested graph
        graph = rewrite(graph, _expand)
        graph = graph if _has_compounds(graph) else _pruned(graph)
        is_due = _has_compounds(graph)
    uses = Counter([operand for node in graph.body for operand in node.inputs] + list(graph.outputs))
    builder = _Builder()

    def rule(node: Node, inputs: list[Node]) -> Any:
        if isinstance(node.op, Composite) and not node.op.has_effect:
            return builder.record_composite(node.op, inputs, node.attrs)
        if isinstance(node.op, Nested):
            return node.op.apply(inputs, *map_bodies(node.attrs, simplify_inlined))
        if node.op is transpose and _transposes_product(node, uses) and _uncast(inputs[0]).op is matmul:
            start = next_serial()
            left, right = _uncast(inputs[0]).inputs
            return builder.absorb(cast.to(matmul(transposed(right), transposed(left)), node.dtype), start)
        return builder.record(node, inputs)

    return rewrite(graph, rule)


def _has_compounds(graph: Graph) -> bool:
    return any(isinstance(node.op, Nested) and node.op.expands(node.attrs) for node in graph.body)


def _expand(node: Node, inputs: list[Node]) -> Any:
    op = node.op
    if op is scan:
        return expanded_scan(inputs, node.attrs)
    return (
        op.expanded(inputs, node.attrs) if isinstance(op, Nested) and op.expands(node.attrs) else reapply(node, inputs)
    )


def _pruned(graph: Graph) -> Graph:
    used = {(node.inputs[0], node.attrs[0]) for node in graph.body if node.op is result}

    def rule(node: Node, inputs: list[Node]) -> Any:
        if not (isinstance(node, Bundle) and isinstance(node.op, Nested)):
            return reapply(node, inputs)
        return node.op.pruned(inputs, node.attrs, [(node, position) in used for position in range(len(node.types))])

    return rewrite(graph, rule)


def _transposes_product(node: Node, uses: Counter[Node]) -> bool:
    """Whether this is the only use of a matrix, and `.mT`. If that is `a @ b`, then `b.mT @ a.mT` needs no copy."""
    (operand,), (*batch, second_last, last) = node.inputs, node.attrs[0]
    is_sole = uses[operand] == uses[_uncast(operand)] == 1
    return is_sole and [*batch, last, second_last] == list(range(len(node.shape)))


def _uncast(x: Node) -> Node:
    return x.inputs[0] if x.op is cast else x


class _Builder:
    """Records each operation in its simplest form, and only once, which is common subexpression elimination."""

    def __init__(self) -> None:
        self.recorded: dict[tuple[Any, ...], Node] = {}
        self.bundles: dict[tuple[Any, ...], list[Node]] = {}

    def record_composite(self, op: Composite, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> list[Node]:
        if (key := (op, attrs, *inputs)) not in self.bundles:
            self.bundles[key] = op.apply(inputs, *map_bodies(attrs, simplify_inlined))
        return self.bundles[key]

    def record(self, like: Node, inputs: Sequence[Node]) -> Node:
        key = (like.op, like.attrs, *inputs)
        if (found := self.recorded.get(key)) is None:
            node = reapply(like, inputs)
            simpler = _general_rule(node) or like.op.simplify(inputs, *like.attrs)
            found = self.recorded[key] = node if simpler is None else self.absorb(simpler, node.serial)
        return found

    def absorb(self, node: Node, start: int) -> Node:
        """Record the nodes that a rule has made since `start`."""
        recorded: dict[Node, Node] = {}
        for made in reachable([node], lambda other: other.serial >= start):
            recorded[made] = self.record(made, [recorded.get(x, x) for x in made.inputs])
        return recorded.get(node, node)


def _general_rule(node: Node) -> Node | None:
    op, inputs = node.op, node.inputs
    if 0 in node.shape:
        return None if op is broadcast and inputs[0].op is constant else full(node.shape, 0, node.dtype)
    if op is transpose:
        return _scattered_in_place(node)
    if op is slice_ and inputs[0].op is concatenate:
        return _from_one_part(node)
    if not isinstance(op, Elementwise):
        return None
    if op is select and (updated := predicated(*inputs)):
        return updated
    if op is add and (joined := as_concatenation(node)):
        return joined
    # Work on broadcast operands is done before they are broadcast.
    compact = [_unbroadcast(operand) for operand in inputs]
    if compact != list(inputs):
        return broadcast(op.bind(compact, *node.attrs), node.shape)
    if all(operand.op is constant for operand in inputs):
        if op.cost > _EXACT_COST:
            return None
        with np.errstate(all="ignore"):
            return constant.bind((), Literal(op.reference(node, *(x.attrs[0].array for x in inputs))))
    return mul(inputs[1], inputs[0]) if op is mul and inputs[0].op is constant else None


def _from_one_part(node: Node) -> Node | None:
    """A slice of a concatenation as a slice of one of its parts, if it lies within one."""
    (joined,), (starts, steps, shape) = node.inputs, node.attrs
    axis, offsets = joined.attrs
    ends = starts[axis], starts[axis] + steps[axis] * (shape[axis] - 1)
    for part, offset in zip(joined.inputs, offsets):
        if all(at_most(offset, end) and at_most(end + 1, offset + part.shape[axis]) for end in ends):
            return slice_(part, replaced(starts, axis, starts[axis] - offset), steps, shape)
    return None


def _scattered_in_place(node: Node) -> Node | None:
    """Move the scatters between a transpose and its inverse, as `vmap` makes for a ref, onto the array itself."""
    (axes,), (base, chain) = node.attrs, scatter_chain(node.inputs[0])
    if not 0 < len(chain) <= 16 or base.op is not transpose or list(base.attrs[0]) != inverse_permutation(axes):
        return None
    x = base.inputs[0]
    for step in chain:
        _, updates, *indices = step.inputs
        whole = base.shape[len(indices) :]
        positions = [reshape(index, index.shape + (1,) * len(whole)) for index in indices]
        positions += [iota(size, len(whole) - 1 - axis) for axis, size in enumerate(whole)]
        x = step.op.bind([x, updates, *(positions[axis] for axis in axes)], *step.attrs)
    return x


def _unbroadcast(node: Node) -> Node:
    if node.op is broadcast or (node.op is reshape and node.inputs[0].shape == ()):
        return node.inputs[0]
    return node
