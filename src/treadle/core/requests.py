"""The public functions that control evaluation, memory and threads."""

from __future__ import annotations

import operator
from typing import Any

from treadle import tree
from treadle.core import evaluation, process
from treadle.core.array import Array, Operand
from treadle.core.streams import as_stream, backend_of, cpu
from treadle.core.watch import is_differentiated
from treadle.ir.errors import TraceError
from treadle.ir.graph.node import Node, edges_lock
from treadle.ir.scope import current, here
from treadle.runtime import stream as streams
from treadle.runtime.gil import keep_gil
from treadle.runtime.memory import Allocator, allocator
from treadle.runtime.state import runtime

keep_gil()
process.install_hooks()


def _nodes(trees: tuple[Any, ...]) -> list[Node]:
    return [leaf._node for leaf in tree.leaves(trees) if isinstance(leaf, Operand)]


def eval(*trees: Any) -> None:
    """Compute the arrays and refs in these trees, and wait for them. Other leaves are skipped."""
    nodes = [trees[0]._node] if len(trees) == 1 and type(trees[0]) is Array else _nodes(trees)
    if (trace := current.get().trace) and trace.example_of:
        nodes = [trace.example_of(node, False) for node in nodes]
    if runtime.deferred or len(nodes) != 1 or nodes[0].data is None or nodes[0].data.job is not None:
        evaluation.compute(nodes)
    if runtime.unreported:
        evaluation.raise_unreported()


def async_eval(*trees: Any) -> None:
    """Start computing the arrays and refs in these trees, and return at once."""
    nodes = _nodes(trees)
    if is_differentiated(nodes):
        raise TraceError(f"async_eval cannot take a value that is being differentiated. Use eval.{here()}")
    evaluation.start(nodes)


def synchronize(stream: streams.Stream | streams.Device | None = None) -> None:
    """Wait for all the work that has been started, or for that of one stream."""
    chosen = None if stream is None else as_stream(stream)
    evaluation.start_all_deferred()
    evaluation.drain(chosen)
    evaluation.raise_unreported()


def _settled() -> Allocator:
    """The allocator, after it has reclaimed all the memory that is no longer needed."""
    with edges_lock:
        streams.retire()
    return allocator.collect()


def get_active_memory() -> int:
    """The bytes held by arrays and by work in progress."""
    return _settled().active


def get_peak_memory() -> int:
    """The most that active memory has been since `reset_peak_memory`."""
    return allocator.peak


def reset_peak_memory() -> None:
    """Start the peak again from the memory that is active now."""
    allocator.peak = _settled().active


def get_cache_memory() -> int:
    """The bytes that have been freed, and are kept for reuse."""
    return _settled().cached


def clear_cache() -> None:
    """Give the memory that is kept for reuse back to the system."""
    _settled().trim(0)


def _count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} needs an integer, but got {value!r}.")
    if value < least:
        raise ValueError(f"{name} needs at least {least}, but got {value}.")
    return operator.index(value)


def set_memory_limit(nbytes: int) -> int:
    """Above this, the cache is released and new work waits for running work. Returns the old limit."""
    old, allocator.limit = allocator.limit, _count("set_memory_limit", nbytes, 0)
    _settled()
    return old


def set_cache_limit(nbytes: int) -> int:
    """Keep no more than this for reuse. Returns the old limit."""
    old, allocator.cache_limit = allocator.cache_limit, _count("set_cache_limit", nbytes, 0)
    _settled()
    return old


def set_num_threads(count: int) -> None:
    """Share each large operation among this many threads. Results do not depend on it."""
    count = _count("set_num_threads", count, 1)
    with edges_lock:
        evaluation.drain_wholly()
        backend_of(cpu).set_num_threads(count)
