"""Derivatives of Python functions. The function runs on real values, which it may read and branch on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import Array, Operand, wrap, wrap_argument
from treadle.core.cells import fetched
from treadle.core.convert import as_argument, as_node, weak_kind
from treadle.core.escapes import warn_of_escape
from treadle.core.ref import Ref
from treadle.core.residence import device_of, is_free, moved
from treadle.core.streams import gpu
from treadle.core.warning import warn
from treadle.core.watch import watching
from treadle.core.writes import write_ref
from treadle.ir.dtypes import DEFAULT, KIND, is_float, is_inexact
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import constant
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import current, here
from treadle.ir.trace import Cell, Trace
from treadle.primitives.elementwise import cast
from treadle.primitives.views import full
from treadle.rewrites import differentiation
from treadle.rewrites.differentiation import Tape, push_forward
from treadle.rewrites.masks.masker import Masker
from treadle.transforms.argnums import ArgNums
from treadle.transforms.flattening import flatten_results, is_numeric, require_callable
from treadle.transforms.shadows import storing
from treadle.transforms.transformed import Transformed

__all__ = ["grad", "jvp", "linearize", "value_and_grad", "vjp"]


class _Recording:
    """One run of a function on fresh nodes for its arguments."""

    def __init__(self, transform: str, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        require_callable(transform, function)
        self.transform = transform
        leaves, self.argument_structure = tree.flatten(tuple(primals))
        values = [self._differentiable(leaf) for leaf in leaves]
        #: The arguments' types as the user sees them: a Python number has the default dtype, but is held in full.
        self.argument_types = [Type(x.shape, DEFAULT[KIND[x.dtype]] if weak else x.dtype) for x, weak in values]

        trace = Trace(transform, staged=False)
        #: The shadows that the function used, and the fresh node that each began as.
        self._shadows: dict[Cell, Node] = {}
        with watching() as source:
            sources = [source(node) for node, _ in values]
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, Ref):  # it stays itself, and reads as the fresh node under any name
                    sources[position] = trace.overlay.setdefault(leaf._cell, sources[position])
                else:
                    leaves[position] = wrap_argument(sources[position], values[position][1])
            if transform != "jvp":
                trace.on_shadow = lambda cell, value: storing(cell, self._shadows.setdefault(cell, source(value)))
            with trace.recording(current.get().names):
                results = function(*tree.unflatten(self.argument_structure, leaves))
                results, aux = _split_aux(transform, results) if has_aux else (results, None)
                self.results, self.result_structure = flatten_results(transform, results)
                self._aux, self._aux_structure = tree.flatten(aux)
                self._written = list(trace.written)
                extras = [trace.overlay[cell] for cell in (*self._shadows, *self._written)]
                extras += [as_node(leaf) for leaf in self._aux if isinstance(leaf, Operand)]
            self.tape = Tape([*sources, *self._shadows.values()], [*self.results, *extras], trace.start)
        warn_of_escape(trace, self.results)
        #: What to warn of if no argument turns out to have a derivative.
        self.if_constant: str | None = None
        if place := trace.float_read:
            self.if_constant = (
                f"The gradient is zero, since Python read a value{place[1:]}, which made a constant of it. "
                "Compute with arrays and Treadle's functions, and not with float, item, math or NumPy."
            )

    def _differentiable(self, leaf: Any) -> tuple[Node, bool]:
        node, weak = as_argument(leaf) if is_numeric(leaf) else (None, False)
        if node is None or not (is_inexact(node.dtype) or self.transform == "vjp"):
            found = getattr(leaf, "dtype", type(leaf).__name__)
            advice = "Write 3.0 for 3, convert an array with astype, or leave it out of what is differentiated."
            advice = "For a module, use td.nn.value_and_grad(model, f)." if callable(leaf) else advice
            raise DTypeError(
                f"{self.transform} differentiates with respect to floats, but got {found}. {advice}{here()}"
            )
        return node, weak

    def finish(self, outputs: list[Node]) -> tuple[Any, Any]:
        """Write the refs, and give the results and the auxiliary data. `outputs` stand for the tape's."""
        extras = iter(outputs[len(self.results) + len(self._shadows) :])
        for cell in self._written:
            write_ref(cell, next(extras))
        aux = [wrap(next(extras)) if isinstance(leaf, Operand) else leaf for leaf in self._aux]
        results = tree.unflatten(self.result_structure, map(wrap, outputs[: len(self.results)]))
        return results, tree.unflatten(self._aux_structure, aux)

    def reverse(self) -> tuple[Any, Any, Callable[[Sequence[Node | None]], Any]]:
        """The results, the auxiliary data, and a function from the results' cotangents to the arguments'."""
        outputs, transposed = differentiation.linearize(
            self.tape, len(self.results) + len(self._shadows), lambda: Masker(False)
        )
        shadows, structure, types = list(self._shadows), self.argument_structure, self.argument_types
        on_gpu, if_constant = [device_of(source) == gpu for source in self.tape.sources], self.if_constant

        def pullback(cotangents: Sequence[Node | None]) -> Any:
            found = transposed([*cotangents, *map(fetched, shadows)])
            if if_constant and types and not any(found[: len(types)]):
                warn(if_constant)
            pairs = zip(_or_zeros(found, types), on_gpu)  # a constant gradient has no operands to place it
            return tree.unflatten(
                structure, [wrap(moved(g._node, gpu)) if on and is_free(g._node) else g for g, on in pairs]
            )

        return *self.finish(outputs), pullback


