"""Layers and containers. Weights start as PyTorch's do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Self

from treadle import random
from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import float32, is_integer
from treadle.ir.errors import DTypeError
from treadle.ir.scope import here
from treadle.ir.trace import Setting
from treadle.nn import functional
from treadle.nn.module import Module, Parameter
from treadle.ops.arguments import ArrayLike, DTypeLike, as_shape
from treadle.ops.index_parser import as_int64
from treadle.primitives.checks import in_range
from treadle.primitives.indexing import gather


class ModuleList(Module):
    """Modules that are named by their positions."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._count = 0
        self.extend(modules)

    def append(self, module: Any) -> Self:
        if not callable(module):
            raise TypeError(f"{type(self).__name__} holds modules, but got {type(module).__name__}.{here()}")
        setattr(self, str(self._count), module)
        self._count += 1
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(position)) for position in range(self._count))

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, str(range(self._count)[index]), module)


class Sequential(ModuleList):
    """Applies modules, or plain functions, one after another."""

    def __init__(self, *modules: Any) -> None:
        super().__init__(modules)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = super().__getitem__(index)
        return Sequential(*chosen) if isinstance(index, slice) else chosen

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Linear(Module):
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: DTypeLike = float32) -> None:
        self.out_features, self.in_features = shape = as_shape("Linear", (out_features, in_features))
        bound = max(in_features, 1) ** -0.5
        self.weight = Parameter(random.uniform(shape, -bound, bound, dtype=dtype))
        self.bias = Parameter(random.uniform(out_features, -bound, bound, dtype=dtype)) if bias else None

    def forward(self, x: ArrayLike) -> Array:
        return functional.linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors. An index outside `range(num_embeddings)` raises IndexError."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, dtype: DTypeLike = float32) -> None:
        self.num_embeddings, self.embedding_dim = shape = as_shape("Embedding", (num_embeddings, embedding_dim))
        self.weight = Parameter(random.normal(shape, dtype=dtype))

    def forward(self, indices: ArrayLike) -> Array:
        node, count = as_node(indices), self.weight.shape[0]
        if not is_integer(node.dtype):
            raise DTypeError(f"Embedding needs integer indices, but got {node.dtype}.{here()}")
        message = f"Index {{}} is out of range for an embedding of {count} rows."
        return wrap(gather(as_node(self.weight), [in_range(as_int64(node), 0, count - 1, "index", message)]))


class Dropout(Module):
    """`dropout`, in training mode only."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout needs a probability between 0 and 1, but got {p}.{here()}")
        self._p = Setting(p)

    @property
    def p(self) -> float:
        return self._p.read()

    @p.setter
    def p(self, p: float) -> None:
        self._p.write(p)

    def forward(self, x: ArrayLike) -> Array:
        return functional.dropout(x, self.p, self.training)


class ReLU(Module):
    """`relu`."""

    def forward(self, x: ArrayLike) -> Array:
        return functional.relu(x)


class GELU(Module):
    """`gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: ArrayLike) -> Array:
        return functional.gelu(x, self.approximate)
