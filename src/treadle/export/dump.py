"""Writing a program to a file."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from treadle import tree
from treadle.core import evaluation
from treadle.export import trees
from treadle.export.catalogue import primitives
from treadle.export.container import as_json, write_dump
from treadle.export.graphs import GraphWriter
from treadle.export.inference import for_inference
from treadle.export.load import assemble
from treadle.export.roles import OWN_CELLS
from treadle.ir.errors import GraphError
from treadle.ir.graph import plain_data
from treadle.ir.graph.graph import Graph, replay
from treadle.ir.graph.node import Node
from treadle.ir.scope import Scope, entered, here
from treadle.primitives.views import zeros_like
from treadle.program.program import Program
from treadle.program.signature import Slot
from treadle.rewrites.composite import decomposed
from treadle.storage.atomic import PathLike, atomic_write
from treadle.storage.files import as_path

#: The name prefixes of the primitives whose shape rules take a quotient.
_OPS_THAT_DIVIDE = ("windows", "overlap_add", "conv", "rfft", "irfft")


def dump(program: Program, path: PathLike, optimize_for_inference: bool) -> None:
    """Write the program to `path`. If anything fails, the old file stays as it was."""
    path = as_path("dump", path)
    try:
        description, nodes = _describe(for_inference(program) if optimize_for_inference else program)
        text = as_json(description)
        assemble(text, nodes)  # so that no file is written which would then be refused
    except GraphError as error:
        raise ValueError(f"Cannot dump {program!r}. {error}{here()}") from None
    evaluation.compute(list(nodes.values()))
    with atomic_write(path) as file:
        write_dump(file, text, {name: evaluation.read(node) for name, node in nodes.items()}, _version(text))


def _version(text: str) -> int:
    """The oldest version of the format that can hold a description."""
    has_new_sizes = any(f'"{key}":[' in text for key in ("min", "max", "may_be_zero"))
    # A reader of version 1 does not normalise the quotients that it infers, so it would find them unlike the file's.
    infers_quotients = '{"quotient":' in text and any(f'"op":"{op}' in text for op in _OPS_THAT_DIVIDE)
    return 2 if has_new_sizes or infers_quotients or '{"quantized":' in text else 1


def _describe(program: Program) -> tuple[dict[str, Any], dict[str, Node]]:
    """The description, and the tensors by name."""
    traced, closure = program._traced, program._closure
    if traced.pinned:
        raise GraphError("It is passed a ref that it also captures, or a view of one. Do only one or the other.")
    roles: list[dict[str, Any] | None] = [
        {"role": "argument", "weak": slot.is_weak}
        for slot in traced.form.leaves
        if isinstance(slot, Slot) and slot.ref is None
    ]
    roles += [{"role": "ref"} for _ in traced.stand_ins]
    parameter_roles, tensors = _parameters(program)
    roles += parameter_roles

    kept = [position for position, role in enumerate(roles) if role]
    written = {program._arrays + cell: closure.result_count + n for n, cell in enumerate(closure.written)}
    outputs = [*range(closure.result_count), *(output for position, output in written.items() if roles[position])]
    for position, output in written.items():
        if role := roles[position]:
            role["written"] = outputs.index(output)

    writer = GraphWriter()
    # A composite that the loader would not know is stored as its decomposition.
    storable = decomposed(closure.graph, keeps=lambda node: primitives().get(node.op.name) is node.op)
    graph = writer.write(_restricted(storable, kept, outputs))
    args, kwargs = _arguments(program)
    memory, guards = program._memory_config, traced.size_guards
    may_be_zero = sorted(traced.shape_env.may_be_zero & traced.free_sizes.keys()) if traced.shape_env else []
    return {
        "name": traced.name,
        "sizes": traced.free_sizes,
        **({"may_be_zero": may_be_zero} if may_be_zero else {}),
        "at_least_zero": [plain_data.encode(guard.size) for guard in guards if guard.is_nonnegative],
        "not_zero": [plain_data.encode(guard.size) for guard in guards if not guard.is_nonnegative],
        **({"sublinear_memory": {k: v and int(v) for k, v in asdict(memory).items()}} if memory else {}),
        "arguments": trees.encode(args),
        "keywords": trees.encode(kwargs),
        "results": trees.encode(tree.unflatten(traced.result_structure, range(closure.result_count))),
        "roles": [roles[position] for position in kept],
        "graph": graph,
        "places": writer.places,
    }, tensors


def _parameters(program: Program) -> tuple[list[dict[str, Any] | None], dict[str, Node]]:
    """The role of each captured cell and array. A shadow has none, since only a custom derivative needs it."""
    own = {cell: role for role, cell in OWN_CELLS.items()}
    held = program._held()
    taken = {name for name, _, _ in held}
    unnamed = (f"c{number}" for number in range(2 * len(held)) if f"c{number}" not in taken)
    roles: list[dict[str, Any] | None] = []
    tensors: dict[str, Node] = {}
    for name, cell, value in held:
        if cell and name is None:
            roles.append(None if cell.original else {"role": own[cell]})
        else:
            tensor = next(unnamed) if name is None else name
            roles.append({"role": "state" if cell else "constant" if name is None else "parameter", "tensor": tensor})
            tensors[tensor] = value
    return roles, tensors


def _restricted(graph: Graph, inputs: list[int], outputs: list[int]) -> Graph:
    """The graph with only these inputs and outputs. The other inputs become zeros."""
    if len(inputs) == len(graph.inputs):
        return graph
    with entered(Scope()):
        leaves = {n: Node(x.op, (), (), *x.type, x.scope, x.origin, 0) for n, x in enumerate(graph.inputs)}
        kept = {position: leaves[position] for position in inputs}
        results = replay(graph, [kept.get(position) or zeros_like(x) for position, x in leaves.items()])
    return Graph(list(kept.values()), [results[position] for position in outputs])


def _arguments(program: Program) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments' trees, with an input's number for each leaf. Modules are left out, like static arguments."""
    form = program._traced.form
    arrays, module = iter(range(program._arrays)), object()
    leaves = [
        module if not isinstance(slot, Slot) else next(arrays) if slot.ref is None else program._arrays + slot.ref
        for slot in form.leaves
    ]
    args, kwargs = tree.unflatten(form.whole, leaves)
    kept = tuple(x for x in args if x is not module), {name: x for name, x in kwargs.items() if x is not module}
    return tree.map(lambda leaf: None if leaf is module else leaf, kept)
