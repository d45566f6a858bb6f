"""Graphs as JSON and back. A node is stored as its primitive declares it, and read by recording it again."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from treadle.export.catalogue import primitives
from treadle.export.safety import check_safety
from treadle.export.sealed import sealed
from treadle.ir.errors import GraphError
from treadle.ir.graph import limits, plain_data
from treadle.ir.graph.graph import Graph, bodies
from treadle.ir.graph.leaves import Leaf, placeholder
from treadle.ir.graph.node import Bundle, Node, reapply_with, result
from treadle.ir.graph.verify import verify_application
from treadle.ir.scope import Scope, entered, line_of
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.primitives.views import unmasked
from treadle.rewrites.collective import Collective
from treadle.rewrites.custom import Custom

#: A node's source is a code object. This one is never run: copies of it only carry a file name and a line.
_NOWHERE = (lambda: None).__code__


class GraphWriter:
    def __init__(self) -> None:
        self._places: dict[tuple[tuple[str, ...], str, int], int] = {}

    @property
    def places(self) -> list[Any]:
        return [{"names": list(names), "file": file, "line": line} for names, file, line in self._places]

    def write(self, graph: Graph) -> dict[str, Any]:
        """The graph as JSON data. Values are numbered: first the inputs, and then each node's results."""
        numbers = {node: number for number, node in enumerate(graph.inputs)}
        count, nodes = len(graph.inputs), []
        for node in graph.body:
            if node.op is result:
                numbers[node] = numbers[node.inputs[0]] + node.attrs[0]
                continue
            if node.op is unmasked:  # which changes no value
                numbers[node] = numbers[node.inputs[0]]
                continue
            nodes.append(self._node(node, [numbers[operand] for operand in node.inputs]))
            numbers[node] = count
            count += len(node.types) if isinstance(node, Bundle) else 1
        inputs = [
            {"dtype": x.dtype.name, "shape": plain_data.encode(x.shape), "place": self._place(x)} for x in graph.inputs
        ]
        return {"inputs": inputs, "nodes": nodes, "outputs": [numbers[node] for node in graph.outputs]}

    def _node(self, node: Node, operands: list[int]) -> dict[str, Any]:
        op, attrs = node.op, node.attrs
        if isinstance(op, Custom) and op is not sealed:
            op, attrs = sealed, (attrs[0], getattr(attrs[1], "name", "A function"))
        if isinstance(op, Collective):
            raise GraphError(
                f"{op.name} needs the other processes of this job. Move it out of the function.{node.place()}"
            )
        if op.calls_back:
            raise GraphError(
                f"{op.name} runs Python, which a file cannot hold. Move it out of the function.{node.place()}"
            )
        if primitives().get(op.name) is not op:
            raise GraphError(f"{op.name} is not one of Treadle's own primitives.{node.place()}")
        pairs = zip(op.attr_names, attrs, strict=True)
        named = {name: self._attribute(x) for name, x in pairs if (name, x) not in op.attr_defaults.items()}
        return {"op": op.name, "operands": operands, "attrs": named, "place": self._place(node)}

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return {"graph": self.write(value)}
        return list(map(self._attribute, value)) if bodies((value,)) else plain_data.encode(value)

    def _place(self, node: Node) -> int:
        place = node.scope.names, os.path.basename(node.origin[0].co_filename), line_of(node.origin)
        return self._places.setdefault(place, len(self._places))


