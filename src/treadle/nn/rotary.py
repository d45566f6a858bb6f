"""Rotary position embeddings, by MLX's conventions."""

from __future__ import annotations

from numbers import Real

from treadle.core.array import Array
from treadle.ir.dtypes import float64
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.nn.arguments import widened_real
from treadle.nn.module import Module
from treadle.ops import elementwise as ops
from treadle.ops.arguments import ArrayLike, as_size, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import arange
from treadle.ops.shapes import concatenate, expand_dims, flip, stack
from treadle.primitives.views import broadcast_shapes

__all__ = ["RoPE", "rope"]

_BASE = 10000.0


def rope(
    x: ArrayLike,
    dims: int | None = None,
    *,
    traditional: bool = False,
    base: float | None = None,
    scale: float = 1.0,
    offset: ArrayLike = 0,
    positions: ArrayLike = None,
    freqs: ArrayLike = None,
) -> Array:
    """Rotate pairs among the first `dims` features of `(batch, ..., seq, features)`, by default all, by their position.

    Pair `i` is the features `i` and `i + dims / 2`, or with `traditional`, `2 * i` and `2 * i + 1`. Its angle is
    `scale * (offset + positions) / freqs[i]`, where `freqs[i]` defaults to `base ** (2 * i / dims)` and `base` to
    10000. `offset` is a scalar or `(batch,)`. `positions` is `(seq,)` or `(batch, seq)`, and by default counts from 0.
    Angles are computed in float64, so that they stay accurate at large positions.
    """
    x, dtype = widened_real("rope", x)
    if x.ndim < 2:
        raise ShapeError(f"rope needs an input (..., seq, features), but got the shape {x.shape}.{here()}")
    *rows, features = sizes_of(x)
    turned = features if dims is None else as_size("rope", dims)
    if turned % 2 or not 0 < turned <= features:
        raise ShapeError(f"rope needs an even number of dims from 2 to {features}, but got {turned}.{here()}")
    half = turned // 2
    angles = _positions(x, offset, positions)[..., None] * (asarray(scale, float64) / _divisors(half, base, freqs))
    cos, sin = ops.cos(angles).astype(x.dtype), ops.sin(angles).astype(x.dtype)
    axis, split = (-1, (half, 2)) if traditional else (-2, (2, half))
    pairs = x[..., :turned].reshape(*rows, *split)
    rotated = (pairs * expand_dims(cos, axis) + flip(pairs, axis) * stack([-sin, sin], axis)).reshape(*rows, turned)
    return (rotated if turned == features else concatenate([rotated, x[..., turned:]], -1)).astype(dtype)


def _positions(x: Array, offset: ArrayLike, positions: ArrayLike) -> Array:
    """The position of each row of `x`, shaped to broadcast with all its axes but the last."""
    batch, length = sizes_of(x)[:-2][:1], sizes_of(x)[-2]
    offset = asarray(offset, float64)
    positions = arange(length, dtype=float64) if positions is None else asarray(positions, float64)
    if broadcast_shapes(sizes_of(offset), batch) != batch:
        raise ShapeError(
            f"rope needs one offset, or one for each batch row of {x.shape}, but got {offset.shape}.{here()}"
        )
    if sizes_of(positions)[-1:] != (length,) or broadcast_shapes(sizes_of(positions)[:-1], batch) != batch:
        raise ShapeError(
            f"rope needs positions (seq,) or (batch, seq) for {x.shape}, but got {positions.shape}.{here()}"
        )
    positions = positions + offset[..., None]
    return positions if positions.ndim == 1 else expand_dims(positions, tuple(range(1, x.ndim - 2)))


def _divisors(count: int, base: float | None, freqs: ArrayLike) -> Array:
    """For each pair of features, how many positions turn it by one radian."""
    if freqs is None:
        if isinstance(base, Real) and not base > 0:
            raise ValueError(f"rope needs a base above 0, but got {base}.{here()}")
        return asarray(_BASE if base is None else base, float64) ** (arange(count, dtype=float64) / count)
    if base is not None:
        raise ValueError(f"rope takes either base or freqs, but got both.{here()}")
    freqs = asarray(freqs, float64)
    if sizes_of(freqs) != (count,):
        raise ShapeError(f"rope needs freqs of shape ({count},), one for each pair, but got {freqs.shape}.{here()}")
    return freqs


class RoPE(Module):
    """`rope`."""

    def __init__(self, dims: int, traditional: bool = False, base: float = _BASE, scale: float = 1.0) -> None:
        self.dims, self.traditional, self.base, self.scale = dims, traditional, base, scale

    def forward(self, x: ArrayLike, offset: ArrayLike = 0, *, positions: ArrayLike = None) -> Array:
        return rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=self.base,
            scale=self.scale,
            offset=offset,
            positions=positions,
        )
