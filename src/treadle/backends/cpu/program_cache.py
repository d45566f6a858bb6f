"""Whole programs in the code cache, so that a later process runs none of the compiler.

An entry is an `Assembly` in JSON. Its key is the graph's fingerprint, the options, the machine and the compiler's
source. The nodes of its checks and host steps name their lines by number, and so take those of the present graph.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from treadle.backends.cpu.assembly import Assembly
from treadle.backends.cpu.runtime.table import Image
from treadle.compiler.fingerprint import Fingerprint
from treadle.compiler.machine import Machine
from treadle.ir.errors import GraphError
from treadle.ir.graph import plain_data
from treadle.ir.graph.catalogue import label_of, labelled
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Bundle, Compound, Node, Type
from treadle.ir.scope import Scope, entered
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.primitives.host import Hosted, hosted
from treadle.runtime.backend import Options
from treadle.runtime.code_cache import CodeCache
from treadle.runtime.source_stamp import source_stamp


class ProgramCache:
    def __init__(self, cache: CodeCache, settings: str) -> None:
        """`settings` are all that object code depends on, beside its text."""
        self.cache, self._settings = cache, settings

    def key(self, *parts: object) -> str | None:
        """The key for something that this compiler makes of these parts alone, if its source is known."""
        stamp = self.cache.directory and source_stamp()
        return ascii((stamp, self._settings, *parts)) if stamp else None

    def entry(self, graph: Graph, options: Options, machine: Machine) -> Entry | None:
        """The place for a program, unless it cannot be kept. A profiled one holds the addresses of its counters."""
        if options.profiler or not self.key():
            return None
        try:
            fingerprint = Fingerprint(graph)
        except LookupError:
            return None
        settings = vars(options) | vars(machine) | {"dot_products": sorted(machine.dot_products)}
        return Entry(self, (fingerprint.digest, settings), fingerprint, options)


class Entry:
    def __init__(
        self, programs: ProgramCache, parts: tuple[Any, ...], fingerprint: Fingerprint, options: Options
    ) -> None:
        self._programs, self._parts, self._origins = programs, parts, fingerprint.origins
        self._sources, self._shape_env = {line: source for source, line in self._origins.items()}, ShapeEnv()
        for name, example in options.sizes.items():
            self._shape_env.named(name, example, low=0)

    def load(self) -> Assembly | None:
        if (key := self._programs.key(*self._parts)) and (payload := self._programs.cache.load(key)):
            with suppress(LookupError):  # a host step's primitive may be one that only the compiler imports
                return self._assembly(json.loads(payload))
        return None

    def store(self, assembly: Assembly) -> None:
        """Do nothing if it has a node that is more than plain data, such as a kernel that Python interprets."""
        if key := self._programs.key(*self._parts):
            with suppress(LookupError, GraphError):
                self._programs.cache.store(key, json.dumps(self._data(assembly), separators=(",", ":")).encode())

    def _data(self, assembly: Assembly) -> list[Any]:
        changed: dict[str, Any] = {
            name: list(map(self._node_data, getattr(assembly, name))) for name in ("checks", "host_nodes")
        }
        changed |= {"causes": list(map(hex, assembly.causes)), "packers": list(map(self._data, assembly.packers))}
        return list((assembly._asdict() | changed).values())

    def _assembly(self, data: list[Any]) -> Assembly:
        fields = dict(zip(Assembly._fields, data, strict=True))
        fields |= {name: list(map(self._node, fields[name])) for name in ("checks", "host_nodes")}
        fields["causes"], fields["image"] = [int(x, 16) for x in fields["causes"]], Image(*fields["image"])
        fields["packers"] = list(map(self._assembly, fields["packers"]))
        return Assembly(**fields)

    def _node_data(self, node: Node) -> list[Any]:
        types = node.types if isinstance(node, Bundle) else [node.type]
        if not _is_plain(node.attrs):
            raise GraphError(f"The attributes of {node.op_type} would lose their types.")
        described = plain_data.encode((node.scope.names, node.attrs, (*types,), tuple(x.type for x in node.inputs)))
        op = node.op.op if isinstance(node.op, Hosted) else node.op
        return [label_of(op), op is not node.op, self._origins[node.origin], described]

    def _node(self, data: list[Any]) -> Node:
        """A node that has placeholders for its operands."""
        label, is_hosted, line, described = data
        op, origin = hosted(labelled(label)) if is_hosted else labelled(label), self._sources[line]
        names, attrs, types, operands = plain_data.decode(described, self._shape_env)
        with entered(scope := Scope(names, source=origin)):
            inputs = tuple([placeholder(*type_) for type_ in operands])
            if isinstance(op, Compound):
                return op.record(inputs, attrs, [Type(*type_) for type_ in types], origin)[0].inputs[0]
        ((shape, dtype),) = types
        return Node(op, inputs, attrs, shape, dtype, scope, origin, 0)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else not isinstance(value, tuple)
