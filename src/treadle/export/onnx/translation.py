"""The table of rules, one for each primitive, and the walk that applies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from treadle.export.onnx.builder import Builder
from treadle.export.onnx.complex_parts import can_split
from treadle.export.onnx.tensors import Tensor
from treadle.ir.dtypes import is_complex
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import Leaf
from treadle.ir.graph.node import Bundle, Node, Primitive, result
from treadle.ir.scope import here
from treadle.primitives.fourier import Transform

#: `(builder, node, *operands) -> the result`, or a list of them for a compound.
Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[Primitive | type[Primitive], Callable[..., Any]] = {}


def rule(*ops: Primitive | type[Primitive]) -> Callable[[Rule], Rule]:
    """Marks how to export these primitives, or any of these classes that has no rule of its own."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _rule_for(op: Primitive) -> Callable[..., Any] | None:
    return _RULES.get(op) or next((_RULES[kind] for kind in type(op).__mro__ if kind in _RULES), None)


def has_rule(node: Node) -> bool:
    """Whether the node's op can be exported as it is. A transform can, once it has been rewritten."""
    return _rule_for(node.op) is not None or isinstance(node.op, Transform)


def _obstacle(node: Node) -> str | None:
    if node.op is result:
        return None
    if not (isinstance(node.op, Leaf) or has_rule(node)):
        return node.op_type
    dtype = next((x.dtype for x in (node, *node.inputs) if is_complex(x.dtype)), None)
    return None if dtype is None or can_split(node) else f"{node.op_type} of {dtype}"


def require_exportable(name: str, graph: Graph) -> None:
    found: dict[str, dict[str, None]] = {}
    for node in graph.nodes():
        if what := _obstacle(node):
            found.setdefault(node.place(), {})[what] = None
    if found:
        lines = "".join(f"\n  {', '.join(ops)}{place}" for place, ops in found.items())
        otherwise = "" if graph.calls_back else ", or ship it with dump"
        raise NotImplementedError(
            f"export_onnx cannot export {name}, as ONNX has nothing for:{lines}\n"
            f"Move that work out of the function{otherwise}.{here()}"
        )


def translate(builder: Builder, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    values, bundles = builder.values, dict[Node, list[Tensor]]()
    values.update(zip(graph.inputs, arguments, strict=True))
    for node in graph.body:
        if node.op is result:
            made: Any = bundles[node.inputs[0]][node.attrs[0]]
        else:
            builder.label, export = node.op_name, _rule_for(node.op)
            assert export is not None
            made = export(builder, node, *(values[operand] for operand in node.inputs))
        if isinstance(node, Bundle):
            bundles[node] = made
        else:
            values[node] = made
            builder.annotate(made, node)
    return [values[node] for node in graph.outputs]
