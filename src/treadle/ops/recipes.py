"""Recording a call that has been seen before, with no parsing, promotion or inference.

In a loop of small lazy steps those take far longer than the arithmetic. So the second time that a function meets the
same types and options, it is run on placeholders too, and the nodes that it makes are kept as a *recipe*.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from treadle.core import backlog, warning
from treadle.core.array import Array, new_object, wrap
from treadle.ir.dtypes import DEFAULT, KIND, DType
from treadle.ir.graph.graph import reachable
from treadle.ir.graph.leaves import Leaf, placeholder
from treadle.ir.graph.node import Node, Primitive, next_serial
from treadle.ir.memo import Memo
from treadle.ir.scope import current, user_source
from treadle.ir.shapes.sizes import Shape
from treadle.runtime.state import runtime

F = TypeVar("F", bound=Callable[..., Any])

_BOUNDS = frozenset({int, type(None)})
#: The types whose values are equal only where a function would treat them alike.
_ATOMS = frozenset({int, str, type(None), type(Ellipsis), *map(type, KIND)})
#: A longer list is data, and no option.
_LONGEST_KEY = 128
#: What is known of a call that has no recipe.
_SEEN_ONCE, _UNFIT = object(), object()


class Recipe(NamedTuple):
    """Its values are the operands, the `constants` and then the result of each step, of which the last is its own."""

    constants: tuple[Node, ...]
    steps: tuple[tuple[Primitive, tuple[int, ...], tuple[Any, ...], Shape, DType], ...]
    is_weak: bool


_recipes: Memo[tuple[Any, ...], Any] = Memo(4096)


def by_recipe(function: F) -> F:
    """Decorate a function that has no effects, and whose nodes follow from its arrays' types and its other options."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        scope = current.get()
        if scope.trace or scope.source or scope.autocast or scope.is_closed or runtime.gpu:
            return function(*args, **options)
        nodes: list[Node] = []
        key: list[Any] = [function, scope.default_dtype.dtype if scope.default_dtype else DEFAULT.outside_blocks]
        if not _describe((*args, *options.items()) if options else args, key, nodes):
            return function(*args, **options)
        key.append(len(args))
        recipe = _recipes.get(known := tuple(key))
        if type(recipe) is not Recipe:
            warned, result = warning.given[0], function(*args, **options)
            if recipe is None:
                _recipes.store(known, _SEEN_ONCE)
            elif recipe is _SEEN_ONCE:
                _recipes[known] = _recipe(function, args, options) if warned == warning.given[0] else _UNFIT
            return result
        origin = user_source()
        nodes += recipe.constants
        for op, operands, attrs, shape, dtype in recipe.steps:
            inputs, depth = (*map(nodes.__getitem__, operands),), 0
            for operand in inputs:
                if operand.depth > depth:
                    depth = operand.depth
            nodes.append(Node(op, inputs, attrs, shape, dtype, scope, origin, depth + 1))
        array = new_object(Array)
        array._node, array._weak, array._owner = nodes[-1], recipe.is_weak, None
        if depth >= runtime.backlog.depth:
            backlog.relieve(array._node, array)
        return array

    return cast(F, call)


def _describe(values: Any, key: list[Any], nodes: list[Node]) -> bool:
    """Add the values to a key, and their arrays to `nodes`. Returns whether a key can stand for them."""
    for value in values:
        kind = type(value)
        if kind is Array:
            node = value._node
            if node.scope.trace is not None:
                return False
            nodes.append(node)
            key += Array, node.shape, node.dtype, value._weak
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if type(start) not in _BOUNDS or type(stop) not in _BOUNDS or type(step) not in _BOUNDS:
                return False
            key += slice, start, stop, step
        elif kind is tuple or kind is list:
            key += kind, len(value)
            if len(key) + len(value) > _LONGEST_KEY or not _describe(value, key, nodes):
                return False
        elif kind in _ATOMS:
            key += kind, value
        elif kind is bool or kind is float:
            key += kind, repr(value)
        else:
            return False
    return True


def _recipe(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> object:
    operands: list[Node] = []

    def stand_ins(values: Any) -> Iterator[Any]:
        for value in values:
            if type(value) is Array:
                operands.append(placeholder(*value._node.type))
                yield wrap(operands[-1], value._weak)
            else:
                yield type(value)(stand_ins(value)) if type(value) in (tuple, list) else value

    args, options, start = (*stand_ins(args),), dict(stand_ins(options.items())), next_serial()
    try:
        result = function(*args, **options)
    except Exception:  # it needs values
        return _UNFIT
    if type(result) is not Array:
        return _UNFIT
    made = reachable([result._node], lambda node: node.data is None and node.serial > start)
    constants = [*dict.fromkeys(x for node in made for x in node.inputs if x not in made and x not in operands)]
    is_plain = all(type(x) is Node and not isinstance(x.op, Leaf) and x.scope is current.get() for x in made)
    if not (made and is_plain and all(x.data and not x.shape for x in constants)):
        return _UNFIT
    numbers = {node: number for number, node in enumerate((*operands, *constants, *made))}
    steps = ((x.op, tuple(map(numbers.__getitem__, x.inputs)), x.attrs, x.shape, x.dtype) for x in made)
    return Recipe(tuple(constants), tuple(steps), result._weak)
