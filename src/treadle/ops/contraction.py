"""Einstein summation, as a sequence of matrix products."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from treadle.core.array import Array, wrap
from treadle.core.convert import promote
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Size, example, hint
from treadle.ops.arguments import ArrayLike, DTypeLike, as_int
from treadle.ops.diagonals import diagonal
from treadle.ops.precision import factors
from treadle.ops.products import matrix_product
from treadle.ops.recipes import by_recipe
from treadle.primitives.arithmetic import mul
from treadle.primitives.elementwise import cast
from treadle.primitives.reductions import reduce_sum
from treadle.primitives.views import reshape, transpose

__all__ = ["einsum"]

#: A letter, or for an axis that an ellipsis covers, its number from the end.
_Label = str | int
_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
#: What the numbers of a sublist stand for. They sort alike, which decides the order of an implicit output.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    node: Node
    labels: list[_Label]

    @property
    def sizes(self) -> dict[_Label, Any]:
        return dict(zip(self.labels, self.node.shape))

    def arranged(self, *groups: Sequence[_Label]) -> Node:
        """The term with one axis for each group of labels. A label that it lacks counts as an axis of size 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        sizes = self.sizes
        shape = [math.prod(sizes.get(label, 1) for label in group) for group in groups]
        return reshape(transpose(self.node, order), tuple(shape))

    def summed(self, needed: Collection[_Label]) -> _Term:
        """The term summed over every label that is not `needed`."""
        total = reduce_sum(self.node, [axis for axis, label in enumerate(self.labels) if label not in needed])
        kept = {label: size for label, size in self.sizes.items() if label in needed}
        return _Term(reshape(total, tuple(kept.values())), list(kept))


@by_recipe
def einsum(
    subscripts: str | ArrayLike, /, *operands: ArrayLike, optimize: Any = True, dtype: DTypeLike = None
) -> Array:
    """Products and sums in NumPy's notation, such as `"bij,bjk->bik"`.

    Instead of the string, each operand may be followed by a list of numbers: `einsum(x, [0, 1], y, [1], [0])`.
    Operands are contracted two at a time, those with the smallest result first, whatever `optimize` says.
    `dtype` is a wider one to accumulate in and return, as in `matmul`.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists((subscripts, *operands))
    is_plain = dtype is None and not _is_contraction(subscripts)  # such as a transpose, which autocast leaves alone
    nodes = promote("einsum", operands) if is_plain else factors("einsum", operands, dtype)
    terms, output = _parsed(subscripts, [cast.to(node, dtypes.accumulator(node.dtype)) for node in nodes])
    terms = list(map(_without_repeats, terms))
    sizes = _sizes(subscripts, terms)
    # An axis that broadcasts is left to the operands that have it in full.
    terms = [term.summed([label for label, size in term.sizes.items() if size == sizes[label]]) for term in terms]
    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=lambda pair: _cost(terms, pair, output, sizes))
        product = _contracted(terms[pair[0]], terms[pair[1]], _needed(terms, pair, output))
        terms = [*(term for number, term in enumerate(terms) if number not in pair), product]
    return wrap(cast.to(terms[0].summed(output).arranged(*([label] for label in output)), nodes[0].dtype))


def _is_contraction(subscripts: str) -> bool:
    """Whether a letter that several operands share is summed over."""
    inputs, _, output = subscripts.partition("->")
    counts = Counter(letter for subscript in inputs.split(",") for letter in set(subscript) if letter.isalpha())
    return any(count > 1 and letter not in output for letter, count in counts.items())


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[ArrayLike, ...]]:
    """The subscripts and the operands, from operands and their sublists in turn, and perhaps the output's."""
    if len(arguments) < 2:
        raise TypeError(f'einsum needs subscripts such as "ij,jk->ik", or a sublist after each operand.{here()}')
    inputs = ",".join(map(_spelled, arguments[1::2]))
    return f"{inputs}->{_spelled(arguments[-1])}" if len(arguments) % 2 else inputs, arguments[:-1:2]


def _spelled(sublist: Any) -> str:
    if isinstance(sublist, str) or not isinstance(sublist, Iterable) or getattr(sublist, "ndim", 1) != 1:
        raise TypeError(
            'einsum needs subscripts such as "ij,jk->ik" first, or a sublist such as [0, 1] after each operand, '
            f"but got {type(sublist).__name__}.{here()}"
        )
    return "".join(map(_letter, sublist))


