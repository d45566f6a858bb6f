"""Reporting the first bad matrix, by its place in its stack and by its lane of any `vmap` around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.ir.dtypes import bool_, int64
from treadle.ir.errors import DTypeError
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Size, product
from treadle.primitives.arithmetic import mul, sub
from treadle.primitives.checks import InRange
from treadle.primitives.elementwise import add, select
from treadle.primitives.logic import and_
from treadle.primitives.reductions import reduce_min
from treadle.primitives.views import iota, reshape
from treadle.rewrites.batching import Lanes
from treadle.rewrites.composite import Composite
from treadle.rewrites.while_loop import Mask

_NO_MATRIX = 2**63 - 1
#: A culprit is its lane times this, plus its place in the stack.
_LANE = 2**32
#: For whether there is a stack, and whether there are lanes.
_CULPRITS = {
    (False, False): "this one",
    (True, False): "number {} of the stack",
    (False, True): "that of lane {lane}",
    (True, True): "number {} of the stack in lane {lane}",
}


class BadMatrix(InRange):
    """It checks the culprit less `_NO_MATRIX`, so that its token is zero, as those of other checks are."""

    name = "bad_matrix"

    def failure(self, node: Node, value: Any) -> Exception:
        lane, place = (
            divmod(value + _NO_MATRIX, _LANE) if isinstance(value, int) else (value, value)
        )  # exports have a placeholder
        return self.error(node, node.attrs[3].replace("{lane}", str(lane)).replace("{}", str(place)))


class MatrixCheck(Composite):
    """Raise if any of some booleans is true. Their first `lanes` axes are those of `vmap`. It gives a token."""

    name = "matrix_check"
    attr_names = ("message", "lanes")
    can_fail = has_effect = True

    def __call__(self, failed: Node, message: str) -> Node:
        """`message` has `{}` where the words for the culprit go."""
        return self.apply([failed], message, 0)[0]

    def infer_results(self, inputs: Sequence[Node], message: str, lanes: int) -> list[Type]:
        (failed,) = inputs
        if failed.dtype is not bool_ or not 0 <= lanes <= len(failed.shape):
            raise DTypeError(f"{self.name} needs booleans with at least {lanes} axes, but got {failed.type}.")
        return [Type((), int64)]

    def decompose(self, inputs: Sequence[Node], message: str, lanes: int) -> list[Node]:
        (failed,) = inputs
        shape = product(failed.shape[:lanes]), product(failed.shape[lanes:])
        culprits = select(reshape(failed, shape), add(mul(iota(shape[0], 1), _LANE), iota(shape[1])), _NO_MATRIX)
        words = message.replace("{}", _CULPRITS[len(failed.shape) > lanes, lanes > 0])
        return [bad_matrix(sub(reshape(reduce_min(culprits, [0, 1]), ()), _NO_MATRIX), 0, 0, "linalg", words)]

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        return self.apply([and_(inputs[0], active)], *node.attrs)

    def differentiated_operands(self, node: Node) -> slice:
        return slice(0)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        message, lanes = node.attrs
        return [(self.apply(inputs, message, lanes + 1)[0], False)]


bad_matrix, matrix_check = BadMatrix(), MatrixCheck()
