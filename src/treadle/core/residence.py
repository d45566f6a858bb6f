"""Where each value is, or will be: on the stream that was named, or else where its operands are.

A value that is made from numbers alone is *free*. It goes wherever it is needed, and by itself to the default device.
"""

from __future__ import annotations

from collections.abc import Iterable

from treadle.core.streams import cpu, default_device_at, default_stream, gpu, stream
from treadle.ir.graph.graph import reachable
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, edges_lock
from treadle.ir.scope import is_being_staged
from treadle.ir.trace import library_state
from treadle.primitives.views import identity
from treadle.runtime.state import runtime
from treadle.runtime.stream import Device, Stream


def _residence(node: Node) -> Device | None:
    if node.data is not None:
        return None if node.op is constant else cpu if node.data.block.space is None else gpu
    if node not in runtime.residences:
        with edges_lock:
            for x in reachable([node], lambda x: x.data is None and x not in runtime.residences):
                runtime.residences[x] = x.scope.stream.device if x.scope.stream else _meeting_place(x.inputs)
    return runtime.residences[node] if node in runtime.residences else _residence(node)


def _meeting_place(operands: Iterable[Node]) -> Device | None:
    """The device for an op on these operands. The library's state has no vote, or one GPU call would attract all."""
    found = {_residence(x) for x in operands if x not in library_state}
    return gpu if gpu in found else cpu if cpu in found else None


def is_free(node: Node) -> bool:
    return runtime.gpu is not None and _residence(node) is None


def device_of(node: Node) -> Device:
    return (_residence(node) or default_device_at(node.serial)) if runtime.gpu else cpu


def stream_of(node: Node) -> Stream:
    return node.scope.stream or default_stream(device_of(node) if runtime.gpu else cpu)


def stream_for(operands: Iterable[Node], beside: Device | None = None) -> Stream | None:
    """The stream for an op on these operands and on others on the device `beside`, or None if they do not decide."""
    device = gpu if beside == gpu else (_meeting_place(operands) if runtime.gpu else None) or beside
    return default_stream(device) if device else None


def moved(node: Node, target: Stream | Device) -> Node:
    """The same value on a device. A traced function runs on one device throughout, so there it stays as it is."""
    device = target if isinstance(target, Device) else target.device
    if is_being_staged() or (device_of(node) == device and (device == cpu or not is_free(node))):
        return node
    with stream(target):
        return identity(node)
