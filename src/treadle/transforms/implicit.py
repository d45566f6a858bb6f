"""Implicit differentiation: the derivative of a solution follows from its equation, whatever the solver did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tree
from treadle.core.array import Array, wrap, wrap_argument
from treadle.core.convert import as_node
from treadle.core.writes import write_ref
from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import DTypeError, ShapeError, TraceError
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, here
from treadle.ir.trace import Closure, stage
from treadle.primitives.views import stop_gradient, zeros_like
from treadle.rewrites.derived import types_of
from treadle.rewrites.linear_solve import System, linear_solve, transposed
from treadle.transforms.autodiff import jvp, vjp
from treadle.transforms.custom import custom_jvp
from treadle.transforms.environment import Environment
from treadle.transforms.flattening import flatten_results, require_callable


class _Space:
    """The trees that are like one vector."""

    def __init__(self, name: str, vector: Any) -> None:
        self.name, (self.nodes, self.structure) = name, flatten_results(name, vector)
        if not self.nodes or not all(is_inexact(x.dtype) for x in self.nodes):
            raise DTypeError(f"{name} needs floats, but got {[str(x.type) for x in self.nodes]}.{here()}")
        #: The structure of the aux that the latest function to give any gave.
        self.aux = tree.flatten(None)[1]

    def rebuilt(self, nodes: Sequence[Node], has_aux: bool = False) -> Any:
        vector = tree.unflatten(self.structure, map(wrap, nodes[: len(self.nodes)]))
        return (vector, tree.unflatten(self.aux, map(wrap, nodes[len(self.nodes) :]))) if has_aux else vector

    def flat(self, role: str, value: Any, has_aux: bool = False) -> list[Node]:
        """The nodes of what a function gave, which must be such a vector."""
        extras: list[Node] = []
        if has_aux:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"With has_aux=True, the {role} of {self.name} must return (result, aux).{here()}")
            value, (extras, self.aux) = value[0], flatten_results(self.name, value[1])
        nodes, structure = flatten_results(self.name, value)
        if structure != self.structure or types_of(nodes) != types_of(self.nodes):
            wanted, found = (", ".join(str(x.type) for x in side) for side in (self.nodes, nodes))
            raise ShapeError(
                f"The {role} of {self.name} must give {self.structure} of {wanted}, but gave {structure} of "
                f"{found}.{here()}"
            )
        return nodes + extras

    def traced(self, role: str, function: Callable[[Any], Any], has_aux: bool = False) -> Closure:
        def body(xs: list[Node]) -> list[Node]:
            return self.flat(role, function(tree.unflatten(self.structure, map(wrap_argument, xs))), has_aux)

        return stage(self.name, (), types_of(self.nodes), body)


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Callable[..., Any],
    transpose_solve: Callable[..., Any] | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, the `x` for which `matvec(x) == b`, with derivatives for `b` and all that `matvec` uses.

    `matvec` must be linear. Reverse mode needs `transpose_solve(vecmat, b)` too, unless the matrix is `symmetric`.
    With `has_aux`, the solvers give `(x, aux)`, and so does this.
    """
    name = "custom_linear_solve"
    for function in (matvec, solve, transpose_solve or solve):
        require_callable(name, function)
    space = _Space(name, b)
    if current.get().trace is None:
        return space.rebuilt(space.flat("solve", solve(matvec, space.rebuilt(space.nodes)), has_aux), has_aux)

    def vecmat(y: Any) -> Any:
        return vjp(matvec, space.rebuilt(list(map(zeros_like, space.nodes))))[1](y)[0]

    closures = [space.traced("matvec", matvec)]
    if symmetric or transpose_solve:
        back, product = transpose_solve or solve, matvec if symmetric else vecmat
        closures.append(space.traced("transpose_solve", lambda y: back(product, y), has_aux))
    closures.append(space.traced("solve", lambda y: solve(matvec, y), has_aux))
    environment = Environment(*closures)
    if environment.written:
        raise TraceError(f"The functions of {name} cannot write refs, draw with no key, check or print.{here()}")
    inputs, count = [*environment.read()[0], *space.nodes], len(space.nodes)

    def lifted(closure: Closure) -> Graph:
        return build_graph(types_of(inputs), lambda xs: environment.run(closure, xs[-count:], xs[:-count], ())[0])

    graph, *backward, solver = map(lifted, closures)
    if backward:
        system = System(count, graph, graph if symmetric else transposed(graph, count), backward[0])
    else:
        problem = TraceError(f"Reverse mode through {name} needs transpose_solve, or symmetric=True.{here()}")
        system = System(count, graph, None, None, problem)
    return space.rebuilt(linear_solve.apply(inputs, solver, system), has_aux)


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[..., Any],
    tangent_solve: Callable[..., Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, an `x` for which `f(x)` is zero, with derivatives for all that `f` uses.

    `tangent_solve(g, y)` must give the `x` for which `g(x) == y`, where `g` is linear: for a scalar, `y / g(1.0)`.
    With `has_aux`, `solve` gives `(x, aux)`, and so does this.
    """
    name = "custom_root"
    for function in (f, solve, tangent_solve):
        require_callable(name, function)
    space = _Space(name, initial_guess)
    if current.get().trace is None:
        return space.rebuilt(space.flat("solve", solve(f, space.rebuilt(space.nodes)), has_aux), has_aux)
    solver, residual = space.traced("solve", lambda x: solve(f, x), has_aux), space.traced("f", f)
    environment = Environment(solver)
    constants, state = environment.read()
    guess, constants = (list(map(stop_gradient, xs)) for xs in (space.nodes, constants))
    found, after = environment.run(solver, guess, constants, state)
    for cell, value in zip(environment.written, after):
        write_ref(cell, value)
    needs = [x if isinstance(x, Node) else x.read() for x in residual.needs]
    varying = [position for position, x in enumerate(needs) if is_inexact(x.dtype)]

    def of(x: Any, parameters: list[Array]) -> Any:
        values = dict(enumerate(needs)) | dict(zip(varying, map(as_node, parameters)))
        return space.rebuilt(replay(residual.graph, [*space.flat("f", x), *values.values()]))

    @custom_jvp
    def root(x: Any, parameters: list[Array]) -> Any:
        return x

    @root.defjvp
    def rule(primals: tuple[Any, list[Array]], tangents: tuple[Any, list[Array]]) -> tuple[Any, Any]:
        x, parameters = root(*primals), primals[1]
        change = jvp(lambda parameters: of(x, parameters), (parameters,), (tangents[1],))[1]

        def slope(dx: Any) -> Any:
            along = tree.map(lambda dx, x: wrap(as_node(dx, x.dtype)), dx, x)
            return jvp(lambda x: of(x, parameters), (x,), (along,))[1]

        return x, custom_linear_solve(slope, tree.map(lambda y: -y, change), tangent_solve, tangent_solve)

    x = root(space.rebuilt(found), [wrap(needs[position]) for position in varying])
    return (x, space.rebuilt(found, has_aux)[1]) if has_aux else x
