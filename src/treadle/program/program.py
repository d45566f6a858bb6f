"""One trace of a function, ready to be called."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, Literal, NamedTuple

from treadle import tree
from treadle.core import evaluation
from treadle.core.array import Array, wrap
from treadle.core.at_once import Shortcut, call_at_once, shortcut_for
from treadle.core.cells import effect_token, is_masked, lane_salt, substituted
from treadle.core.convert import as_written, number_kind
from treadle.core.executables import Owner, executable_for, owners
from treadle.core.residence import stream_for
from treadle.core.streams import default_device, default_stream
from treadle.core.writes import commit, start_reads
from treadle.ir.dtypes import bool_
from treadle.ir.errors import CheckError, ShapeError
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.instances import Instance, Instances, with_sizes
from treadle.ir.graph.node import Node, Type, edges_lock, next_serial
from treadle.ir.memo import Memo, cached_property
from treadle.ir.scope import Source, current, here, user_source
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import Shape, Size
from treadle.ir.trace import Cell, Setting, observers, read_all
from treadle.program.examples import predicate_of
from treadle.program.matcher import Matcher, compile_matcher
from treadle.program.parameters import Held, Parameters, names_for
from treadle.program.signature import Arguments, Form, Slot
from treadle.program.tracing import Traced
from treadle.rewrites.call import call
from treadle.rewrites.derived import types_of
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.nested import Pairs
from treadle.runtime.backend import Executable
from treadle.runtime.state import runtime
from treadle.runtime.stream import Device, Stream
from treadle.storage.atomic import PathLike

_MAX_KEPT_INSTANCES = 256

_value = operator.attrgetter("value")


@dataclass(frozen=True)
class RefEffect:
    """A program's read or write of an outside ref, which is input number `input_index` of its graph."""

    kind: Literal["read", "write"]
    input_index: int


class GuardError(ShapeError, IndexError, CheckError):
    """A call breaks an assumption of a trace, and the function cannot be traced again."""


class CallSite(NamedTuple):
    """The attributes and result types of a `call` of the program, at particular sizes."""

    attrs: tuple[Graph, Pairs]
    types: list[Type]
    predicate: Graph | None


class Exporters(NamedTuple):
    """The ways to write a program out, which `treadle.export` supplies."""

    dump: Callable[[Program, PathLike, bool], None]
    export_native: Callable[[Program, PathLike, str, str | None], None]
    export_onnx: Callable[[Program, PathLike], None]


