"""What a model says of its gradients, and `torch.export` forgets: `no_grad`, and a `backward` of its own.

Decomposing a program inlines its `no_grad` blocks, and makes every write in place a pure op that gradients follow.
In PyTorch, a write under `no_grad` or through `detach` changes a tensor's value and leaves its history alone. So first:

    with no_grad():              t = detach(f(y))
        t = f(y)         ->      d = clone(detach(y)); d.mul_(t)
        y.mul_(t)                y.copy_(overwritten(y, d))
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def _overwritten(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The value of `new`, with the gradient of `old`."""
    return new.clone()


_op = torch.library.custom_op("treadle::overwritten", _overwritten, mutates_args=())
_op.register_fake(lambda old, new: torch.empty_like(new))


@contextmanager
def with_explicit_gradients(module: fx.GraphModule) -> Iterator[None]:
    """Meanwhile, ops of the module's graphs say all that its grad modes and its aliases said."""
    parts = {part: part.graph for part in module.modules() if isinstance(part, fx.GraphModule)}
    flattened = {part: _Flattening(part).graph for part in parts}
    try:
        for part, graph in flattened.items():
            _separate_aliases(graph)
            part.graph = graph
        yield
    finally:
        for part, graph in parts.items():
            part.graph = graph


class _Flattening:
    """A copy of a graph with its blocks inlined, and with `detach` in place of `no_grad`."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph, self._module = fx.Graph(), module
        #: The tensors that were made under `no_grad`, each with its `detach` once that is needed.
        self._untracked: dict[fx.Node, fx.Node | None] = {}
        #: A graph that was exported wholly in inference mode does not show which of its parts ask for that.
        self._records = False in map(_is_inference_tensor, module.graph.nodes)
        inputs = map(self.graph.node_copy, module.graph.find_nodes(op="placeholder"))
        self.graph.output(fx.map_arg(self._inline("", list(inputs), True), self._tracked))

    def _inline(self, path: str, inputs: list[Any], is_on: bool) -> Any:
        graph = self._module.get_submodule(path).graph
        copies: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs))
        *nodes, output = graph.nodes
        for node in nodes:
            args: Any = fx.map_arg(node.args, copies.__getitem__)
            if node.op == "get_attr":
                copies[node] = self.graph.get_attr(f"{path}.{node.target}".lstrip("."))
            elif node.target is higher_order.wrap_with_set_grad_enabled:
                copies[node] = self._block(*args[1:], is_on=args[0])
            elif node.target is higher_order.wrap_with_autocast:
                context = self.graph.call_function(torch.amp._enter_autocast, args[:4])
                copies[node] = self._block(*args[4:], is_on=is_on)
                self.graph.call_function(torch.amp._exit_autocast, (context,))
            elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                copies[node] = args[0][args[1]]
            elif node.target is aten.detach_.default:
                copies[node] = copies[node.all_input_nodes[0]] = _call(self.graph, aten.detach.default, *args)
            elif node.target is aten.view.dtype:  # which has no gradient, and through which a write keeps the history
                detached = _call(self.graph, aten.detach.default, args[0])
                copies[node] = self.graph.node_copy(node, lambda _: detached)  # noqa: B023
            elif node.op != "placeholder":
                is_tracked = is_on and not (self._records and _is_inference_tensor(node))
                copies[node] = self._tracked_call(node, copies) if is_tracked else self._untracked_call(node, copies)
        return fx.map_arg(output.args[0], copies.__getitem__)

    def _block(self, body: fx.Node, *operands: Any, is_on: bool) -> Any:
        self.graph.erase_node(body)
        return self._inline(str(body.target), list(operands), is_on)

    def _tracked_call(self, node: fx.Node, copies: dict[fx.Node, Any]) -> fx.Node:
        return self.graph.node_copy(node, lambda x: fx.map_arg(copies[x], self._tracked))

    def _untracked_call(self, node: fx.Node, copies: dict[fx.Node, Any]) -> Any:
        """A write gives its target, and a cast may give its operand. Each keeps the history that it had."""
        aliases = {x: _call(self.graph, aten.detach.default, copies[x]) for x in _targets(node) if _is_inexact(x)}
        copy = self.graph.node_copy(node, lambda x: aliases.get(x, copies[x]))
        if aliases and all(result.alias_info for result in node.target._schema.returns):
            targets = [copies[x] for x in _targets(node)]
            return targets[0] if _is_inexact(node) else targets
        if _is_inexact(node) and (not _gives_its_operand(node) or copy.all_input_nodes[0] in self._untracked):
            self._untracked[copy] = None
        return copy

    def _tracked(self, node: fx.Node) -> fx.Node:
        """The node as an op that records gradients sees it."""
        if node in self._untracked and not self._untracked[node]:
            self._untracked[node] = _call(self.graph, aten.detach.default, node)
        return self._untracked.get(node) or node


def _separate_aliases(graph: fx.Graph) -> None:
    """Make each `detach` that is written through a copy, which is brought up to date after every write to either."""
    writes = [node for node in graph.nodes if _targets(node)]
    detaches = {x for node in writes for target in _targets(node) for x in _aliased(target) if _is_detach(x)}
    pairs: list[tuple[fx.Node, fx.Node]] = []
    for node in list(graph.nodes):
        with graph.inserting_before(node.next):
            if node in detaches:
                own = _call(graph, aten.clone.default, node)
                node.replace_all_uses_with(own, lambda user: user is not own)  # noqa: B023
                pairs += (node.all_input_nodes[0], own), (own, node.all_input_nodes[0])
            changed = [_aliased(target)[-1] for target in _targets(node)] if pairs else []
            for base in changed:  # which grows
                for source, stale in pairs:
                    if _aliased(source)[-1] is base and (stale_base := _aliased(stale)[-1]) not in changed:
                        value = _call(graph, torch.ops.treadle.overwritten.default, stale, source)
                        _call(graph, aten.copy_.default, stale, value)
                        changed.append(stale_base)


def _call(graph: fx.Graph, op: Any, first: fx.Node, *others: fx.Node) -> fx.Node:
    """A new node, whose result is like its first operand."""
    node = graph.call_function(op, (first, *others))
    node.meta["val"] = first.meta["val"]
    return node


def _is_inexact(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _is_inference_tensor(node: fx.Node) -> bool | None:
    """None if the node does not show the mode that it ran in: a view is of the kind of its base, for one."""
    is_new = node.op == "call_function" and _is_inexact(node) and not _source(node)
    return node.meta["val"].is_inference() if is_new else None


def _is_detach(node: fx.Node) -> bool:
    return node.target is aten.detach.default and _is_inexact(node)


def _targets(node: fx.Node) -> list[fx.Node]:
    """The operands that a node writes to."""
    parameters = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    given = dict(zip((x.name for x in parameters), node.args)) | node.kwargs
    written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
    is_of_layout = torch.Tag.inplace_view in getattr(node.target, "tags", ())
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node) and not is_of_layout]


def _aliased(node: fx.Node) -> list[fx.Node]:
    """The node, the one whose memory it shares, and so on back to the one that owns it."""
    chain = [node]
    while source := _source(chain[-1]):
        chain.append(source)
    return chain


def _source(node: fx.Node) -> fx.Node | None:
    if node.target is operator.getitem:
        return node.all_input_nodes[0]
    if not isinstance(node.target, torch._ops.OpOverload) or not any(x.alias_info for x in node.target._schema.returns):
        return None
    source = (_targets(node) or node.all_input_nodes)[0]
    if not node.target._schema.is_mutable:  # `reshape`, `contiguous` and `to` may or may not copy
        views = tree_leaves(_on_fakes(node))
        return source if any(torch._C._is_alias_of(view, source.meta["val"]) for view in views) else None
    return source


def _gives_its_operand(node: fx.Node) -> bool:
    """As `x.float()` does if `x` is one already. The graph then has the node wherever the program has `x`."""
    if not isinstance(op := node.target, torch._ops.OpOverload):
        return False
    if op._schema.is_mutable:
        return torch.Tag.inplace_view in op.tags
    may_alias = any(x.alias_info for x in op._schema.returns) or torch.Tag.maybe_aliasing_or_mutating in op.tags
    return may_alias and _on_fakes(node) is node.all_input_nodes[0].meta["val"]


def _on_fakes(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with node.all_input_nodes[0].meta["val"].fake_mode:
        return node.target(*args, **kwargs)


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
