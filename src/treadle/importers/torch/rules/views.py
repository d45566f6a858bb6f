"""Views, and joining and splitting."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import treadle as td
from treadle.importers.torch.rules.operands import Sizes, along, converted, is_zero
from treadle.importers.torch.rules.registry import rule, rules
from treadle.ir.dtypes import DType
from treadle.ir.shapes.sizes import larger


def _slice(x: td.Array, dim: int, start: int | None, end: int | None, step: int) -> tuple[object, ...]:
    return along(x, dim, slice(start, None if type(end) is int and end >= 2**62 else end, step))


@td.custom_jvp
def _overwritten(old: td.Array, new: td.Array) -> td.Array:
    return new


_overwritten.defjvp(lambda primals, tangents: (_overwritten(*primals), tangents[0]))


def _windows(length: int, size: int, step: int) -> td.Array:
    """The positions in each window."""
    return td.arange((length - size) // step + 1, dtype=td.int64)[:, None] * step + td.arange(size, dtype=td.int64)


rules(
    {
        "view.default view_copy.default _unsafe_view": lambda x, size: x.reshape(size),
        "view.dtype view_copy.dtype": lambda x, dtype: x.view(dtype),
        "alias lift_fresh": lambda x: x,
        "detach detach_copy": lambda x: td.stop_gradient(x),
        "treadle.overwritten": lambda old, new: _overwritten(old, td.stop_gradient(new)),
        "t": lambda x: x.T,
        "transpose": lambda x, first, second: x.swapaxes(first, second) if x.ndim else x,
        "permute permute_copy": lambda x, dims: td.permute_dims(x, dims),
        "unsqueeze": lambda x, dim: td.expand_dims(x, dim),
        "select select_copy": lambda x, dim, index: x[along(x, dim, index)],
        "slice slice_copy": lambda x, dim=0, start=None, end=None, step=1: x[_slice(x, dim, start, end, step)],
        "diagonal": lambda x, offset=0, dim1=0, dim2=1: td.diagonal(x, offset, dim1, dim2),
        "split_with_sizes": lambda x, sizes, dim=0: [
            x[along(x, dim, slice(*ends))] for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])
        ],
        "repeat": lambda x, repeats: td.tile(x, repeats),
        "flip": lambda x, dims: td.flip(x, dims) if x.ndim else x,
        "tril": lambda x, diagonal=0: td.tril(x, diagonal),
        "triu": lambda x, diagonal=0: td.triu(x, diagonal),
        "slice_scatter": lambda x, source, dim=0, start=None, end=None, step=1: x.at[
            _slice(x, dim, start, end, step)
        ].set(converted(source, x.dtype)),
        "select_scatter": lambda x, source, dim, index: x.at[along(x, dim, index)].set(converted(source, x.dtype)),
    }
)


@rule("expand")
def _expand(x: td.Array, size: Sizes, implicit: bool = False) -> td.Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return td.broadcast_to(x, [old if type(new) is int and new == -1 else new for old, new in zip(own, size)])


@rule("squeeze")
def _squeeze(x: td.Array, dim: int | Sizes | None = None) -> td.Array:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze([axis for axis in dims if x.ndim and x.shape[axis] == 1])


@rule("cat")
def _cat(parts: Sequence[td.Array], dim: int = 0, *, dtype: DType) -> td.Array:
    """An empty vector may be joined to anything."""
    kept = [x.astype(dtype) for x in parts if x.ndim != 1 or not is_zero(x.size)]
    return td.concat(kept, dim) if kept else parts[0]


@rule("unfold unfold_copy")
def _unfold(x: td.Array, dim: int, size: int, step: int) -> td.Array:
    if x.ndim == 0:
        return x[None][:size]
    return td.moveaxis(x[along(x, dim, _windows(x.shape[dim], size, step))], dim % x.ndim + 1, -1)


@rule("diagonal_scatter")
def _diagonal_scatter(x: td.Array, source: td.Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> td.Array:
    steps, matrices = td.arange(source.shape[-1], dtype=td.int64), td.moveaxis(x, (dim1, dim2), (-2, -1))
    changed = matrices.at[..., steps + larger(-offset, 0), steps + larger(offset, 0)].set(converted(source, x.dtype))
    return td.moveaxis(changed, (-2, -1), (dim1, dim2))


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
