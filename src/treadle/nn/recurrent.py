"""Recurrent layers and their cells. Narrow floats are computed in float32, the state between steps included."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from treadle import tree
from treadle.core.array import Array
from treadle.ir.dtypes import DType, accumulator, float32
from treadle.ir.errors import ShapeError
from treadle.ir.scope import here
from treadle.nn.activations import relu
from treadle.nn.layers import dropout, linear, require_probability, uniform_parameter
from treadle.nn.module import Module
from treadle.ops.arguments import ArrayLike, DTypeLike, as_choice, as_ints, sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
from treadle.ops.datatypes import result_type
from treadle.ops.elementwise import sigmoid, tanh
from treadle.ops.precision import autocast_dtype
from treadle.ops.shapes import concatenate, split, stack
from treadle.transforms.control_flow import scan

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

#: The hidden state, and after it an LSTM's cell state.
State = tuple[Array, ...]


class _Weights(NamedTuple):
    """The weights of one layer in one direction."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any
    weight_hr: Any


class _Recurrence(Module):
    """What layers and cells share. A subclass says how many gates it has, and takes one step."""

    _gates: ClassVar[int]

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        name = type(self).__name__
        self.input_size, self.hidden_size, self.proj_size = as_ints(name, (input_size, hidden_size, proj_size))
        if input_size < 1 or not 0 <= proj_size < hidden_size:
            raise ShapeError(
                f"{name} needs positive sizes, and any proj_size below hidden_size, but got "
                f"{input_size}, {hidden_size} and {proj_size}.{here()}"
            )
        self.bias = bias

    def _step(self, state: State, from_input: Array, from_state: Array) -> State:
        """The next state, given what the input and the hidden state each add to the gates."""
        raise NotImplementedError

    def _widths(self) -> tuple[int, ...]:
        """The size of each part of the state."""
        return (self.hidden_size,)

    def _add_weights(self, suffix: str, inputs: int, dtype: DTypeLike) -> None:
        rows = self._gates * self.hidden_size
        bias = (rows,) if self.bias else None
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        shapes = _Weights((rows, inputs), (rows, self._widths()[0]), bias, bias, projection)
        for name, shape in shapes._asdict().items():
            if shape or name != "weight_hr":
                setattr(self, name + suffix, shape and uniform_parameter(shape, self.hidden_size, dtype))

    def _weights(self, suffix: str, dtype: DType) -> _Weights:
        refs = (getattr(self, name + suffix, None) for name in _Weights._fields)
        return _Weights(*(None if ref is None else ref.astype(dtype) for ref in refs))

    def _advance(self, weights: _Weights, state: State, from_input: Array) -> State:
        hidden, *rest = self._step(state, from_input, _projected(state[0], weights.weight_hh, weights.bias_hh))
        return (hidden if weights.weight_hr is None else _projected(hidden, weights.weight_hr), *rest)

    def _input(self, x: ArrayLike, layout: str, weight: ArrayLike) -> tuple[Array, DType]:
        """The checked input in the dtype to compute in, and the dtype to give the results."""
        x, rank = asarray(x), layout.count(",") + 2
        if x.ndim not in (rank - 1, rank) or sizes_of(x)[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs an input ({layout}, {self.input_size}), or one with no batch axis, "
                f"but got {x.shape}.{here()}"
            )
        dtype = result_type(x, weight)
        return x.astype(accumulator(dtype)), dtype

    def _initial(self, given: Any, leading: tuple[int, ...], dtype: DType) -> State:
        shapes = [(*leading, width) for width in self._widths()]
        if given is None:
            return tuple(zeros(shape, dtype) for shape in shapes)
        is_pair = len(shapes) > 1 and isinstance(given, tuple | list)
        state = tuple(asarray(part, dtype) for part in (given if is_pair else [given]))
        if [sizes_of(part) for part in state] != shapes:
            expected, received = (" and ".join(map(str, side)) for side in (shapes, (part.shape for part in state)))
            raise ShapeError(f"{type(self).__name__} needs a state of shape {expected}, but got {received}.{here()}")
        return state


