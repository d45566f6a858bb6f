"""The few schedules of a dynamic graph, for sizes that differ in kind.

A schedule is right at any sizes, and fast at those like its example's. The first call of each kind is that kind's
example. A call goes to the oldest variant that suits it, so the same sizes always give the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import specialized
from treadle.ir.memo import Memo
from treadle.ir.shapes.sizes import Size, Symbolic, names_in, product, resolve
from treadle.runtime.backend import Executable, Options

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
    #: Where a backend cannot give other sizes cheaply, what it has assembled for them.
    assembled: Memo[tuple[int, ...], Executable]


class Variants:
    def __init__(self, template: Graph, options: Options, compile: Callable[[Graph, Options], Executable]) -> None:
        self._options, self._compile, self._template = options, compile, template
        self._variants: list[_Variant] = []
        #: The short last axes of the first call.
        self._short: Sizes | None = None

    def at(self, sizes: Sizes) -> Executable:
        variant = self._oldest_for(sizes) or self._added(sizes)
        if not variant.ranges:
            return variant.executable
        if executable := variant.executable.at(sizes):
            return executable
        free = {name: sizes[name] for name in variant.ranges}
        if (key := tuple(free.values())) not in variant.assembled:
            variant.assembled.store(key, self._compile(variant.graph, replace(self._options, sizes=free)))
        return variant.assembled[key]

    def _oldest_for(self, sizes: Sizes) -> _Variant | None:
        required, short, usable = self._required(sizes), self._short or {}, None
        for variant in self._variants:
            if not (variant.fixed.items() <= sizes.items() and required <= variant.fixed.keys()):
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

    def _added(self, sizes: Sizes) -> _Variant:
        if self._short is None:
            last_axes = (x.shape[-1] for x in self._template.inputs if len(x.shape) > 1)
            names = {name for size in last_axes if isinstance(size, Symbolic) for name in names_in(size.terms)}
            self._short = {name: sizes[name] for name in names if sizes[name] <= _SHORT_AXIS}
        special = {name for name, size in sizes.items() if size in (1, self._short.get(name))}
        if special and (len(self._variants) >= _MAX_VARIANTS or self._is_light(sizes)):
            special = set()
        fixed = {name: sizes[name] for name in special | self._required(sizes)}
        examples = {name: max(size, SPAN) for name, size in sizes.items() if name not in fixed}
        graph = specialized(self._template, fixed, examples)
        executable = self._compile(graph, replace(self._options, sizes=examples))
        ranges = {name: range(max(size // SPAN, 2), size * SPAN + 1) for name, size in examples.items()}
        self._variants.append(variant := _Variant(fixed, ranges, graph, executable, Memo(256)))
        return variant

    def _required(self, sizes: Sizes) -> set[str]:
        return set()

    def _is_light(self, sizes: Sizes) -> bool:
        return resolve(self._work, sizes) < _LIGHT_WORK

    @cached_property
    def _work(self) -> Size:
        """The elements of every value but the views, which is rough but does not depend on a schedule."""
        shapes = Counter(node.shape for node in self._template.nodes() if not node.op.is_view)
        return sum(count * product(shape) for shape, count in shapes.items())
