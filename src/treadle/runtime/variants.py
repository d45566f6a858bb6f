"""The variants of a dynamic graph: a few schedules, each tuned for a different range of sizes.

A schedule is right at any sizes, and fast at those like its example's. The first call in each range is that range's
example. A call goes to the oldest variant that suits it, so the same sizes always give the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import shape_env_of, specialized
from treadle.ir.memo import Memo, cached_property
from treadle.ir.shapes.sizes import Size, Symbolic, names_in, product, resolve
from treadle.runtime.backend import Executable, Options
from treadle.runtime.compilation import Compilation

Sizes = Mapping[str, int]

#: No schedule is made for an example smaller than this, and each serves sizes within this factor of its example's.
SPAN = 32
_MAX_VARIANTS = 8
#: A last axis up to this long, such as that of points in space, is worth a schedule for that very length.
_SHORT_AXIS = 4
#: A call that makes fewer elements than this is not worth compiling for, so any schedule suits it.
_LIGHT_WORK = 1 << 17


class _Variant(NamedTuple):
    #: The sizes that are constants in its graph.
    fixed: Sizes
    #: For each of the others, the values that it suits.
    ranges: Mapping[str, range]
    graph: Graph
    executable: Executable
    #: Executables by sizes, for a backend that cannot rebind one to other sizes cheaply.
    assembled: Memo[tuple[int, ...], Executable]


class Variants:
    def __init__(self, template: Graph, options: Options, compile: Callable[[Graph, Options], Executable]) -> None:
        self._options, self._compile, self._template = options, compile, template
        self._shape_env = shape_env_of(template)
        #: By number, oldest first. Those for empty axes may come to more than `_MAX_VARIANTS`.
        self._variants: Memo[int, _Variant] = Memo(256)
        #: The short last axes of the first call.
        self._short: Sizes | None = None

    def at(self, sizes: Sizes) -> Executable | None:
        """The executable for these sizes, or None if something must be compiled first."""
        variant = self._oldest_for(sizes)
        if variant is None:
            return None
        if not variant.ranges:
            return variant.executable
        return variant.executable.at(sizes) or variant.assembled.get(tuple(map(sizes.__getitem__, variant.ranges)))

    def compilation(self, sizes: Sizes) -> Compilation[Any]:
        """The compilation that `at` needs for these sizes."""
        number = max(self._variants, default=-1) + 1  # first, lest another thread add a variant that would do
        variant = self._oldest_for(sizes)
        if variant is None:
            return Compilation(self._variants, number, partial(self._variant, sizes))
        options = replace(self._options, sizes={name: sizes[name] for name in variant.ranges})
        key = tuple(options.sizes.values())
        return Compilation(variant.assembled, key, partial(self._compile, variant.graph, options))

    def _oldest_for(self, sizes: Sizes) -> _Variant | None:
        required, short, usable = self._shape_env.names_to_fix(sizes), self._short or {}, None
        for variant in list(self._variants.values()):
            fixed = variant.fixed
            if (fixed or required) and not (fixed.items() <= sizes.items() and required <= fixed.keys()):
                continue
            for name, suited in variant.ranges.items():
                if sizes[name] not in suited or sizes[name] == short.get(name):
                    break
            else:
                return variant
            if usable is None and self._is_light(sizes):
                return variant
            usable = usable or variant
        return usable if len(self._variants) >= _MAX_VARIANTS else None

    def _variant(self, sizes: Sizes) -> _Variant:
        if self._short is None:
            last_axes = (x.shape[-1] for x in self._template.inputs if len(x.shape) > 1)
            names = {name for size in last_axes if isinstance(size, Symbolic) for name in names_in(size.terms)}
            self._short = {name: sizes[name] for name in names if sizes[name] <= _SHORT_AXIS}
        special = {name for name, size in sizes.items() if size in (1, self._short.get(name))}
        if special and (len(self._variants) >= _MAX_VARIANTS or self._is_light(sizes)):
            special = set()
        fixed = {name: sizes[name] for name in special | self._shape_env.names_to_fix(sizes)}
        try:
            return self._scheduled(fixed, self._shape_env.enlarged(sizes, sizes.keys() - fixed.keys(), SPAN))
        except MemoryError:  # with a dozen axes as long as that, an array's size overflows
            return self._scheduled(fixed, {name: size for name, size in sizes.items() if name not in fixed})

    def _scheduled(self, fixed: Sizes, examples: Sizes) -> _Variant:
        graph = specialized(self._template, fixed, examples)
        executable = self._compile(graph, replace(self._options, sizes=examples))
        ranges = {name: range(max(size // SPAN, 2), size * SPAN + 1) for name, size in examples.items()}
        return _Variant(fixed, ranges, graph, executable, Memo(256))

    def _is_light(self, sizes: Sizes) -> bool:
        return resolve(self._work, sizes) < _LIGHT_WORK

    @cached_property
    def _work(self) -> Size:
        """The elements of every value but the views, which is rough but does not depend on a schedule."""
        shapes = Counter(node.shape for node in self._template.nodes() if not node.op.is_view)
        return sum(count * product(shape) for shape, count in shapes.items())
