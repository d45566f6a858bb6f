"""Functions whose derivatives the user gives. The rules are graphs, traced along with the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from treadle.ir.dtypes import is_inexact
from treadle.ir.errors import ShapeError, TraceError
from treadle.ir.graph.graph import Graph, build_graph, replay
from treadle.ir.graph.node import Node, Type, reapply
from treadle.ir.shapes.sizes import Size
from treadle.primitives.arithmetic import div, mul, neg, sub
from treadle.primitives.complex import complex_, imag, real
from treadle.primitives.convolution import Bilinear
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.indexing import concatenate, gather, scatter, scatter_add
from treadle.primitives.lookup import lookup
from treadle.primitives.matmul import matmul
from treadle.primitives.reductions import sum_to
from treadle.primitives.views import Linear, with_batch, zeros_like
from treadle.rewrites.batching import Lanes, batched_graph
from treadle.rewrites.call import call, linearized_call
from treadle.rewrites.collective import collective_of
from treadle.rewrites.derived import dependents, or_zeros, scatter_by, types_of, union
from treadle.rewrites.guarding import guarded
from treadle.rewrites.inlining import inline_calls
from treadle.rewrites.nested import Nested, Pullback
from treadle.rewrites.while_loop import Mask

_LINEAR = (add, sub, neg, cast, select, real, imag, complex_, gather, lookup, scatter, scatter_add, concatenate)

UNBATCHED_WRITE = (
    "vmap cannot write a batched value to an unbatched ref, as each lane would write its own. Pass a ref "
    "with a slot for each lane and map over it, or return the value and reduce it."
)


@dataclass(frozen=True, eq=False)
class Rules:
    """The derivative rules of a custom function. The operands are `arguments` that the rules cover, what the function
    closes over, and `shadows`.

    The results are `outputs` that the rules cover, the new values of refs, and the shadows again.
    """

    name: str
    arguments: int
    outputs: int
    #: For each operand after the arguments, whether it is a ref that was passed, and whose value is among them too.
    is_passed: Mask
    #: A backward rule's refs. The cotangent of each shadow is the ref's value, as the backward pass has it.
    shadows: int = 0
    #: For `custom_jvp`, from the operands and the tangents of the float arguments, to the results and the
    #: tangents of the float outputs. For `custom_vjp`, from the operands to the results and the residuals.
    forward: Graph | None = None
    #: From the operands, the residuals and the cotangents of the float outputs and the shadows, to the
    #: cotangents of the float arguments and the shadows.
    backward: Graph | None = None
    #: Why there are no rules. It is raised only if they are needed.
    problem: Exception | None = None

    def __repr__(self) -> str:
        return self.name

    def covered(self, nodes: Sequence[Node], count: int) -> Mask:
        """Which of these operands or results the rules give derivatives for."""
        first_shadow = len(nodes) - self.shadows
        return tuple((n < count and is_inexact(x.dtype)) or n >= first_shadow for n, x in enumerate(nodes))

    def applies(self, node: Node, active: Mask, wanted: Mask) -> bool:
        """Whether an operand that the rules cover is active. Raises if the function varies with any other.

        What only the rules use may be active too: it changes their results, but not the function's.
        """
        covered = self.covered(node.inputs, self.arguments)
        others = tuple([a and not c for a, c in zip(active, covered)])
        if any(others):
            body = node.attrs[0].derive("inlined", lambda: inline_calls(node.attrs[0]))
            is_passed = (False,) * self.arguments + self.is_passed
            if any(dependents(body, tuple([x and not passed for x, passed in zip(others, is_passed)]))):
                if not self.shadows and (
                    collective := collective_of(node)
                ):  # it is the order of effects that is active
                    raise TraceError(
                        f"{self.name} has a custom derivative that cannot keep {collective.name} in order with other "
                        f"collectives. Use custom_vjp, and put jit outside grad.{node.place()}"
                    )
                raise closed_over(self.name, node.place())
            if any(compress(dependents(body, others)[self.outputs :], wanted[self.outputs :])):
                raise TraceError(
                    f"{self.name} has a custom derivative, which does not cover what it writes to a ref that is being "
                    f"differentiated. Return the new value, and write it outside.{node.place()}"
                )
        return any(compress(active, covered))

    def require(self) -> Graph:
        if self.forward is None:
            assert self.problem is not None
            raise self.problem.with_traceback(None)
        return self.forward


def closed_over(name: str, place: str) -> TraceError:
    return TraceError(
        f"{name} has a custom derivative, but uses a value that is being differentiated and is not among "
        f"its arguments, so its rule cannot cover it. Pass that value as an argument.{place}"
    )


def no_forward_mode(name: str, node: Node) -> TraceError:
    return TraceError(
        f"Forward mode (jvp, jacfwd) cannot go through {name}, which has a custom_vjp. Give it a "
        f"custom_jvp instead, which serves both modes.{node.place()}"
    )


class Custom(Nested):
    attr_names: tuple[str, ...] = ("body", "rules")

    def infer_results(self, inputs: Sequence[Node], body: Graph, *rules: object) -> list[Type]:
        if types_of(inputs) != types_of(body.inputs):
            raise ShapeError(f"{self.name} needs operands that fit its body.")
        return types_of(body.outputs)

    def inlined(self, attrs: tuple[Any, ...]) -> Graph:
        return attrs[0]

    def rule_graphs(self, attrs: tuple[Any, ...]) -> Sequence[Graph]:
        rules = attrs[1]
        return list(filter(None, (rules.forward, rules.backward))) if isinstance(rules, Rules) else ()

    def guarded(self, node: Node, inputs: Sequence[Node], active: Node) -> list[Node]:
        body, rules = node.attrs
        at = rules.arguments

        def guard(graph: Graph | None) -> Graph | None:
            if graph is None:
                return None
            types = types_of([*graph.inputs[:at], active, *graph.inputs[at:]])
            return graph.derive(
                ("guarded", at),
                lambda: build_graph(types, lambda xs: guarded(graph, [*xs[:at], *xs[at + 1 :]], xs[at])),
            )

        is_passed = (False, *rules.is_passed)
        rules = replace(rules, is_passed=is_passed, forward=guard(rules.forward), backward=guard(rules.backward))
        return self.apply([*inputs[:at], active, *inputs[at:]], guard(body), rules)

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        body, rules = node.attrs
        count = len(body.outputs)
        lanes = union(batched_graph(body, mapped, size)[1], [n < rules.outputs for n in range(count)])
        if rules.forward is not None:
            lanes, rules = self.batch_rules(node, mapped, lanes, size)
        return list(zip(self.apply(inputs, batched_graph(body, mapped, size, lanes)[0], rules), lanes))

    def batch_rules(self, node: Node, mapped: Mask, lanes: Mask, size: Size) -> tuple[Mask, Rules]:
        """Which results are batched, given that at least `lanes` are, and the rules for the batch."""
        raise NotImplementedError


class CustomJvp(Custom):
    name = "custom_jvp"
    takes_wide_cotangents = True

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, rules = node.attrs
        count = len(body.outputs)
        if not rules.applies(node, tuple(map(bool, tangents)), (True,) * count):
            return self.apply(inputs, body, rules), [None] * count
        given = or_zeros(tangents, inputs, rules.covered(inputs, rules.arguments))
        results = call.apply([*inputs, *given], rules.require(), ())
        return results[:count], scatter_by(rules.covered(body.outputs, rules.outputs), results[count:])

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        """Linearize by transposing the user's rule. It is linear in the tangents, so its pullback at any point is its
        transpose."""
        body, rules = node.attrs
        if not rules.applies(node, active, wanted):
            return self.apply(inputs, body, rules), lambda _: [None] * len(inputs)
        rule = rules.require()
        graph = rule.derive("linear", lambda: _plain_in_tangents(rule, len(inputs), rules.name))
        takes, gives = rules.covered(inputs, rules.arguments), rules.covered(body.outputs, rules.outputs)
        results, transposed = linearized_call(
            [*inputs, *map(zeros_like, compress(inputs, takes))],
            graph,
            (),
            (False,) * len(inputs) + tuple(compress(active, takes)),
            (False,) * len(wanted) + tuple(compress(wanted, gives)),
        )

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            found = transposed([None] * len(wanted) + list(compress(cotangents, gives)))
            return scatter_by(takes, found[len(inputs) :])

        return results[: len(wanted)], pullback

    def batch_rules(self, node: Node, mapped: Mask, lanes: Mask, size: Size) -> tuple[Mask, Rules]:
        _, rules = node.attrs
        both = mapped + tuple(compress(mapped, rules.covered(node.inputs, rules.arguments)))
        lanes = union(lanes, batched_graph(rules.forward, both, size)[1][: len(lanes)])
        forced = lanes + (True,) * (len(rules.forward.outputs) - len(lanes))
        return lanes, replace(rules, forward=batched_graph(rules.forward, both, size, forced)[0])


def _plain_in_tangents(rule: Graph, primals: int, name: str) -> Graph:
    """The rule, with each custom function that it applies to tangents inlined.

    It is linear there, and transposing it by its own rule, which may well be this one, would never end.
    """

    def step(node: Node, operands: list[tuple[Node, bool]]) -> Any:
        is_linear = any(linear for _, linear in operands)
        if is_linear and node.op in (call, custom_jvp):
            return replay(node.attrs[0], operands, step)
        if is_linear and not _is_linear(node, [linear for _, linear in operands]):
            raise TraceError(
                f"The rule of {name} must be linear in its tangents, but applies {node.op_type} to them.{node.place()}"
            )
        value = reapply(node, [x for x, _ in operands])
        return (
            [(x, is_linear and is_inexact(x.dtype)) for x in value]
            if isinstance(value, list)
            else (value, is_linear and is_inexact(value.dtype))
        )

    def body(xs: list[Node]) -> list[Node]:
        return [x for x, _ in replay(rule, [(x, position >= primals) for position, x in enumerate(xs)], step)]

    return build_graph(types_of(rule.inputs), body)


def _is_linear(node: Node, tangents: Sequence[bool]) -> bool:
    op = node.op
    if op in (mul, matmul, div) or isinstance(op, Bilinear):
        return not tangents[1] or not (tangents[0] or op is div)
    is_plainly = isinstance(op, Linear | Nested) or op in _LINEAR
    return op.has_effect or (is_plainly and (isinstance(op, Nested) or is_inexact(node.dtype)))


class CustomVjp(Custom):
    name = "custom_vjp"

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        body, rules = node.attrs
        if rules.applies(node, tuple(map(bool, tangents)), (True,) * len(body.outputs)):
            raise no_forward_mode(rules.name, node)
        return self.apply(inputs, body, rules), [None] * len(body.outputs)

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        body, rules = node.attrs
        count, shadows = len(wanted), rules.shadows
        is_needed = (
            any(wanted[: rules.outputs]) and rules.applies(node, active, wanted) and any(active[: rules.arguments])
        )
        results = call.apply(inputs, rules.require(), ()) if is_needed else self.apply(inputs, body, rules)
        if is_needed and not all(wanted[count - shadows :]):
            raise TraceError(
                f"The backward rule of {rules.name} uses a ref that is gone before the backward pass begins. "
                f"Make the ref outside the jit, vmap or loop, and pass it in.{node.place()}"
            )

        def pullback(cotangents: Sequence[Node | None]) -> list[Node | None]:
            if not (is_needed and any(cotangents[: rules.outputs])):  # the refs pass by unchanged
                return [*[None] * (len(inputs) - shadows), *cotangents[count - shadows :]]
            given = or_zeros(cotangents, results[:count], rules.covered(body.outputs, rules.outputs))
            found = replay(rules.backward, [*inputs, *results[count:], *given])
            return scatter_by(rules.covered(inputs, rules.arguments), found)

        return results[:count], pullback

    def batch_rules(self, node: Node, mapped: Mask, lanes: Mask, size: Size) -> tuple[Mask, Rules]:
        body, rules = node.attrs
        natural = batched_graph(rules.forward, mapped, size)[1]
        lanes = union(lanes, natural[: len(lanes)])
        forward, _ = batched_graph(rules.forward, mapped, size, lanes + natural[len(lanes) :])
        incoming = mapped + natural[len(lanes) :] + tuple(compress(lanes, rules.covered(body.outputs, rules.outputs)))
        takes, shadows = rules.covered(node.inputs, rules.arguments), mapped[len(mapped) - rules.shadows :]
        forced = (True,) * (sum(takes) - rules.shadows) + shadows
        backward, outgoing = batched_graph(rules.backward, incoming, size, forced)
        if outgoing != forced:
            return lanes, replace(rules, forward=None, problem=TraceError(UNBATCHED_WRITE + node.place()))

        def summed(xs: list[Node]) -> list[Node]:
            """The cotangent of an argument that the lanes share is the sum of theirs."""
            return [sum_to(ct, x.shape) for ct, x in zip(replay(backward, xs), compress(xs, takes))]

        return lanes, replace(rules, forward=forward, backward=build_graph(types_of(backward.inputs), summed))


class Immediate(Custom):
    """A `custom_vjp` whose forward rule has run on real values, and whose backward rule will.

    The operands are the arguments, the residuals and the outputs, and the results are those outputs.
    """

    name = "custom_vjp"
    attr_names = ("body", "backward", "arguments")

    def apply(self, inputs: Sequence[Node], *attrs: Any) -> list[Node]:
        """Record it as one op of pending work, not as a program, or a short chain would be computed and kept."""
        results, depth = super().apply(inputs, *attrs), 1 + max((x.depth for x in inputs), default=0)
        for node in results:
            node.depth = depth
        return results

    def differentiated_operands(self, node: Node) -> slice:
        return slice(node.attrs[2])

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        if any(tangents):
            raise no_forward_mode(node.attrs[1].__name__, node)
        count = len(node.attrs[0].outputs)
        return list(inputs[len(inputs) - count :]), [None] * count

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        backward: Callable[[Sequence[Node], Sequence[Node | None]], list[Node | None]] = node.attrs[1]
        return list(inputs[len(inputs) - len(wanted) :]), lambda cotangents: backward(inputs, cotangents)


class Seed(Custom):
    """Returns all but its last two operands, which are a shadow and the cotangent to seed that shadow with."""

    name = "seed"

    def differentiated_operands(self, node: Node) -> slice:
        return slice(-1)

    def push_forward(
        self, node: Node, inputs: Sequence[Node], tangents: Sequence[Node | None]
    ) -> tuple[list[Node], list[Node | None]]:
        return list(inputs[:-2]), list(tangents[:-2])

    def linearize(self, node: Node, inputs: Sequence[Node], active: Mask, wanted: Mask) -> tuple[list[Node], Pullback]:
        return self.apply(inputs, *node.attrs), lambda cotangents: [*cotangents, inputs[-1], None]

    def batch_results(self, node: Node, inputs: Sequence[Node], mapped: Mask, size: Size) -> list[Lanes]:
        if mapped[-1] and not mapped[-2]:
            return list(zip(inputs[:-2], mapped))  # a backward rule that needs it will say that it is gone
        inputs = [*inputs[:-1], with_batch(inputs[-1], mapped[-1], size) if mapped[-2] else inputs[-1]]
        return list(zip(self.apply(inputs, build_graph(types_of(inputs), lambda xs: xs[:-2]), None), mapped))


seed = Seed()
custom_jvp = CustomJvp()
custom_vjp = CustomVjp()
immediate_vjp = Immediate()
