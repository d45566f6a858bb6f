"""What the forward pass saves for the backward pass, and in what layout.

A minimum cut chooses the tensors, so that cheap ones are computed again. The user never sees them, so those that follow
from a convolution stay as it leaves them, with their channels last.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from treadle.importers.torch.layouts import is_view

#: The key in a node's `meta` for the order of its axes in memory, if that is not what PyTorch expects.
ORDER = "treadle_order"


def split_passes(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    output, images = forward.graph.output_node(), _images(forward.graph)
    shown, saved = output.args[0][:num_fwd_outputs], output.args[0][num_fwd_outputs:]
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in saved:
        if node in images and node not in shown and node.name in received and not _is_viewed(node):
            node.meta[ORDER] = (0, *range(2, node.meta["val"].ndim), 1)
            _conform(received[node.name])
    backward.recompile()
    return forward, backward


def _images(graph: fx.Graph) -> set[fx.Node]:
    """The convolutions, and what is computed from them with the same rank."""
    ranks: dict[fx.Node, int] = {}
    for node in graph.nodes:
        value, inherited = node.meta.get("val"), [ranks[x] for x in node.all_input_nodes if x in ranks]
        if node.target is torch.ops.aten.convolution.default:
            ranks[node] = value.ndim
        elif inherited and not is_view(node) and getattr(value, "ndim", inherited[0]) == inherited[0]:
            ranks[node] = inherited[0]
    return {node for node in ranks if isinstance(node.meta.get("val"), torch.Tensor)}


def _is_viewed(node: fx.Node) -> bool:
    return any(map(is_view, node.users))


def _conform(placeholder: fx.Node) -> None:
    """Read it through a clone. That is nothing to Treadle, and gives an op in PyTorch the strides that it expects."""
    graph = placeholder.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        clone = graph.call_function(torch.ops.aten.clone.default, (placeholder,))
    clone.meta["val"] = placeholder.meta["val"]
    placeholder.replace_all_uses_with(clone, lambda user: user is not clone)
