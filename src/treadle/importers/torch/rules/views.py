"""Views, and joining and splitting."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import treadle as td
from treadle.importers.torch.rules.registry import rule, rules

rules(
    {
        "view.default _unsafe_view": lambda x, size: x.reshape(size),
        "alias": lambda x: x,
        "detach": lambda x: td.stop_gradient(x),
        "t": lambda x: x.T,
        "transpose": lambda x, first, second: x.swapaxes(first, second) if x.ndim else x,
        "permute": lambda x, dims: x.transpose(dims),
        "unsqueeze": lambda x, dim: td.expand_dims(x, dim),
        "select": lambda x, dim, index: x[along(x, dim, index)],
        "slice": lambda x, dim=0, start=None, end=None, step=1: x[along(x, dim, _slice(start, end, step))],
        "split_with_sizes": lambda x, sizes, dim=0: td.split(x, [*itertools.accumulate(sizes)][:-1], dim),
        "repeat": lambda x, repeats: td.tile(x, repeats),
        "slice_scatter": lambda x, source, dim=0, start=None, end=None, step=1: x.at[
            along(x, dim, _slice(start, end, step))
        ].set(source),
        "select_scatter": lambda x, source, dim, index: x.at[along(x, dim, index)].set(source),
    }
)


def along(x: td.Array, dim: int, index: object) -> tuple[object, ...]:
    """An index that leaves the axes before `dim` alone."""
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if type(end) is int and end >= 2**62 else end, step)


@rule("expand")
def _expand(x: td.Array, size: Sequence[int], implicit: bool = False) -> td.Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return td.broadcast_to(x, [old if type(new) is int and new == -1 else new for old, new in zip(own, size)])


@rule("squeeze")
def _squeeze(x: td.Array, dims: int | Sequence[int] | None = None) -> td.Array:
    axes = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return x.squeeze([axis for axis in axes if x.ndim and x.shape[axis] == 1])


@rule("cat")
def _cat(parts: Sequence[td.Array], dim: int = 0, *, dtype: object) -> td.Array:
    """An empty vector may be joined to anything."""
    return td.concat([x.astype(dtype) for x in [x for x in parts if x.shape != (0,)] or parts[:1]], dim)


def strided(memory: td.Array, shape: Sequence[int], strides: Sequence[int]) -> td.Array:
    """The elements of a vector at these strides. It is a view if each stride divides the next, and none overlap."""
    order = sorted((axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]), key=lambda n: -strides[n])
    pairs = list(itertools.pairwise([*(strides[axis] for axis in order), 1]))
    lengths = [*(shape[axis] for axis in order[:1]), *(outer // inner for outer, inner in pairs)]
    if not order or any(a % b for a, b in pairs) or any(n < shape[axis] for n, axis in zip(lengths, order)):
        steps = (
            td.arange(n, dtype=td.int64).reshape(-1, *[1] * axis) * stride
            for axis, (n, stride) in enumerate(zip(shape[::-1], strides[::-1]))
        )
        return memory[sum(steps, td.zeros((), td.int64))]
    size = shape[order[0]] * strides[order[0]]
    whole = td.pad(memory[:size], (0, max(size - memory.size, 0))).reshape(lengths)
    x = whole[(*(slice(shape[axis]) for axis in order), 0)].transpose([order.index(axis) for axis in sorted(order)])
    return td.broadcast_to(x.reshape([n if axis in order else 1 for axis, n in enumerate(shape)]), shape)
