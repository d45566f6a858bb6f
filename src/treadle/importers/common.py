"""What the importers share: refusing a model, naming the node that failed, checking a call's arrays, and masks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import treadle as td
from treadle.core.array import wrap
from treadle.core.convert import as_written
from treadle.ir.dtypes import DType, canonical
from treadle.ir.scope import current, entered, here


class Unsupported(NotImplementedError, ValueError):
    """A model has an op that no rule covers, or a rule cannot take these operands."""


def refuse_if_any(importer: str, missing: Mapping[str, str]) -> None:
    """`missing` has what is lacking, such as an op, and the name of a node that needs it."""
    if missing:
        listed = "".join(f"\n  {what}, as in the node {node!r}" for what, node in sorted(missing.items()))
        raise Unsupported(f"{importer} cannot run this model. It lacks:{listed}\n{here().strip()}")


@contextmanager
def inside(scope: str, node: str, op: str) -> Iterator[None]:
    """Give what is recorded this scope in its `op_name`, and tell any error which node it came from."""
    try:
        with entered(current.get().named(scope) if scope else current.get()):
            yield
    except Exception as error:
        error.add_note(f"This was in the model's node {node!r}, which is {op}.")
        raise


def restricted(mask: td.Array | None, is_seen: td.Array) -> td.Array:
    """An attention mask, boolean or additive, that also hides the keys that are not seen."""
    return is_seen if mask is None else mask & is_seen if mask.dtype == td.bool else td.where(is_seen, mask, -math.inf)


@dataclass(frozen=True)
class Rounding:
    """What a rule gets for a weight that `nn.quantize` has converted. The weight is `(out, in)`."""

    weight: td.QuantizedArray
    activation_bits: int | None

    def times(self, x: td.Array, bias: td.Array | None = None) -> td.Array:
        return td.nn.linear(x, self.weight, bias, activation_bits=self.activation_bits)


class Input(NamedTuple):
    """An array that a model takes. A size is an int, a name, or None for any. No shape stands for any rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def checked(self, value: Any) -> td.Array:
        """The value in the model's dtype, if that is not of a lower kind."""
        try:
            x = wrap(as_written(value, canonical(self.dtype)))
        except td.DTypeError as error:
            raise td.DTypeError(f"The input {self.name!r} should be {self.dtype}. {error}") from None
        if self.shape is not None:
            sizes = zip(self.shape, x.shape)
            if x.ndim != len(self.shape) or any(isinstance(wanted, int) and size != wanted for wanted, size in sizes):
                raise td.ShapeError(f"The input {self.name!r} needs the shape {self.shape}, but got {x.shape}.{here()}")
        return x
