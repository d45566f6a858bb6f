"""Recording a custom function together with its rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from treadle import tree
from treadle.core.array import wrap
from treadle.core.cells import from_shadow, lane_salt, shadow_of, to_shadow
from treadle.core.escapes import derivative_supplied
from treadle.core.watch import is_differentiated
from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import TraceError
from treadle.ir.graph.graph import Graph, build_graph, interned
from treadle.ir.graph.node import Node, Type
from treadle.ir.scope import current, entered, here
from treadle.ir.trace import Cell, Closure, stage
from treadle.ops.precision import autocast_dtype, autocast_scope
from treadle.primitives.views import identity, zeros_like
from treadle.rewrites import custom
from treadle.rewrites.custom import Rules
from treadle.rewrites.derived import scatter_by, types_of
from treadle.transforms.custom_call import CustomCall, residuals_of, traceable
from treadle.transforms.default_dtype import default_dtype
from treadle.transforms.environment import Environment
from treadle.transforms.flattening import Mixed, flatten_results
from treadle.transforms.rule_cache import RuleCache, Traced, alike, rule_cache, still_holds
from treadle.transforms.shadows import refs_up_to_date

#: A rule usually calls its own function, whose rules serve the next derivative. Tracing stops at this order.
HIGHEST_ORDER = 4
#: It also stops here, for a rule that defines its function afresh each time.
_MAX_NESTED = 12

#: The functions whose rules are running.
_in_rules: ContextVar[tuple[object, ...]] = ContextVar("treadle_rules", default=())
#: The call whose rule is being traced, if any.
_in_rule_of: ContextVar[_Staged | None] = ContextVar("treadle_rule_of", default=None)


def _order(call: CustomCall) -> int:
    return _in_rules.get().count(call.function)


@contextmanager
def _inside_rule(call: CustomCall) -> Iterator[None]:
    outer = _in_rules.get()
    try:
        _in_rules.set((*outer, call.function))
        yield
    finally:
        _in_rules.set(outer)


def _floats(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if is_inexact(node.dtype)]


def _with_zeros(values: Sequence[Node], of_floats: Sequence[Node]) -> list[Node]:
    """A derivative for each value: the given ones for the floats, and zeros for the rest."""
    derivatives = scatter_by([is_inexact(x.dtype) for x in values], of_floats)
    return [derivative or zeros_like(x) for derivative, x in zip(derivatives, values)]


def _missing(call: CustomCall, method: str) -> TraceError:
    return TraceError(f"{call.name} is being differentiated, but has no rule yet. Call its {method}.{here()}")


class _Staged:
    """The function as a closure. Its rules are traced at once too, while what they capture is still alive."""

    primal: Closure
    structure: tree.Structure

    def __init__(self, call: CustomCall, cache: RuleCache, is_outermost: bool) -> None:
        def body(inputs: list[Node]) -> list[Node]:
            nodes, self.structure = flatten_results(call.name, call.invoke(call.function, inputs))
            return nodes

        self.call, self.cache, self.is_outermost = call, cache, is_outermost
        if (caller := _in_rule_of.get()) and caller.is_same_call(call):
            self.primal, self.structure = caller.primal, caller.structure
        else:
            self.primal = stage(call.name, (), types_of(call.nodes), body)
        self.outputs = self.primal.graph.outputs[: self.primal.result_count]
        self.problem: Exception | None = None

    def is_same_call(self, call: CustomCall) -> bool:
        own = self.call
        is_same = own.function is call.function and own.signature == call.signature
        return is_same and alike(own.identity, call.identity) and still_holds(self.primal)

    def rules(self, trace: Callable[[], list[Closure]], method: str) -> list[Closure]:
        """The traced rules. An error in them is deferred, since the caller may never differentiate."""
        call, depth = self.call, len(_in_rules.get())

        def attempt() -> Traced:
            try:
                with _inside_rule(call):
                    return trace()
            except Exception as error:
                return _without_frames(error)

        if not call.rules:
            traced: Traced = _missing(call, method)
        elif _order(call) >= HIGHEST_ORDER or depth >= _MAX_NESTED:
            traced = TraceError(f"The rules of {call.name} serve up to order {HIGHEST_ORDER} only.{here()}")
        elif self.is_outermost:
            traced = attempt()
        else:
            key = method, call.signature, self.structure, _order(call)
            traced = self.cache.rules(key, call.identity, self.primal, depth, attempt)
        self.problem = traced if isinstance(traced, Exception) else None
        return [] if isinstance(traced, Exception) else traced

    def rule(self, types: Sequence[Type], body: Callable[[list[Node]], list[Node]]) -> Closure:
        """Trace one of the rules."""
        outer = _in_rule_of.get()
        try:
            _in_rule_of.set(self)
            with self.cache.running_rule():
                return stage(self.call.name, (), types, body)
        finally:
            _in_rule_of.set(outer)

    def results_like(self, what: str, value: Any, only_floats: bool = False) -> list[Node]:
        types = [x.type if is_inexact(x.dtype) or not only_floats else None for x in self.outputs]
        return self.call.like(what, value, self.structure, types)

    def record(self, op: custom.Custom, forward: Closure | None, backward: Closure | None) -> Any:
        """Record the node. Operands are arguments, constants, state and shadows. Results: outputs, state, shadows."""
        environment = Environment(self.primal, *filter(None, [forward]))
        needs = backward.needs if backward else []
        refs = {shadow_of(x): x for x in needs if isinstance(x, Cell) and not x.original and x is not lane_salt}
        # The rules may use shadows themselves, by calling this function or another.
        shadows = list(dict.fromkeys([*refs, *(x for x in environment.written if x.original)])) if backward else []
        environment.written = [cell for cell in environment.written if cell not in shadows] + shadows
        known = {*environment.constants, *environment.written, *refs.values()}
        environment.constants += [x for x in needs if x not in known]
        constants, state = environment.read()
        inputs = [*self.call.nodes, *constants, *state]
        first, second, count = len(self.call.nodes), len(inputs) - len(state), len(self.outputs)

        def lifted(closure: Closure, extras: Sequence[Node]) -> Graph:
            def body(xs: list[Node]) -> list[Node]:
                arguments = [*xs[:first], *xs[len(inputs) :]]
                results, after = environment.run(closure, arguments, xs[first:second], xs[second : len(inputs)])
                return [*results[:count], *after, *results[count:]]

            return build_graph(types_of([*inputs, *extras]), body)

        def transposed(closure: Closure) -> Graph:
            own = closure.graph.inputs[: len(closure.graph.inputs) - len(closure.needs)]

            def body(xs: list[Node]) -> list[Node]:
                arguments, carried = xs[len(inputs) :][: len(own)], dict(zip(shadows, xs[len(inputs) + len(own) :]))
                values: dict[Cell | Node, Node] = dict(zip((*environment.constants, *environment.written), xs[first:]))
                values.update({ref: from_shadow(carried[shadow], ref.type.dtype) for shadow, ref in refs.items()})
                results = closure.inline(arguments, values)
                carried.update({shadow: to_shadow(values[ref]) for shadow, ref in refs.items()})
                return [*results, *carried.values()]

            return build_graph(types_of([*inputs, *own, *inputs[len(inputs) - len(shadows) :]]), body)

        tangents = _floats(self.call.nodes) if op is custom.custom_jvp else ()
        graphs = (lifted(forward, tangents) if forward else None), (transposed(backward) if backward else None)
        passed = {ref._cell.root for ref in self.call.refs.values()}
        is_passed = tuple([x in passed for x in (*environment.constants, *environment.written)])
        rules = Rules(self.call.name, first, count, is_passed, len(shadows), *graphs, self.problem)
        results = environment.apply(op, inputs, (lifted(self.primal, ()), rules), old=second, new=count)
        return tree.unflatten(self.structure, map(wrap, results))


def _without_frames(error: Exception) -> Exception:
    """The error without its traceback, which would hold every array of the callers."""
    cause: BaseException | None = error
    while cause is not None and cause.__traceback__ is not None:
        cause.__traceback__ = None
        cause = cause.__cause__ or cause.__context__
    return error


def staged_jvp(call: CustomCall) -> Any:
    count = len(call.nodes)

    def forward(inputs: list[Node]) -> list[Node]:
        primals, tangents = call.primals(inputs[:count]), call.tangents(_with_zeros(inputs[:count], inputs[count:]))
        returned = call.rules[0](*call.fixed.values(), primals, tangents)
        result, tangent = call.pair("rule", returned, "(result, tangent)")
        return staged.results_like("The rule's result", result) + staged.results_like(
            "The rule's tangent", tangent, True
        )

    with rule_cache() as (cache, is_outermost):
        staged, types = _Staged(call, cache, is_outermost), types_of([*call.nodes, *_floats(call.nodes)])
        closures = staged.rules(lambda: [staged.rule(types, forward)], "defjvp")
    return staged.record(custom.custom_jvp, closures[0] if closures else None, None)


def staged_vjp(call: CustomCall) -> Any:
    def trace() -> list[Closure]:
        kept: list[Mixed] = []

        def forward(inputs: list[Node]) -> list[Node]:
            result, residuals = call.pair("forward rule", call.invoke(call.rules[0], inputs), "(result, residuals)")
            kept.append(residuals_of(tree.map(traceable, residuals)))
            return staged.results_like("The forward rule's result", result) + kept[0].nodes

        def backward(inputs: list[Node]) -> list[Node]:
            count = len(kept[0].nodes)
            cotangents = _with_zeros(staged.outputs, inputs[count:])
            return _run_backward(call, kept[0].rebuilt(inputs[:count]), staged.structure, cotangents)

        first = staged.rule(types_of(call.nodes), forward)
        return [first, staged.rule(types_of([*kept[0].nodes, *_floats(staged.outputs)]), backward)]

    with rule_cache() as (cache, is_outermost):
        staged = _Staged(call, cache, is_outermost)
        forward, backward = staged.rules(trace, "defvjp") or (None, None)
    return staged.record(custom.custom_vjp, forward, backward)


def _run_backward(
    call: CustomCall, residuals: Any, structure: tree.Structure, cotangents: Sequence[Node]
) -> list[Node]:
    cotangent = tree.unflatten(structure, map(wrap, cotangents))
    return call.argument_cotangents(call.rules[1](*call.fixed.values(), residuals, cotangent))


def immediate_vjp(call: CustomCall) -> Any:
    """Record a `custom_vjp` under `grad` alone. Both rules run on real values, so they may hand them to NumPy."""
    trace = current.get().trace
    depth = sum(enclosing.transform in ("grad", "vjp", "jvp") for enclosing in trace.ancestry()) if trace else 0
    if trace is None or depth <= _order(call):  # each differentiation around this call is served by a rule around it
        return call.invoke(call.function, call.nodes)

    arguments = list(map(identity, call.nodes))
    for ref, value in zip(call.refs.values(), arguments[len(call.arguments.nodes) :]):
        trace.overlay[ref._cell] = value  # so that reading it counts as using the argument
    is_needed = is_differentiated(call.nodes)
    if is_needed and not call.rules:
        raise _missing(call, "defvjp")
    with _inside_rule(call), derivative_supplied():
        returned = call.invoke(call.rules[0] if is_needed else call.function, arguments)
    result, kept = call.pair("forward rule", returned, "(result, residuals)") if is_needed else (returned, None)
    outputs, structure = flatten_results(call.name, result)
    if is_differentiated(outputs, apart_from=arguments):
        raise custom.closed_over(call.name, here())
    if not is_needed:
        return result
    residuals, precision = residuals_of(kept), autocast_dtype()
    first, second = len(arguments), len(arguments) + len(residuals.nodes)

    def backward(inputs: Sequence[Node], cotangents: Sequence[Node | None]) -> list[Node | None]:
        given = [cotangent or zeros_like(x) for cotangent, x in zip(cotangents, inputs[second:])]
        # As at the call, where a staged rule would have been traced.
        with entered(autocast_scope(precision)), default_dtype(call.default_dtype):
            found = _run_backward(call, residuals.rebuilt(inputs[first:second]), structure, given)
        return scatter_by([n < first and is_inexact(x.dtype) for n, x in enumerate(inputs)], found)

    backward.__name__ = call.name
    inputs = [*call.nodes, *residuals.nodes, *outputs]
    body = interned(build_graph(types_of(inputs), lambda xs: xs[second:]))
    with refs_up_to_date():
        return tree.unflatten(structure, map(wrap, custom.immediate_vjp.apply(inputs, body, backward, first)))