def _split_aux(transform: str, results: Any) -> tuple[Any, Any]:
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"With has_aux=True, the function under {transform} must return (result, aux).{here()}")
    return results[0], results[1]


def _matching(what: str, values: Any, structure: tree.Structure, types: Sequence[Type]) -> list[Any]:
    """The leaves of a tree of tangents or cotangents, which must be like what they belong to."""
    leaves, found = tree.flatten(values)
    if found != structure:
        raise ShapeError(f"The {what} must have the structure {structure}, but have {found}.{here()}")
    for position, expected in enumerate(types):
        if not is_inexact(expected.dtype):
            continue
        leaf = leaves[position] = leaves[position] if weak_kind(leaves[position]) else wrap(as_node(leaves[position]))
        given = Type((), expected.dtype) if weak_kind(leaf) else leaf._node.type
        if given != expected:
            error = ShapeError if given.shape != expected.shape else DTypeError
            raise error(
                f"Each of the {what} must be like its value, which is {expected.dtype} of shape {expected.shape}, "
                f"but got {given.dtype} of shape {given.shape}.{here()}"
            )
    return leaves


def _or_zeros(nodes: Sequence[Node | None], types: Sequence[Type]) -> list[Array]:
    return [wrap(cast.to(node, dtype) if node else full(shape, 0, dtype)) for node, (shape, dtype) in zip(nodes, types)]


def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Forward mode: `(function(*primals), its derivative along the tangents)`, and then any aux."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(f"jvp needs a tuple of primals and one of tangents, as in jvp(f, (x,), (v,)).{here()}")
    run = _Recording("jvp", function, primals, has_aux)
    leaves = _matching("tangents", tuple(tangents), run.argument_structure, run.argument_types)
    nodes = [as_node(x, source.dtype) for x, source in zip(leaves, run.tape.sources)]
    outputs, derivatives = push_forward(run.tape, nodes, masks=Masker(True))
    results, aux = run.finish(outputs)
    along = tree.unflatten(run.result_structure, _or_zeros(derivatives, [node.type for node in run.results]))
    return (results, along, aux) if has_aux else (results, along)


