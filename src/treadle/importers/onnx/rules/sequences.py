"""Sequences, which are lists, and optionals, which are their value or None."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import treadle as td
from treadle.importers.onnx.rules.registry import rule, rules
from treadle.importers.onnx.rules.shapes import pieces
from treadle.importers.onnx.values import Int, Known

if TYPE_CHECKING:
    from treadle.importers.onnx.graphs import Body

rules(
    {
        "SequenceEmpty": lambda *, dtype=None: [],
        "SequenceConstruct": lambda *items: list(items),
        "SequenceLength": lambda items: np.array(len(items), np.int64),
        "ConcatFromSequence": lambda items, *, axis, new_axis=0: (td.stack if new_axis else td.concat)(items, axis),
        "Optional": lambda x=None, *, type=None: x,
        "OptionalHasElement": lambda x=None: np.array(x is not None),
    }
)


@rule("OptionalGetElement")
def _element(x: Any) -> Any:
    if x is None:
        raise ValueError("OptionalGetElement got an optional that is empty.")
    return x


@rule("SequenceAt")
def _at(items: list[td.Array], position: Int) -> td.Array:
    return items[position]


@rule("SequenceInsert")
def _insert(items: list[td.Array], x: td.Array, position: Int = None) -> list[td.Array]:
    if position is not None and abs(position) > len(items):
        raise IndexError(f"Cannot insert at {position} in a sequence of {len(items)}.")
    return [*items, x] if position is None else [*items[:position], x, *items[position:]]


@rule("SequenceErase")
def _erase(items: list[td.Array], position: Int = None) -> list[td.Array]:
    kept = list(items)
    del kept[-1 if position is None else position]
    return kept


@rule("SplitToSequence")
def _split_to_sequence(x: td.Array, split: Known = None, *, axis: int = 0, keepdims: int = 1) -> list[td.Array]:
    if split is None:
        return pieces(x, axis, [1] * int(x.shape[axis])) if keepdims else list(td.unstack(x, axis=axis))
    if split.ndim:
        return pieces(x, axis, split.tolist())
    count, rest = divmod(int(x.shape[axis]), int(split.item()))
    return pieces(x, axis, [int(split.item())] * count + ([rest] if rest else []))


@rule("SequenceMap")
def _map(items: list[td.Array], *others: Any, body: Body, outputs: int) -> tuple[list[td.Array], ...]:
    rows = [body.arrays(x, *(y[n] if isinstance(y, list) else y for y in others)) for n, x in enumerate(items)]
    return tuple([row[n] for row in rows] for n in range(outputs))
