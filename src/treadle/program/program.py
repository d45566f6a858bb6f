"""One trace of a function, ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from treadle import tree
from treadle.compiler.explain import explain
from treadle.compiler.schedule import compile_graph
from treadle.compiler.simplify import simplify
from treadle.core import evaluation
from treadle.core.array import wrap, wrap_argument
from treadle.core.cells import effect_token, lane_salt, substituted
from treadle.core.convert import as_node, weak_kind
from treadle.core.ref import Ref, ref_to
from treadle.core.submission import call_at_once, deferred
from treadle.core.writes import commit, start_reads
from treadle.ir.errors import ShapeError
from treadle.ir.graph import Graph
from treadle.ir.leaves import placeholder
from treadle.ir.node import Node, edges_lock
from treadle.ir.scope import Source, current, here, user_source
from treadle.ir.trace import Cell, stage
from treadle.program.signature import Arguments, Stateful, Static
from treadle.rewrites.call import call
from treadle.rewrites.inlining import inline_calls
from treadle.transforms.leaves import flatten_results, name_of


@dataclass(frozen=True)
class RefEffect:
    """That a program reads or writes an outside ref, which is input number `input_index` of its graph."""

    kind: Literal["read", "write"]
    input_index: int


class Program:
    """A function as traced for one set of shapes and dtypes. Get one from `jit(f).trace(...)`.

    Call it with the arguments that it was traced for, less any static ones.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments, pinned: bool) -> None:
        """A `pinned` trace uses the passed refs themselves, as it must if it also captures one of them."""
        self._name = f"jit({name_of(function)})"
        stand_ins = {} if pinned else {cell: Cell(placeholder(*cell.type)) for cell in arguments.cells}

        def traced(inputs: list[Node]) -> list[Node]:
            remaining = iter(inputs)

            def given(leaf: Any) -> Any:
                if isinstance(leaf, Ref):
                    return leaf if pinned else refs[leaf._cell]
                if isinstance(leaf, Static | Stateful):
                    return leaf.value if isinstance(leaf, Static) else leaf
                return wrap_argument(next(remaining), bool(weak_kind(leaf)))

            refs = {cell: ref_to(stand_in) for cell, stand_in in stand_ins.items()}
            args, kwargs = arguments.rebuilt(list(map(given, arguments.leaves)))
            nodes, self._structure = flatten_results("jit", function(*args, **kwargs))
            return nodes

        types = [node.type for node in arguments.nodes]
        self._closure = closure = stage("jit", (self._name,), types, traced, list(stand_ins.values()))
        self._passed = len(stand_ins)
        self._captured = closure.cells[self._passed :]
        #: The stand-ins, if a backward rule uses one: its shadow must then become that of the caller's ref.
        self._shadowed = list(stand_ins.values()) if any(c.shadow_in_use for c in stand_ins.values()) else []
        self._result_count = closure.result_count
        updates = tuple((closure.result_count + n, len(types) + cell) for n, cell in enumerate(closure.written))
        self._attrs = (closure.graph, updates)
        self._types = [node.type for node in closure.graph.outputs]

        dynamic = arguments.without_static()
        self._key, self._expected = dynamic.key, str(dynamic)
        self._pinned = arguments.cells if pinned else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        if arguments.key != self._key:  # a list of numbers may stand for an array
            arguments = Arguments(tuple(wrap(as_node(x)) if isinstance(x, list) else x for x in args), kwargs)
        if arguments.key != self._key:
            raise ShapeError(f"{self._name} was traced for ({self._expected}), but got ({arguments}).{here()}")
        if self._pinned not in (None, arguments.cells) or (self._pinned is None and self._aliases(arguments)):
            raise ValueError(f"{self._name} was traced with its refs shared in another way. Trace it again.{here()}")
        return self._record(arguments.nodes, arguments.cells, user_source())

    def _aliases(self, arguments: Arguments) -> bool:
        """Whether a passed ref is also captured, or is a view of another."""
        roots = [cell.root for cell in arguments.cells]
        captured = {cell.original or cell for cell in self._captured}
        return bool(self._passed) and (len(set(roots)) < len(roots) or not captured.isdisjoint(roots))

    def _holds(self) -> bool:
        """Whether the settings that the trace read are as they were."""
        return all(setting.read() == value for setting, value in self._closure.guards)

    def _record(self, nodes: list[Node], passed: Sequence[Cell], origin: Source) -> Any:
        closure = self._closure
        if deferred and current.get().trace is None:
            evaluation.start(())
        if closure.cells:
            cells = (*passed[: self._passed], *self._captured)
            if self._shadowed:
                cells = tuple(substituted(cells, dict(zip(self._shadowed, passed))))
            for position in closure.written:
                start_reads(cells[position])
            results = self._record_with_refs(nodes, cells, origin)
        else:
            inputs = (*nodes, *closure.captures)
            results = call_at_once(closure.graph, inputs, origin) or call.record(
                inputs, self._attrs, self._types, origin
            )
        if self._structure.kind is None:
            return wrap(results[0])
        return tree.unflatten(self._structure, [wrap(node) for node in results[: self._result_count]])

    def _record_with_refs(self, nodes: list[Node], cells: tuple[Cell, ...], origin: Source) -> list[Node]:
        with edges_lock:  # calls that write the same ref take turns
            inputs = (*nodes, *map(Cell.read, cells), *self._closure.captures)
            results = call.record(inputs, self._attrs, self._types, origin)
            commit([cells[position] for position in self._closure.written], results[self._result_count :])
        return results

    @cached_property
    def graph(self) -> Graph:
        """The graph as it was traced. Captured arrays and refs are inputs, and written refs are outputs."""
        own, count = self._closure.graph, len(self._closure.graph.outputs)
        whole = inline_calls(Graph(own.inputs, own.outputs + self._closure.unused))
        return Graph(whole.inputs, whole.outputs[:count], whole.outputs[count:])

    @cached_property
    def optimized_graph(self) -> Graph:
        """The graph as the compiler sees it, after simplification."""
        return simplify(self._closure.graph)

    @property
    def effects(self) -> set[RefEffect]:
        """The reads and writes of outside refs, whether passed or captured."""
        graph, updates = self._attrs
        used = {*graph.outputs, *(operand for node in graph.body for operand in node.inputs)}
        end = len(graph.inputs) - len(self._closure.captures)
        refs = range(end - len(self._closure.cells), end)
        # The library's own cells are no concern of the user's, apart from the random state.
        hidden = {p for p, c in zip(refs, self._closure.cells) if c.original or c in (effect_token, lane_salt)}
        reads = {RefEffect("read", p) for p in refs if graph.inputs[p] in used and p not in hidden}
        return reads | {RefEffect("write", p) for _, p in updates if p not in hidden}

    def explain(self) -> str:
        """The kernels that the program runs, and what is fused into each."""
        graph, updates = self._attrs
        donatable = [position for position, node in enumerate(graph.inputs) if node.op is placeholder]
        return explain(compile_graph(graph, updates, donatable))

    def __repr__(self) -> str:
        return f"<Program {self._name}({self._expected})>"
