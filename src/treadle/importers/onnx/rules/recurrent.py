"""RNN, GRU and LSTM. The input's product is made for all steps at once, and the rest is a scan."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import treadle as td
from treadle.importers.onnx.rules.activations import ACTIVATIONS
from treadle.importers.onnx.rules.axes import positions
from treadle.importers.onnx.rules.registry import Form, limit, rule

Optional = td.Array | None
#: From the direction's number, its activations, the input's part of the gates and the state, to the next state.
Cell = Callable[..., list[td.Array]]

_FUNCTIONS: dict[str, Callable[..., td.Array]] = {name.lower(): function for name, function in ACTIVATIONS.items()} | {
    "tanh": td.tanh,
    "sigmoid": td.sigmoid,
    "affine": lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: alpha * td.tanh(beta * x),
}


@dataclass(kw_only=True)
class _Layer:
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Literal[0, 1] = 0
    hidden_size: int = 0
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None

    def clipped(self, x: td.Array) -> td.Array:
        return x if self.clip is None else td.clip(x, -self.clip, self.clip)

    def _functions(self, defaults: list[str]) -> list[Callable[..., td.Array]]:
        """Each activation that has an alpha or a beta takes the next one."""
        numbers, found = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}, []
        for name in self.activations or defaults * 2:
            function = _FUNCTIONS[name.lower()]
            takes = inspect.signature(function).parameters
            found.append(functools.partial(function, **{k: v.pop(0) for k, v in numbers.items() if v and k in takes}))
        return list(found)

    def run(
        self, cell: Cell, defaults: list[str], x: td.Array, w: td.Array, bias: Optional, lengths: Optional, *firsts: Any
    ) -> tuple[td.Array, ...]:
        """The hidden state of every step, and then the last of each state. `bias` is added to the input's product."""
        functions, count = self._functions(defaults), len(defaults)
        if self.layout:
            x, firsts = x.swapaxes(0, 1), tuple(y.swapaxes(0, 1) if isinstance(y, td.Array) else y for y in firsts)

        def step(way: int, state: list[td.Array], row: Any) -> tuple[list[td.Array], td.Array]:
            new = cell(way, functions[way * count : (way + 1) * count], row[0], *state)
            if lengths is None:
                return new, new[0]
            is_valid = (row[1] < lengths)[:, None]
            return [td.where(is_valid, y, old) for y, old in zip(new, state)], td.where(is_valid, new[0], 0)

        results = []
        for way in range(w.shape[0]):
            state = [td.zeros((x.shape[1], self.hidden_size), x.dtype) if y is None else y[way] for y in firsts]
            rows = td.nn.linear(x, w[way], None if bias is None else bias[way]), positions(x.shape[0])
            is_reversed = way == 1 or self.direction == "reverse"
            state, hidden = td.scan(functools.partial(step, way), state, rows, reverse=is_reversed)
            results.append((hidden, *state))
        hiddens, *lasts = zip(*results)
        y = td.stack(hiddens, 1)
        return y.transpose(2, 0, 1, 3) if self.layout else y, *(td.stack(last, self.layout) for last in lasts)


def _layer(r: td.Array, options: dict[str, Any]) -> _Layer:
    return replace(_Layer(**options), hidden_size=r.shape[-1])


def _summed(bias: Optional) -> Optional:
    """ONNX keeps the input's bias and the state's side by side."""
    return None if bias is None else td.add(*td.split(bias, 2, -1))


@rule("RNN", _Layer)
def _rnn(
    x: td.Array,
    w: td.Array,
    r: td.Array,
    bias: Optional = None,
    lengths: Optional = None,
    h: Optional = None,
    **options: Any,
) -> tuple[td.Array, ...]:
    layer = _layer(r, options)

    def cell(way: int, functions: Any, row: td.Array, h: td.Array) -> list[td.Array]:
        return [functions[0](layer.clipped(row + h @ r[way].T))]

    return layer.run(cell, ["Tanh"], x, w, _summed(bias), lengths, h)


@rule("GRU", _Layer)
def _gru(
    x: td.Array,
    w: td.Array,
    r: td.Array,
    bias: Optional = None,
    lengths: Optional = None,
    h: Optional = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[td.Array, ...]:
    layer, size = _layer(r, options), r.shape[-1]
    outer, inner = (None, None) if bias is None else td.split(bias, 2, -1)

    def cell(way: int, functions: Any, row: td.Array, h: td.Array) -> list[td.Array]:
        def product(y: td.Array, part: slice) -> td.Array:
            return td.nn.linear(y, r[way, part], None if inner is None else inner[way, part])

        (f, g), gates, rest = functions, slice(2 * size), slice(2 * size, None)
        update, reset = td.split(f(layer.clipped(row[:, gates] + product(h, gates))), 2, -1)
        recalled = reset * product(h, rest) if linear_before_reset else product(reset * h, rest)
        return [(1 - update) * g(layer.clipped(row[:, rest] + recalled)) + update * h]

    return layer.run(cell, ["Sigmoid", "Tanh"], x, w, outer, lengths, h)


@rule("LSTM", _Layer)
def _lstm(
    x: td.Array,
    w: td.Array,
    r: td.Array,
    bias: Optional = None,
    lengths: Optional = None,
    h: Optional = None,
    c: Optional = None,
    peepholes: Optional = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[td.Array, ...]:
    layer = _layer(r, options)

    def cell(way: int, functions: Any, row: td.Array, h: td.Array, c: td.Array) -> list[td.Array]:
        (f, g, squash), parts = functions, td.split(row + h @ r[way].T, 4, -1)  # input, output, forget and cell

        def gate(n: int, c: td.Array) -> td.Array:
            return f(layer.clipped(parts[n] if peepholes is None else parts[n] + td.split(peepholes[way], 3)[n] * c))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(layer.clipped(parts[3]))
        return [gate(1, c) * squash(c), c]

    return layer.run(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, _summed(bias), lengths, h, c)


def _unknown_activation(form: Form) -> str | None:
    names = form.attributes.get("activations", ())
    return next((f"the activation {name!r}" for name in names if name.lower() not in _FUNCTIONS), None)


limit("RNN GRU LSTM", _unknown_activation)
