"""Recording a Python function: what it computes, what it captures and which cells it writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from treadle.ir.dtypes import default_float
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph, reachable, replay
from treadle.ir.graph.leaves import Leaf, constant, parameter, placeholder
from treadle.ir.graph.node import Node, Type, edges_lock, next_serial, reapply
from treadle.ir.interrupts import collector_paused, handlers_outside
from treadle.ir.observations import Observations
from treadle.ir.scope import ROOT, DTypeBlock, Scope, current, entered, here
from treadle.ir.shapes.shape_env import ShapeEnv

T = TypeVar("T")

#: The values that shared cells have had.
library_state: weakref.WeakSet[Node] = weakref.WeakSet()


class Trace:
    """One run of a function under a transform. Its nodes are those with a serial after `start`.

    A *staged* trace (`jit`, `vmap`) runs over placeholders. The others (`grad`) run over real values.
    Either way, writes to cells go to an overlay that no other thread sees.
    """

    def __init__(self, transform: str, *, staged: bool) -> None:
        self.transform = transform
        self.parent = current.get().trace
        #: The `autocast` block in which the trace began.
        self.autocast = current.get().autocast
        self.start = next_serial()
        self.live = True
        #: The innermost staged trace: this one, or one around it.
        self.staging: Trace | None = self if staged else self.parent and self.parent.staging
        self.overlay: dict[Cell, Node] = {}
        self.written: dict[Cell, None] = {}
        #: The placeholder for the value that each outside cell had on entry.
        self.imported: dict[Cell, Node] = {}
        #: The cells that were made inside, and are still held.
        self.made: weakref.WeakSet[Cell] = weakref.WeakSet()
        #: In reverse mode, makes the initial value of a shadow cell, when the trace first uses it.
        self.on_shadow: Callable[[Cell, Node], Node] | None = None
        #: Values that were recorded and dropped, such as that of a function under `grad`.
        self.unused: list[Node] = []
        self.guards: dict[Setting[Any], Any] = {}
        #: Where Python first read a float that was being differentiated, and so made a constant of it.
        self.float_read: str | None = None
        #: When another library first read such a float, as a node serial, and a function that warns of it.
        self.escape: tuple[int, Callable[[], None]] | None = None
        #: Functions that give the warnings which are due once the function has returned.
        self.warnings: list[Callable[[], None]] = []
        self.observations = Observations()
        #: The dynamic sizes in use, here or in a trace around this one.
        self.shape_env: ShapeEnv | None = self.parent.shape_env if self.parent else None
        #: If the trace has example values: maps a node to its example. The flag says whether Python will read the
        #: value.
        self.example_of: Callable[[Node, bool], Node] | None = self.parent.example_of if self.parent else None

    @contextmanager
    def recording(self, names: tuple[str, ...]) -> Iterator[None]:
        outer = current.get()
        default = DTypeBlock(default_float(), outer)
        try:
            with (
                # Code that interrupts the function must not be recorded with it.
                handlers_outside() if self.parent is None else nullcontext(),
                collector_paused() if self.staging is self else nullcontext(),
                entered(Scope(names, outer.stream, self, autocast=self.autocast, default_dtype=default)),
            ):
                yield
            while self.warnings:
                self.warnings.pop(0)()
        finally:
            self.live = False
            self.overlay, self.written, self.imported, self.on_shadow = {}, {}, {}, None

    def owns(self, node: Node) -> bool:
        """Whether the node is a step of this trace, as opposed to a value that it was given."""
        return node.serial > self.start and (node.data is None or bool(node.inputs))

    def ancestry(self) -> Iterator[Trace]:
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent


def observers() -> list[Observations]:
    """The observations of the `jit` traces in progress. Only those traces are cached, and so can go stale."""
    trace = current.get().trace
    return [outer.observations for outer in trace.ancestry() if outer.transform == "jit"] if trace else []


class Cell:
    """A box that holds a node: the state behind a `Ref`.

    A `shared` cell is the library's own, such as the effect token. Under `vmap` it has one value for all
    lanes, which a branch advances whether or not any lane takes it.
    """

    __slots__ = ("__weakref__", "_shadow", "original", "serial", "shared", "type", "value")

    def __init__(self, value: Node, *, shared: bool = False) -> None:
        self.value = value
        self.type = value.type
        self.shared = shared
        self.serial = next_serial()
        if shared:
            library_state.add(value)
        self._shadow: weakref.ref[Cell] | None = None
        #: The cell that this one shadows, if it is a shadow.
        self.original: Cell | None = None
        trace = current.get().trace
        if trace is not None and trace.staging is not None:
            trace.staging.made.add(self)

    @property
    def root(self) -> Cell:
        """The cell that this one is a view of, or itself."""
        return self

    @property
    def shadow_in_use(self) -> Cell | None:
        return self._shadow() if self._shadow else None

    def shadow(self, make: Callable[[Cell], Cell]) -> Cell:
        """The one shadow of this cell. It is made when it is first needed, and lasts while it is held."""
        shadow = self.shadow_in_use
        if shadow is None:
            shadow = make(self)
            self._shadow = weakref.ref(shadow)
        return shadow

    def leaving(self, outputs: list[Node]) -> list[Node]:
        """A hook that may replace the outputs of the trace that this cell is local to, when that trace ends."""
        return outputs

    def read(self) -> Node:
        return self._read(current.get().trace)

    def _read(self, trace: Trace | None) -> Node:
        if trace is None:
            return usable(self.value)
        if self not in trace.overlay:
            if trace.staging is trace:
                if self.serial > trace.start:
                    return usable(self.value)
                with entered(Scope(trace=trace)):
                    trace.overlay[self] = trace.imported[self] = parameter(*self.type)
            elif self.original and trace.on_shadow:
                trace.overlay[self] = trace.on_shadow(self, self._read(trace.parent))
            else:
                return self._read(trace.parent)
        return trace.overlay[self]

    def write(self, value: Node) -> None:
        trace = current.get().trace
        self.note_write(value)
        if trace is None:
            self.value = value
            return
        if trace.staging is trace and self not in trace.overlay:
            self.read()  # a written cell is an input too, whose buffer the new value takes over
        trace.overlay[self] = value
        trace.written[self] = None

    def note_write(self, value: Node) -> None:
        """Called with each new value, whether `write` stores it or a call stores it along with those of other cells."""
        if self.shared:
            library_state.add(value)


def read_all(cells: Sequence[Cell]) -> list[Node]:
    """`read` of each. Outside a trace, plain cells whose values are computed need no checks."""
    if current.get().trace is None and {*map(type, cells)} == {Cell}:
        values = [*map(attrgetter("value"), cells)]
        if all(map(attrgetter("data"), values)):
            return values
    return [cell.read() for cell in cells]


class Setting(Generic[T]):
    """A Python value that traced code may branch on. A trace holds only while it keeps its value."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value

    def read(self) -> T:
        trace = current.get().trace
        for enclosing in trace.ancestry() if trace else ():
            enclosing.guards.setdefault(self, self.value)
        return self.value

    def write(self, value: T) -> None:
        self.read()  # a trace that sets it and puts it back still depends on what it was
        self.value = value


