"""Masks through calls, branches and loops, whose graphs take and give them beside the derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.ir.dtypes import bool_
from treadle.ir.graph.graph import Graph, bodies, build_graph, replay
from treadle.ir.graph.node import Bundle, Node, Type, next_serial, reapply
from treadle.ir.scope import is_being_staged
from treadle.rewrites.call import Call
from treadle.rewrites.collective import collective_of
from treadle.rewrites.cond import cond
from treadle.rewrites.derived import scatter_by, types_of
from treadle.rewrites.guarding import muted
from treadle.rewrites.masks.mask import Axes, Form, Mask, joined, long_axes, narrowed, stretched
from treadle.rewrites.scan import scan
from treadle.rewrites.while_loop import grouped, ungrouped, while_

if TYPE_CHECKING:
    from treadle.rewrites.masks.masker import Masker

#: Records a node again, given what to do to its graphs, and its operands' masks. Gives its results, and then theirs.
_Record = Callable[[Callable[[Graph], Graph], Sequence[Node]], list[Node]]


class _Masked(NamedTuple):
    #: It takes the inputs and then their masks, and gives the outputs and then the masks that were asked for.
    graph: Graph
    forms: tuple[Form, ...]
    has_masked: bool


def _masked(masker: Masker, graph: Graph, forms: Sequence[Form], wanted: Sequence[Form] = ()) -> _Masked:
    given = tuple([Form(form.is_derivative, form.passed) for form in forms])

    def derive() -> _Masked:
        inner, found = type(masker)(masker.is_forward), list[Form]()

        def body(xs: list[Node]) -> list[Node]:
            inputs, start = xs[: len(given)], next_serial()
            for x, form, mask in zip(inputs, given, scatter_by(_have_masks(given), xs[len(given) :])):
                if form.is_derivative:
                    inner.note(x, Mask.of(mask) if mask else None)
            outputs = inner.applied(replay(graph, inputs), start)
            found.extend(map(inner.form, outputs))
            return [*outputs, *(mask.value for mask in _masks_for(inner, outputs, wanted))]

        pairs = zip(graph.inputs, given)
        types = [Type(narrowed(x.shape, form.axes), bool_) for x, form in pairs if form.axes is not None]
        return _Masked(build_graph([*types_of(graph.inputs), *types], body), tuple(found), inner.has_masked)

    return graph.derive(("masked", masker.is_forward, given, *wanted), derive)


def _have_masks(forms: Sequence[Form]) -> tuple[bool, ...]:
    return tuple([form.passed is not None for form in forms])


def _masks_for(masker: Masker, nodes: Sequence[Node], forms: Sequence[Form]) -> list[Mask]:
    pairs = ((x, axes) for x, form in zip(nodes, forms) if (axes := form.passed) is not None)
    return [stretched(masker.mask(x), narrowed(x.shape, axes)) for x, axes in pairs]


def through_graphs(masker: Masker, node: Bundle, inputs: list[Node]) -> list[Node] | None:
    """The node's results, with their masks noted. None if masks do not go through it.

    Where its graphs need none, it stays as it is. Should a result's mask be needed, a muted twin computes that.
    """
    forms = list(map(masker.form, inputs))
    # A call that a backward rule has made on real values, and that writes a ref, is already under way.
    if isinstance(node.op, Call) and not (node.attrs[1] and not (masker.is_forward or is_being_staged())):
        plan = _call
    elif node.op is cond:
        plan = _branch
    elif node.op in (scan, while_):
        plan = _loop
    else:
        return None
    # The masks will hold `record`, so that must not hold their masker.
    found, has_masked, record = plan(type(masker)(masker.is_forward), node, inputs, forms)
    given, count = _masks_for(masker, inputs, forms), len(found)
    masker.has_masked |= has_masked
    twin = Mask(frozenset(), lambda *masks: record(muted, masks), *given)
    if has_masked:
        results = record(lambda graph: graph, [mask.value for mask in given])
        twin = twin if plan is _call else Mask(frozenset(), lambda: results)
    else:
        results = node.all_results() if inputs == [*node.inputs] else reapply(node, inputs)
    may_repeat = not collective_of(node)
    for x, form, place in zip(results, found, scatter_by(_have_masks(found), range(count, 2 * count))):
        if form.is_derivative:
            masker.note(x, Mask(form.axes or frozenset(), itemgetter(place), twin) if place and may_repeat else None)
    return results[:count]


def _call(masker: Masker, node: Node, inputs: list[Node], forms: list[Form]) -> tuple[Sequence[Form], bool, _Record]:
    """The call gives no masks, since it would compute every one. Its twin is inlined."""
    body, updates = node.attrs
    op, (graph, found, has_masked) = node.op, _masked(masker, body, forms)

    def record(change: Callable[[Graph], Graph], masks: Sequence[Node]) -> list[Node]:
        if change is muted:
            return replay(muted(_masked(masker, body, forms, found).graph), [*inputs, *masks])
        assert isinstance(op, Call)
        return op.apply([*inputs, *masks], graph, updates)

    return found, has_masked, record


def _branch(masker: Masker, node: Node, inputs: list[Node], forms: list[Form]) -> tuple[Sequence[Form], bool, _Record]:
    branches, shared = node.attrs
    probes = [_masked(masker, branch, forms[1:]) for branch in branches]
    found = list(map(joined, zip(*(probe.forms for probe in probes))))

    def record(change: Callable[[Graph], Graph], masks: Sequence[Node]) -> list[Node]:
        graphs = tuple(change(_masked(masker, branch, forms[1:], found).graph) for branch in branches)
        return cond.apply([*inputs, *masks], graphs, shared)

    return found, any(probe.has_masked for probe in probes), record


def _loop(masker: Masker, node: Node, inputs: list[Node], forms: list[Form]) -> tuple[Sequence[Form], bool, _Record]:
    """It settles the `forms` of the carries, and gives each stack of rows a stack of masks."""
    op: Any = node.op
    (body,), (_, constants, *others) = bodies(node.attrs), node.attrs
    carries = others[0] if op is scan else len(inputs) - constants
    rows = constants + carries
    forms[rows:] = [_with_first_axis(form, x) for form, x in zip(forms[rows:], inputs[rows:])]
    while True:
        probe = _masked(masker, body, forms)
        settled = list(map(joined, zip(forms[constants:rows], probe.forms)))
        if settled == forms[constants:rows]:
            break
        forms[constants:rows] = settled
    assert isinstance(node, Bundle)
    found = [*settled, *map(_with_first_axis, probe.forms[carries:], node.types[carries:])]
    takes, gives = _have_masks(forms), _have_masks(found)

    def record(change: Callable[[Graph], Graph], masks: Sequence[Node]) -> list[Node]:
        def spliced(nodes: Sequence[Node], present: Sequence[bool], *groups: int) -> list[Node]:
            return grouped(nodes[: len(present)], scatter_by(present, nodes[len(present) :]), groups)

        graph = change(_masked(masker, body, forms, found).graph)
        graph = Graph(spliced(graph.inputs, takes, constants, carries), spliced(graph.outputs, gives, carries))
        rest = [carries + sum(gives[:carries]), *others[1:]] if op is scan else others
        operands = spliced([*inputs, *masks], takes, constants, carries)
        results, own = ungrouped(op.apply(operands, graph, constants + sum(takes[:constants]), *rest), gives, carries)
        return [*results, *filter(None, own)]

    return found, probe.has_masked, record


def _with_first_axis(form: Form, stack: Node | Type) -> Form:
    """An axis that a row lacks means nothing to it, so this serves for both."""
    first: Axes = long_axes(stack.shape) & {-len(stack.shape)}
    return form if form.axes is None else form._replace(axes=form.axes | first)
