"""The collectives as primitives. Each is one host step for a whole tree, and linear, with another as its transpose."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from treadle.core.cells import from_shadow
from treadle.distributed import algorithms, ordering
from treadle.distributed.ending import require_in_step
from treadle.distributed.world import Intent, World
from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph, build_graph, interned
from treadle.ir.graph.node import Bundle, NDArray, Node, Type
from treadle.ir.loops.language import StageBuilder
from treadle.ir.shapes.sizes import Shape, Size
from treadle.primitives.effects import TOKEN
from treadle.primitives.views import full, move_axis
from treadle.rewrites.batching import Lanes
from treadle.rewrites.collective import Collective
from treadle.rewrites.derived import or_zeros, scatter_by, types_of
from treadle.rewrites.nested import Pullback, Run
from treadle.rewrites.while_loop import Mask


class Terms(NamedTuple):
    """What the ranks must agree on, besides the collective and the types of its arrays."""

    world: World
    #: Where each array is in its tree.
    paths: tuple[str, ...]
    root: int | None = None
    #: How it derives from the user's call, such as "backward ".
    derivation: str = ""

    def derived(self, word: str, kept: Mask) -> Terms:
        return self._replace(paths=tuple(compress(self.paths, kept)), derivation=f"{word} {self.derivation}")

    def __repr__(self) -> str:
        return f"{self.world.size} ranks" + ("" if self.root is None else f", root {self.root}")


class Exchange(Collective):
    """A collective. Its operands, and its results, are the effect token, the baton (see `ordering`) and arrays."""

    attr_names = ("body", "terms")
    transposed: Exchange

    def __init__(
        self,
        name: str,
        algorithm: Callable[[World, Sequence[NDArray], Any], list[NDArray]],
        resized: Callable[[Shape, int], Shape] = lambda shape, ranks: shape,
    ) -> None:
        self.name, self._algorithm, self._resized = name, algorithm, resized

    def __call__(self, inputs: Sequence[Node], terms: Terms) -> list[Node]:
        # Evaluation keeps the code for a compound with its first graph, so each of the user's lines has one.
        return self.apply(inputs, interned(build_graph([TOKEN], list)), terms)

    def infer_results(self, inputs: Sequence[Node], body: Graph, terms: Terms) -> list[Type]:
        return types_of(inputs[:2]) + [Type(self._resized(x.shape, terms.world.size), x.dtype) for x in inputs[2:]]

    def reference(self, node: Node, run: Run, token: NDArray, baton: NDArray, *arrays: NDArray) -> list[NDArray]:
        terms: Terms = node.attrs[1]
        world = terms.world
        require_in_step(world)
        try:
            action = terms.derivation + self.name + ("" if terms.root is None else f" with root {terms.root}")
            operands = _described(tuple([(x.shape, x.dtype) for x in arrays]), terms.paths)
            world.agree(Intent(action, operands, node.place()))
            with np.errstate(all="ignore"):
                return [token, baton, *self._algorithm(world, arrays, terms.root)]
        except BaseException as error:  # the others are half way through it
            world.abort(f"{self.name} raised {error!r} on rank {world.rank}, so the job ends.{node.place()}")

    def complete(self, nodes: Iterable[Node | None]) -> None:
        ordering.complete(nodes)

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        raise TraceError(
            f"{self.name} cannot be in a branch or a loop that the lanes of a vmap take differently, since all "
            f"ranks must take part in each. Move it out, and choose what it is given with td.where.{node.place()}"
        )

    def _results(self, node: Node, inputs: Sequence[Node]) -> list[Any]:
        """The node's results, reused if it has run: its derivatives need no residuals, so it never runs twice."""
        assert isinstance(node, Bundle)
        return [reference() for reference in node.results] if node.has_run else self.apply(inputs, *node.attrs)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        results, floats = self._results(node, inputs), _floats(inputs)
        if not any(tangents[2:]):
            return results, [None] * len(results)
        order = [new or old for new, old in zip(results[:2], inputs)]
        terms = node.attrs[1].derived("forward-mode", floats)
        pushed = self([*order, *or_zeros(tangents[2:], inputs[2:], floats)], terms)
        return pushed[:2] + results[2:], [None, None, *scatter_by(floats, pushed[2:])]

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        """Transpose for every float operand, active here or not: another rank may need this one's cotangent."""
        assert isinstance(node, Bundle)
        floats = _floats(inputs)
        types, terms = node.types, node.attrs[1].derived("backward", floats)

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            if not any(floats):
                return list(cotangents)
            baton, *given = (
                cotangent or full(shape, 0, dtype)
                for cotangent, (shape, dtype) in compress(zip(cotangents, types), (False, True, *floats))
            )
            _, baton, *found = self.transposed([from_shadow(baton, TOKEN.dtype), baton, *given], terms)
            return [None, baton, *scatter_by(floats, found)]

        return self._results(node, inputs), pullback

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        """Batch by moving the batch axis last, which no collective acts on."""
        assert not any(mapped[:2])
        moved = [move_axis(x, 0, len(x.shape) - 1) if m else x for x, m in zip(inputs, mapped)]
        results = self.apply(moved, *node.attrs)
        return [(move_axis(x, len(x.shape) - 1, 0) if m else x, m) for x, m in zip(results, mapped)]

    def pruned(self, inputs: Sequence[Node], attrs: tuple[Any, ...], used: Sequence[bool]) -> list[Node | None]:
        """Prune nothing: another rank may use what this one does not."""
        return [*self.apply(inputs, *attrs)]

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        lowering.host(node)


def _floats(inputs: Sequence[Node]) -> Mask:
    return tuple([is_inexact(x.dtype) for x in inputs[2:]])


@lru_cache(256)
def _described(types: tuple[tuple[Shape, Any], ...], paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{Type(*type_)}{' at ' * bool(path)}{path}" for type_, path in zip(types, paths))


all_sum = Exchange("all_sum", algorithms.all_sum)
all_mean = Exchange("average_gradients", algorithms.all_mean)
all_gather = Exchange("all_gather", algorithms.all_gather, lambda shape, ranks: (shape[0] * ranks, *shape[1:]))
reduce_scatter = Exchange(
    "reduce_scatter", algorithms.reduce_scatter, lambda shape, ranks: (shape[0] // ranks, *shape[1:])
)
broadcast = Exchange("broadcast", algorithms.broadcast)
sum_to_root = Exchange("sum_to_root", algorithms.sum_to_root)

all_sum.transposed, all_mean.transposed = all_sum, all_mean
all_gather.transposed, reduce_scatter.transposed = reduce_scatter, all_gather
broadcast.transposed, sum_to_root.transposed = sum_to_root, broadcast
