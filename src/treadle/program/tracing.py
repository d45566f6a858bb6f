"""Running a function once, to get all that a program is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from treadle import tree
from treadle.compiler.passes.algebra import with_real_algebra
from treadle.core.array import wrap_argument
from treadle.core.convert import weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.instances import with_sizes
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import current, here, is_being_staged
from treadle.ir.shapes.shape_env import RangedName, ShapeEnv, SizeGuard
from treadle.ir.shapes.sizes import Size, Symbolic, names_in, plain
from treadle.ir.trace import Cell, Closure, stage
from treadle.program.dynamic_axes import open_axes
from treadle.program.examples import Examples, at_pinned_sizes
from treadle.program.options import JitOptions
from treadle.program.signature import Arguments, Form, ShapeDtype, Stateful, Static, living
from treadle.transforms.default_dtype import default_dtype
from treadle.transforms.flattening import flatten_results, name_of


@dataclass(frozen=True, eq=False)
class Traced:
    """A traced function. Its graph takes the array arguments, then the passed refs, then the parameters."""

    name: str
    #: The closure that is run, and the graph as it was traced.
    closure: Closure
    original: Graph
    form: Form
    result_structure: tree.Structure
    #: The cells that stand for the caller's refs. They are the closure's first cells.
    stand_ins: tuple[Cell, ...]
    #: The passed refs, if the trace is valid for those alone.
    pinned: list[Cell] | None
    #: The named sizes in the graph, if it is dynamic.
    shape_env: ShapeEnv | None

    @property
    def free_sizes(self) -> dict[str, int]:
        """The names that a call must give values to, each with its example."""
        shape_env = self.shape_env or ShapeEnv()
        return {name: size for name, size in shape_env.examples.items() if name not in shape_env.solved}

    @property
    def size_guards(self) -> list[SizeGuard]:
        """The guards that `free_sizes` must meet, beyond being at least 0 or 1."""
        return self.shape_env.guards() if self.shape_env else []


def trace(function: Callable[..., Any], arguments: Arguments, options: JitOptions, pinned: bool) -> Traced:
    """Trace a function. A `pinned` trace uses the passed refs themselves, as it must if it also captures one."""
    name, outer = f"jit({name_of(function)})", current.get()
    shape_env, types = _generalized(function, arguments, options, pinned)
    count = len(arguments.nodes)
    stand_ins = {} if pinned else {cell: Cell(placeholder(*t)) for cell, t in zip(arguments.cells, types[count:])}
    structures: list[tree.Structure] = []

    def run(inputs: list[Node]) -> list[Node]:
        own, remaining, examples = current.get().trace, iter(inputs), None
        assert own is not None
        own.shape_env = shape_env or own.shape_env
        if shape_env:
            own.example_of = partial(at_pinned_sizes, shape_env, outer)
        if not options.symbolic:
            if any(isinstance(leaf, ShapeDtype) for leaf in arguments.leaves):
                raise TraceError(f"With symbolic=False, {name} computes as it traces, and so needs arrays.{here()}")
            callers = {stand_in: cell for cell, stand_in in stand_ins.items()}
            examples = Examples(own, outer, dict(zip(inputs, arguments.nodes)), callers)
            own.example_of = examples.example_of
        refs = {cell: ref_to(stand_in) for cell, stand_in in stand_ins.items()}

        def given(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return leaf if pinned else refs[leaf._cell]
            if isinstance(leaf, Static | Stateful):
                return leaf.value if isinstance(leaf, Static) else leaf
            return wrap_argument(next(remaining), bool(weak_kind(leaf)))

        args, kwargs = arguments.rebuilt(list(map(given, arguments.leaves)))
        nodes, structure = flatten_results("jit", function(*args, **kwargs))
        structures.append(structure)
        if examples:
            examples.finish(nodes, options.guards)
        return nodes

    try:
        with default_dtype(arguments.default_dtype):
            closure = stage("jit", (name,), types[:count], run, list(stand_ins.values()))
        if shape_env:
            closure = replace(closure, graph=settled(closure.graph, shape_env), unused=())
    finally:
        if shape_env:
            shape_env.is_live = False
    original = Graph(closure.graph.inputs, closure.graph.outputs, closure.unused)
    if options.opt_level:
        closure = replace(closure, graph=with_real_algebra(closure.graph))
    form = arguments.without_static().form
    return Traced(
        name,
        closure,
        original,
        form,
        structures[0],
        (*stand_ins.values(),),
        arguments.cells if pinned else None,
        shape_env,
    )


def adopt_escaped(traced: Traced, arguments: Arguments) -> bool:
    """Give escaped refs their first values, if there are any and these arguments are enough to compute them."""
    closure = traced.closure
    if closure.escaped is None:
        return False
    cells, advanced, graph, captures = closure.escaped
    callers = dict(zip(traced.stand_ins, arguments.cells))
    inputs = [*arguments.nodes, *(callers.get(cell, cell).read() for cell in closure.cells), *captures]
    if shape_env := traced.shape_env:
        graph = with_sizes(graph, shape_env.examples)
    used = {*graph.outputs, *(operand for node in graph.body for operand in node.inputs)}
    needed = [given for own, given in zip(graph.inputs, arguments.nodes) if own in used]
    if needed and (any(map(_is_described, needed)) or not _is_in_a_module(cells)):
        return False
    values = replay(graph, inputs)
    outer = current.get().trace
    for cell, value in zip(cells, values):
        cell.value, cell.type = value, value.type
        if outer and outer.staging:
            outer.staging.made.add(cell)
    for cell, value in zip(advanced, values[len(cells) :]):
        cell.write(value)
    return True


def _is_in_a_module(cells: list[Cell]) -> bool:
    """Whether a module owns one of these cells. A layer may be initialised from an argument, but no other ref may."""
    return any(ref._cell in cells for owner in list(living.values()) for ref in owner._refs().values())


def _is_described(node: Node) -> bool:
    """Whether the node stands for a `ShapeDtype`, and so will never have a value."""
    return node.op is placeholder and not is_being_staged()


def _generalized(
    function: Callable[..., Any], arguments: Arguments, options: JitOptions, pinned: bool
) -> tuple[ShapeEnv | None, list[Type]]:
    """The types to trace with, and the `ShapeEnv` of any named sizes in them."""
    outer = current.get().trace
    named = [size for size in arguments.open_sizes if not size.shape_env]
    if not named and (not options.dynamic or (outer and outer.shape_env)):
        return None, arguments.types
    shape_env = ShapeEnv(guards_python=options.guards)
    for leaf in arguments.leaves:
        for name in leaf.shape if isinstance(leaf, ShapeDtype) else ():
            if isinstance(name, RangedName):
                shape_env.named(str(name), name.example, name.low, name.high)
    names = {name: shape_env.named(name) for size in named for name in names_in(size.terms)}

    def generalized(size: Size, is_open: bool) -> Size:
        if isinstance(size, Symbolic):
            return with_sizes(size, names)
        return shape_env.fresh(size) if size and is_open else size

    free = len(arguments.nodes) if pinned else len(arguments.types)
    chosen = open_axes(function, False if named else options.dynamic, arguments)
    types = [
        Type(tuple([generalized(size, axis in axes) for axis, size in enumerate(shape)]), dtype)
        for (shape, dtype), axes in zip(arguments.types[:free], chosen)
    ]
    return shape_env, types + arguments.types[free:]


def settled(graph: Graph, shape_env: ShapeEnv) -> Graph:
    """The graph in terms of the names that are still free, with guards that keep its axes from being empty."""
    while True:
        axes = {size.terms: size for node in graph.nodes() for size in node.shape if isinstance(size, Symbolic)}
        for size in axes.values():
            if size.shape_env is not shape_env:
                raise shape_env.leak(size)
        shape_env.assume_nonempty(list(map(plain, axes.values())))
        version = shape_env.version
        graph = with_sizes(graph, {name: shape_env.value_of(name) for name in shape_env.examples})
        if shape_env.version == version:
            return graph
