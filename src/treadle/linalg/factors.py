"""Running a routine: reporting its failure, and giving each of its results a derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.array import Array, wrap
from treadle.core.convert import as_node
from treadle.ir.dtypes import DType
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import build_graph, replay
from treadle.ir.graph.node import NDArray, Node, Primitive
from treadle.ir.shapes.sizes import Shape, Size
from treadle.linalg.failures import matrix_check
from treadle.primitives.effects import checked
from treadle.primitives.lapack import LapackOp
from treadle.primitives.logic import ne
from treadle.primitives.views import stop_gradient, with_batch
from treadle.rewrites.derived import types_of
from treadle.rewrites.transposition import TransposesJvp

#: The public function to blame for a failure. With None, nothing is raised and the results are NaN.
#: Derivative rules pass None: `vmap` has already guarded a branch by the time that they add to it.
Caller = str | None


def blamed(name: str, check: bool) -> Caller:
    return name if check else None


def run(caller: Caller, routine: LapackOp, operands: Sequence[Array], *attrs: Any) -> list[Array]:
    """The first operand, and then the routine's results as constants.

    Each depends on the check, so a failure is raised by whatever is computed from them, a derivative included.
    """
    nodes = list(map(as_node, operands))
    *results, status = routine(list(map(stop_gradient, nodes)), *attrs)
    if caller is None:
        return list(map(wrap, (nodes[0], *results)))
    token = matrix_check(ne(status, 0), f"{caller} {routine.complaint}")
    return [wrap(checked(x, token)) for x in (nodes[0], *results)]


def on_arrays(rule: Callable[..., Array], nodes: Sequence[Node]) -> Node:
    """Record a function of arrays within a rewrite, where nothing may be evaluated."""
    graph = build_graph(types_of(nodes), lambda inputs: [as_node(rule(*map(wrap, inputs)))])
    return replay(graph, nodes)[0]


class Known(Primitive):
    """A value that has been computed as a constant, standing as a function of some stacks of matrices.

    The inputs are those `operand_count` stacks and then values, of which this is the one at `position`.
    """

    operand_count = 1
    attr_names: tuple[str, ...] = ("position",)

    def infer(self, inputs: Sequence[Node], position: int, /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        if not 0 <= position < len(inputs) - self.operand_count:
            raise ShapeError(f"{self.name} has no value at position {position}.")
        return inputs[self.operand_count + position].type

    def reference(self, node: Node, *arrays: NDArray) -> NDArray:
        return arrays[self.operand_count + node.attrs[0]]

    def simplify(self, inputs: Sequence[Node], position: int, /, *attrs: Any, **_: Any) -> Node:
        return inputs[self.operand_count + position]


class Factors(Known, TransposesJvp):
    """The results of a decomposition, each with a rule `(tangent, matrix, *results) -> its tangent`.

    Each has a node of its own, so that one which goes unused cannot spoil the derivative of another.
    Eigenvectors, for one, have none where eigenvalues repeat. A rule of None marks a constant.
    """

    def __init__(self, name: str, *rules: Callable[..., Array] | None) -> None:
        self.name = name
        self.rules = rules

    def __call__(self, a: Array, *values: Array) -> list[Array]:
        nodes = list(map(as_node, (a, *values)))
        return [wrap(self.bind(nodes, position)) for position in range(len(values))]

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        rule, tangent = self.rules[out.attrs[0]], tangents[0]
        if rule is None or tangent is None:
            return None
        return on_arrays(lambda da, a, *values: rule(da, a, *self(a, *values)), [tangent, *inputs])

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        return self.bind([with_batch(x, is_mapped, size) for x, is_mapped in zip(inputs, mapped)], *node.attrs)
