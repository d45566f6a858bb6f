"""`named_scope`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.ir.scope import current, entered, here

__all__ = ["named_scope"]


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Add a segment to the `op_name` of what is recorded inside. It works as a decorator too."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"named_scope needs a name, but got {name!r}.{here()}")
    with entered(current.get().named(name)):
        yield
