"""A graph as plain steps, each with its rule or its function's body, and running it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.importers.common import inside
from treadle.importers.onnx.folding import folded
from treadle.importers.onnx.rules import RULES
from treadle.importers.onnx.values import as_array


@dataclass(eq=False)
class Step:
    name: str
    op: str
    #: An operand or a result that is left out has no name.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    opset: int
    #: Unless a rule runs it: its function's body, given its operands.
    body: Callable[[Sequence[Any]], Graph] | None = None
    #: Whether a rule needs its result as Python's numbers, so that it is worth fixing a dynamic size to know it.
    is_needed: bool = False

    def run(self, values: MutableMapping[str, Any]) -> Sequence[Any]:
        operands = [values[name] if name else None for name in self.inputs]
        if self.body:
            graph = self.body(operands)
            return graph.run({}, *operands, *[None] * (len(graph.inputs) - len(operands)))
        if (result := folded(self.op, operands, self.attributes, self.is_needed)) is not None:
            return [result]
        attributes = {name: Body(x, values) if isinstance(x, Graph) else x for name, x in self.attributes.items()}
        return RULES[self.op].apply(operands, attributes, outputs=len(self.outputs), opset=self.opset)


@dataclass(eq=False)
class Graph:
    inputs: tuple[str, ...]
    #: In an order in which each follows those that it needs.
    steps: list[Step]
    outputs: tuple[str, ...]
    constants: dict[str, Any] = field(default_factory=dict)

    def run(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        own = self.constants | dict(zip(self.inputs, inputs, strict=True))
        values = ChainMap(own, outer) if outer else own  # type: ignore[arg-type]
        last_uses = {name: step for step in self.steps for name in step.inputs}
        kept = {*self.outputs, *(name for step in self.steps for name in free_names(step))}
        for step in self.steps:
            with inside(step.name.strip("/"), step.name, step.op):
                own.update(zip(step.outputs, step.run(values)))
            for name in step.inputs:  # an array that can still be reached would be stored
                if last_uses[name] is step and name not in kept:
                    own.pop(name, None)
        return [values[name] if name else None for name in self.outputs]


def free_names(step: Step) -> set[str]:
    """The names that a step's subgraphs take from around it."""
    names: set[str] = set()
    for graph in (x for x in step.attributes.values() if isinstance(x, Graph)):
        used = {*graph.outputs, *(name for inner in graph.steps for name in (*inner.inputs, *free_names(inner)))}
        names |= used - {"", *graph.inputs, *graph.constants, *(x for inner in graph.steps for x in inner.outputs)}
    return names


@dataclass
class Body:
    """A subgraph as a function, which sees the values around it. Its results may be known."""

    graph: Graph
    outer: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.graph.run(self.outer, *inputs)

    def arrays(self, *inputs: Any) -> list[Any]:
        return as_array(self(*inputs))
