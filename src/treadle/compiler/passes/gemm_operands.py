"""Choosing how each GEMM gets its operands.

    matmul(cast(x), cast(w))   becomes   matmul(x, w), which converts them as it reads them
    matmul(x, w)               becomes   matmul(x, pack(w)), if w stays the same from step to step or from call to call
    matmul(x, w)               becomes   a sum of products, if w is tiny, or an unrolled routine, if both are small

The packing is then hoisted out of its loop, and out of the call by `prologue.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.prologue import sole_sources
from treadle.compiler.routines.gemm import mixed_matmul, pack
from treadle.compiler.routines.microkernels import FEW_ROWS, CacheBlocks, Microkernel, microkernel_for
from treadle.compiler.routines.small_matrices import Method, SmallProducts, small_matmul
from treadle.ir.dtypes import int16, is_float
from treadle.ir.graph.graph import Graph, bodies, map_bodies, rewrite
from treadle.ir.graph.node import Node, Type, reapply, reapply_with
from treadle.ir.shapes.sizes import hint, product, same, same_shape
from treadle.primitives.elementwise import cast
from treadle.primitives.matmul import by_summation, matmul
from treadle.primitives.reductions import MAX_UNROLLED
from treadle.primitives.views import broadcast, reshape, transpose
from treadle.primitives.windows import windows
from treadle.rewrites.grid import primitive as grid
from treadle.rewrites.while_loop import While, invariants


def with_gemm_operands(graph: Graph, backend: Capabilities, constants: Collection[int]) -> Graph:
    """`constants` are the positions of the inputs that are expected to be the same in the next call."""
    chooser = _Chooser(backend)
    return chooser.rewritten(graph, chooser.packed_for_calls(graph, constants))


def narrow_source(x: Node) -> Node:
    """The same view of what `x` is widened from, or else `x`."""
    *views, base = views_of(x)
    if base.op is not cast or base.inputs[0].dtype.itemsize >= base.dtype.itemsize:
        return x
    x = base.inputs[0]
    for view in reversed(views):
        x = reapply(view, [x])
    return x


class _Operands(NamedTuple):
    left: Node
    right: Node
    kernel: Microkernel


class _Chooser:
    def __init__(self, backend: Capabilities) -> None:
        self.machine, self.can_mix = backend.machine, mixed_matmul in backend.routines
        self.room = self.machine.max_packed_bytes * self.can_mix

    def operands(self, left: Node, right: Node) -> _Operands:
        """The operands as narrow as they can be read, and the microkernel for those."""
        a, b = narrow_source(left), narrow_source(right)
        kernel = microkernel_for(self.machine, left.dtype, a.dtype, b.dtype)
        if a.dtype is not kernel.operand and any(view.op is windows for view in views_of(a)):
            a, kernel = left, microkernel_for(self.machine, left.dtype, left.dtype, b.dtype)  # it is never packed
        return _Operands(a, b, kernel)

    def packed_for_calls(self, graph: Graph, constants: Collection[int]) -> set[Node]:
        """The right operands to keep packed between calls. A weight that is needed in two layouts is being trained."""
        sources, uses = sole_sources(graph, constants), defaultdict[Node, list[Node]](list)
        for node in graph.body:
            if node.op is matmul and (source := sources.get(node.inputs[1])):
                uses[source].append(node)
        gains = [nodes for source, nodes in uses.items() if len({x.inputs[1] for x in nodes}) == 1]
        candidates = [node for nodes in gains for node in nodes if self._gains(node, sources[node.inputs[1]])]
        return self._that_fit(sorted(candidates, key=lambda node: hint(node.shape[-2])), sources)

    def _gains(self, node: Node, source: Node) -> bool:
        """Whether packed weights are worth their memory. A few rows read them as quickly where they lie."""
        (k, n), nr = node.inputs[1].shape[-2:], CacheBlocks.of(self.machine).nr(node.dtype)
        views = views_of(narrow_source(node.inputs[1]))
        is_in_panels = same_shape(source.shape, (n // nr, k, nr))
        if views[-1] is not source or (not is_in_panels and any(map(_merges_apart, views))):
            return True  # a call would have to compute them, or to copy them
        is_small = hint(product((*node.shape, k))) < 8 * self.machine.dispatch_cycles
        return hint(node.shape[-2]) > FEW_ROWS and not (is_in_panels or is_small)

    def _that_fit(self, products: list[Node], sources: dict[Node, Node]) -> set[Node]:
        """Their right operands, while there is room. No float is packed wider than its source.

        Bytes are, since no microkernel here takes them as they lie.
        """
        chosen = set()
        for node in products if self.room else ():
            right = node.inputs[1]
            _, narrow, kernel = self.operands(*node.inputs)
            nbytes = hint(product(_unstacked(right).shape)) * kernel.operand.itemsize
            is_compact = kernel.operand is int16 or kernel.operand.itemsize <= sources.get(right, narrow).dtype.itemsize
            fills_vectors = 2 * hint(right.shape[-1]) > self.machine.lanes(node.dtype)
            if right not in chosen and is_compact and fills_vectors and nbytes <= self.room:
                self.room -= nbytes
                chosen.add(right)
        return chosen

    def rewritten(self, graph: Graph, packed: set[Node]) -> Graph:
        changed = {}
        for node in graph.body:
            attrs = map_bodies(node.attrs, lambda body, node=node: self._body(node, body))  # type: ignore[misc]
            if bodies(attrs) != bodies(node.attrs):
                changed[node] = attrs
        panels: dict[tuple[Node, Microkernel], Node] = {}

        def is_due(node: Node) -> bool:
            if node.op is not matmul or not is_float(node.dtype) or self._is_tiny(node) or self._is_small(node):
                return node.op is matmul
            return node.inputs[1] in packed or (self.can_mix and any(narrow_source(x) is not x for x in node.inputs))

        def rule(node: Node, inputs: list[Node]) -> Any:
            if node in changed and isinstance(node.op, While):
                return node.op.pruned(inputs, changed[node], [True] * (len(inputs) - node.attrs[1]))
            if node not in due:
                return reapply_with(node.op, inputs, changed.get(node, node.attrs))
            is_brief = hint(product((*node.shape, inputs[0].shape[-1]))) < self.machine.dispatch_cycles
            if self._is_tiny(node) or (not is_float(node.dtype) and (is_brief or not self.can_mix)):
                return by_summation(*inputs)
            if is_float(node.dtype) and self._is_small(node):
                stacks = [reshape(x, (product(x.shape[:-2]), *x.shape[-2:])) for x in inputs]
                method = Method("matmul", (Type(node.shape[-2:], node.dtype),))
                return reshape(small_matmul.apply(stacks, method)[0], node.shape)
            left, right, kernel = self.operands(*inputs)
            if node.inputs[1] not in packed:
                return mixed_matmul.bind([left, right], kernel, None)
            if (key := (node.inputs[1], kernel)) not in panels:
                panels[key] = pack.bind([_unstacked(right)], kernel, CacheBlocks.of(self.machine).nr(node.dtype))
            stacked = broadcast(panels[key], (*right.shape[:-2], *panels[key].shape[-2:]))
            return mixed_matmul.bind([left, stacked], kernel, right.shape[-1])

        due = set(filter(is_due, graph.body))
        return rewrite(graph, rule) if due or changed else graph

    def _is_tiny(self, node: Node) -> bool:
        """Whether the right operand is so small that the sums should be unrolled, and fuse with their neighbours."""
        return self.can_mix and all(isinstance(n, int) and n <= MAX_UNROLLED for n in node.inputs[1].shape[-2:])

    def _is_small(self, node: Node) -> bool:
        return self.can_mix and SmallProducts.suits(self.machine, node)

    def _body(self, node: Node, body: Graph) -> Graph:
        if node.op is grid.kernel:  # which is interpreted
            return body
        fixed = invariants(body, node.attrs[1]) if isinstance(node.op, While) else set()
        products = [x for x in body.body if x.op is matmul and x.inputs[1] in fixed]
        return self.rewritten(body, self._that_fit(products, {}))


def views_of(x: Node) -> list[Node]:
    """A chain of views, from `x` to what it is a view of."""
    chain = [x]
    while chain[-1].op.is_view:
        chain.append(chain[-1].inputs[0])
    return chain


def _merges_apart(view: Node) -> bool:
    """Whether it reshapes a transpose into fewer long axes, which as a rule no strides can describe."""
    if view.op is not reshape or view.inputs[0].op is not transpose:
        return False
    after, before = (sum(not same(size, 1) for size in x.shape) for x in (view, view.inputs[0]))
    return after < before


def _unstacked(right: Node) -> Node:
    """A stack of matrices, without the broadcast that repeats them."""
    is_repeated = right.op is broadcast and same_shape(right.inputs[0].shape[-2:], right.shape[-2:])
    return right.inputs[0] if is_repeated else right
