"""Rewrites of a step to read past the steps that feed it. Those stay, and cost nothing if no other step uses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.importers.onnx.graphs import Step


def rewrite(steps: Sequence[Step]) -> None:
    plain = [step for step in steps if step.body is None and step.inputs]
    makers = {(step.op, name): step for step in plain for name in step.outputs}
    for step in plain:
        # Log(ReduceSum(Exp(x))) -> ReduceLogSumExp(x), which neither overflows nor loses a small result.
        total = makers.get(("ReduceSum", step.inputs[0])) if step.op == "Log" else None
        if total and (power := makers.get(("Exp", total.inputs[0]))):
            step.op, step.inputs, step.attributes = "ReduceLogSumExp", power.inputs + total.inputs[1:], total.attributes
        # Range(a, Cast(n), b) -> Range(a, n, b), whose rule converts `n` without fixing a dynamic size.
        if step.op == "Range" and len(step.inputs) == 3 and (cast := makers.get(("Cast", step.inputs[1]))):
            step.inputs = step.inputs[0], cast.inputs[0], step.inputs[2]
