"""LAPACK's operations as primitives, whose references are NumPy's.

They have no derivatives: `linalg/factors.py` adds those. `compiler/passes/factorizations.py` says how they run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.shapes.sizes import Shape, Size, product, smaller
from treadle.primitives.host import OnHost
from treadle.primitives.views import align_batch, broadcast_shapes, reshape, slice_

#: Triangular systems up to this size go to LAPACK whole.
_BLOCK = 64

#: The part of a matrix that `solve` reads. With "unit", its diagonal counts as ones.
Triangle: TypeAlias = Literal["", "lower", "upper", "unit lower", "unit upper"]


def stack_shape(name: str, operands: Sequence[Node]) -> Shape:
    """The shape that the batch axes of these stacks of matrices broadcast to."""
    first = operands[0]
    stack: Shape | None = ()
    for x in operands:
        if x.dtype is not first.dtype or not dtypes.is_inexact(x.dtype) or dtypes.is_narrow(x.dtype):
            raise DTypeError(f"{name} needs one dtype of at least float32, but got {first.dtype} and {x.dtype}.")
        stack = broadcast_shapes(stack, x.shape[:-2]) if stack is not None and len(x.shape) >= 2 else None
    if stack is None:
        raise ShapeError(f"{name} needs stacks of matrices that broadcast, but got {[x.shape for x in operands]}.")
    return stack


def aligned(operands: Sequence[Node], mapped: Sequence[bool]) -> list[Node]:
    """Stacks under `vmap`, ready to broadcast. One that the lanes share is not repeated."""
    rank = max(len(x.shape) - is_mapped for x, is_mapped in zip(operands, mapped))
    return [align_batch(x, rank) if is_mapped else x for x, is_mapped in zip(operands, mapped)]


def in_double(x: NDArray) -> NDArray:
    return x.astype(np.promote_types(x.dtype, np.float64), copy=False)


class LapackOp(OnHost):
    """A function of matrices with several results, packed along a last axis whose last element is a status.

    Where the function fails, the status is not zero and the results are NaN.
    """

    def __init__(
        self,
        name: str,
        numpy: Callable[..., Sequence[NDArray]],
        shapes: Callable[..., Sequence[Shape]],
        attr_names: tuple[str, ...] = (),
        *,
        complaint: str = "",
        is_complex: bool = False,
        is_square: bool = True,
        operand_count: int = 1,
    ) -> None:
        self.name = name
        self.numpy = numpy  # may raise LinAlgError
        self.shapes = shapes  # gives the results' shapes, from the last operand's rows and columns and the attributes
        self.attr_names = attr_names
        self.complaint = complaint  # the message for a failure, with `{}` for which matrix it was
        self.is_complex = is_complex  # whether the results are complex even for real operands
        self.is_square = is_square  # whether the first operand must be square, with as many rows in any other
        self.operand_count = operand_count

    def __call__(self, operands: Sequence[Node], *attrs: Any) -> list[Node]:
        """The results, and then the status."""
        packed = self.bind(operands, *attrs)
        stack, parts = packed.shape[:-1], []
        start: Size = 0
        for shape in self._layout(operands[-1].shape, attrs):
            parts.append(reshape(slice_.along(packed, len(stack), start, product(shape)), stack + shape))
            start = start + product(shape)
        return parts

    def _layout(self, shape: Shape, attrs: Sequence[Any]) -> list[Any]:
        return [*self.shapes(*shape[-2:], *attrs), ()]

    def infer(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        stack, dtype = stack_shape(self.name, inputs), inputs[0].dtype
        if len(inputs) != self.operand_count or (
            self.is_square and any(x.shape[-2] != inputs[0].shape[-1] for x in inputs)
        ):
            raise ShapeError(f"{self.name} cannot take the matrices {[x.shape for x in inputs]}.")
        if self.attr_names == ("triangle",) and attrs[0] not in get_args(Triangle):
            raise ValueError(f"{self.name} knows no triangle {attrs[0]!r}.")
        length = sum(map(product, self._layout(inputs[-1].shape, attrs)))
        return (*stack, length), dtypes.complex_dtype(dtype) if self.is_complex else dtype

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind(aligned(inputs, mapped), *node.attrs)

    def compute(self, /, *arguments: Any, **_: Any) -> NDArray:
        count = len(arguments) - len(self.attr_names)
        arrays, attrs = list(map(in_double, arguments[:count])), arguments[count:]
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        sizes = list(map(math.prod, self._layout(arrays[-1].shape, attrs)))
        try:
            parts = [*self.numpy(*arrays, *attrs), np.zeros(stack)]
        except np.linalg.LinAlgError:
            if not math.prod(stack) > 1:
                return np.full((*stack, sum(sizes)), np.nan)
            # NumPy does not say which matrix failed.
            arrays = [np.broadcast_to(x, stack + x.shape[-2:]) for x in arrays]
            each = [self.compute(*(x[index] for x in arrays), *attrs) for index in np.ndindex(stack)]
            return np.reshape(each, (*stack, sum(sizes)))
        return np.concatenate([np.reshape(part, (*stack, size)) for part, size in zip(parts, sizes, strict=True)], -1)


def _finite(a: NDArray) -> NDArray:
    """`a`, or LinAlgError unless it is finite, since LAPACK's iterations might otherwise never end."""
    if not np.isfinite(a).all():
        raise np.linalg.LinAlgError
    return a