class Escaped(NamedTuple):
    """The cells that a traced function made and kept. They are unusable until they are given their first values.

    The graph takes the closure's arguments and cells, and then `captures`. It returns those values, and then new ones
    for the library's cells that making them has `advanced`, such as the random state.
    """

    cells: list[Cell]
    advanced: list[Cell]
    graph: Graph
    captures: list[Node]


@dataclass(frozen=True, eq=False)
class Closure:
    """A traced function as a pure graph.

    The graph takes the arguments, the values of `cells`, and `captures`, in that order. It returns the
    function's results, then the new values of the cells whose positions are in `written`.
    """

    graph: Graph
    cells: tuple[Cell, ...]
    captures: tuple[Node, ...]
    written: tuple[int, ...]
    guards: tuple[tuple[Setting[Any], Any], ...]
    escaped: Escaped | None
    #: Nodes of the graph that no output needs, but which a reader of it would expect to see.
    unused: tuple[Node, ...]
    observations: Observations = field(default_factory=Observations)

    @property
    def needs(self) -> list[Cell | Node]:
        """What the graph takes after the arguments."""
        return [*self.cells, *self.captures]

    @property
    def result_count(self) -> int:
        return len(self.graph.outputs) - len(self.written)

    def inline(self, arguments: Sequence[Node], values: dict[Cell | Node, Node]) -> list[Node]:
        """Record the function on these values of what it needs. Those of the cells that it writes are updated."""
        outputs = replay(self.graph, [*arguments, *(values[x] for x in self.needs)])
        values.update(zip((self.cells[position] for position in self.written), outputs[self.result_count :]))
        return outputs[: self.result_count]


