"""Linear maps, embeddings, dropout and changes of shape. Weights start as PyTorch's do."""

from __future__ import annotations

from typing import Any, ClassVar

from treadle import random
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node, promote
from treadle.core.ref import Ref
from treadle.core.writes import note_read
from treadle.ir import dtypes
from treadle.ir.dtypes import int32
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import product
from treadle.nn.module import Module, Parameter
from treadle.ops import elementwise as ops
from treadle.ops.arguments import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    as_axis,
    as_int,
    as_ints,
    as_shape,
    require_kind,
    sizes_of,
)
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros
from treadle.ops.index_parser import as_int64
from treadle.ops.precision import narrowed
from treadle.ops.quantization import QuantizedArray, matrix_of
from treadle.ops.reductions import widened
from treadle.ops.shapes import expand_dims, stop_gradient
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import cast, select
from treadle.primitives.indexing import gather
from treadle.primitives.lookup import lookup
from treadle.primitives.quantized import decoded_at
from treadle.primitives.views import iota, reshape
from treadle.rewrites.quantized import quantized_matmul

__all__ = [
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "Identity",
    "Linear",
    "Unflatten",
    "dropout",
    "embedding",
    "linear",
    "one_hot",
]


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike = None, *, activation_bits: int | None = None) -> Array:
    """`x @ weight.T + bias`. The weight may be a `QuantizedArray`.

    Then `activation_bits=8` rounds each group of `x` too, and multiplies in integers, which is quicker for many rows.
    The derivative ignores that rounding.
    """
    require_activation_bits("linear", activation_bits)
    if isinstance(weight, QuantizedArray):
        x, like, bias = narrowed("linear", x, zeros((), weight.dtype), bias)
    elif activation_bits is None:
        x, weight, bias = narrowed("linear", x, weight, bias)
        weight = asarray(weight)
    else:
        raise DTypeError(f"linear takes activation_bits only with a weight from td.quantize.{here()}")
    x, shape = asarray(x), _sizes(weight)
    if len(shape) != 2 or sizes_of(x)[-1:] != shape[1:]:
        raise ShapeError(
            f"linear needs an input (..., in) and a weight (out, in), but got {x.shape} and {weight.shape}. "
            f"Flatten the input, or make in_features the size of its last axis.{here()}"
        )
    y = _times_quantized(x, weight, like, bool(activation_bits)) if isinstance(weight, QuantizedArray) else x @ weight.T
    if bias is None:
        return y
    bias = asarray(bias)
    if sizes_of(bias) not in ((), shape[:1]):
        raise ShapeError(f"linear needs a bias of shape {weight.shape[:1]}, but got {bias.shape}.{here()}")
    return y + bias


def require_activation_bits(name: str, bits: int | None) -> None:
    if bits is not None and as_int(name, bits) != 8:
        raise ValueError(f"{name} needs activation_bits to be 8 or None, but got {bits}.{here()}")


def _sizes(weight: Array | QuantizedArray) -> tuple[int, ...]:
    return weight.shape if isinstance(weight, QuantizedArray) else sizes_of(weight)


def _times_quantized(x: Array, weight: QuantizedArray, like: Array, rounds: bool) -> Array:
    """`x @ weight.T`, in the dtype that `x` and `like` promote to."""
    left, _ = promote("linear", (x, like))
    require_kind("linear", "f", left.dtype)
    codes, scales, layout = matrix_of(weight)
    rows = reshape(cast.to(left, dtypes.accumulator(left.dtype)), (product(left.shape[:-1]), layout.shape[1]))
    y = quantized_matmul(rows, codes, scales, layout, rounds)
    return wrap(cast.to(reshape(y, (*left.shape[:-1], layout.rows)), left.dtype))


def as_indices(name: str, indices: ArrayLike) -> Node:
    node = as_node(indices)
    if not dtypes.is_integer(node.dtype):
        raise DTypeError(f"{name} needs integer indices, but got {node.dtype}. Convert with astype.{here()}")
    return node