def _solve(a: NDArray, b: NDArray, triangle: str) -> list[NDArray]:
    if b.ndim > 2 and math.prod(a.shape[:-2]) == 1:  # one factorisation serves every right-hand side
        columns = np.moveaxis(b, -2, 0)
        (x,) = _solve(a.reshape(a.shape[-2:]), columns.reshape(len(columns), math.prod(columns.shape[1:])), triangle)
        return [np.moveaxis(x.reshape(columns.shape), 0, -2)]
    a = np.where(np.eye(a.shape[-1]), 1, a) if "unit" in triangle else a
    if "lower" in triangle:
        return [_substitute(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]]
    return [_substitute(a, b) if triangle else np.linalg.solve(a, b)]


def _substitute(upper: NDArray, b: NDArray) -> NDArray:
    """Back substitution. NumPy has only the general solver, which does just that here, but in cubic time."""
    if upper.shape[-1] <= _BLOCK:
        return np.linalg.solve(np.triu(upper), b)
    half = upper.shape[-1] // 2
    last = _substitute(upper[..., half:, half:], b[..., half:, :])
    rest = b[..., :half, :] - np.ascontiguousarray(upper[..., :half, half:]) @ last
    return np.concatenate([_substitute(upper[..., :half, :half], rest), last], -2)


def _lu(a: NDArray) -> list[NDArray]:
    """The factors and the pivots, which NumPy does not offer. Each column is brought up to date as its turn comes."""
    n, stack = a.shape[-1], np.arange(math.prod(a.shape[:-2]))
    a, pivots = a.reshape(len(stack), n, n).copy(), np.zeros((len(stack), n), np.int64)
    for c in range(n):
        a[:, c:, c] -= (a[:, c:, :c] @ a[:, :c, c, None])[..., 0]
        pivots[:, c] = rows = c + (abs(a[:, c:, c].real) + abs(a[:, c:, c].imag)).argmax(1)
        a[:, c], a[stack, rows] = a[stack, rows], a[:, c].copy()
        a[:, c, c + 1 :] -= (a[:, None, c, :c] @ a[:, :c, c + 1 :])[:, 0]
        a[:, c + 1 :, c] /= np.where(a[:, c, c] == 0, 1, a[:, c, c])[:, None]
    return [a, pivots]


def _determinant(a: NDArray) -> list[NDArray]:
    sign, logarithm = np.linalg.slogdet(a)
    return [sign * np.exp(logarithm), sign, logarithm]


def _qr_shapes(m: int, n: int, complete: bool) -> list[Shape]:
    k = m if complete else smaller(m, n)
    return [(m, k), (k, n)]


def _svd_shapes(m: int, n: int, full: bool) -> list[Shape]:
    k = smaller(m, n)
    return [(m, m if full else k), (k,), (n if full else k, n)]


_SINGULAR = "needs an invertible matrix, but {} is singular. For those, use lstsq or pinv."
_INDEFINITE = "needs a finite, positive definite matrix, but {} is not. If rounding is why, add to its diagonal."
_DIVERGES = "needs a finite matrix, but {} holds NaN or an infinity, or else the iteration did not converge."

solve = LapackOp("solve", _solve, lambda n, k, triangle: [(n, k)], ("triangle",), complaint=_SINGULAR, operand_count=2)
lu = LapackOp("lu", _lu, lambda m, n: [(n, n), (n,)])
det = LapackOp("det", _determinant, lambda m, n: [(), (), ()])
cholesky = LapackOp(
    "cholesky", lambda a: [np.linalg.cholesky(_finite(a))], lambda m, n: [(n, n)], complaint=_INDEFINITE
)
qr = LapackOp(
    "qr",
    lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    _qr_shapes,
    ("complete",),
    is_square=False,
)
svd = LapackOp(
    "svd", lambda a, full: np.linalg.svd(_finite(a), full), _svd_shapes, ("full",), complaint=_DIVERGES, is_square=False
)
svdvals = LapackOp(
    "svdvals",
    lambda a: [np.linalg.svdvals(_finite(a))],
    lambda m, n: [(smaller(m, n),)],
    complaint=_DIVERGES,
    is_square=False,
)
eigh = LapackOp("eigh", lambda a: np.linalg.eigh(_finite(a)), lambda m, n: [(n,), (n, n)], complaint=_DIVERGES)
eigvalsh = LapackOp("eigvalsh", lambda a: [np.linalg.eigvalsh(_finite(a))], lambda m, n: [(n,)], complaint=_DIVERGES)
eig = LapackOp(
    "eig", lambda a: np.linalg.eig(_finite(a)), lambda m, n: [(n,), (n, n)], complaint=_DIVERGES, is_complex=True
)
