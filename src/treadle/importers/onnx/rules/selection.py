"""Picking elements by their values. But for TopK, the size of the result depends on them, so `jit` refuses these."""

from __future__ import annotations

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.values import Float, Int
from treadle.ir.graph.node import NDArray

rules(
    {
        "NonZero": lambda x: td.argwhere(x).T.astype(td.int64),
        "Compress": lambda x, condition, *, axis=None: td.take(x, td.flatnonzero(condition), axis),
    }
)


@rule("TopK")
def _top_k(x: td.Array, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[td.Array, td.Array]:
    values, places = td.top_k(x, k, axis, largest=bool(largest))
    return values, places.astype(td.int64)


@rule("Unique")
def _unique(x: td.Array, *, axis: int | None = None, sorted: int = 1) -> tuple[td.Array, ...]:
    values, firsts, inverse, counts = td.unique(x, True, True, True, axis)
    if not sorted:
        order = td.argsort(firsts)
        values, firsts, counts = td.take(values, order, axis), firsts[order], counts[order]
        inverse = td.argsort(order)[inverse]
    return values, *(y.ravel().astype(td.int64) for y in (firsts, inverse, counts))


@rule("NonMaxSuppression")
def _non_max_suppression(
    boxes: td.Array,
    scores: td.Array,
    limit: Int = None,
    iou_threshold: Float = None,
    score_threshold: Float = None,
    *,
    center_point_box: int = 0,
) -> td.Array:
    """The search is greedy and has no derivative, so it runs in NumPy."""
    first, second, ranks = boxes.numpy()[..., :2], boxes.numpy()[..., 2:], scores.numpy()
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs, chosen = np.minimum(first, second), np.maximum(first, second), list[tuple[int, int, int]]()
    for image, label in np.ndindex(ranks.shape[:2]):
        order = np.argsort(-ranks[image, label], kind="stable")
        left = order if score_threshold is None else order[ranks[image, label, order] > score_threshold]
        for _ in range(min(limit or 0, len(left))):
            if not len(left):
                break
            chosen.append((image, label, left[0]))
            left = left[1:][~(_overlaps(lows[image, left], highs[image, left]) > (iou_threshold or 0))]
    return td.asarray(np.array(chosen, np.int64).reshape(-1, 3))


def _overlaps(lows: NDArray, highs: NDArray) -> NDArray:
    """The intersection over the union, of the first box with each of the others."""
    areas = (highs - lows).prod(-1)
    shared = (np.minimum(highs[0], highs[1:]) - np.maximum(lows[0], lows[1:])).clip(0).prod(-1)
    return shared / np.where(shared > 0, areas[0] + areas[1:] - shared, 1)
