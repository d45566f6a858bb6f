"""ONNX has no complex numbers, so each complex value becomes two real ones before a graph is translated.

abs(z * w)   becomes   hypot(a * c - b * d, a * d + b * c)

Where one enters or leaves a graph, a loop or a branch, it is one real array with a last axis of 2, as `DFT` has it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.backends.number_formats import COMPLEX_ARITHMETIC
from treadle.export.onnx.fourier import dft
from treadle.ir.dtypes import DType, Number, complex_dtype, is_complex, real_dtype
from treadle.ir.graph.graph import Graph, map_bodies, replay
from treadle.ir.graph.leaves import Leaf, constant
from treadle.ir.graph.node import Bundle, Node, reapply, reapply_with
from treadle.ir.loops.scalar import Scalar
from treadle.ir.scope import Scope, entered
from treadle.primitives import arithmetic, logic, transcendental, views
from treadle.primitives.complex import complex_, imag, real
from treadle.primitives.cumulative import cumulative_sum
from treadle.primitives.effects import after
from treadle.primitives.elementwise import Elementwise, add, cast, select
from treadle.primitives.fourier import Transform
from treadle.primitives.indexing import concatenate, gather, scatter, scatter_add
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.windows import overlap_add, windows
from treadle.rewrites.cond import cond
from treadle.rewrites.while_loop import While

#: These treat the real parts of their complex operands just as they do the imaginary ones.
_BY_PART = {
    *(views.identity, views.stop_gradient, views.reshape, views.transpose, views.broadcast, views.slice_, views.pad),
    *(concatenate, gather, scatter, scatter_add, windows, overlap_add, reduce_sum, cumulative_sum, select, after),
}
_ON_REALS = {
    op.name: op
    for module in (arithmetic, logic, transcendental)
    for op in (add, *vars(module).values())
    if isinstance(op, Elementwise)
}


class _Parts(Scalar):
    """A value as one node, or two if it is complex, on which the scalar language's formulas can run."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes
        self.dtype = complex_dtype(nodes[0].dtype) if len(nodes) == 2 else nodes[0].dtype

    def apply(self, op: str, *others: _Parts | Number) -> _Parts:
        operands = [self, *(x if isinstance(x, _Parts) else self.literal(x) for x in others)]
        if op == "complex":
            return _Parts(*(x.nodes[0] for x in operands))
        if is_complex(self.dtype):
            return _ON_COMPLEX[op](*operands)
        return _Parts(_ON_REALS[op](*(x.nodes[0] for x in operands)))

    def literal(self, value: Number, dtype: DType | None = None) -> _Parts:
        dtype = self.dtype if dtype is None else dtype
        numbers = (value.real, value.imag) if is_complex(dtype) else (value,)
        return _Parts(*(constant(number, real_dtype(dtype)) for number in numbers))

    def cast(self, dtype: DType) -> _Parts:
        if not is_complex(dtype):
            return self.ne(0)  # which is the only other thing that a complex number converts to
        parts = [cast.to(node, real_dtype(dtype)) for node in self.nodes]
        return _Parts(*(*parts, constant(0, real_dtype(dtype)))[:2])

    def bitcast(self, dtype: DType) -> _Parts:
        raise NotImplementedError("A complex number has no bitcast.")

    def iterate(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("No formula for complex numbers has a loop.")

    def select(self, if_true: Any, if_false: Any) -> _Parts:
        like = if_true if isinstance(if_true, _Parts) else if_false
        choices = [(x if isinstance(x, _Parts) else like.literal(x)).nodes for x in (if_true, if_false)]
        return _Parts(*(select(self.nodes[0], *pair) for pair in zip(*choices)))


def _exp(z: _Parts) -> _Parts:
    x, y = z.apply("real"), z.apply("imag")
    size = x.apply("exp")
    return (size * y.apply("cos")).apply("complex", y.eq(0).select(y, size * y.apply("sin")))


_ON_COMPLEX: dict[str, Callable[..., _Parts]] = {
    **COMPLEX_ARITHMETIC,
    "real": lambda z: _Parts(z.nodes[0]),
    "imag": lambda z: _Parts(z.nodes[1]),
    "exp": _exp,
}


def can_split(node: Node) -> bool:
    """Whether `with_complex_split` knows the node's op on complex numbers."""
    op = node.op
    if isinstance(op, Elementwise) and op.name in _ON_COMPLEX:
        return True
    return op in (*_BY_PART, complex_, real, imag, cast, constant, views.empty, cond) or isinstance(
        op, Leaf | While | Transform
    )


def with_complex_split(graph: Graph) -> Graph:
    """The graph on real numbers. Its transforms must be those that `with_plain_transforms` leaves."""
    if not any(is_complex(node.dtype) for node in (*graph.inputs, *graph.nodes())):
        return graph
    with entered(Scope()):
        types = [((*x.shape, 2), real_dtype(x.dtype)) if is_complex(x.dtype) else x.type for x in graph.inputs]
        inputs = [Node(x.op, (), (), *type_, x.scope, x.origin, 0) for x, type_ in zip(graph.inputs, types)]
        arguments = [_unstacked(new, old.dtype) for new, old in zip(inputs, graph.inputs)]
        return Graph(inputs, list(map(_stacked, replay(graph, arguments, _split))))


def _split(node: Node, operands: Sequence[_Parts]) -> Any:
    op = node.op
    if isinstance(node, Bundle):
        made = reapply_with(op, list(map(_stacked, operands)), map_bodies(node.attrs, with_complex_split))
        return [_unstacked(x, dtype) for x, (_, dtype) in zip(made, node.types)]
    if not any(is_complex(x.dtype) for x in (node, *node.inputs)):
        return _Parts(reapply(node, [x.nodes[0] for x in operands]))
    if isinstance(op, Transform):
        return _unstacked(dft.bind([_stacked(operands[0])], op.is_inverse(node)), node.dtype)
    if op in _BY_PART:
        return _Parts(*(reapply(node, [x.nodes[part] for x in operands]) for part in (0, -1)))
    if isinstance(op, Elementwise):
        made = op.scalar(*operands, *node.attrs)
    else:
        value = complex(node.attrs[0].value) if op is constant else 0j
        made = _Parts(*(constant(number, real_dtype(node.dtype)) for number in (value.real, value.imag)))
    return _Parts(*(views.broadcast(part, node.shape) for part in made.nodes))


def _stacked(z: _Parts) -> Node:
    if not is_complex(z.dtype):
        return z.nodes[0]
    shape = z.nodes[0].shape
    return concatenate([views.reshape(part, (*shape, 1)) for part in z.nodes], len(shape))


def _unstacked(x: Node, dtype: DType) -> _Parts:
    if not is_complex(dtype):
        return _Parts(x)
    shape = x.shape[:-1]
    return _Parts(*(views.reshape(views.slice_.along(x, len(shape), part, 1), shape) for part in (0, 1)))
