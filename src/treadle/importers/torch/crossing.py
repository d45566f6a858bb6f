"""Tensors as arrays and arrays as tensors, in the same memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import treadle as td
from treadle.core.array import wrap
from treadle.importers.torch.layouts import memory_order
from treadle.importers.torch.rules.views import strided
from treadle.importers.torch.translation import DTYPES
from treadle.ir.dtypes import bfloat16, int16
from treadle.ir.graph.leaves import given
from treadle.runtime.buffer import Buffer, as_numpy
from treadle.runtime.memory import Block


class Layout:
    """How a program's input follows from the array that is passed for it. This one is that array."""

    def viewed(self, passed: td.Array) -> Any:
        return passed

    def passed_axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The axes of the passed array that these axes of the input are."""
        return axes


class _Size(Layout):
    """An int is passed as the length of an empty array, so that it can be a dynamic size."""

    def viewed(self, passed: td.Array) -> Any:
        return passed.shape[0]


@dataclass(frozen=True)
class _Fixed(Layout):
    """Any other number is part of the program. Its text tells 1 from 1.0, and 0.0 from -0.0."""

    value: Any = field(compare=False)
    text: str

    def viewed(self, passed: td.Array) -> Any:
        return self.value

    def passed_axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class _Permuted(Layout):
    """A tensor that is contiguous in another order of its axes, but for those that it repeats."""

    order: tuple[int, ...]
    repeated: tuple[tuple[int, int], ...]

    def viewed(self, passed: td.Array) -> td.Array:
        x, sizes = passed.transpose(np.argsort(self.order).tolist()), dict(self.repeated)
        return td.broadcast_to(x, [sizes.get(axis, size) for axis, size in enumerate(x.shape)])

    def passed_axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in axes if axis not in dict(self.repeated))


@dataclass(frozen=True)
class _Strided(Layout):
    """A tensor with gaps or overlaps, which is passed as the whole span of its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def viewed(self, passed: td.Array) -> td.Array:
        return strided(passed, self.shape, self.strides)

    def passed_axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return ()


_CONTIGUOUS, _SIZE = Layout(), _Size()


def borrowed(value: Any) -> tuple[td.Array, Layout]:
    """A tensor's memory, which Treadle never writes, and how to view it as the tensor.

    It is passed as an argument of a program, and so no packed copy of it is ever kept.
    """
    if not isinstance(value, torch.Tensor):
        is_size = type(value) is int and value > 0
        return td.asarray(np.empty((value if is_size else 0, 0), bool)), _SIZE if is_size else _Fixed(
            value, repr(value)
        )
    if value.is_conj() or value.is_neg():
        value = value.resolve_conj().resolve_neg()
    shape, layout = tuple(value.shape), _CONTIGUOUS
    if not value.is_contiguous():
        shape, layout = _laid_out(shape, value.stride())
    node = given(shape, DTYPES[value.dtype])
    node.data = Buffer(Block(value, value.data_ptr(), math.prod(shape) * node.dtype.itemsize, False))
    return wrap(node), layout


def _laid_out(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], Layout]:
    order, count = memory_order(strides), 1
    stored = [size if stride else 1 for size, stride in zip(shape, strides)]
    for axis in reversed(order):
        if stored[axis] > 1 and strides[axis] != count:
            return (1 + sum((size - 1) * stride for size, stride in zip(shape, strides)),), _Strided(shape, strides)
        count *= stored[axis]
    repeated = tuple((axis, size) for axis, size in enumerate(shape) if size != stored[axis])
    return tuple(stored[axis] for axis in order), _Permuted(order, repeated)


def handed_over(array: td.Array, taken: set[Block]) -> torch.Tensor:
    """A computed result as a tensor. It is copied only if its memory is borrowed, or is `taken` by another tensor."""
    node = array._node
    block = node.data.block
    values = as_numpy(block, node.shape, int16 if node.dtype is bfloat16 else node.dtype)
    tensor = torch.from_numpy(values if block.pooled and block not in taken else values.copy())
    taken.add(block)
    return tensor.view(torch.bfloat16) if node.dtype is bfloat16 else tensor
