"""A run of a graph's nodes as one Treadle program, which takes and gives tensors."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

import treadle as td
from treadle.importers.torch import threads
from treadle.importers.torch.crossing import Layout, borrowed, handed_over
from treadle.importers.torch.layouts import hints, memory_order
from treadle.importers.torch.rules import RULES
from treadle.importers.torch.saving import ORDER
from treadle.importers.torch.translation import translated


class Segment:
    def __init__(
        self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], options: dict[str, Any]
    ) -> None:
        self.steps, self.options = translated(inputs, nodes, outputs), options
        self.is_random = any(RULES[step.op].is_random for step in self.steps.steps)
        self.open_axes = [_open_axes(node.meta.get("val")) for node in inputs]
        #: The order of each result's axes in memory. It is the one that PyTorch expects, if PyTorch will look.
        kept = {*nodes, nodes[0].graph.output_node()}
        self.orders = [(kept >= x.users.keys() and x.meta.get(ORDER)) or _order(x.meta["val"]) for x in outputs]
        self.inverses = [order and np.argsort(order).tolist() for order in self.orders]
        self._programs: dict[tuple[Any, ...], Any] = {}
        self._seconds = 0.0  # of the latest call

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        arrays, layouts = [], []
        for value in inputs:
            array, layout = borrowed(value)
            arrays.append(array)
            layouts.append(layout)
        if self.is_random:  # from PyTorch's generator, so that `torch.manual_seed` governs it
            arrays.append(td.random.key(int(torch.randint(1 << 62, ()))))
        key = tuple(layouts)
        program = self._programs.get(key) or self._programs.setdefault(key, self._jitted(key))
        threads.take_cores(release=self._seconds > threads.WORTH_RELEASING)
        start = time.perf_counter()
        with td.stream(None if td.default_device() == td.cpu else td.cpu):
            td.eval(results := program(*arrays))
        self._seconds = time.perf_counter() - start
        taken: set[Any] = set()
        tensors = [handed_over(result, taken) for result in results]
        return [x.permute(inverse) if inverse else x for x, inverse in zip(tensors, self.inverses)]

    def _jitted(self, layouts: tuple[Layout, ...]) -> Any:
        def forward(*arrays: td.Array) -> list[td.Array]:
            with td.default_dtype(td.float32):
                inputs = [layout.viewed(array) for layout, array in zip(layouts, arrays)]
                results = self.steps(*inputs, key=arrays[-1] if self.is_random else None)
            return [x.transpose(order) if order else x for x, order in zip(results, self.orders)]

        axes = {n: layout.passed_axes(own) for n, (own, layout) in enumerate(zip(self.open_axes, layouts))}
        options: dict[str, Any] = {"dynamic": {n: own for n, own in axes.items() if own} or False} | self.options
        return td.jit(forward, **options)


def _open_axes(value: Any) -> tuple[int, ...]:
    if isinstance(value, torch.Tensor):
        return tuple(axis for axis, size in enumerate(value.shape) if not isinstance(size, int))
    return (0,)


def _order(value: torch.Tensor) -> tuple[int, ...] | None:
    """None for the usual order."""
    sizes, order = hints(value.shape), memory_order(hints(value.stride()))
    moved = [axis for axis in order if sizes[axis] != 1]
    return None if moved == sorted(moved) else order