class GraphReader:
    """Reads graphs from JSON. Every node goes through its primitive's `infer`, so the result is well typed."""

    def __init__(self, places: Sequence[Any], shape_env: ShapeEnv) -> None:
        self._scopes, self._shape_env = list(map(_scope_of, places)), shape_env
        self._count = 0

    def read(self, data: Any, leaves: Sequence[Leaf] | None = None, depth: int = 0) -> Graph:
        """Read one graph. `leaves` has the kind of each input, and by default all are placeholders."""
        limits.at_most(limits.MAX_DEPTH, depth, "levels of nesting in its graphs")
        match data:
            case {"inputs": [*inputs], "nodes": [*nodes], "outputs": [*outputs]}:
                self._count += len(inputs) + len(nodes) + len(outputs)
                limits.at_most(limits.MAX_NODES, self._count, "nodes")
                if leaves is not None and len(leaves) != len(inputs):
                    raise GraphError(f"It has {len(leaves)} roles for {len(inputs)} inputs.")
                known = list(map(self._input, inputs, leaves or [placeholder] * len(inputs)))
                for node in nodes:
                    known += self._node(node, known, depth)
                return Graph(
                    known[: len(inputs)], [known[plain_data.position(n, len(known), "values")] for n in outputs]
                )
        raise plain_data.malformed("a graph", data)

    def _scope(self, place: Any) -> Scope:
        return self._scopes[plain_data.position(place, len(self._scopes), "places")]

    def _input(self, data: Any, leaf: Leaf) -> Node:
        match data:
            case {"dtype": dtype, "shape": [*sizes], "place": place}:
                shape = tuple([plain_data.decode_size(size, self._shape_env) for size in sizes])
                limits.check_shape(shape)
                with entered(self._scope(place)):
                    return leaf(shape, plain_data.dtype_named(dtype))
        raise plain_data.malformed("an input", data)

    def _node(self, data: Any, known: list[Node], depth: int) -> list[Node]:
        match data:
            case {"op": str(name), "operands": [*operands], "attrs": dict(named), "place": place}:
                inputs = [known[plain_data.position(number, len(known), "values before it")] for number in operands]
                with entered(self._scope(place)):
                    return self._record(name, inputs, named, depth)
        raise plain_data.malformed("a node", data)

    def _record(self, name: str, inputs: list[Node], named: dict[str, Any], depth: int) -> list[Node]:
        if (op := primitives().get(name)) is None:
            raise GraphError(f"This release has no op {name!r:.60}. If a later one wrote the file, upgrade Treadle.")
        named = {key: plain_data.encode(value) for key, value in op.attr_defaults.items()} | named
        if named.keys() != set(op.attr_names):
            raise GraphError(f"{name} has the attributes {list(op.attr_names)}, not {list(named)!r:.80}.")
        attrs = tuple([self._attribute(named[key], depth) for key in op.attr_names])
        verify_application(op, inputs, attrs)
        if "shape" in named:  # before `infer` multiplies it out
            limits.check_shape(attrs[op.attr_names.index("shape")])
        try:
            made = reapply_with(op, inputs, attrs)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise GraphError(f"One of its {name} nodes is malformed: {error}") from None
        results: list[Node] = made if isinstance(made, list) else [made]
        for node in results:
            limits.check_shape(node.shape)
        results = check_safety(results)
        self.check_sizes()
        return results

    def _attribute(self, data: Any, depth: int) -> Any:
        match data:
            case {"graph": graph}:
                return self.read(graph, None, depth + 1)
            case [{"graph": _}, *_] if all(isinstance(item, dict) for item in data):
                return tuple([self._attribute(item, depth) for item in data])
        return plain_data.decode(data, self._shape_env)

    def check_sizes(self) -> None:
        """Raise if reading solved for a size: a trace is stored with its equations solved, so the file is wrong."""
        shape_env = self._shape_env
        for name, size in shape_env.solved.items():
            raise GraphError(f"Its graph works only if the size {name} is {size}, but it does not say so.")
        limits.at_most(limits.MAX_GUARDS, len(shape_env.nonnegative_guards) + len(shape_env.nonzero), "guards")


def _scope_of(place: Any) -> Scope:
    match place:
        case {"names": [*names], "file": str(file), "line": int(line)} if all(isinstance(n, str) for n in names):
            if 0 <= line < 2**31:
                return Scope(tuple(names), source=(_NOWHERE.replace(co_filename=file, co_firstlineno=line), -1))
    raise plain_data.malformed("a place in the source", place)
