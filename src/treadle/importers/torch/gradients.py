"""What a model says of its gradients, and `torch.export` forgets: `no_grad`, and a `backward` of its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx


@contextmanager
def no_grad_as_detach(module: fx.GraphModule) -> Iterator[None]:
    """Meanwhile each `no_grad` block detaches its results, since decomposing a program inlines the blocks."""
    blocks = [
        part.get_submodule(node.args[1].target)
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]
    ]
    added = [(block, node) for block in blocks for node in _detach_results(block)]
    try:
        yield
    finally:
        for block, node in added:
            node.replace_all_uses_with(node.args[0])
            block.graph.erase_node(node)
            block.recompile()


def _detach_results(block: fx.GraphModule) -> list[fx.Node]:
    output, added = block.graph.output_node(), []
    for result in output.all_input_nodes:
        if isinstance(result.meta.get("val"), torch.Tensor) and not _is_operand(result):
            with block.graph.inserting_before(output):
                added.append(block.graph.call_function(torch.ops.aten.detach.default, (result,)))
            added[-1].meta["val"] = result.meta["val"]
            output.replace_input_with(result, added[-1])
    block.recompile()
    return added


def _is_operand(node: fx.Node) -> bool:
    """Whether it is a tensor from outside the block, which keeps its gradient even if the block writes to it."""
    schema = getattr(node.target, "_schema", None)
    if schema and schema.is_mutable and isinstance(node.args[0], fx.Node):
        return _is_operand(node.args[0])
    return node.op == "placeholder"


def own_backwards(module: fx.GraphModule) -> list[str]:
    """The names of the `autograd.Function`s that the graph came through. Only its stack traces still show them."""
    nodes = (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
    frames = {line.strip() for node in nodes for line in (node.meta.get("stack_trace") or "").splitlines()}
    kinds, names = torch.autograd.Function.__subclasses__(), set()
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        if code and any(f'File "{code.co_filename}", line {n}, in forward' in frames for *_, n in code.co_lines()):
            names.add(kind.__name__)
    return sorted(names)
