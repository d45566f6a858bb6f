"""Nodes, and the primitives that they apply."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from treadle.ir.dtypes import DType
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.scope import Scope, Source, current, format_place, format_source, here, user_source
from treadle.ir.shapes.sizes import Shape, Size

if TYPE_CHECKING:
    from treadle.ir.graph.graph import Graph
    from treadle.ir.loops.language import Affine, Expression, NestBuilder, StageBuilder

NDArray: TypeAlias = np.ndarray[Any, Any]

#: Numbers nodes in order of creation, which is also a topological order.
next_serial = itertools.count().__next__

#: Evaluation cuts a node's edges. This lock is held for that, and for any walk that must not see it.
edges_lock = threading.RLock()
#: Whether this thread holds `edges_lock`, as it may when a signal handler or a finaliser has interrupted such a walk.
holds_edges_lock: Callable[[], bool] = edges_lock._is_owned  # type: ignore[attr-defined]


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Node:
    """One value: a primitive applied to other nodes. Only the members in `__all__` are public.

    What a node stands for never changes. Evaluation fills `data` and then drops `inputs`.

    Evaluation learns who can still reach a node from its reference count, so two rules hold
    everywhere: an `inputs` tuple belongs to one node alone, and nothing holds a node in passing.
    """

    __all__ = ("dtype", "inputs", "op_name", "op_type", "shape", "source")
    __slots__ = (
        "__weakref__",
        "attrs",
        "data",
        "depth",
        "dtype",
        "inputs",
        "op",
        "origin",
        "scope",
        "serial",
        "shape",
    )

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Node, ...],
        attrs: tuple[Any, ...],
        shape: Shape,
        dtype: DType,
        scope: Scope,
        origin: Source,
        depth: int,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.dtype = dtype
        self.scope = scope
        self.origin = origin
        self.depth = depth  # the longest chain of unevaluated work that ends here
        self.serial = next_serial()
        self.data: Any = None

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def op_type(self) -> str:
        return self.op.name

    @property
    def op_name(self) -> str:
        return "/".join((*self.scope.names, self.op.label(self)))

    @property
    def source(self) -> str:
        """The user's file and line."""
        return format_source(self.origin)

    def place(self) -> str:
        """The tail of an error message about this node."""
        return format_place(self.origin, self.scope.names)

    def __repr__(self) -> str:
        return f"<{self.op_type} {self.type} from {self.source}>"


class Bundle(Node):
    """An application with several results, each of which is read by a `result` node."""

    __slots__ = ("byproducts", "has_run", "results", "types")

    types: Sequence[Type]
    results: list[weakref.ref[Node]]
    #: Other values that share its work. Lazy evaluation computes those that are still in use along with it.
    byproducts: Sequence[weakref.ref[Node]]
    has_run: bool  # whether it has been handed to a stream

    def all_results(self) -> list[Node]:
        """A node for each result. Those that have been dropped are made again."""
        nodes = []
        for position, (shape, dtype) in enumerate(self.types):
            node = self.results[position]()
            if node is None:
                node = Node(result, (self,), (position,), shape, dtype, self.scope, self.origin, self.depth)
                self.results[position] = weakref.ref(node)
            nodes.append(node)
        return nodes


