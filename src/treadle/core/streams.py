"""Choosing where work runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from treadle.backends import load_backend
from treadle.ir.node import edges_lock
from treadle.ir.scope import Scope, current, entered, here
from treadle.runtime.backend import Backend
from treadle.runtime.stream import Device, Stream

cpu = Device("cpu")
gpu = Device("gpu")

#: The backends that have been used, by device.
backends: dict[Device, Backend] = {}
_default_streams: dict[str, Stream] = {}


def is_available(device: Device) -> bool:
    """Whether work can run on the device."""
    if not isinstance(device, Device):
        raise TypeError(f"A device is td.cpu or td.gpu, but got {device!r}.")
    return device == cpu


def _require(device: Device) -> Device:
    if not is_available(device):
        raise RuntimeError(f"{device} is not available: this version of Treadle runs on td.cpu only.")
    return device


def default_device() -> Device:
    """The device on which new arrays are made."""
    chosen = current.get().stream
    return chosen.device if chosen else cpu


def set_default_device(device: Device) -> None:
    """Make new arrays on this device, which must be available."""
    _require(device)


def backend_of(device: Device) -> Backend:
    with edges_lock:
        if device not in backends:
            backends[_require(device)] = load_backend(os.environ.get("TREADLE_BACKEND") or "cpu")
        return backends[device]


def new_stream(device: Device = cpu) -> Stream:
    """A stream whose work runs in order, alongside that of other streams."""
    return Stream(_require(device), backend_of(device))


def default_stream(device: Device = cpu) -> Stream:
    """The stream that the device's work goes to unless another is named."""
    if device is not cpu or not _default_streams:
        with edges_lock:
            if _require(device).kind not in _default_streams:
                _default_streams[device.kind] = new_stream(device)
    return _default_streams[device.kind]


def as_stream(place: Stream | Device) -> Stream:
    if not isinstance(place, Stream | Device):
        raise TypeError(f"A Stream or a device such as td.cpu is needed here, but got {place!r}.{here()}")
    return default_stream(place) if isinstance(place, Device) else place


def stream(stream_or_device: Stream | Device | None) -> AbstractContextManager[None]:
    """A context in which operations are recorded for this stream, or for a device's default one."""
    return nullcontext() if stream_or_device is None else _on(as_stream(stream_or_device))


@contextmanager
def _on(chosen: Stream) -> Iterator[None]:
    scope = current.get()
    with entered(Scope(scope.names, chosen, scope.trace, scope.source)):
        yield
