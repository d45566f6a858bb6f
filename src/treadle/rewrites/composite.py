"""Composites: operations that stay one node until the compiler chooses an algorithm for them.

A subclass declares its `name`, `infer_results` and `decompose`. Every other rule follows from the decomposition, and
may be overridden. The default derivatives and batching are composites too (`DeferredTransform`), so they work on
whichever algorithm the compiler picks later: the tangent of an operation that runs in blocks is computed in blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias

from treadle.ir.dtypes import accumulator, is_inexact
from treadle.ir.graph.graph import Graph, build_graph, map_bodies, replay, rewrite
from treadle.ir.graph.node import Bundle, NDArray, Node, Type, reapply_with
from treadle.ir.shapes.sizes import Size
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.cotangents import widened
from treadle.rewrites.derived import Linearized, or_zeros, scatter_by, types_of, with_tangents
from treadle.rewrites.guarding import guarded
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.nested import Nested, Pullback, Run
from treadle.rewrites.while_loop import Mask

#: Records a composite's results in terms of other operations, given its operands.
Algorithm: TypeAlias = Callable[[Sequence[Node]], Sequence[Node]]


class Composite(Nested):
    """An operation that is defined by its decomposition. Record one with `apply(inputs, *attrs)`. If its decomposition
    holds a check, set `can_fail` and `has_effect`."""

    is_opaque = False

    def decompose(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> Sequence[Node]:
        """The results in terms of primitives and other composites. This is what the operation means."""
        raise NotImplementedError(self.name)

    def decomposition(self, node: Node) -> Graph:
        return build_graph(types_of(node.inputs), lambda inputs: self.decompose(inputs, *node.attrs))

    def reference(self, node: Node, run: Run, *operands: NDArray) -> list[NDArray]:
        return run(inline_calls(self.decomposition(node)), operands)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        return guarded(self.decomposition(node), inputs, active)

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        return [*self.apply(inputs, *attrs)]

    def tangents(
        self, inputs: Sequence[Node], results: Sequence[Node], tangents: Sequence[Node | None], /, *attrs: Any, **_: Any
    ) -> Sequence[Node | None]:
        """The forward-mode rule: the results' tangents, from those of the operands. None stands for zero."""
        found = jvp_of.of(self, attrs, [*inputs, *filter(None, tangents)], _given(tangents))
        return scatter_by([is_inexact(x.dtype) for x in results], found)

    def cotangents(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        active: Mask,
        /,
        *attrs: Any,
        **_: Any,
    ) -> Sequence[Node | None]:
        """The reverse-mode rule: the cotangents of the `active` operands, from those of the results."""
        operands = [*inputs, *filter(None, cotangents)]
        return scatter_by(active, vjp_of.of(self, attrs, operands, active, _given(cotangents)))

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        return [(x, True) for x in vmap_of.of(self, node.attrs, inputs, mapped)]

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        assert isinstance(node, Bundle)
        results, active = node.all_results(), self._differentiated(node, _given(tangents))
        tangents = scatter_by(active, compress(tangents, active))
        return results, [*self.tangents(inputs, results, tangents, *node.attrs)]

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        assert isinstance(node, Bundle)
        results, attrs, active = node.all_results(), node.attrs, self._differentiated(node, active)
        return results, lambda cotangents: [*self.cotangents(inputs, results, cotangents, active, *attrs)]

    def _differentiated(self, node: Node, active: Mask) -> Mask:
        positions = range(len(active))[self.differentiated_operands(node)]
        return tuple([is_active and position in positions for position, is_active in enumerate(active)])


def _given(derivatives: Sequence[Node | None]) -> Mask:
    return tuple([x is not None for x in derivatives])


class DeferredTransform(Composite):
    """A transform of the composite `op`, put off until it is known which algorithm computes that."""

    def of(self, op: Composite, attrs: tuple[Any, ...], inputs: Sequence[Node], *masks: Mask) -> list[Node]:
        if op.has_effect:  # predication must be able to see its checks
            return [*self.decompose(inputs, op, attrs, *masks)]
        return self.apply(inputs, op, attrs, *masks)

    def transform(self, algorithm: Algorithm, inputs: Sequence[Node], /, *masks: Any, **_: Any) -> list[Node]:
        """Record the transform of one algorithm for `op`."""
        raise NotImplementedError(self.name)

    def decompose(self, inputs: Sequence[Node], op: Composite, attrs: tuple[Any, ...], *masks: Mask) -> list[Node]:
        return self.transform(lambda operands: op.decompose(operands, *attrs), inputs, *masks)

    def label(self, node: Node) -> str:
        return f"{self.name}({node.attrs[0].name})"


