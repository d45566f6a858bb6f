"""Memory that an array shares with another library, which may write to it."""

from __future__ import annotations

import numpy as np

from treadle.core import backlog
from treadle.core.array import Array
from treadle.core.convert import as_node
from treadle.core.evaluation import compute, drain, read
from treadle.core.foreign_arrays import has_stray_bits
from treadle.ir.graph.graph import reachable
from treadle.ir.graph.leaves import given
from treadle.ir.graph.node import NDArray, Node, edges_lock
from treadle.ir.scope import current
from treadle.ops.arguments import as_dtype
from treadle.runtime.buffer import Buffer, as_numpy
from treadle.runtime.references import other_holders
from treadle.runtime.state import runtime


def obstacle(source: NDArray) -> str | None:
    """Why an array cannot read this memory where it lies, if it cannot."""
    if not source.flags.c_contiguous:
        return "it is not contiguous in row-major order"
    if not source.dtype.isnative:
        return "its byte order is not this machine's"
    if has_stray_bits(source):
        return "its booleans are not all stored as 0 or 1"
    return None if source.flags.aligned else "it is not aligned"


def borrowed(source: NDArray) -> Node:
    """A node that reads the memory of a NumPy array, and never writes to it."""
    node = given(source.shape, as_dtype(source.dtype))
    node.data = Buffer.around(source)
    node.data.share()
    backlog.note_borrowed(source.nbytes)
    return node


def lent(array: Array) -> NDArray:
    """A writable view of the array, through which no other array that exists now can be changed.

    Arrays are values, so several may hold one buffer, as may pending work, a compiled program or the cache of
    scalars. If so, this array first moves to a buffer of its own.
    """
    compute([array._node])
    drain()  # work in the background holds no count on what it reads
    with edges_lock:
        if not _can_lend(array):
            array._node = as_node(read(array._node))
        node = array._node
        node.data.share()
    return as_numpy(node.data.block, node.shape, node.dtype)


def _can_lend(array: Array) -> bool:
    block = array._node.data.block
    if block in runtime.shared_blocks:
        return isinstance(block.owner, np.ndarray) and block.owner.flags.writeable
    # The array alone should hold the node, and the node and NumPy's views alone the buffer.
    is_alone = not other_holders(array, "_node") and other_holders(array._node, "data") == array._node.data.view_count
    return block.pooled and is_alone


def detached(node: Node) -> Node:
    """The same value, which a later write to shared memory cannot change."""
    if not runtime.shared_blocks or current.get().trace is not None:
        return node
    with edges_lock:
        pending = reachable([node], lambda ancestor: ancestor.data is None)
        sources = [node, *(operand for ancestor in pending for operand in ancestor.inputs)]
        is_shared = any(source.data and source.data.block in runtime.shared_blocks for source in sources)
    return as_node(read(node)) if is_shared else node