def checked_indices(name: str, indices: ArrayLike, count: int, message: str) -> Array:
    """Integers that must lie in `range(count)`. `message` has `{}` where one that does not goes."""
    node = as_indices(name, indices)
    if count < 1 and 0 not in node.shape:
        raise IndexError(message.format("given") + here())
    return wrap(in_range(as_int64(node), 0, count - 1, "index", message))


def one_hot(labels: ArrayLike, num_classes: int = -1, *, dtype: DTypeLike = int32) -> Array:
    """A new last axis that is 1 at each label, and 0 elsewhere. A label out of range raises IndexError.

    By default the classes go up to the largest label, which needs their values and so cannot be compiled.
    """
    if num_classes == -1:
        num_classes = int(wrap(as_indices("one_hot", labels)).max()) + 1
    (count,) = as_shape("one_hot", (num_classes,))
    labels = checked_indices("one_hot", labels, count, f"one_hot got the label {{}}, but there are {count} classes.")
    return (wrap(iota(count)) == expand_dims(labels, -1)).astype(int32 if dtype is None else dtype)


def padding_row(name: str, padding_idx: int, count: int) -> int:
    if not -count <= as_int(name, padding_idx) < count:
        raise IndexError(f"{name} got padding_idx={padding_idx}, but there are {count} rows.{here()}")
    return padding_idx % count


def table_and_indices(name: str, indices: ArrayLike, weight: ArrayLike) -> tuple[Node, Node]:
    """A table, and indices that are checked against its rows."""
    table = asarray(weight)
    return table._node, _rows_of(name, indices, table)


def _rows_of(name: str, indices: ArrayLike, table: Array | QuantizedArray) -> Node:
    if table.ndim != 2:
        raise ShapeError(f"{name} needs indices and then a table with two axes, but got {table.shape}.{here()}")
    count = _sizes(table)[0]
    return checked_indices(name, indices, count, f"Index {{}} is out of range for an embedding of {count} rows.")._node


def looked_up(table: Node, indices: Node, wanted: Node | None, sparse: bool) -> Node:
    """These rows of a table. Those that are not `wanted` are zeros, and get no gradient."""
    read = lookup if sparse and dtypes.is_float(table.dtype) else gather
    return read(table, [select(wanted, indices, -1)], padded=True) if wanted else read(table, [indices])


def note_lookup(weight: ArrayLike, rows: Array) -> Array:
    """Have a pending lookup run before the table's next update, which can then be made in place."""
    if isinstance(weight, Ref):
        note_read(weight._cell, rows._node)
    return rows


def embedding(indices: ArrayLike, weight: ArrayLike, padding_idx: int | None = None, *, sparse: bool = False) -> Array:
    """These rows of a table. An index outside it raises IndexError. The row `padding_idx` gets no gradient.

    With `sparse`, `SparseAdam` can tell that a row was looked up even if its gradient is zero. Of a `QuantizedArray`,
    only these rows are decoded.
    """
    if isinstance(weight, QuantizedArray):
        ids = _rows_of("embedding", indices, weight)
        if padding_idx is not None:
            padding_row("embedding", padding_idx, weight.shape[0])
        return wrap(decoded_at(*matrix_of(weight), ids))
    table, ids = table_and_indices("embedding", indices, weight)
    if padding_idx is None:
        return note_lookup(weight, wrap(looked_up(table, ids, None, sparse)))
    row = padding_row("embedding", padding_idx, sizes_of(wrap(table))[0])
    is_real = wrap(ids) != row
    rows = wrap(looked_up(table, ids, is_real._node, sparse))
    return note_lookup(weight, ops.where(expand_dims(is_real, -1), rows, stop_gradient(wrap(table)[row])))


def new_table(
    name: str, count: int, width: int, padding_idx: int | None, dtype: DTypeLike
) -> tuple[Parameter, int | None]:
    """An embedding's first weights, and its padding row."""
    shape = as_shape(name, (count, width))
    row = None if padding_idx is None else padding_row(name, padding_idx, count)
    weight = Parameter(random.normal(shape, dtype=dtype))
    if row is not None:
        weight[row] = 0
    return weight, row


