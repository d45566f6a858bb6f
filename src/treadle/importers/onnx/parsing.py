"""From ONNX's protocol buffers to a `Graph`, with a list of all that Treadle lacks to run it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper

from treadle.importers.common import Unsupported, refuse_if_any
from treadle.importers.onnx.graphs import Graph, Step, free_names
from treadle.importers.onnx.reading import domain_of, opsets_of, read_tensor
from treadle.importers.onnx.rules import RULES
from treadle.importers.onnx.rules.registry import Form
from treadle.importers.onnx.rules.rewrites import rewrite
from treadle.importers.onnx.values import as_array, dtype_for
from treadle.storage.array_bytes import FormatError

#: The deepest nesting of subgraphs and functions, and the most steps that they may expand to.
_MAX_DEPTH, _MAX_STEPS = 40, 1_000_000
#: The attributes that hold a `TensorProto.DataType`. A rule gets a dtype, or None for 0.
_DTYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision"})

Attributes = Mapping[str, AttributeProto]


class Parser:
    def __init__(self, functions: Sequence[onnx.FunctionProto] = (), folder: Path | None = None) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in functions}
        self._folder, self._depth, self._count = folder, 0, 0
        #: The declared ranks of the values in scope.
        self._ranks: dict[str, int] = {}
        #: What is lacking, and a node that needs it.
        self.missing: dict[str, str] = {}

    def graph(self, proto: onnx.GraphProto, opsets: Mapping[str, int], given: Attributes) -> Graph:
        """`given` has the attributes of the function that it lies in."""
        if proto.sparse_initializer:
            self.missing["sparse initializers"] = proto.sparse_initializer[0].values.name
        constants = {}
        for tensor in proto.initializer:
            try:
                constants[tensor.name] = read_tensor(tensor, self._folder)
            except Unsupported as error:
                constants[tensor.name] = self.missing.setdefault(str(error), tensor.name)
        inputs = tuple(x.name for x in proto.input if x.name not in constants)
        types = {x.name: x.type.tensor_type for x in (*proto.input, *proto.value_info, *proto.output)}
        ranks = {name: len(x.shape.dim) for name, x in types.items() if x.HasField("shape")}
        with self._seeing(self._ranks | ranks | {x.name: len(x.dims) for x in proto.initializer}):
            return self._assembled(inputs, proto.node, tuple(x.name for x in proto.output), constants, opsets, given)

    def function(self, proto: onnx.FunctionProto, opsets: Mapping[str, int], given: Attributes) -> Graph:
        given = {x.name: x for x in proto.attribute_proto} | dict(given)
        with self._seeing({}):
            return self._assembled(
                tuple(proto.input), proto.node, tuple(proto.output), {}, dict(opsets) | opsets_of(proto), given
            )

    @contextmanager
    def _seeing(self, ranks: dict[str, int]) -> Iterator[None]:
        outer, self._ranks = self._ranks, ranks
        try:
            yield
        finally:
            self._ranks = outer

    def _assembled(
        self,
        inputs: tuple[str, ...],
        nodes: Sequence[onnx.NodeProto],
        outputs: tuple[str, ...],
        constants: dict[str, Any],
        opsets: Mapping[str, int],
        given: Attributes,
    ) -> Graph:
        self._depth, self._count = self._depth + 1, self._count + len(nodes)
        if self._depth > _MAX_DEPTH or self._count > _MAX_STEPS:
            raise FormatError("It is damaged: its functions are cyclic, or its graphs nest or expand without end.")
        steps = _sorted([self._step(node, opsets, given) for node in nodes], {*inputs, *constants})
        self._depth -= 1
        rewrite(steps)
        _mark_needed(steps)
        return Graph(inputs, steps, outputs, constants)

    def _step(self, node: onnx.NodeProto, opsets: Mapping[str, int], given: Attributes) -> Step:
        domain = domain_of(node)
        op, name = f"{domain}.{node.op_type}".lstrip("."), node.name or next(iter(node.output), "")
        found = {x.name: given.get(x.ref_attr_name) if x.ref_attr_name else x for x in node.attribute}
        protos = {key: x for key, x in found.items() if x is not None}
        step = Step(name, op, tuple(node.input), tuple(node.output), {}, opsets.get(domain, 1))
        try:
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                step.body = _Fixed(_closed(self.function(function, opsets, protos), function.name))
            elif op in RULES:
                step.attributes = {key: self._attribute(key, x, opsets, given) for key, x in protos.items()}
                ranks = [*map(self._ranks.get, step.inputs)]
                RULES[op].require_fit(Form(step.attributes, step.inputs, ranks, len(step.outputs)))
            else:
                for body in (x.g for x in protos.values() if x.type == AttributeProto.GRAPH):
                    self.graph(body, opsets, given)  # for what it lacks
                step.body = self._defined(node, domain, opsets, protos)
        except Unsupported as error:
            self.missing.setdefault(f"{op} with {error}" if str(error) else op, name)
        return step

    def _attribute(self, name: str, proto: AttributeProto, opsets: Mapping[str, int], given: Attributes) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, opsets, given)
        if proto.type == AttributeProto.TENSOR:
            return read_tensor(proto.t, self._folder)
        if proto.type == AttributeProto.UNDEFINED:
            raise FormatError(f"It is damaged: an attribute {name!r} has no type.")
        value = helper.get_attribute_value(proto)
        if name in _DTYPE_ATTRIBUTES and isinstance(value, int):
            return dtype_for(value) if value else None
        if isinstance(value, list):
            return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _defined(self, node: onnx.NodeProto, domain: str, opsets: Mapping[str, int], given: Attributes) -> Any:
        """The body of an op that ONNX defines as a function of others."""
        version = opsets.get(domain, 1)
        if not defs.has(node.op_type, version, domain):
            raise Unsupported
        schema = defs.get_schema(node.op_type, version, domain)
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        own = helper.make_node(node.op_type, node.input, node.output, domain=domain)
        for name, attribute in given.items():
            own.attribute.add().CopyFrom(attribute)
            own.attribute[-1].name = name
        if schema.has_function:  # type: ignore[attr-defined]
            since = _nearest(schema.function_opset_versions, version)  # type: ignore[attr-defined]
            function = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(since))  # type: ignore[attr-defined]
            return _Fixed(self.function(function, opsets, defaults | dict(given)))
        if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
            raise Unsupported
        return _ByTypes(own, dict(opsets), defaults | dict(given))


def _closed(graph: Graph, function: str) -> Graph:
    if undefined := graph.free_names:
        raise FormatError(f"It is damaged: the function {function!r} needs {min(undefined)!r}, which nothing defines.")
    return graph


def _nearest(versions: Collection[int], version: int) -> int:
    return max((x for x in versions if x <= version), default=min(versions))


class _Fixed:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, operands: Sequence[Any]) -> Graph:
        return self.graph


class _ByTypes:
    """A function whose body the `onnx` package makes for the types of its operands."""

    def __init__(self, node: onnx.NodeProto, opsets: dict[str, int], given: Attributes) -> None:
        self._node, self._opsets, self._given = node, opsets, given
        self._graphs: dict[tuple[bytes, ...], Graph] = {}

    def __call__(self, operands: Sequence[Any]) -> Graph:
        node, types = self._node, tuple(_type_of(x).SerializeToString() for x in operands)
        if types not in self._graphs:
            schema: Any = defs.get_schema(node.op_type, version := self._opsets.get(node.domain, 1), node.domain)
            since = _nearest(schema.context_dependent_function_opset_versions, version)
            content = schema.get_context_dependent_function_with_opset_version(since, node.SerializeToString(), types)
            if not content:
                raise Unsupported(f"ONNX has no function for {node.op_type} on these operands.")
            parser = Parser()
            graph = parser.function(onnx.FunctionProto.FromString(content), self._opsets, self._given)
            refuse_if_any(node.op_type, parser.missing)
            graph.outputs = tuple(name if own else "" for name, own in zip(graph.outputs, node.output))
            self._graphs[types] = graph
        return self._graphs[types]


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    x = as_array(value)
    shape = [size if type(size) is int else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)


def _sorted(steps: list[Step], given: Collection[str]) -> list[Step]:
    """The steps as they are if each follows those that it needs, and otherwise in such an order."""
    makers: dict[str, Step] = {}
    for step in steps:
        for name in filter(None, step.outputs):
            if makers.setdefault(name, step) is not step or name in given:
                raise FormatError(f"It is damaged: {name!r} is defined twice.")
    needs = {step: [makers[x] for x in (*step.inputs, *free_names(step)) if x in makers] for step in steps}
    places = {step: place for place, step in enumerate(steps)}
    if all(places[earlier] < places[step] for step in steps for earlier in needs[step]):
        return steps
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise FormatError(f"It is cyclic: the node {error.args[1][0].name!r} depends on itself.") from None


def needed_names(steps: Sequence[Step], unknown: Sequence[str] = ()) -> set[str]:
    """The values from which rules need Python's numbers, here or in subgraphs and functions.

    What follows from the `unknown` values must be computed in any case, so it needs nothing to be known.
    """
    needed, computed = set[str](), set(unknown)
    for step in steps:
        computed.update(() if computed.isdisjoint(_sources(step)) else filter(None, step.outputs))
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs) and computed.isdisjoint(step.outputs):
            needed.update(_sources(step))
        needed.update(step.needs)
    return needed - {""}


def _sources(step: Step) -> Sequence[str]:
    """The inputs whose values, and not only shapes or dtypes, a step's results depend on."""
    return () if step.op in ("Shape", "Size") else step.inputs[:1] if step.op == "CastLike" else step.inputs


def _mark_needed(steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step.body, _Fixed):
            inner = needed_names(step.body.graph.steps)
            step.needs = {name for name, own in zip(step.inputs, step.body.graph.inputs) if own in inner}
        elif step.body is None and step.op in RULES:
            step.needs = {name for n, name in enumerate(step.inputs) if RULES[step.op].needs_numbers(n)}
            step.needs.update(*(needed_names(graph.steps) & graph.free_names for graph in step.subgraphs))
    needed = needed_names(steps)
    for step in steps:
        step.is_needed = not needed.isdisjoint(step.outputs)