def _projected(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`linear` in the dtype of `x`, so that `autocast` narrows the product, but neither the gates nor the state."""
    return linear(x, weight, bias).astype(x.dtype)


def _final(state: State, dtype: DType) -> Any:
    return tree.map(lambda part: part.astype(dtype), state if len(state) > 1 else state[0])


class _Plain(_Recurrence):
    _gates = 1
    nonlinearity: str

    def _step(self, state: State, from_input: Array, from_state: Array) -> State:
        total = from_input + from_state
        return (tanh(total) if self.nonlinearity == "tanh" else relu(total),)


class _Gated(_Recurrence):
    _gates = 3

    def _step(self, state: State, from_input: Array, from_state: Array) -> State:
        resets, updates, news = zip(split(from_input, 3, -1), split(from_state, 3, -1))
        reset, update = sigmoid(resets[0] + resets[1]), sigmoid(updates[0] + updates[1])
        new = tanh(news[0] + reset * news[1])
        return (new + update * (state[0] - new),)


class _LongShortTerm(_Recurrence):
    _gates = 4

    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, state: State, from_input: Array, from_state: Array) -> State:
        admit, forget, new, emit = split(from_input + from_state, 4, -1)
        cell = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(new)
        return sigmoid(emit) * tanh(cell), cell


class _Cell(_Recurrence):
    weight_ih: Any

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: DTypeLike = None) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, dtype)

    def forward(self, x: ArrayLike, hx: Any = None) -> Any:
        """The state after one input of shape `(batch, features)`. By default the state before it is zeros."""
        x, dtype = self._input(x, "batch", self.weight_ih)
        weights, state = self._weights("", x.dtype), self._initial(hx, sizes_of(x)[:-1], x.dtype)
        return _final(self._advance(weights, state, _projected(x, weights.weight_ih, weights.bias_ih)), dtype)


class _Layers(_Recurrence):
    weight_ih_l0: Any

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        """`dropout` applies between the layers. `proj_size` narrows the hidden state of an LSTM."""
        super().__init__(input_size, hidden_size, bias, proj_size)
        name = type(self).__name__
        require_probability(name, dropout)
        if num_layers < 1:
            raise ValueError(f"{name} needs at least one layer, but got {num_layers}.{here()}")
        if proj_size and not isinstance(self, _LongShortTerm):
            raise ValueError(f"Only an LSTM has a proj_size, but {name} got {proj_size}.{here()}")
        self.num_layers, self.batch_first, self.bidirectional = num_layers, batch_first, bidirectional
        self.dropout = dropout
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            inputs = len(self._directions) * self._widths()[0] if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", inputs, dtype)

    def _sweep(self, weights: _Weights, state: State, x: Array, reverse: bool) -> tuple[State, Array]:
        """Run one layer in one direction. All the inputs are projected in one product, outside the loop."""

        def step(state: State, from_input: Array) -> tuple[State, Array]:
            state = self._advance(weights, state, from_input)
            return state, state[0]

        return scan(step, state, _projected(x, weights.weight_ih, weights.bias_ih), reverse=reverse)

    def forward(self, x: ArrayLike, hx: Any = None) -> tuple[Array, Any]:
        """The last layer's hidden state at each step, and the final state of every layer.

        Each part of a state is `(layers * directions, batch, size)`, even with `batch_first`.
        """
        x, dtype = self._input(x, "batch, seq" if self.batch_first else "seq, batch", self.weight_ih_l0)
        if x.dtype is float32 and (narrow := autocast_dtype()) is not None:
            dtype = narrow
        time_axis = 1 if self.batch_first and x.ndim == 3 else 0
        x = x.swapaxes(0, time_axis)
        initial = self._initial(hx, (self.num_layers * len(self._directions), *sizes_of(x)[1:-1]), x.dtype)
        finals: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training) if layer else x, []
            for direction in self._directions:
                weights = self._weights(f"_l{layer}{direction}", x.dtype)
                state, output = self._sweep(weights, tuple(part[len(finals)] for part in initial), x, bool(direction))
                finals.append(state)
                outputs.append(output)
            x = concatenate(outputs, -1)
        return x.swapaxes(0, time_axis).astype(dtype), _final(tuple(map(stack, zip(*finals))), dtype)


class RNN(_Plain, _Layers):
    """Elman's recurrent layers over `(seq, batch, features)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self.nonlinearity = as_choice(type(self).__name__, "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)


class GRU(_Gated, _Layers):
    """Gated recurrent layers over `(seq, batch, features)`. The gates are in the order reset, update, new."""


class LSTM(_LongShortTerm, _Layers):
    """Long short-term memory over `(seq, batch, features)`. Its state is the pair `(hidden, cell)`.

    The gates are in the order input, forget, cell, output.
    """


class RNNCell(_Plain, _Cell):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self.nonlinearity = as_choice(type(self).__name__, "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class GRUCell(_Gated, _Cell):
    """One step of a `GRU`."""


class LSTMCell(_LongShortTerm, _Cell):
    """One step of an `LSTM`."""