def require_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} needs a probability between 0 and 1, but got {p}.{here()}")


def _dropped(x: Array, p: float, shape: tuple[int, ...], key: ArrayLike | None) -> Array:
    wide, dtype = widened("dropout", x)
    return ops.where(random.bernoulli(shape, p, key=key), 0, wide * (1 / (1 - p) if p < 1 else 0.0)).astype(dtype)


def dropout(x: ArrayLike, p: float = 0.5, training: bool = True, *, key: ArrayLike | None = None) -> Array:
    """Zero each element with probability `p`, and scale the rest so that the mean is kept."""
    require_probability("dropout", p)
    x = asarray(x)
    return _dropped(x, p, x.shape, key) if training and p else x


def uniform_parameter(shape: tuple[int, ...], fan_in: int, dtype: DTypeLike) -> Parameter:
    """Uniform within `1 / sqrt(fan_in)`, as most of PyTorch's weights and biases start."""
    bound = fan_in**-0.5 if fan_in else 0.0
    return Parameter(random.uniform(shape, -bound, bound, dtype=dtype))


def layer_product(layer: Any, x: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> Array:
    """`linear`, with the layer's `activation_bits` for as long as its weight is quantised."""
    return linear(
        x, weight, bias, activation_bits=layer.activation_bits if isinstance(weight, QuantizedArray) else None
    )


class Linear(Module):
    """`x @ weight.T + bias`."""

    activation_bits: int | None = None  # which `quantize` sets

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: DTypeLike = None) -> None:
        self.out_features, self.in_features = shape = as_shape("Linear", (out_features, in_features))
        self.weight = uniform_parameter(shape, in_features, dtype)
        self.bias = uniform_parameter(shape[:1], in_features, dtype) if bias else None

    def forward(self, x: ArrayLike) -> Array:
        return layer_product(self, x, self.weight, self.bias)


class Embedding(Module):
    """`embedding`. The row `padding_idx` starts as zeros."""

    sparse = False  # for the pickles of layers that had no such option

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: DTypeLike = None,
    ) -> None:
        self.weight, self.padding_idx = new_table("Embedding", num_embeddings, embedding_dim, padding_idx, dtype)
        (self.num_embeddings, self.embedding_dim), self.sparse = self.weight.shape, sparse

    def forward(self, indices: ArrayLike) -> Array:
        return embedding(indices, self.weight, self.padding_idx, sparse=self.sparse)


class Dropout(Module):
    """`dropout`, in training mode only."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_probability(type(self).__name__, p)
        self.p = p

    def forward(self, x: ArrayLike) -> Array:
        return dropout(x, self.p, self.training)


class _ChannelDropout(Dropout):
    _rank: ClassVar[int]

    def forward(self, x: ArrayLike) -> Array:
        x, name, rank = asarray(x), type(self).__name__, self._rank
        require_probability(name, self.p)
        if x.ndim != rank + 2:
            raise ShapeError(f"{name} needs a batch, channels and {rank} more axes, but got {x.shape}.{here()}")
        return _dropped(x, self.p, x.shape[:2] + (1,) * rank, None) if self.training and self.p else x


class Dropout1d(_ChannelDropout):
    """`Dropout` of whole channels of `(batch, channels, length)`."""

    _rank = 1


class Dropout2d(_ChannelDropout):
    """`Dropout` of whole channels of `(batch, channels, height, width)`."""

    _rank = 2


class Identity(Module):
    """Gives back its input. It takes any options, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges a run of axes, by default all but the first."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: ArrayLike) -> Array:
        return asarray(x).flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits an axis into several."""

    def __init__(self, dim: int, unflattened_size: ShapeLike) -> None:
        self.dim, self.unflattened_size = dim, as_ints("Unflatten", unflattened_size)

    def forward(self, x: ArrayLike) -> Array:
        x = asarray(x)
        axis = as_axis("Unflatten", self.dim, x._node)
        return x.reshape(x.shape[:axis] + self.unflattened_size + x.shape[axis + 1 :])
