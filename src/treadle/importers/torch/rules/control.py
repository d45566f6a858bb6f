"""Branches, loops and assertions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.rules.operands import Sizes, converted
from treadle.importers.torch.rules.registry import rule
from treadle.ir.dtypes import DType

Function = Callable[..., Any]


@rule("higher_order.cond")
def _cond(pred: Any, then: Function, otherwise: Function, operands: Sequence[Any]) -> list[Any]:
    if not isinstance(pred, td.Array):
        return (then if pred else otherwise)(*operands)
    return td.cond(pred.reshape(()).astype(td.bool), lambda: then(*operands), lambda: otherwise(*operands))


@rule("higher_order.while_loop")
def _while_loop(condition: Function, body: Function, carried: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
    if not all(isinstance(x, td.Array) for x in carried):
        raise Unsupported("a carried value that is no tensor")
    return td.while_loop(
        lambda carry: td.asarray(condition(*carry, *constants)[0]).reshape(()),
        lambda carry: body(*carry, *constants),
        list(carried),
    )


@rule("_assert_async _assert_scalar")
def _assert(holds: Any, message: str = "An assertion failed.") -> None:
    if isinstance(holds, td.Array):
        td.check(converted(holds, td.bool), message)
    elif not holds:
        raise td.CheckError(message)


@rule("sym_constrain_range")
def _constrain(size: int, *, min: int | None = None, max: int | None = None) -> None:
    _assert((min is None or size >= min) and (max is None or size <= max), f"A size must be from {min} to {max}.")


@rule("_assert_tensor_metadata")
def _assert_metadata(x: td.Array, size: Sizes | None = None, stride: Any = None, dtype: DType | None = None) -> None:
    """Strides are PyTorch's own affair, and `Module.to` may change a dtype."""
    _assert(size is None or x.shape == tuple(size), "A tensor does not have the shape that the model asserts.")


rule("sym_constrain_range_for_size")(lambda size, *, min=None, max=None: _constrain(size, min=min or 0, max=max))