class Primitive:
    """One real operation. A subclass declares everything there is to know about it.

    Every rule receives the node's attributes as trailing arguments, and builds with `bind`.
    """

    name: str
    attr_names: tuple[str, ...] = ()
    #: The attributes that a file leaves out when they have these values, as files from before they were added do.
    attr_defaults: ClassVar[Mapping[str, Any]] = {}
    #: Only rearranges or repeats the elements of its operand, at no cost once fused.
    is_view: ClassVar[bool] = False
    #: Any one element can be computed alone, by `element`, so it need never be stored.
    is_fusible = False
    #: Can fail when it runs.
    can_fail: ClassVar[bool] = False
    #: Can fail, print or run for ever, so it runs only where the program would have.
    has_effect: ClassVar[bool] = False
    #: Holds graphs, so lazy evaluation runs it as a program of its own, and differentiation records it again.
    is_opaque: ClassVar[bool] = False
    #: Runs the user's Python, which may use Treadle in turn.
    calls_back: ClassVar[bool] = False
    #: Only the compiler makes it, so no file may name it.
    is_internal: ClassVar[bool] = False
    #: Whether the result of `batch` has the batch axis.
    keeps_lanes: ClassVar[bool] = True
    #: Vector instructions per element, roughly.
    cost = 0

    def bind(self, inputs: Sequence[Node], *attrs: Any) -> Node:
        """Record an application, or raise if the operands do not fit."""
        try:
            shape, dtype = self.infer(inputs, *attrs)
        except (ShapeError, DTypeError) as error:
            raise type(error)(f"{error}{here()}") from None
        depth = 0
        for operand in inputs:
            if operand.depth > depth:
                depth = operand.depth
        scope = current.get()
        return Node(self, (*inputs,), attrs, shape, dtype, scope, scope.source or user_source(), depth + 1)

    def infer(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> tuple[Shape, DType]:
        """The result's shape and dtype."""
        raise NotImplementedError(self.name)

    def reference(self, node: Node, /, *arrays: Any, **_: Any) -> Any:
        """The result, by NumPy."""
        raise NotImplementedError(self.name)

    def jvp(self, out: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]) -> Node | None:
        """The result's tangent. None stands for zero."""
        raise NotImplementedError(self.name)

    def vjp(self, out: Node, inputs: Sequence[Node], cotangent: Node, position: int) -> Node | None:
        """The cotangent of the operand at `position`."""
        raise NotImplementedError(self.name)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool], size: Size) -> Node:
        """Apply to a batch. The `mapped` operands have it as their first axis, and so does the result."""
        raise NotImplementedError(self.name)

    def simplify(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> Node | None:
        """A cheaper form with the same value, if there is one. It may add up a sum in another order."""
        return None

    def element(self, nest: NestBuilder, node: Node, at: Sequence[Affine]) -> Expression:
        """Lower a fusible primitive: the element of the result at these coordinates."""
        raise NotImplementedError(self.name)

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        """Emit the stages that store the whole result."""
        lowering.nest(node, node.shape, lambda nest, at: nest.store(at, self.element(nest, node, at)))

    def unrolls(self, node: Node) -> bool:
        """Whether each element reads so few operand elements that `element` serves, though the op is not fusible."""
        return False

    def needs_stored(self, node: Node, position: int) -> bool:
        """Whether the operand at `position` is read so often that it should be in memory."""
        return False

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> Any:
        """Record the node so that it has its effect only if the boolean `active` is true. Required if `has_effect`."""
        raise NotImplementedError(self.name)

    def rule_graphs(self, attrs: tuple[Any, ...]) -> Sequence[Graph]:
        """Graphs that its derivative would run, whose effects must be guarded as well."""
        return ()

    def differentiated_operands(self, node: Node) -> slice:
        """The operands that its pullback can give cotangents to."""
        return slice(None)

    def culprit(self, node: Node, /, *arrays: Any, **_: Any) -> int | None:
        """The value that the node fails on, by NumPy, or None if it does not fail. Required if `can_fail`."""
        raise NotImplementedError(self.name)

    def failure(self, node: Node, value: int) -> Exception:
        """The error for a failure on `value`, if `can_fail`."""
        raise NotImplementedError(self.name)

    def label(self, node: Node) -> str:
        """The last segment of the node's `op_name`."""
        return self.name

    def __repr__(self) -> str:
        return self.name


class Compound(Primitive):
    """A primitive with several results. Unless it is a composite, it holds graphs among its attributes."""

    is_opaque: ClassVar[bool] = True

    def apply(self, inputs: Sequence[Node], *attrs: Any) -> list[Node]:
        """Record an application, and give its results."""
        scope = current.get()
        origin = scope.source or user_source()
        return self.record((*inputs,), attrs, self.infer_results(inputs, *attrs), origin)

    def record(
        self, inputs: tuple[Node, ...], attrs: tuple[Any, ...], types: Sequence[Type], origin: Source
    ) -> list[Node]:
        """As `apply`, for a caller that knows the operands to fit, and has a fresh tuple of them."""
        depth = 0
        for operand in inputs:
            if operand.depth > depth:
                depth = operand.depth
        depth += _COMPOUND_DEPTH if self.is_opaque else 1
        scope = current.get()
        bundle = Bundle(self, inputs, attrs, (), _NO_DTYPE, scope, origin, depth)
        bundle.types, bundle.has_run, bundle.byproducts = types, False, ()
        bundle.results = []  # held weakly, so that an unused result frees its buffer
        nodes: list[Node] = []
        for shape, dtype in types:
            node = Node(result, (bundle,), (len(nodes),), shape, dtype, scope, origin, depth)
            bundle.results.append(weakref.ref(node))
            nodes.append(node)
        return nodes

    def infer_results(self, inputs: Sequence[Node], /, *attrs: Any, **_: Any) -> Sequence[Type]:
        raise NotImplementedError(self.name)


class Result(Primitive):
    name = "result"
    attr_names = ("position",)

    def infer(self, inputs: Sequence[Node], position: int) -> tuple[Shape, DType]:
        (bundle,) = inputs
        if not isinstance(bundle, Bundle) or not 0 <= position < len(bundle.types):
            raise ShapeError(f"{bundle.op_type} has no result {position}.")
        return bundle.types[position]

    def lower(self, lowering: StageBuilder, node: Node) -> None:
        """Emit nothing: the bundle's stages write the result."""

    def label(self, node: Node) -> str:
        return f"{node.inputs[0].op_type}/result" if node.inputs else self.name


result = Result()
_NO_DTYPE = np.dtype(np.void)
_COMPOUND_DEPTH = 64  # a whole program counts as this many ops of pending work


def reapply(node: Node, inputs: Sequence[Node]) -> Any:
    """The same operation on other operands: a node, or a list of them for a compound."""
    if type(node) is Bundle or len(inputs) != len(node.inputs):
        return reapply_with(node.op, inputs, node.attrs)
    depth = 0
    for new, old in zip(inputs, node.inputs):
        if new.shape is not old.shape or new.dtype is not old.dtype:
            return node.op.bind(inputs, *node.attrs)
        if new.depth > depth:
            depth = new.depth
    scope = current.get()  # the very same types need no inference
    origin = scope.source or user_source()
    return Node(node.op, (*inputs,), node.attrs, node.shape, node.dtype, scope, origin, depth + 1)


def reapply_with(op: Primitive, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> Any:
    return op.apply(inputs, *attrs) if isinstance(op, Compound) else op.bind(inputs, *attrs)
