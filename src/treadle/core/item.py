"""Reading one element of an evaluated array, which needs no program."""

from __future__ import annotations

from treadle.ir.graph.node import NDArray, Node, edges_lock, holds_edges_lock
from treadle.primitives.indexing import gather
from treadle.primitives.views import reshape, slice_
from treadle.runtime.buffer import Buffer
from treadle.runtime.state import runtime


def fetch(node: Node) -> None:
    """If a node of one element is only an index into ready data, evaluate it by copying that element."""
    if node.op not in (slice_, gather, reshape) or node.data is not None or node.scope.trace is not None:
        return
    if not (runtime.watched or runtime.deferred or holds_edges_lock()):
        with edges_lock:
            if node.data is None and (element := _indexed(node)) is not None:
                buffer = Buffer.copy_of(element, node.dtype)
                if node.data is None:  # still, whatever a signal handler has done
                    node.data, node.inputs, node.depth = buffer, (), 0


def _indexed(node: Node) -> NDArray | None:
    if node.op is reshape and node.inputs[0].data is None:
        node = node.inputs[0]
    if node.op not in (slice_, gather) or not all(
        x.data and not (x.data.job or x.data.block.space) for x in node.inputs
    ):
        return None
    whole, *indices = (x.data.view(x.shape, x.dtype) for x in node.inputs)
    return gather.reference(node, whole, *indices) if node.op is gather else whole[(*node.attrs[0], ...)]
