"""The compiled code for a call's body, which is kept with that graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import Instance
from treadle.ir.graph.leaves import placeholder
from treadle.rewrites.nested import Pairs
from treadle.runtime.backend import Backend, Executable, Options
from treadle.runtime.compilation import Compilation
from treadle.runtime.profiler import Profiler
from treadle.runtime.stream import Stream
from treadle.runtime.variants import Sizes, Variants


@dataclass(eq=False)
class Owner:
    """A jitted function's settings and counters for the compilation of its graphs."""

    profiler: Profiler | None = None
    sublinear: SublinearMemoryConfig | None = None
    compiles: int = 0


owners: weakref.WeakKeyDictionary[Graph, Owner] = weakref.WeakKeyDictionary()


def executable_for(
    body: Graph, updates: Pairs, stream: Stream, obtain: Callable[[Compilation[Any]], object] = Compilation.run
) -> Executable:
    """The body's executable, compiled by `obtain` if need be. In a submission that must be `Compilation.demand`."""
    while (found := compiled_already(body, updates, stream._backend)) is None:
        obtain(_compilation(body, updates, stream._backend))
    return found


def compiled_already(body: Graph, updates: Pairs, backend: Backend) -> Executable | None:
    found: Executable | None = body.derived.get((backend, updates))
    if found is None and type(body) is Instance:
        variants = body.template.derived.get((backend, updates, Variants))
        if found := variants and variants.at(body.sizes):
            body.derived[backend, updates] = found
    return found


def _compilation(body: Graph, updates: Pairs, backend: Backend) -> Compilation[Any]:
    traced = body.template if isinstance(body, Instance) else body
    owner = owners.get(traced) or Owner()
    donatable = tuple([position for position, node in enumerate(traced.inputs) if node.op is placeholder])
    constants = set(range(len(traced.inputs))).difference(donatable, (old for _, old in updates))
    options = Options(True, updates, donatable, sorted(constants), profiler=owner.profiler, sublinear=owner.sublinear)

    def compile(graph: Graph, options: Options) -> Executable:
        executable = backend.compile(graph, options)
        if (backend, "is compiled") not in traced.derived:  # a trace counts once, whatever its sizes
            owner.compiles += traced.derived.store((backend, "is compiled"), 1)
        return executable

    if not isinstance(body, Instance) or owner.sublinear:  # what to compute again depends on the very sizes
        return Compilation(body.derived, (backend, updates), partial(compile, body, options))
    variants = traced.derived.setdefault((backend, updates, Variants), Variants(traced, options, compile))
    return variants.compilation(cast(Sizes, body.sizes))
