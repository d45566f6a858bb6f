"""Pooling, and its backward ops."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.torch.rules.operands import Sizes, is_integral, is_zero, per_axis, pulled_back, wide
from treadle.importers.torch.rules.registry import rules
from treadle.ir.dtypes import accumulator


def _window(rank: int, kernel: Sizes, stride: Sizes, *others: Any) -> list[Any]:
    return [per_axis(sizes, rank) for sizes in (kernel, stride or kernel, *others)]


def _max_pool(
    rank: int,
    x: td.Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[td.Array, td.Array]:
    pool = partial(getattr(nn, f"max_pool{rank}d"), x, *_window(rank, kernel, stride, padding, dilation), ceil_mode)
    return pool(), pool(return_indices=True)[1]


def _max_pool_backward(rank: int, grad: td.Array, x: td.Array, *rest: Any) -> td.Array:
    planes, area = math.prod(x.shape[:-rank]), math.prod(grad.shape[-rank:])
    rows = td.zeros((planes, math.prod(x.shape[-rank:])), accumulator(grad.dtype))
    place = rows.at[td.arange(planes)[:, None], rest[-1].reshape(planes, area)]
    return place.add(wide(grad).reshape(planes, area)).reshape(x.shape)


def _average_pool(
    rank: int,
    x: td.Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> td.Array:
    """Integers are averaged in float64, and rounded towards zero by the conversion of the result."""
    pool, x = getattr(nn, f"avg_pool{rank}d"), x.astype(td.float64) if is_integral(x.dtype) else x
    return pool(x, *_window(rank, kernel, stride, padding), ceil_mode, count_include_pad, divisor_override)


def _adaptive_average_pool(rank: int, x: td.Array, size: Sizes) -> td.Array:
    if any(map(is_zero, size)):
        return td.zeros((*x.shape[:-rank], *size), x.dtype)
    return getattr(nn, f"adaptive_avg_pool{rank}d")(x, size)


def _register(rank: int) -> None:
    average, adaptive = partial(_average_pool, rank), partial(_adaptive_average_pool, rank)
    rules(
        {
            f"max_pool{rank}d_with_indices": partial(_max_pool, rank),
            f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward": partial(
                _max_pool_backward, rank
            ),
            f"adaptive_max_pool{rank}d": lambda x, size: getattr(nn, f"adaptive_max_pool{rank}d")(x, size, True),
            f"avg_pool{rank}d": average,
            f"avg_pool{rank}d_backward": lambda grad, x, *rest: pulled_back(lambda x: average(x, *rest), grad, [x])[0],
            f"_adaptive_avg_pool{rank}d": adaptive,
            f"_adaptive_avg_pool{rank}d_backward": lambda grad, x: pulled_back(
                lambda x: adaptive(x, grad.shape[-rank:]), grad, [x]
            )[0],
        }
    )


_register(2)
_register(3)
rules({"avg_pool1d": partial(_average_pool, 1), "adaptive_avg_pool1d": partial(_adaptive_average_pool, 1)})