class Jvp(DeferredTransform):
    """Maps the operands, and the tangents of the `active` ones, to the tangents of the inexact results."""

    name = "jvp"
    attr_names = ("op", "attrs", "active")

    def infer_results(self, inputs: Sequence[Node], op: Composite, attrs: tuple[Any, ...], active: Mask) -> list[Type]:
        return [x for x in op.infer_results(inputs[: len(active)], *attrs) if is_inexact(x.dtype)]

    def transform(self, algorithm: Algorithm, inputs: Sequence[Node], active: Mask) -> list[Node]:
        graph = build_graph(types_of(inputs[: len(active)]), algorithm)
        inexact = tuple([is_inexact(x.dtype) for x in graph.outputs])
        return replay(with_tangents(graph, active, inexact)[0], inputs)[len(inexact) :]


class Vjp(DeferredTransform):
    """Maps the operands, and the cotangents of the `given` results, to the wide cotangents of the `active` operands."""

    name = "vjp"
    attr_names = ("op", "attrs", "active", "given")

    def infer_results(
        self, inputs: Sequence[Node], op: Composite, attrs: tuple[Any, ...], active: Mask, given: Mask
    ) -> list[Type]:
        return [Type(x.shape, accumulator(x.dtype)) for x in compress(inputs, active)]

    def transform(self, algorithm: Algorithm, inputs: Sequence[Node], active: Mask, given: Mask) -> list[Node]:
        """The forward pass is recorded again. Where the first one is in the same graph, CSE merges the two."""
        operands, cotangents = inputs[: len(active)], inputs[len(active) :]
        linearized = Linearized(build_graph(types_of(operands), algorithm), active, given)
        backward, saved = linearized.backward(given), [*operands, *replay(linearized.forward, operands)]
        found = replay(backward.graph, [*map(widened, cotangents), *(saved[position] for position in backward.saved)])
        return list(map(widened, or_zeros(scatter_by(backward.nonzero, found), operands, active)))


class Vmap(DeferredTransform):
    """The `mapped` operands, and all the results, have a batch as their first axis."""

    name = "vmap"
    attr_names = ("op", "attrs", "mapped")

    def infer_results(self, inputs: Sequence[Node], op: Composite, attrs: tuple[Any, ...], mapped: Mask) -> list[Type]:
        size, lane = self._lane(inputs, mapped)
        types = op.infer_results(build_graph(lane, list).inputs, *attrs)
        return [Type((size, *shape), dtype) for shape, dtype in types]

    def transform(self, algorithm: Algorithm, inputs: Sequence[Node], mapped: Mask) -> list[Node]:
        size, lane = self._lane(inputs, mapped)
        graph = build_graph(lane, algorithm)
        return replay(batched_graph(graph, mapped, size, (True,) * len(graph.outputs))[0], inputs)

    @staticmethod
    def _lane(inputs: Sequence[Node], mapped: Mask) -> tuple[Size, list[Type]]:
        """The size of the batch, and the types of one lane's operands."""
        types = [Type(x.shape[1:], x.dtype) if is_mapped else x.type for x, is_mapped in zip(inputs, mapped)]
        return inputs[mapped.index(True)].shape[0], types


jvp_of, vjp_of, vmap_of = Jvp(), Vjp(), Vmap()


def decomposed(graph: Graph, keeps: Callable[[Node], bool]) -> Graph:
    """The graph with decompositions for its composites, at any depth, apart from those that it `keeps`."""

    def is_due(node: Node) -> bool:
        return isinstance(node.op, Composite) and not keeps(node)

    def rule(node: Node, inputs: list[Node]) -> Any:
        if isinstance(node.op, Composite) and is_due(node):
            return replay(node.op.decomposition(node), inputs, rule)
        return reapply_with(node.op, inputs, map_bodies(node.attrs, lambda body: decomposed(body, keeps)))

    return rewrite(graph, rule) if any(map(is_due, graph.nodes())) else graph
