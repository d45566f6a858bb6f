"""`checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node
from treadle.ir.trace import stage
from treadle.rewrites import checkpoint as primitive
from treadle.rewrites.derived import types_of
from treadle.transforms.environment import Environment
from treadle.transforms.flattening import Mixed, flatten_results
from treadle.transforms.transformed import Transformed


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, whose intermediate values reverse mode computes again instead of keeping them.

    It is traced on each call, so it cannot read the values of its array arguments. Its effects happen once.
    """
    return _Checkpointed("checkpoint", function)


class _Checkpointed(Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, structures = Mixed((args, kwargs), lambda leaf: isinstance(leaf, Array)), []

        def traced(inputs: list[Node]) -> list[Node]:
            own_args, own_kwargs = arguments.rebuilt(inputs)
            nodes, structure = flatten_results("checkpoint", self._function(*own_args, **own_kwargs))
            structures.append(structure)
            return nodes

        closure = stage("checkpoint", (), types_of(arguments.nodes), traced)
        environment = Environment(closure)
        constants, state = environment.read()
        first, second = len(state), len(state) + len(constants)

        def body(xs: list[Node]) -> list[Node]:
            results, after = environment.run(closure, xs[second:], xs[first:second], xs[:first])
            return [*after, *results]

        inputs = [*state, *constants, *arguments.nodes]
        results = environment.apply(primitive.checkpoint, inputs, (build_graph(types_of(inputs), body), ()), 0, 0)
        return tree.unflatten(structures[0], map(wrap, results))
