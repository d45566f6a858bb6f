"""Recurrent layers, each as one loop, and the CTC loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import treadle as td
from treadle import nn
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import Sizes, wide
from treadle.importers.torch.rules.registry import rule, rules

#: The hidden state, and after it an LSTM's cell state.
State = tuple[td.Array, ...]
#: The next state, given what the input and the hidden state each add to the gates.
Cell = Callable[[State, td.Array, td.Array], State]
_MKLDNN_LSTM = 2


def _lstm(state: State, from_input: td.Array, from_state: td.Array) -> State:
    admit, keep, candidate, emit = td.split(from_input + from_state, 4, -1)
    cell = td.sigmoid(keep) * state[1] + td.sigmoid(admit) * td.tanh(candidate)
    return td.sigmoid(emit) * td.tanh(cell), cell


def _gru(state: State, from_input: td.Array, from_state: td.Array) -> State:
    (reset, keep, candidate), own = td.split(from_input, 3, -1), td.split(from_state, 3, -1)
    candidate = td.tanh(candidate + td.sigmoid(reset + own[0]) * own[2])
    return (candidate + td.sigmoid(keep + own[1]) * (state[0] - candidate),)


def _layer(
    cell: Cell, x: td.Array, state: State, weights: Sequence[td.Array], has_biases: bool, reverse: bool
) -> tuple[td.Array, State]:
    """One direction. The weights are those of the input and the state, then any biases, then any projection."""
    of_input, of_state, *rest = map(wide, weights)
    biases, projections = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)

    def step(state: State, from_input: td.Array) -> tuple[State, td.Array]:
        hidden, *others = cell(state, from_input, nn.linear(state[0], of_state, biases[1]))
        hidden = nn.linear(hidden, projections[0]) if projections else hidden
        return (hidden, *others), hidden

    last, outputs = td.scan(step, tuple(map(wide, state)), nn.linear(wide(x), of_input, biases[0]), reverse=reverse)
    return outputs, last


def _network(
    cell: Cell,
    x: td.Array,
    initial: td.Array | Sequence[td.Array],
    weights: Sequence[td.Array],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    key: Any,
) -> list[td.Array]:
    parts, directions = [initial] if isinstance(initial, td.Array) else initial, 1 + bidirectional
    x, each, finals = x.swapaxes(0, 1) if batch_first else x, len(weights) // (layers * directions), []
    for layer in range(layers):
        if layer and dropout and train:
            x = nn.dropout(x, dropout, key=None if key is None else td.random.fold_in(key, layer))
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            state, own = tuple(part[n] for part in parts), weights[n * each : (n + 1) * each]
            output, last = _layer(cell, x, state, own, has_biases, n % directions == 1)
            outputs.append(output)
            finals.append(last)
        x = td.concat(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *(td.stack(part) for part in zip(*finals))]


rules(
    {
        "lstm.input": partial(_network, _lstm),
        "gru.input": partial(_network, _gru),
        "rnn_tanh.input": partial(_network, lambda state, x, h: (td.tanh(x + h),)),
        "rnn_relu.input": partial(_network, lambda state, x, h: (nn.relu(x + h),)),
    }
)


def _mkldnn_layer(operands: Sequence[td.Array], reverse: bool, mode: int, has_biases: bool, packed: Sizes) -> State:
    """The operands are the input, which has time first whatever `batch_first` says, four weights and two states."""
    if mode != _MKLDNN_LSTM or packed:
        raise Unsupported("a packed sequence" if packed else f"the mode {mode}")
    x, *weights, hidden, cell = operands
    state = tuple(part.reshape(part.shape[-2:]) for part in (hidden, cell))
    outputs, last = _layer(_lstm, x, state, weights[: 4 if has_biases else 2], has_biases, reverse)
    return outputs, last[0].reshape(hidden.shape), last[1].reshape(cell.shape)


@rule("mkldnn_rnn_layer")
def _mkldnn_forward(*args: Any) -> list[td.Array]:
    """Its workspace is empty, since the backward op runs the layer again."""
    reverse, packed, mode, _, _, has_biases, *_ = args[7:]
    return [*_mkldnn_layer(args[:7], reverse, mode, has_biases, packed), td.zeros(0, td.uint8)]


@rule("mkldnn_rnn_layer_backward")
def _mkldnn_backward(*args: Any) -> list[td.Array]:
    reverse, mode, _, _, has_biases, _, _, packed, *_ = args[13:]
    results, pull = td.vjp(lambda *operands: _mkldnn_layer(operands, reverse, mode, has_biases, packed), *args[:7])
    grads = (td.zeros_like(y) if grad is None else grad.astype(y.dtype) for y, grad in zip(results, args[10:13]))
    return list(pull(tuple(grads)))


@rule("ctc_loss")
def _ctc_loss(
    log_probs: td.Array,
    targets: td.Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> td.Array:
    name = ("none", "mean", "sum")[reduction]
    return nn.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, name, zero_infinity)
