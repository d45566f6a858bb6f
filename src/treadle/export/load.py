"""Reading a program from an untrusted file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle import tree
from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.core.cells import lane_salt
from treadle.core.executables import Owner
from treadle.export import trees
from treadle.export.container import read_dump
from treadle.export.graphs import GraphReader
from treadle.export.roles import OWN_CELLS, frozen
from treadle.ir.errors import GraphError
from treadle.ir.graph import limits, plain_data
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import Leaf, parameter, placeholder
from treadle.ir.graph.node import Node
from treadle.ir.scope import ROOT, entered, here
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import example, same_shape
from treadle.ir.trace import Cell, Closure
from treadle.program.program import Program
from treadle.program.signature import Arguments, Form, Slot
from treadle.program.tracing import Traced, settled
from treadle.storage.atomic import PathLike
from treadle.storage.files import Memory, as_path

_FIELDS = {
    "name": str,
    "sizes": dict,
    "at_least_zero": list,
    "not_zero": list,
    "arguments": dict,
    "keywords": dict,
    "results": object,
    "roles": list,
    "graph": dict,
    "places": list,
}


class LoadedProgram(Program):
    """A program from a file. It knows named tuples and dataclasses only by the names of their fields."""

    def _conformed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        form = self._traced.form
        return super()._conformed(*trees.conformed((args, kwargs), tree.unflatten(form.whole, range(len(form.leaves)))))


class _Role(NamedTuple):
    kind: str
    is_weak: bool = False
    tensor: str | None = None
    #: The output that is a cell's new value.
    written: Any = None

    @property
    def leaf(self) -> Leaf:
        return {"argument": placeholder, "ref": placeholder, "constant": frozen}.get(self.kind, parameter)

    @property
    def is_cell(self) -> bool:
        return self.kind in ("ref", "state", *OWN_CELLS)


def load(path: PathLike) -> Program:
    path, memory = as_path("load_program", path), Memory()
    with open(path, "rb") as file:
        try:
            with entered(ROOT):
                text, arrays = read_dump(file, memory.allocate)
                return assemble(text, {name: memory.adopt(array)._node for name, array in arrays.items()})
        except GraphError as error:
            raise ValueError(f"Cannot load {path!r}. Its program is not valid. {error}{here()}") from None
        except ValueError as error:  # a FormatError, or NumPy's refusal of an absurd shape
            raise ValueError(f"Cannot load {path!r}. {error}{here()}") from None


def assemble(text: str, tensors: Mapping[str, Node]) -> Program:
    """The program that a description and its tensors make, or else GraphError."""
    shape_env = ShapeEnv()
    try:
        description = json.loads(text)
        for field, kind in _FIELDS.items():
            if not (isinstance(description, dict) and field in description and isinstance(description[field], kind)):
                raise GraphError(f"Its description lacks {field!r}, or has it in another form.")
        roles = list(map(_role, description["roles"]))
        return _program(description, _graph(description, roles, shape_env), roles, tensors, shape_env)
    except RecursionError:
        raise GraphError("It is nested too deeply.") from None
    except GraphError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise GraphError(f"Its description is malformed: {error}") from None
    finally:
        shape_env.is_live = False


def _role(data: Any) -> _Role:
    match data:
        case {"role": "argument", "weak": bool(is_weak)}:
            return _Role("argument", is_weak)
        case {"role": "state", "tensor": str(name)}:
            return _Role("state", tensor=name, written=data.get("written"))
        case {"role": "parameter" | "constant" as kind, "tensor": str(name)}:
            return _Role(kind, tensor=name)
        case {"role": str(kind)} if kind == "ref" or kind in OWN_CELLS:
            return _Role(kind, written=data.get("written"))
    raise plain_data.malformed("the role of an input", data)


def _graph(description: dict[str, Any], roles: Sequence[_Role], shape_env: ShapeEnv) -> Graph:
    """Read the graph in a live `ShapeEnv`, so that all it needs of its sizes is guarded, whatever the file says."""
    limits.at_most(limits.MAX_NAMES, len(description["sizes"]), "named sizes")
    may_be_zero = description.get("may_be_zero", [])
    if not (isinstance(may_be_zero, list) and set(may_be_zero) <= description["sizes"].keys()):
        raise plain_data.malformed("a list of the names of its sizes", may_be_zero)
    for name, size in description["sizes"].items():
        low = int(name not in may_be_zero)
        if not (name.isascii() and name.isidentifier() and type(size) is int and low <= size < 2**63):
            raise plain_data.malformed("a name and an example of its size", [name, size])
        shape_env.named(name, size, low)
    for field in ("at_least_zero", "not_zero"):
        limits.at_most(limits.MAX_GUARDS, len(description[field]), "guards")
    # All are read before any is assumed, so that no guard is simplified by way of another.
    nonnegative, nonzero = (
        [plain_data.decode_size(size, shape_env) for size in description[field]]
        for field in ("at_least_zero", "not_zero")
    )
    shape_env.nonnegative_guards += nonnegative
    shape_env.nonzero += nonzero
    if broken := shape_env.broken_guard(shape_env.examples):
        raise GraphError(f"Its example sizes break its own guard {broken}.")
    reader = GraphReader(description["places"], shape_env)
    graph = reader.read(description["graph"], [role.leaf for role in roles])
    if shape_env.examples:
        graph = settled(graph, shape_env)
        reader.check_sizes()
        shapes = [x.shape for x, role in zip(graph.inputs, roles) if role.leaf is placeholder]
        found = shape_env.match(shapes, [tuple(map(example, shape)) for shape in shapes])
        if found != shape_env.examples:
            raise GraphError(f"The shapes of its arguments do not give all of its sizes, {list(shape_env.examples)}.")
    return graph


def _program(
    description: dict[str, Any], graph: Graph, roles: Sequence[_Role], tensors: Mapping[str, Node], shape_env: ShapeEnv
) -> Program:
    form, passed = _form(description, graph, roles)
    arrays, refs = ([n for n in passed if roles[n].kind == kind] for kind in ("argument", "ref"))
    held = _held(graph, roles, tensors)
    cells = {n: Cell(placeholder(*graph.inputs[n].type)) for n in refs}
    cells |= {n: OWN_CELLS.get(roles[n].kind) or Cell(node) for n, node in held.items() if roles[n].is_cell}
    captures = {n: node for n, node in held.items() if not roles[n].is_cell}

    results, structure = tree.flatten(trees.decode(description["results"], len(graph.outputs)))
    written = [position for position, n in enumerate(cells) if roles[n].written is not None]
    for n in (n for n in cells if roles[n].written is not None):
        results.append(plain_data.position(roles[n].written, len(graph.outputs), "outputs"))
        if not _same_type(graph.outputs[results[-1]], graph.inputs[n]) or cells[n] is lane_salt:
            raise GraphError(f"It cannot write {graph.outputs[results[-1]].type} to input {n}.")

    graph = Graph([graph.inputs[n] for n in (*arrays, *cells, *captures)], [graph.outputs[n] for n in results])
    closure = Closure(graph, tuple(cells.values()), tuple(captures.values()), tuple(written), (), None, ())
    stand_ins = tuple([cells[n] for n in refs])
    sizes = shape_env if shape_env.examples else None
    traced = Traced(description["name"], closure, graph, form, structure, stand_ins, None, sizes)
    names = [None if roles[n].kind == "constant" else roles[n].tensor for n in (*cells, *captures) if n in held]
    memory = description.get("sublinear_memory")
    return LoadedProgram(traced, Owner(sublinear=None if memory is None else SublinearMemoryConfig(**memory)), names)


def _form(description: dict[str, Any], graph: Graph, roles: Sequence[_Role]) -> tuple[Form, list[int]]:
    """The form of a call, and the inputs that it supplies, in the order in which it does."""
    args, kwargs = (trees.decode(description[field], len(roles)) for field in ("arguments", "keywords"))
    if type(args) is not tuple or type(kwargs) is not dict or not all(isinstance(key, str) for key in kwargs):
        raise GraphError("Its arguments are not a tuple, or its keywords not a dict of names.")
    leaves, structure = tree.flatten((args, kwargs))
    refs = {n: number for number, n in enumerate(dict.fromkeys(n for n in leaves if roles[n].kind == "ref"))}
    passed = [*(n for n in leaves if n not in refs), *refs]
    if sorted(passed) != [n for n, role in enumerate(roles) if role.leaf is placeholder]:
        raise GraphError("Its arguments are not the inputs that its graph is passed.")
    slots = [Slot(graph.inputs[n].dtype, len(graph.inputs[n].shape), roles[n].is_weak, refs.get(n)) for n in leaves]
    is_plain = not kwargs and all(type(arg) is int for arg in args)
    return Form(None if is_plain else structure, tuple(slots)), passed


def _held(graph: Graph, roles: Sequence[_Role], tensors: Mapping[str, Node]) -> dict[int, Node]:
    """The present value of each input that is not passed."""
    if sorted(role.tensor for role in roles if role.tensor is not None) != sorted(tensors):
        raise GraphError("Its tensors are not those that its graph names, once each.")
    if any(sum(role.kind == kind for role in roles) > 1 for kind in OWN_CELLS):
        raise GraphError("Two of its inputs stand for the same state of the library.")
    held = {
        n: placeholder(*OWN_CELLS[role.kind].type) if role.tensor is None else tensors[role.tensor]
        for n, role in enumerate(roles)
        if role.leaf is not placeholder
    }
    for n, node in held.items():
        if not _same_type(node, graph.inputs[n]):
            name = roles[n].tensor or roles[n].kind
            raise GraphError(f"Its graph takes {name!r} as {graph.inputs[n].type}, but that is {node.type}.")
    return held


def _same_type(first: Node, second: Node) -> bool:
    return first.dtype is second.dtype and same_shape(first.shape, second.shape)