class Program:
    """One trace of a function. Get one from `jit(f).trace(...)` or `load_program`.

    Call it with arguments like those that it was traced for, less any static ones.
    """

    _exporters: ClassVar[Exporters]

    def __init__(self, traced: Traced, owner: Owner | None = None, names: Sequence[str | None] | None = None) -> None:
        """`names` are those of the parameters, which otherwise come from the modules that hold them."""
        self._traced, self._closure, self._names = traced, traced.closure, names
        closure, graph = traced.closure, traced.closure.graph
        self._passed = len(traced.stand_ins)
        self._captured, self._captures = closure.cells[self._passed :], list(closure.captures)
        #: Changes when an array is replaced, so that a jitted function which calls this is traced again.
        self._edition = Setting(0)
        #: The stand-ins, if a backward rule uses one: its shadow must then become that of the caller's ref.
        self._shadowed = traced.stand_ins if any(cell.shadow_in_use for cell in traced.stand_ins) else ()
        self._is_unconditional = not (closure.guards or closure.observations)
        self._only_reads_captured = not (closure.written or self._passed)
        self._result_count, self._structure = closure.result_count, traced.result_structure
        self._arrays = len(graph.inputs) - len(closure.needs)
        updates = tuple((closure.result_count + n, self._arrays + cell) for n, cell in enumerate(closure.written))
        self._template = CallSite((graph, updates), types_of(graph.outputs), predicate_of(graph))
        #: The shapes of the latest call, and that call.
        self._latest: tuple[list[Shape] | None, CallSite] = None, self._template
        self._instances: Instances = Memo(_MAX_KEPT_INSTANCES)
        #: The device of the arguments of the latest `trace`, if they decided one.
        self._device: Device | None = None
        self._is_profiled = bool(owner and owner.profiler)
        self._memory_config = owner.sublinear if owner else None
        self._has_budget = self._memory_config is not None and self._memory_config.budget is not None
        if owner:
            owners[graph] = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, arguments = self._traced, Arguments(args, kwargs)
        if arguments.form != traced.form:
            arguments = self._conformed(args, kwargs)
        found = self._call_for(arguments) if arguments.form == traced.form else _mismatch(traced.form, arguments.form)
        if isinstance(found, str):
            raise GuardError(f"{self!r} cannot take ({arguments}): {found}.{here()}")
        if self._writes_masked(arguments):
            raise ValueError(f"{self!r} cannot write to a ragged block. Pass it to a jitted function instead.{here()}")
        if traced.pinned not in (None, arguments.cells) or (traced.pinned is None and self._aliases(arguments)):
            raise ValueError(f"{traced.name} was traced with its refs shared in another way. Trace it again.{here()}")

        def admitted() -> tuple[Program, CallSite]:
            if self._admits(found, arguments.nodes, arguments.cells):
                return self, found
            raise GuardError(f"{self!r} read values as it was traced, and these arguments break that guard.{here()}")

        return record_chosen(admitted, arguments)

    def _conformed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments, with Python numbers and lists of them converted wherever the trace has an array."""
        form = self._traced.form
        leaves, found = tree.flatten((args, kwargs), is_leaf=_is_numbers)
        if found != form.whole:
            return Arguments(args, kwargs)
        leaves = [
            wrap(as_written(leaf, slot.dtype))
            if isinstance(slot, Slot) and not slot.is_weak and (_is_numbers(leaf) or number_kind(leaf))
            else leaf
            for leaf, slot in zip(leaves, form.leaves)
        ]
        return Arguments(*tree.unflatten(found, leaves))

    def _call_for(self, arguments: Arguments) -> CallSite | str:
        """The `CallSite` for arguments of the right form, or else the reason why their sizes do not fit."""
        shapes = arguments.shapes[: self._arrays + self._passed]
        is_plain = not arguments.open_sizes
        if is_plain and (call := self._matched(shapes, arguments.nodes)):
            return call
        sizes = (self._traced.shape_env or ShapeEnv()).match([x.shape for x in self._closure.graph.inputs], shapes)
        if isinstance(sizes, str):
            return sizes
        return self._chosen(shapes, self._at(sizes), arguments.nodes) if is_plain else self._at(sizes)

    def _matched(self, shapes: list[Shape], nodes: Sequence[Node]) -> CallSite | None:
        """The fast path of `_call_for`, for shapes of ints. None if it cannot tell, or if they do not fit."""
        latest, call = self._latest
        if shapes == latest:
            return call
        if latest is None or self._traced.shape_env is None or (found := self._matcher(shapes)) is None:
            return None
        return self._chosen(shapes, self._at(*found), nodes)

    @cached_property
    def _matcher(self) -> Matcher:
        patterns = [x.shape for x in self._closure.graph.inputs[: self._arrays + self._passed]]
        return compile_matcher(self._traced.shape_env or ShapeEnv(), patterns, self._template.types)

    def _chosen(self, shapes: list[Shape], call: CallSite, nodes: Sequence[Node]) -> CallSite:
        if self._has_budget and current.get().trace is None:
            executable_for(*call.attrs, self._stream(nodes))  # raises if it does not fit
        self._latest = shapes, call
        return call

    def _at(self, sizes: Mapping[str, Size], types: list[Type] | None = None) -> CallSite:
        (graph, updates), open_types, predicate = self._template
        if not sizes:
            return self._template
        kept: Instances | None = self._instances
        if types is None:
            types = [Type(with_sizes(shape, sizes), dtype) for shape, dtype in open_types]
            kept = kept if all(type(size) is int for size in sizes.values()) else None
        instance = (kept and kept.get(tuple(sizes.values()))) or Instance(graph, sizes, kept)
        return CallSite((instance, updates), types, predicate and Instance(predicate, sizes))

    def _needs_pinning(self, arguments: Arguments) -> bool:
        """Whether the passed refs behave otherwise than the stand-ins that were traced."""
        return self._aliases(arguments) or self._writes_masked(arguments)

    def _writes_masked(self, arguments: Arguments) -> bool:
        return any(
            position < self._passed and is_masked(arguments.cells[position]) for position in self._closure.written
        )

    def _aliases(self, arguments: Arguments) -> bool:
        """Whether a passed ref is also captured, or is a view of another."""
        roots = [cell.root for cell in arguments.cells]
        captured = {cell.original or cell for cell in self._captured}
        return bool(self._passed) and (len(set(roots)) < len(roots) or not captured.isdisjoint(roots))

    def _holds(self) -> bool:
        """Whether the settings and attributes that the trace read are as they were."""
        closure, (settings, values, others) = self._closure, self._guards
        if [*map(_value, settings)] != values:
            return False
        for setting, value in closure.guards if current.get().trace else others:
            if setting.read() != value:
                return False
        if not closure.observations.hold():
            return False
        for observer in observers():
            observer.include(closure.observations)
        return True

    @cached_property
    def _guards(self) -> tuple[list[Setting[Any]], list[Any], list[tuple[Setting[Any], Any]]]:
        """The plain settings and their values, of which a model has hundreds, and then the other guards."""
        plain = {setting: value for setting, value in self._closure.guards if type(setting) is Setting}
        return [*plain], [*plain.values()], [guard for guard in self._closure.guards if guard[0] not in plain]

    def _admits(self, found: CallSite, nodes: Sequence[Node], passed: Sequence[Cell]) -> bool:
        """Whether the values that the trace read would be as they were. Finding out has no effects."""
        if found.predicate is None:
            return True
        inputs = (*nodes, *[cell.read() for cell in self._cells(passed)], *self._captures)
        return bool(evaluation.read(call.record(inputs, (found.predicate, ()), [Type((), bool_)], user_source())[0]))

    def _cells(self, passed: Sequence[Cell]) -> Sequence[Cell]:
        cells = (*passed[: self._passed], *self._captured)
        return substituted(cells, dict(zip(self._shadowed, passed))) if self._shadowed else cells

    def _record(self, found: CallSite, nodes: list[Node], passed: Sequence[Cell], origin: Source) -> Any:
        if self._captures:
            self._edition.read()
        attrs, types, _ = found
        if self._only_reads_captured:
            ready = chain(nodes, map(_value, self._captured), self._captures)
            if results := call_at_once(attrs[0], ready, types, origin):
                return self._results(results)
        if self._closure.cells:
            self._prepare(cells := self._cells(passed))
            while (results := self._take_turn(found, nodes, cells, origin)) is None:
                pass
            return self._results(results)
        if runtime.deferred:
            evaluation.start_deferred()
        return self._results(call.record((*nodes, *self._captures), attrs, types, origin))

    def _shortcut(self, found: CallSite, arguments: Sequence[Array]) -> Shortcut | None:
        is_pure = self._is_unconditional and not (self._closure.needs or self._is_profiled)
        return shortcut_for(found.attrs[0], arguments, found.types) if is_pure else None

    def _prepare(self, cells: Sequence[Cell]) -> None:
        """Start the work that still needs the old values of these refs, so that they can be overwritten."""
        evaluation.start_deferred()
        for position in self._closure.written if runtime.partial_reads else ():
            start_reads(cells[position])

    def _take_turn(
        self, found: CallSite, nodes: list[Node], cells: Sequence[Cell], origin: Source
    ) -> list[Node] | None:
        """Record a call that uses refs. None if a signal handler has written one that the call would write."""
        written = self._closure.written
        with edges_lock:  # calls that write the same ref take turns
            old = read_all(cells)
            inputs, (attrs, types, _) = (*nodes, *old, *self._captures), found
            results = call.record(inputs, attrs, types, origin)
            if not written:
                return results
            new, expected = results[self._result_count :], [old[position] for position in written]
            return results if commit([cells[p] for p in written], new, new[0].inputs[0], expected) else None

    def _results(self, results: Sequence[Node]) -> Any:
        if self._is_profiled and not self._closure.written and current.get().trace is None:
            evaluation.start(results)  # so that it counts, even if nobody reads it
        if self._structure.kind is None:
            return wrap(results[0])
        return tree.unflatten(self._structure, [wrap(node) for node in results[: self._result_count]])

    @cached_property
    def graph(self) -> Graph:
        """The graph as it was traced. Captured arrays and refs are inputs, and written refs are outputs."""
        own = self._traced.original
        whole = inline_calls(Graph(own.inputs, (*own.outputs, *self._closure.unused)))
        return Graph(whole.inputs, whole.outputs[: len(own.outputs)], whole.outputs[len(own.outputs) :])

    @cached_property
    def optimized_graph(self) -> Graph:
        """The graph as the compiler sees it, after simplification."""
        from treadle.compiler.passes.simplify import simplify  # which a program from the cache does without

        return simplify(self._closure.graph)

    @property
    def parameters(self) -> Parameters:
        """The captured refs and arrays by name. They can be assigned to, one at a time or as a dict."""
        return Parameters(self._parameter_names(), self._captured, self._captures, self._edition)

    @parameters.setter
    def parameters(self, values: Mapping[str, Any]) -> None:
        self.parameters.update(values)

    def _parameter_names(self) -> Sequence[str | None]:
        if self._names is None:
            self._names = names_for([*self._captured, *self._captures])
        return self._names

    def _held(self) -> list[Held]:
        """The captured inputs and their values, as one snapshot that no other thread's call can split."""
        names = self._parameter_names()
        with edges_lock:
            values = [*(cell.read() for cell in self._captured), *self._captures]
        return list(map(Held, names, [*self._captured, *[None] * len(self._captures)], values))

    @property
    def effects(self) -> set[RefEffect]:
        """The reads and writes of outside refs, whether passed or captured."""
        graph, updates = self._template.attrs
        used = {*graph.outputs, *(operand for node in graph.body for operand in node.inputs)}
        end = len(graph.inputs) - len(self._closure.captures)
        refs = range(end - len(self._closure.cells), end)
        # The library's own cells are no concern of the user's, apart from the random state.
        hidden = {p for p, c in zip(refs, self._closure.cells) if c.original or c in (effect_token, lane_salt)}
        reads = {RefEffect("read", p) for p in refs if graph.inputs[p] in used and p not in hidden}
        return reads | {RefEffect("write", p) for _, p in updates if p not in hidden}

    def _stream(self, arguments: Sequence[Node]) -> Stream:
        """Where a call would run now."""
        operands = [*arguments, *(cell.root.value for cell in self._captured if not cell.shared), *self._captures]
        return current.get().stream or stream_for(operands, self._device) or default_stream(default_device())

    @cached_property
    def _example(self) -> CallSite:
        """The call at the sizes of the example that was traced."""
        return self._at(self._traced.free_sizes)

    @property
    def _executable(self) -> Executable:
        return executable_for(*self._example.attrs, self._stream(()))

    @property
    def peak_memory(self) -> int:
        """The most bytes that one call allocates beyond its inputs and parameters, if it is given none to reuse."""
        return self._executable.peak_memory

    def explain(self, code: Literal["source", "llvm", "assembly"] | None = None) -> str:
        """The kernels and what is fused into each, the copies that remain and the memory. Then, if asked, the code."""
        if code not in (None, "source", "llvm", "assembly"):
            raise ValueError(f'explain shows the code as "source", "llvm" or "assembly", but got {code!r}.')
        return self._executable.explain(code)

    def dump(self, path: PathLike, optimize_for_inference: bool = False) -> None:
        """Write one file, which `load_program` runs without the function's source.

        `optimize_for_inference` freezes the parameters, and folds what depends only on them.
        """
        self._exporters.dump(self, path, optimize_for_inference)

    def export_native(self, directory: PathLike, name: str = "model", target: str | None = None) -> None:
        """Write an object file, a C header and the weights, for a C program to link and run with no Python."""
        self._exporters.export_native(self, directory, name, target)

    def export_onnx(self, path: PathLike) -> None:
        """Write an ONNX model. It needs the `onnx` extra."""
        self._exporters.export_onnx(self, path)

    def __repr__(self) -> str:
        inputs = self._closure.graph.inputs[: self._arrays + self._passed]
        return f"<Program {self._traced.name}({', '.join(str(x.type) for x in inputs)})>"


