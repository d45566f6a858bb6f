"""What an FX graph says of its tensors' places in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import fx


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def hints(sizes: Iterable[int | torch.SymInt]) -> list[int]:
    """Sizes or strides as they were in the example. One that depends on values stands as 2."""
    return [size if isinstance(size, int) else size.node.hint or 2 for size in sizes]


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
