"""A name for a graph that is the same in any process, and that changes with anything that the compiler could see."""

from __future__ import annotations

import dataclasses
import hashlib
from enum import Enum
from typing import Any

import numpy as np

from treadle.ir.graph import plain_data
from treadle.ir.graph.catalogue import label_of
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import Literal
from treadle.ir.graph.node import Primitive
from treadle.ir.scope import Source, line_of
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import Symbolic
from treadle.rewrites.nested import Nested

#: The types whose `repr` tells all.
_ATOMS = frozenset({int, bool, str, bytes, type(None)})


class Fingerprint:
    """It leaves out the user's files and lines, and says only which nodes share one.

    It raises `LookupError` for a graph that holds something of the user's, such as a primitive, whose code may change.
    """

    def __init__(self, graph: Graph) -> None:
        #: The number of each source's line, in an order that is the same for all graphs with this digest.
        self.origins: dict[Source, int] = {}
        self._lines: dict[tuple[str, int], int] = {}
        self._names: dict[tuple[str, ...], int] = {}
        self._graphs: dict[Graph, int] = {}
        self._shape_envs: dict[ShapeEnv | None, int] = {None: 0}
        self._hash = hashlib.sha256()
        self._graph(graph)
        self._add(list(self._names))
        self.digest = self._hash.hexdigest()

    def _add(self, description: Any) -> None:
        self._hash.update(ascii(description).encode())

    def _graph(self, graph: Graph) -> int:
        if graph not in self._graphs:
            numbers = {node: number for number, node in enumerate((*graph.inputs, *graph.body))}
            origins, names, nodes = self.origins, self._names, []
            for node in numbers:
                op, attrs = node.op, node.attrs
                if not node.inputs:
                    attrs = (attrs, node.shape, node.dtype)
                if isinstance(op, Nested) and (body := op.inlined(attrs)) is not None:
                    attrs = (body,)  # by now its rules have no more use
                if (origin := origins.get(node.origin)) is None:  # whose offset moves as Python specialises the code
                    line = node.origin[0].co_filename, line_of(node.origin)
                    origin = origins[node.origin] = self._lines.setdefault(line, len(self._lines))
                scope = names.setdefault(node.scope.names, len(names))
                nodes.append(
                    (label_of(op), attrs and self._value(attrs), origin, scope, *map(numbers.get, node.inputs))
                )
            self._add((len(graph.inputs), nodes, [*map(numbers.get, graph.outputs)]))
            self._graphs[graph] = len(self._graphs)
        return self._graphs[graph]

    def _value(self, value: Any) -> Any:
        """Tuples stand for themselves, and a list that starts with a tag for anything else."""
        kind = type(value)
        if kind is tuple:
            return tuple([x if type(x) in _ATOMS else self._value(x) for x in value])
        if kind in _ATOMS:
            return value
        if isinstance(value, np.dtype):
            return ["dtype", value.type.__name__]
        if kind is Literal:
            return ["literal", value.array.dtype.type.__name__, value.key[1]]
        if isinstance(value, float | complex | np.generic):
            return [kind.__name__, np.array(value).tobytes()]
        if isinstance(value, Symbolic):
            return ["size", plain_data.encode(value), self._shape_env(value.shape_env)]
        if isinstance(value, Graph):
            return ["graph", self._graph(value)]
        if isinstance(value, Primitive):
            return ["op", label_of(value)]
        if kind.__module__.startswith("treadle."):
            if isinstance(value, Enum):
                return [kind.__qualname__, value.name]
            if isinstance(value, tuple):
                return [kind.__qualname__, self._value(tuple(value))]
            if dataclasses.is_dataclass(value):
                fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
                return [kind.__qualname__, self._value(fields)]
        raise LookupError(f"A {kind.__qualname__} has no fingerprint.")

    def _shape_env(self, shape_env: ShapeEnv | None) -> int:
        """What can be proved of its sizes, and what heuristics go by."""
        if shape_env and shape_env not in self._shape_envs:
            self._shape_envs[shape_env] = len(self._shape_envs)
            facts = (*shape_env.nonnegative_guards,), (*shape_env.nonzero,), (*shape_env.may_be_empty,)
            self._add(
                (shape_env.examples, sorted(shape_env.supposed), sorted(shape_env.may_be_zero), self._value(facts))
            )
        return self._shape_envs[shape_env]