def linearized(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[Any, Any, Callable[[Sequence[Array]], list[Array]]]:
    """Run the function once. Gives its results, any aux, and a map from the leaves' tangents to the results'."""
    run = _Recording("jvp", function, primals, has_aux)
    results, aux = run.finish(run.tape.outputs)

    def along(tangents: Sequence[Array]) -> list[Array]:
        nodes = [as_node(tangent, source.dtype) for tangent, source in zip(tangents, run.tape.sources)]
        _, derivatives = push_forward(run.tape, nodes, again=True, masks=Masker(True))
        return _or_zeros(derivatives, [node.type for node in run.results])

    return results, aux, along


def linearize(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(function(*primals), push)`, and then any aux. `push(*tangents)` is `jvp`'s tangent, with no second run."""
    results, aux, along = linearized(function, primals, has_aux)
    (leaves, takes), gives = tree.flatten(primals), tree.flatten(results)[1]
    types = [as_node(leaf).type for leaf in leaves]

    def push(*tangents: Any) -> Any:
        return tree.unflatten(gives, along(_matching("tangents", tangents, takes, types)))

    return (results, push, aux) if has_aux else (results, push)


class PullbackFunction:
    """What `vjp` returns: a function of a cotangent with this structure and these types."""

    def __init__(self, function: Callable[[Any], Any], structure: tree.Structure, types: Sequence[Type]) -> None:
        self._function, self._structure, self._types = function, structure, types

    def __call__(self, cotangent: Any) -> Any:
        return self._function(cotangent)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Reverse mode: `(function(*primals), pullback)`, and then any aux.

    The pullback takes a cotangent like the result, and gives a tuple with one for each primal. That of an integer
    or a boolean is zeros.
    """
    run = _Recording("vjp", function, primals, has_aux)
    results, aux, transposed = run.reverse()
    types = [node.type for node in run.results]

    def pullback(cotangent: Any) -> Any:
        leaves = _matching("cotangents", cotangent, run.result_structure, types)
        nodes = [as_node(leaf, dtype) if is_inexact(dtype) else None for leaf, (_, dtype) in zip(leaves, types)]
        return transposed(nodes)

    typed = PullbackFunction(pullback, run.result_structure, types)
    return (results, typed, aux) if has_aux else (results, typed)


class Derivative(Transformed):
    """A function that is differentiated with respect to some of its arguments."""

    __slots__ = ("_argnums", "_has_aux")

    def __init__(
        self, transform: str, function: Callable[..., Any], argnums: int | Sequence[int] | ArgNums, has_aux: bool
    ) -> None:
        super().__init__(transform, function)
        self._argnums = argnums if isinstance(argnums, ArgNums) else ArgNums(transform, argnums)
        self._has_aux = has_aux

    def _partial(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]]:
        """The function of the chosen arguments alone, and those arguments."""
        positions = self._argnums.among(args)

        def of_chosen(*chosen: Any) -> Any:
            merged = list(args)
            for position, value in zip(positions, chosen):
                merged[position] = value
            return self._function(*merged, **kwargs)

        return of_chosen, [args[position] for position in positions]


class _ValueAndGrad(Derivative):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, gradients = value_and_gradients(*self._partial(args, kwargs), self._has_aux)
        return value, gradients[0] if self._argnums.is_single else gradients


class _Grad(_ValueAndGrad):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, gradients = super().__call__(*args, **kwargs)
        if (trace := current.get().trace) and trace.staging:
            trace.staging.unused.append((value[0] if self._has_aux else value)._node)
        return (gradients, value[1]) if self._has_aux else gradients


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `(value, gradient)`, or `((value, aux), gradient)`.

    The value must be a floating-point scalar. With several `argnums`, the gradient is a tuple.
    """
    return _ValueAndGrad("value_and_grad", function, argnums, has_aux)


def value_and_gradients(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, if_constant: str | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """The value with any aux, and a gradient for each primal. `if_constant` is a warning for when none has any."""
    run = _Recording("grad", function, primals, has_aux)
    run.if_constant = run.if_constant or if_constant
    seed = constant(1, _scalar_result(run).dtype)
    value, aux, transposed = run.reverse()
    return (value, aux) if has_aux else value, transposed([seed])


def _scalar_result(run: _Recording) -> Node:
    if run.result_structure.kind is not None:
        advice = "To return more beside it, pass has_aux=True." if run.results else "Does it lack a return?"
        raise ShapeError(
            f"grad needs a function that returns one scalar, but it returned {run.result_structure}. {advice}{here()}"
        )
    (node,) = run.results
    if node.shape:
        raise ShapeError(
            f"grad needs a function that returns a scalar, but it returned the shape {node.shape}. "
            f"Reduce it with sum or mean, or use vjp.{here()}"
        )
    if not is_float(node.dtype):
        raise DTypeError(
            f"grad needs a function that returns a real float, but it returned {node.dtype}. "
            f"A count has no derivative, and a complex number needs td.real or abs.{here()}"
        )
    return node


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient, or `(gradient, aux)`. See `value_and_grad`."""
    return _Grad("grad", function, argnums, has_aux)
