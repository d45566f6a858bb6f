"""Devices and their streams."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from treadle.backends import load_backend
from treadle.ir.errors import UnavailableError
from treadle.ir.graph.node import edges_lock, next_serial
from treadle.ir.interrupts import collector_paused, handlers_postponed
from treadle.ir.scope import current, entered, here
from treadle.runtime.backend import Backend
from treadle.runtime.memory import allocator
from treadle.runtime.state import callback_stream, runtime
from treadle.runtime.stream import Device, Stream

cpu = Device("cpu")
gpu = Device("gpu")


def _checked(device: Device) -> Device:
    if not isinstance(device, Device):
        raise TypeError(f"A device is td.cpu or td.gpu, but got {device!r}.{here()}")
    return device


def is_available(device: Device) -> bool:
    """Whether work can run on the device."""
    try:
        return _checked(device) == cpu or bool(load_backend("gpu"))
    except UnavailableError:
        return False


def default_device() -> Device:
    """The device on which new arrays are made."""
    chosen = current.get().stream
    return chosen.device if chosen else _latest_default()


def _latest_default() -> Device:
    return runtime.default_devices[-1][1] if runtime.default_devices else cpu


def default_device_at(serial: int) -> Device:
    """What `set_default_device` had last been given when a node was recorded."""
    changes = bisect.bisect(runtime.default_devices, serial, key=lambda change: change[0])
    return runtime.default_devices[changes - 1][1] if changes else cpu


def set_default_device(device: Device) -> None:
    """Make new arrays on this device, in every thread."""
    with edges_lock:
        backend_of(device)
        if device != _latest_default():
            runtime.default_devices.append((next_serial(), device))


def backend_of(device: Device) -> Backend:
    if _checked(device) in runtime.backends:
        return runtime.backends[device]
    with handlers_postponed(), collector_paused(), edges_lock:  # which would meet half an import
        if device not in runtime.backends:
            name = os.environ.get("TREADLE_BACKEND") or "cpu"
            if name not in ("cpu", "reference"):
                raise ValueError(f'TREADLE_BACKEND must be "cpu" or "reference", but it is "{name}".')
            backend = load_backend("gpu" if device != cpu else "cpu" if name == "cpu" else "reference")
            if backend.space:
                allocator.admit(backend.space)
            runtime.backends[device] = backend
            runtime.gpu = runtime.backends.get(gpu)
        return runtime.backends[device]


def new_stream(device: Device = cpu) -> Stream:
    """A stream whose work runs in order, alongside that of other streams."""
    return Stream(device, backend_of(device))


def default_stream(device: Device = cpu) -> Stream:
    """The stream that the device's work goes to unless another is named."""
    known = runtime.default_streams
    if device is cpu and "cpu" in known:
        return callback_stream.get() or known["cpu"]
    if _checked(device).kind not in known:
        known.setdefault(device.kind, new_stream(device))
    return known[device.kind]


def as_stream(place: Stream | Device) -> Stream:
    if not isinstance(place, Stream | Device):
        raise TypeError(f"A Stream or a device such as td.cpu is needed here, but got {place!r}.{here()}")
    return default_stream(place) if isinstance(place, Device) else place


def stream(stream_or_device: Stream | Device | None) -> AbstractContextManager[None]:
    """A context in which operations are recorded for this stream, or for a device's default one."""
    return nullcontext() if stream_or_device is None else _on(as_stream(stream_or_device))


@contextmanager
def _on(chosen: Stream) -> Iterator[None]:
    with entered(replace(current.get(), stream=chosen, is_closed=False)):
        yield
