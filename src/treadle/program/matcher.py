"""A dynamic trace's test of a call's shapes, compiled to Python, since it is on the path of every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from treadle.compiler.stages.counts import Count, Number, SizeProgram
from treadle.ir.graph.node import Type
from treadle.ir.shapes.shape_env import ShapeEnv, definitions
from treadle.ir.shapes.sizes import Shape

#: Maps the arguments' shapes to the values of the named sizes and the results' types, or to None if they do not fit.
Matcher: TypeAlias = Callable[[Sequence[Shape]], tuple[dict[str, int], list[Type]] | None]

_SOURCE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} // {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
}


def compile_matcher(shape_env: ShapeEnv, patterns: Sequence[Shape], results: Sequence[Type]) -> Matcher:
    """`ShapeEnv.match` for shapes of ints that have the patterns' ranks. It gives no reason when it refuses."""
    sizes = [size for pattern in patterns for size in pattern]
    defined = definitions(sizes)
    if defined.keys() != shape_env.examples.keys() - shape_env.solved.keys():
        return lambda shapes: None
    size_program = SizeProgram({name: shape_env.examples[name] for name in defined})

    def shown(number: Number) -> str:
        return f"v{number.position}" if isinstance(number, Count) else str(number)

    def result(number: int, shape: Shape) -> str:
        if all(type(size) is int for size in shape):
            return f"results[{number}]"
        return f"typed(({_tuple(shown(size_program.measure(size)) for size in shape)}, results[{number}].dtype))"

    tests = [f"axis{n} == {shown(size_program.measure(size))}" for n, size in enumerate(sizes)]
    for size, is_nonnegative, _ in shape_env.conditions():
        tests.append(f"{shown(size_program.measure(size))} {'>=' if is_nonnegative else '!='} 0")
    values = ", ".join(f"{name!r}: {shown(count)}" for name, count in size_program.names.items())
    types = ", ".join(result(number, shape) for number, (shape, _) in enumerate(results))

    axes = iter(range(len(sizes)))
    lines = [f"{_tuple(_tuple(f'axis{next(axes)}' for _ in pattern) for pattern in patterns)} = shapes"]
    for name, (axis, scale, offset) in defined.items():
        lines.append(f"{shown(size_program.names[name])} = (axis{axis} - {offset}) // {scale}")
    for (name, first, second), count in size_program.results.items():
        lines.append(f"{shown(count)} = {_SOURCE[name].format(shown(first), shown(second))}")
    lines.append(f"return ({{{values}}}, [{types}]) if {' and '.join(tests) or True} else None")

    scope: dict[str, Any] = {"typed": partial(tuple.__new__, Type), "results": results}
    exec("\n    ".join(["def match(shapes):", *lines]), scope)
    return scope.pop("match")


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
