"""Dividing a graph between Treadle and PyTorch.

PyTorch keeps the ops that Treadle lacks. It also takes each view that leaves a segment, since that costs it nothing,
and must share the memory of its base: a weight that is saved for the backward pass as `weight.T` is never copied.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

import torch
from torch import fx

from treadle.importers.torch.layouts import is_view
from treadle.importers.torch.segments import Segment


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_free(node: fx.Node) -> bool:
    """Whether either side can work a node out for itself, at no cost: it is a view, or arithmetic on sizes."""
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    return is_view(node) or isinstance(
        node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    )


def partitioned(module: fx.GraphModule, left: Collection[str], options: dict[str, Any]) -> Callable[..., Any]:
    """A function in which each run of the nodes is one `Segment`, but for those whose names are `left` to PyTorch."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def is_left(node: fx.Node) -> bool:
        is_item = node.target is operator.getitem and is_left(node.args[0])
        return node.op != "call_function" or node.name in left or is_item

    def in_torch(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, in_torch)
        return copies[node]

    def run(nodes: list[fx.Node]) -> None:
        members = dict.fromkeys(nodes)
        needed = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        while free := [x for x in needed if x not in members and _is_free(x) and not is_left(x)]:
            members |= dict.fromkeys(free)
            needed |= dict.fromkeys(x for node in free for x in node.all_input_nodes)
        own = set(nodes)

        def leaves(node: fx.Node) -> bool:
            return any(leaves(x) if _is_free(x) and not is_left(x) else x not in own for x in node.users)

        inputs = [x for x in needed if x not in members and not _is_graph(module, x)]
        outputs = [node for node in nodes if _is_tensor(node) and leaves(node)]
        segment = Segment(inputs, sorted(members), outputs, options)
        results = graph.call_function(_as_function(segment), tuple(map(in_torch, inputs)))
        copies.update({node: graph.call_function(operator.getitem, (results, n)) for n, node in enumerate(outputs)})

    ordered = [node for node in module.graph.nodes if node.op != "get_attr" and (is_left(node) or not _is_free(node))]
    for is_torch, nodes in groupby(_with_items_early(ordered), is_left):
        if is_torch:
            list(map(in_torch, nodes))
        else:
            run(list(nodes))
    return fx.GraphModule(module, graph).forward


def _with_items_early(nodes: list[fx.Node]) -> list[fx.Node]:
    """Each of an op's several results comes straight after it, and so is in its segment."""
    return sorted(nodes, key=lambda x: (x.args[0], 1) if x.target is operator.getitem and not _is_free(x) else (x, 0))


def _is_graph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, node.target, None), fx.GraphModule)


def _as_function(segment: Segment) -> Callable[..., Any]:
    def treadle_segment(*inputs: Any) -> list[torch.Tensor]:
        return segment(*inputs)

    return treadle_segment