def stage(
    transform: str,
    names: tuple[str, ...],
    types: Sequence[Type],
    function: Callable[[list[Node]], Sequence[Node]],
    passed: Sequence[Cell] = (),
) -> Closure:
    """Run `function` on placeholders. The `passed` cells come first in the closure, used or not."""
    trace = Trace(transform, staged=True)
    with trace.recording(names):
        inputs = [placeholder(*type_) for type_ in types]
        for cell in passed:
            trace.overlay[cell] = trace.imported[cell] = placeholder(*cell.type)
        outputs = list(function(list(inputs)))
        for cell in [cell for cell in trace.written if cell not in trace.imported]:
            outputs = cell.leaving(outputs)
        cells = tuple(trace.imported)
        written = tuple(position for position, cell in enumerate(cells) if cell in trace.written)
        outputs += [trace.overlay[cells[position]] for position in written]
        inputs += trace.imported.values()
        shared = {x: (trace.imported[x], trace.overlay[x]) for x in cells if x.shared and x in trace.written}
    whole, captures = extract(inputs, [*outputs, *trace.unused], trace.owns)
    graph, unused = Graph(whole.inputs, whole.outputs[: len(outputs)]), whole.outputs[len(outputs) :]
    trace.unused.clear()
    escaped = _escaped(trace, inputs, shared) if trace.made else None
    trace.observations.close()
    guards = tuple(trace.guards.items())
    return Closure(graph, cells, tuple(captures), written, guards, escaped, unused, trace.observations)


def _escaped(trace: Trace, inputs: Sequence[Node], shared: dict[Cell, tuple[Node, Node]]) -> Escaped:
    """Collect the cells that the trace made and kept. `shared` has the first and last values of the library's cells
    that it wrote."""
    made = list(trace.made)
    used = set(reachable([cell.value for cell in made], trace.owns))
    advanced = [cell for cell, (first, _) in shared.items() if first in used]
    graph, captures = extract(inputs, [*(cell.value for cell in made), *(shared[x][1] for x in advanced)], trace.owns)
    for cell in made:
        cell.value = Node(placeholder, (), (), *cell.type, Scope(trace=trace), cell.value.origin, 0)
    return Escaped(made, advanced, graph, captures)


def extract(
    inputs: Sequence[Node], outputs: Sequence[Node], inside: Callable[[Node], bool]
) -> tuple[Graph, list[Node]]:
    """Copy the nodes that are `inside` into a graph. What else they use becomes further inputs."""
    arguments = set(inputs)

    def copied(node: Node) -> bool:
        return node.op is constant or (not isinstance(node.op, Leaf) and inside(node))

    with edges_lock, entered(ROOT):
        body = reachable(outputs, copied)
        known = arguments.union(body)
        used = [operand for node in body for operand in node.inputs]
        captures = [node for node in dict.fromkeys((*used, *outputs)) if node not in known]
        leaves = [_leaf_like(node, node.op if isinstance(node.op, Leaf) else placeholder) for node in inputs]
        leaves += [_leaf_like(node, parameter) for node in captures]
        copies = replay(Graph([*inputs, *captures], outputs), leaves, reapply)
    return Graph(leaves, copies), captures


def _leaf_like(node: Node, op: Any) -> Node:
    names = node.scope.names if op is node.op else ()
    return Node(op, (), (), node.shape, node.dtype, Scope(names), node.origin, 0)


def usable(node: Node) -> Node:
    """The node, unless it depends on a placeholder whose trace has ended."""
    trace = node.scope.trace
    if trace is not None and trace.staging is not None and not trace.staging.live:
        with edges_lock:
            ancestors = reachable([node], lambda ancestor: ancestor.data is None)
        for ancestor in ancestors:
            owner = ancestor.scope.trace
            if isinstance(ancestor.op, Leaf) and not (owner and owner.live):
                raise unreadable(ancestor)
        node.scope = Scope(node.scope.names, node.scope.stream, current.get().trace)
    return node


def unreadable(leaf: Node) -> TraceError:
    """The error for needing the value of a placeholder."""
    trace = leaf.scope.trace
    transform = trace.transform if trace else "jit"
    if trace and trace.live:
        return TraceError(
            f"This array has no value yet: inside {transform}, it stands for every {leaf.type} that the "
            "function may be given. To choose between values use td.where; to see one, return it; to "
            f"branch or loop in Python, list an argument of jit in static_argnums, or pass symbolic=False.{here()}"
        )
    return TraceError(
        f"This array leaked out of a {transform} trace that has ended{leaf.place()[1:]}, so it has no value. "
        "Return it from the function, or write it to a td.Ref made outside, instead of storing it in a "
        f"global, a list or an attribute.{here()}"
    )
