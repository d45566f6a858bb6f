"""A graph of ATen ops as plain data, and running it on Treadle's arrays. Nothing here needs PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import treadle as td
from treadle.importers.common import inside
from treadle.importers.torch.rules import RULES
from treadle.ir.dtypes import DType, accumulator, canonical


@dataclass(frozen=True)
class Use:
    """An argument that is the value of an input or of an earlier step."""

    name: str


class Step(NamedTuple):
    name: str
    #: The key of its rule.
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: As PyTorch has them: a dtype, None for what is no tensor, or a list of those.
    dtypes: Any
    #: What a rule that promotes gets its operands in.
    common_dtype: DType | None = None
    #: The path of the module that it came from.
    scope: str = ""

    def run(self, values: dict[str, Any], key: td.Array | None) -> Any:
        rule, args = RULES[self.op], _resolved(self.args, values)
        kwargs = {name: _resolved(value, values) for name, value in self.kwargs.items()}
        if self.common_dtype is not None:
            wide = accumulator(canonical(self.common_dtype))
            args = [x.astype(wide) if isinstance(x, td.Array) else x for x in args]
        if rule.is_random:
            kwargs["key"] = None if key is None else td.random.fold_in(key, len(values))
        return _in_dtypes(rule.function(*args, **kwargs), self.dtypes)


@dataclass(frozen=True, eq=False)
class Steps:
    """A function. It can be the argument of a step, as a branch is."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]

    def __call__(self, *inputs: Any, key: td.Array | None = None) -> list[Any]:
        """Draws come from the `key`, or without one from Treadle's own state."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            with inside(step.scope, step.name, step.op):
                try:
                    values[step.name] = step.run(values, key)
                except Exception as error:
                    vars(error)["step"] = step
                    raise
        return _resolved(self.outputs, values)


def _resolved(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, Use):
        return values[argument.name]
    return [_resolved(item, values) for item in argument] if isinstance(argument, list | tuple) else argument


def _in_dtypes(result: Any, dtypes: Any) -> Any:
    if isinstance(dtypes, list):
        assert isinstance(result, Sequence)
        return [_in_dtypes(*pair) for pair in zip(result, dtypes, strict=True)]
    if dtypes is None or result is None:
        return result
    return td.asarray(result, dtypes)