def record_chosen(choose: Callable[[], tuple[Program, CallSite]], arguments: Arguments) -> Any:
    """Record a call. If another thread has since written a ref that the choice depended on, choose again."""
    while True:
        with edges_lock:
            start = next_serial()
        program, found = choose()
        if found.predicate is None or not program._closure.cells or current.get().trace is not None:
            return program._record(found, arguments.nodes, arguments.cells, user_source())
        cells = program._cells(arguments.cells)
        program._prepare(cells)
        with edges_lock:
            is_current = all(cell.root.value.serial < start for cell in cells)
            results = program._take_turn(found, arguments.nodes, cells, user_source()) if is_current else None
        if results is not None:
            return program._results(results)


def _mismatch(wanted: Form, given: Form) -> str:
    if wanted.whole != given.whole:
        return f"its positional and keyword arguments should be {wanted.whole}, with a star for each leaf"
    number, slot = next((n, x) for n, (x, y) in enumerate(zip(wanted.leaves, given.leaves)) if x != y)
    if not isinstance(slot, Slot):
        return f"leaf {number} should be the module or the static value that it was traced with"
    if slot.is_weak:
        return f"leaf {number} should be a Python {type(slot.dtype.type().item()).__name__}"
    kind = "an array" if slot.ref is None else "a ref, shared as it was in the trace,"
    return f"leaf {number} should be {kind} of {slot.dtype} and rank {slot.rank}"


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(map(number_kind, tree.leaves(value)))
