"""A graph as plain steps, each with its rule or its function's body, and running it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    #: The values that it needs as Python's numbers.
    needs: set[str] = field(default_factory=set)
    #: Whether a rule needs its result as Python's numbers, so that it is worth fixing a dynamic size to know it.
    is_needed: bool = False

    @property
    def subgraphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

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

    @cached_property
    def free_names(self) -> set[str]:
        """The names that it takes from around it."""
        used = {*self.outputs, *(name for step in self.steps for name in (*step.inputs, *free_names(step)))}
        return used - {"", *self.inputs, *self.constants, *(name for step in self.steps for name in step.outputs)}

    @cached_property
    def _dead_after(self) -> dict[Step, list[str]]:
        """The values to drop after each step. An array that can still be reached would be stored."""
        last_uses = {name: step for step in self.steps for name in (*step.outputs, *step.inputs, *free_names(step))}
        dead: dict[Step, list[str]] = {step: [] for step in self.steps}
        for name in last_uses.keys() - self.outputs:
            dead[last_uses[name]].append(name)
        return dead

    def run(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        own = self.constants | dict(zip(self.inputs, inputs, strict=True))
        values = ChainMap(own, outer) if outer else own  # type: ignore[arg-type]
        for step in self.steps:
            with inside(step.name.strip("/"), step.name, step.op):
                own.update(zip(step.outputs, step.run(values)))
            for name in self._dead_after[step]:
                own.pop(name, None)
        return [values[name] if name else None for name in self.outputs]


def free_names(step: Step) -> set[str]:
    """The names that a step's subgraphs take from around it."""
    return {name for graph in step.subgraphs for name in graph.free_names}


@dataclass
class Body:
    """A subgraph as a function, which sees the values around it. Its results may be known."""

    graph: Graph
    outer: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.graph.run(self.outer, *inputs)

    def arrays(self, *inputs: Any) -> list[Any]:
        return as_array(self(*inputs))
