"""`call`: tracing a body into a kernel node."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import tree
from treadle.core.array import wrap
from treadle.core.convert import as_node
from treadle.ir import dtypes
from treadle.ir.errors import ShapeError
from treadle.ir.graph.graph import build_graph, replay
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.trace import Cell, Closure, stage
from treadle.kernel.blocks import BlockCell, BlockRef
from treadle.kernel.language import in_step
from treadle.kernel.specs import accepts, tiled
from treadle.ops.arguments import as_position, as_shape
from treadle.primitives.views import full
from treadle.program.jit import jit
from treadle.program.signature import ShapeDtype
from treadle.rewrites.derived import types_of
from treadle.rewrites.grid.index_maps import same_blocks, survey
from treadle.rewrites.grid.launch import PROGRAM_ID, Launch, Role, Tiling, whole
from treadle.rewrites.grid.primitive import kernel
from treadle.transforms.flattening import name_of, require_callable, spread_prefix


def call(
    body: Callable[..., None],
    out_shape: Any,
    *,
    grid: int | Sequence[int] = (),
    in_specs: Any = None,
    out_specs: Any = None,
    scratch_shapes: Sequence[Any] = (),
    input_output_aliases: Mapping[int, int] | None = None,
    interpret: bool = False,
) -> Callable[..., Any]:
    """A function of the inputs, which runs `body` at each point of the grid, as if in row-major order.

    The body takes a ref to a block of each input, of each output and of each scratch array. An output starts
    as zeros, or as the input that it is aliased to. With `interpret`, the body runs on NumPy, and what would
    start as zeros starts as NaN, or as an extreme integer.
    """
    require_callable("kernel.call", body)
    sizes = as_shape("The grid of a kernel", grid)
    if any(size >= 2**31 for size in sizes):
        raise ShapeError(f"A program id is an int32, but the grid is {sizes}.{here()}")
    if not isinstance(scratch_shapes, tuple | list):
        raise TypeError(f"scratch_shapes needs a list of td.ShapeDtype, but got {scratch_shapes!r}.{here()}")
    if not isinstance(input_output_aliases, Mapping | None):
        raise TypeError(
            f"input_output_aliases needs a dict from an input's number to an output's, such as {{0: 0}}, "
            f"but got {input_output_aliases!r}.{here()}"
        )
    for option, described in (("out_shape", out_shape), ("scratch_shapes", scratch_shapes)):
        if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in tree.leaves(described)):
            raise TypeError(
                f"{option} needs a td.ShapeDtype(shape, dtype) or an array for each operand, "
                f"but got {described!r}.{here()}"
            )
        if names := [size for x in tree.leaves(described) for size in x.shape if isinstance(size, str)]:
            raise ShapeError(
                f"{option} needs numbers for its sizes, but got the name {names[0]!r}. "
                f"Take the size from an array's shape.{here()}"
            )
    pairs = (input_output_aliases or {}).items()
    aliases = {as_position("input_output_aliases", old): as_position("input_output_aliases", new) for old, new in pairs}
    # The kernel keeps no array that only stood for its shape.
    outputs, scratch = tree.map(lambda x: ShapeDtype(x.shape, x.dtype), (out_shape, tuple(scratch_shapes)))
    return jit(_Recipe(body, outputs, sizes, in_specs, out_specs, scratch, aliases, bool(interpret)))


@dataclass(frozen=True, eq=False)
class _Recipe:
    """A kernel, as a function of its inputs."""

    body: Callable[..., object]
    out_shape: Any
    grid: tuple[int, ...]
    in_specs: Any
    out_specs: Any
    scratch_shapes: tuple[Any, ...]
    aliases: dict[int, int]
    interpret: bool

    @property
    def __name__(self) -> str:
        return name_of(self.body)

    def __call__(self, *inputs: Any) -> Any:
        return _Tracing(self, inputs).results()


class _Tracing:
    """One trace of a kernel. Its operands are the inputs, outputs and scratch arrays, then the body's captures."""

    def __init__(self, recipe: _Recipe, inputs: tuple[Any, ...]) -> None:
        self.recipe, self.name, self.grid = recipe, name_of(recipe.body), recipe.grid
        several = isinstance(recipe.out_shape, tuple | list)
        outputs = tuple(recipe.out_shape) if several else (recipe.out_shape,)
        out_specs = recipe.out_specs if several else (recipe.out_specs,)
        groups = {"input": inputs, "output": outputs, "scratch": recipe.scratch_shapes}
        self.structure = tree.flatten(sum(groups.values(), ()))[1]
        if not accepts(recipe.body, len(self.structure.children)):
            raise RefCountError(
                f"The kernel function {self.name}{inspect.signature(recipe.body)} must take a ref for each of its "
                f"{', '.join(f'{len(group)} {kind}' for kind, group in groups.items())} operands.{here()}"
            )
        leaves = [(kind, n, x) for kind, group in groups.items() for n, x in enumerate(tree.leaves(group))]
        self.first_output, self.output_count = len(tree.leaves(inputs)), len(tree.leaves(outputs))
        self.labels = [f"{kind} {n}{known}" for (kind, n, _), known in zip(leaves, self._parameter_names())]
        self.operands = [as_node(x) if kind == "input" else self._unwritten(x) for kind, _, x in leaves]
        specs = [*_one_each("in_specs", recipe.in_specs, inputs), *_one_each("out_specs", out_specs, outputs)]
        specs += [None] * (len(leaves) - len(specs))
        roles: dict[str, Role] = {"input": "in", "output": "out", "scratch": "scratch"}
        self.tilings = [
            tiled(f"{label} of the kernel {self.name}", roles[kind], x.shape, spec, self.grid)
            for (kind, _, _), label, x, spec in zip(leaves, self.labels, self.operands, specs)
        ]
        self._start_from_aliases()

    def _parameter_names(self) -> list[str]:
        """For each operand, what the body calls it, in brackets."""
        try:
            parameters = list(inspect.signature(self.recipe.body).parameters.values())
        except ValueError:
            parameters = []
        names = [f" ({p.name})" for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        children = self.structure.children
        return [name for name, child in zip([*names, *[""] * len(children)], children) for _ in child.paths()]

    def _unwritten(self, described: ShapeDtype) -> Node:
        dtype = described.dtype
        poison = math.nan if dtypes.is_inexact(dtype) else dtypes.bounds(dtype)[dtypes.KIND[dtype] != "i"]
        return full(described.shape, poison if self.recipe.interpret else 0, dtype)

    def _start_from_aliases(self) -> None:
        aliases = self.recipe.aliases
        for old, new in aliases.items():
            if (
                not (0 <= old < self.first_output and 0 <= new < self.output_count)
                or [*aliases.values()].count(new) > 1
            ):
                raise ValueError(
                    f"The kernel {self.name} cannot alias input {old} to output {new}: it has {self.first_output} "
                    f"inputs and {self.output_count} outputs, each of which can start from one input.{here()}"
                )
            new += self.first_output
            if self.operands[old].type != self.operands[new].type:
                raise ShapeError(
                    f"The kernel {self.name} cannot alias {self.labels[old]}, which is {self.operands[old].type}, "
                    f"to {self.labels[new]}, which is {self.operands[new].type}.{here()}"
                )
            self.operands[new] = self.operands[old]

    def _traced(self) -> Closure:
        cells = [BlockCell(x.type, tiling) for x, tiling in zip(self.operands, self.tilings)]

        def run(ids: list[Node]) -> list[Node]:
            for cell in cells:
                cell.locate(ids)
            with in_step(ids, self.grid):
                returned = self.recipe.body(*tree.unflatten(self.structure, map(BlockRef, cells, self.labels)))
            if returned is not None:
                raise ValueError(f"The kernel function {self.name} must write to its refs and return None.{here()}")
            return []

        closure = stage("a kernel", (), [PROGRAM_ID] * len(self.grid), run, cells)
        captured = [
            x.type for x in closure.needs[len(cells) :] if not (isinstance(x, Cell) and (x.shared or x.original))
        ]
        if arrays := [str(type_) for type_ in captured if type_.shape]:
            raise ValueError(
                f"The kernel function {self.name} captures constants [{', '.join(arrays)}]. "
                f"Pass each as an operand instead.{here()}"
            )
        return closure

    def _read_through_outputs(self, closure: Closure) -> dict[int, int]:
        """The aliased inputs whose block is at every step the same as their output's, which can then be in place."""
        if 0 in self.grid:
            return {}

        def is_same(read: Tiling, written: Tiling) -> bool:
            is_once = survey(written.index_map, self.grid).visited == math.prod(self.grid)
            return is_once and read.block == written.block and same_blocks(read.index_map, written.index_map, self.grid)

        pairs = {old: self.first_output + new for old, new in self.recipe.aliases.items() if old not in closure.written}
        return {old: new for old, new in pairs.items() if is_same(self.tilings[old], self.tilings[new])}

    def results(self) -> Any:
        closure, rank, own = self._traced(), len(self.grid), len(self.operands)
        operands = self.operands + [x.read() if isinstance(x, Cell) else x for x in closure.needs[own:]]
        tilings = self.tilings + [whole("in", x.shape, self.grid) for x in operands[own:]]
        for position in closure.written:
            cell, tiling = closure.cells[position], tilings[position]
            role: Role = "shared" if cell.shared else "out" if position >= own else "scratch"
            tilings[position] = tiling if tiling.is_result else tiling._replace(role=role)
        through = self._read_through_outputs(closure)
        used = {*closure.graph.outputs, *(x for node in closure.graph.body for x in node.inputs)}
        kept = [
            position
            for position, (tiling, x) in enumerate(zip(tilings, closure.graph.inputs[rank:]))
            if position not in through and (tiling.is_result or x in used or position in closure.written)
        ]

        def step(xs: list[Node]) -> list[Node]:
            blocks = dict(zip(kept, xs[rank:]))
            arguments = [
                *xs[:rank],
                *(blocks.get(through.get(p, p), x) for p, x in enumerate(closure.graph.inputs[rank:])),
            ]
            blocks |= zip(closure.written, replay(closure.graph, arguments))
            return [blocks[position] for position in kept if tilings[position].is_state]

        body = build_graph([PROGRAM_ID] * rank + types_of(closure.graph.inputs[rank + p] for p in kept), step)
        launch = Launch(body, tuple(tilings[position] for position in kept), self.grid, self.recipe.interpret)
        results = dict(zip((kept[n] for n in launch.results), kernel(launch, [operands[p] for p in kept])))
        for position in closure.written:
            if position >= own:
                closure.cells[position].write(results[position])
        outputs = (wrap(results[self.first_output + n]) for n in range(self.output_count))
        return tree.unflatten(tree.flatten(self.recipe.out_shape)[1], outputs)


class RefCountError(TypeError, ValueError):
    """A body does not take one ref for each operand."""


def _one_each(option: str, specs: Any, operands: tuple[Any, ...]) -> list[Any]:
    """A spec for each leaf, from a list with one for each operand or for each leaf of it, or from one for all."""
    if isinstance(specs, tuple) and len(specs) == 1 and isinstance(specs[0], list | tuple):
        specs = specs if isinstance(operands[0], list | tuple) else specs[0]
    if isinstance(specs, tuple | list) and len(specs) != len(operands):
        raise ValueError(
            f"{option} has {len(specs)} entries, but the kernel has {len(operands)} such operands.{here()}"
        )
    return spread_prefix(option, specs, tree.flatten(operands)[1])