def _letter(label: Any) -> str:
    if label is ...:
        return "..."
    if not 0 <= (number := as_int("einsum", label)) < len(_LETTERS):
        raise ValueError(f"einsum needs labels from 0 to {len(_LETTERS) - 1}, but got {number}.{here()}")
    return _LETTERS[number]


def _error(subscripts: str, problem: str) -> ShapeError:
    return ShapeError(f"einsum cannot compute {subscripts!r}: {problem}.{here()}")


def _parts(subscripts: str, subscript: str) -> tuple[str, bool, str]:
    match = _SUBSCRIPT.fullmatch(subscript)
    if match is None:
        raise _error(subscripts, f"a subscript is letters and at most one '...', but got {subscript!r}")
    return match[1], bool(match[2]), match[3]


def _parsed(subscripts: str, nodes: Sequence[Node]) -> tuple[list[_Term], list[_Label]]:
    inputs, arrow, result = "".join(subscripts.split()).partition("->")
    if inputs.count(",") + 1 != len(nodes):
        raise _error(subscripts, f"it needs {inputs.count(',') + 1} operands, but got {len(nodes)}")
    terms, broadcast_rank = [], 0
    for subscript, node in zip(inputs.split(","), nodes):
        before, has_ellipsis, after = _parts(subscripts, subscript)
        covered = len(node.shape) - len(before + after)
        if covered < 0 or (covered and not has_ellipsis):
            raise _error(subscripts, f"{subscript!r} does not name each axis of the shape {node.shape}")
        terms.append(_Term(node, [*before, *range(-covered, 0), *after]))
        broadcast_rank = max(broadcast_rank, covered)
        for label, size in zip(terms[-1].labels, node.shape):
            if size != terms[-1].sizes[label]:
                raise _error(subscripts, f"{subscript!r} repeats {label!r} on unequal axes of {node.shape}")

    letters = Counter(filter(str.isalpha, inputs))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    before, has_ellipsis, after = _parts(subscripts, result)
    if len(set(before + after).intersection(letters)) != len(before + after):
        raise _error(subscripts, "each letter of the output must be in an input, and in the output only once")
    if broadcast_rank and not has_ellipsis:
        raise _error(subscripts, "the output needs '...' too")
    return terms, [*before, *range(-broadcast_rank, 0), *after]


def _without_repeats(term: _Term) -> _Term:
    for label, count in Counter(term.labels).items():
        for _ in range(count - 1):
            first, second = [axis for axis, other in enumerate(term.labels) if other == label][:2]
            others = [other for axis, other in enumerate(term.labels) if axis not in (first, second)]
            term = _Term(diagonal(wrap(term.node), 0, first, second)._node, [*others, label])
    return term


def _sizes(subscripts: str, terms: Sequence[_Term]) -> dict[_Label, Size]:
    sizes: dict[_Label, Size] = {}
    for term in terms:
        for label, size in term.sizes.items():
            if label in sizes and example(size) == example(sizes[label]) and size == sizes[label]:
                continue  # dynamic sizes that are both 1 are taken to be equal, as in broadcasting
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = label if isinstance(label, str) else "..."
                raise _error(subscripts, f"{name!r} has the size {sizes[label]} in one operand and {size} in another")
    return sizes


def _needed(terms: Sequence[_Term], pair: tuple[int, int], output: Sequence[_Label]) -> set[_Label]:
    """The labels that must outlast the contraction of a pair."""
    return set(output).union(*(term.labels for number, term in enumerate(terms) if number not in pair))


def _cost(
    terms: Sequence[_Term], pair: tuple[int, int], output: Sequence[_Label], sizes: dict[_Label, Size]
) -> tuple[bool, int]:
    """A pair's rank for contraction: outer products last, and otherwise by how few elements it leaves in all."""
    left, right = (set(terms[number].labels) for number in pair)
    kept = (left | right) & _needed(terms, pair, output)
    made, *consumed = (math.prod(hint(sizes[label]) for label in labels) for labels in (kept, left, right))
    return left.isdisjoint(right), made - sum(consumed)


def _contracted(left: _Term, right: _Term, needed: set[_Label]) -> _Term:
    left, right = left.summed(needed.union(right.labels)), right.summed(needed.union(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(mul(*(term.arranged(*([label] for label in labels)) for term in (left, right))), labels)
    stack = [[label] for label in batch]
    product = matrix_product(left.arranged(*stack, rows, inner), right.arranged(*stack, inner, columns))
    sizes = left.sizes | right.sizes
    return _Term(reshape(product, tuple([sizes[label] for label in labels])), labels)
