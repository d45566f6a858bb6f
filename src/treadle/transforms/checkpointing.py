"""`checkpoint`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap
from treadle.ir.graph.graph import build_graph
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.trace import stage
from treadle.ops.arguments import as_ints, as_position
from treadle.rewrites import checkpoint as primitive
from treadle.rewrites.derived import types_of
from treadle.transforms.debugging import runs_in_python
from treadle.transforms.environment import Environment
from treadle.transforms.flattening import Mixed, flatten_results
from treadle.transforms.transformed import Transformed


def checkpoint(function: Callable[..., Any], static_argnums: int | Sequence[int] = ()) -> Callable[..., Any]:
    """The same function, whose intermediate values reverse mode computes again instead of keeping them.

    It is traced on each call, so it cannot read the values of its array arguments. Its effects happen once.
    Other arguments, and those in `static_argnums`, reach it as they are.
    """
    return _Checkpointed(function, as_ints("static_argnums", static_argnums, as_position))


class _Checkpointed(Transformed):
    __slots__ = ("_static",)

    def __init__(self, function: Callable[..., Any], static: Sequence[int]) -> None:
        super().__init__("checkpoint", function)
        self._static = static

    def _restore(self, parts: dict[str, Any]) -> None:
        super()._restore({"_static": ()} | parts)  # which a pickle from version 0.1.0 lacks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if runs_in_python():
            return self._function(*args, **kwargs)
        if not all(-len(args) <= number < len(args) for number in self._static):
            raise ValueError(f"checkpoint has static_argnums={self._static}, but got {len(args)} arguments.{here()}")
        static = {number % len(args): args[number] for number in self._static}
        others = [None if number in static else x for number, x in enumerate(args)]
        arguments, structures = Mixed((others, kwargs), lambda leaf: isinstance(leaf, Array)), []

        def traced(inputs: list[Node]) -> list[Node]:
            own_args, own_kwargs = arguments.rebuilt(inputs)
            own_args = [static.get(*pair) for pair in enumerate(own_args)]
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
