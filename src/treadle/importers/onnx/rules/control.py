"""If, Loop and Scan. Outside a staged transform they run in Python, so shapes may change from step to step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.onnx.rules.registry import rule
from treadle.importers.onnx.values import Raw, as_array, as_number, is_known
from treadle.ir.scope import is_being_staged

if TYPE_CHECKING:
    from treadle.importers.onnx.graphs import Body

#: A loop of no more steps than this is unrolled, so that its counter is known.
_UNROLLED = 8


@rule("If")
def _if(condition: Raw, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if (choice := _truth(condition)) is not None:
        return tuple((then_branch if choice else else_branch)())
    return tuple(td.cond(condition.reshape(()), then_branch.arrays, else_branch.arrays))


def _truth(condition: Any) -> bool | None:
    """None if it has no one value yet, as under `jit` and `vmap`."""
    if is_known(condition) or not is_being_staged():
        with suppress(td.TraceError):
            return bool(as_number(condition))
    return None


@rule("Loop")
def _loop(trips: Raw = None, goes_on: Raw = None, *state: Raw, body: Body) -> tuple[Any, ...]:
    is_counted = is_known(trips) and (goes_on is None or (is_known(goes_on) and goes_on.all() and _never_stops(body)))
    if is_counted and trips.dtype != object and trips.item() <= _UNROLLED:
        return _in_python(trips, goes_on, state, body)
    if not is_being_staged():
        with suppress(td.TraceError):  # under vmap, the lanes may stop at different steps
            return _in_python(trips, goes_on, state, body)
    try:
        return _compiled(trips, goes_on, state, body, is_counted)
    except (td.ShapeError, td.TraceError):  # the state changes shape, or the body needs its counter as a number
        if not is_counted:
            raise
    return _in_python(trips, goes_on, state, body)


def _compiled(trips: Any, goes_on: Any, state: Sequence[Any], body: Body, is_counted: bool) -> tuple[Any, ...]:
    count, carried = len(state), as_array(list(state))

    def step(carried: list[td.Array], number: td.Array) -> tuple[list[td.Array], list[td.Array]]:
        _, *results = body.arrays(number, np.array(True), *carried)
        return results[:count], results[count:]

    if is_counted:
        carried, stacks = td.scan(step, carried, td.arange(as_number(trips), dtype=td.int64))
        return *carried, *stacks
    if len(body.graph.outputs) > 1 + count:
        raise Unsupported("The length of a Loop's scan outputs depends on values, so it cannot be compiled.")

    def is_due(loop: Any) -> td.Array:
        return (loop[1].reshape(()) | (goes_on is None)) & (trips is None or loop[0] < as_array(trips).reshape(()))

    def advanced(loop: Any) -> Any:
        more, *results = body.arrays(*loop)
        return [loop[0] + 1, more.reshape(loop[1].shape), *results]

    first = td.asarray(True) if goes_on is None else as_array(goes_on)
    return tuple(td.while_loop(is_due, advanced, [td.zeros((), td.int64), first, *carried])[2:])


def _never_stops(body: Body) -> bool:
    """Whether the body only passes its condition on, or gives a constant that is true."""
    graph, name = body.graph, body.graph.outputs[0]
    makers = {step.outputs[0]: step for step in graph.steps if step.op in ("Identity", "Cast", "Constant")}
    while name in makers and makers[name].inputs:
        name = makers[name].inputs[0]
    value = makers[name].attributes.get("value") if name in makers else graph.constants.get(name, body.outer.get(name))
    return name == graph.inputs[1] or (is_known(value) and bool(np.all(value)))


def _in_python(trips: Any, goes_on: Any, state: Sequence[Any], body: Body) -> tuple[Any, ...]:
    count, rows, more = len(state), [], np.array(True) if goes_on is None else goes_on
    for number in itertools.count() if trips is None else range(as_number(trips)):
        if goes_on is not None and not as_number(more):
            break
        more, *results = body(np.array(number, np.int64), more, *state)
        state = results[:count]
        rows.append(as_array(results[count:]))
    if not rows and len(body.graph.outputs) > 1 + count:  # one step shows what the empty outputs are like
        outputs = body.arrays(np.array(0, np.int64), more, *state)[1 + count :]
        return *state, *(td.zeros((0, *x.shape), x.dtype) for x in outputs)
    return *state, *map(td.stack, zip(*rows))


@rule("Scan")
def _scan(
    *operands: td.Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[td.Array, ...]:
    count, zeros = len(operands) - num_scan_inputs, [0] * (len(operands) + len(body.graph.outputs))

    def step(state: list[td.Array], rows: list[td.Array]) -> tuple[list[td.Array], list[td.Array]]:
        results = body.arrays(*state, *rows)
        return results[:count], results[count:]

    inputs = zip(operands[count:], scan_input_axes or zeros, scan_input_directions or zeros)
    state, stacks = td.scan(
        step, list(operands[:count]), [td.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in inputs]
    )
    outputs = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros)
    return *state, *(td.moveaxis(x[:: -1 if back else 1], 0, axis) for x, axis, back in outputs)
