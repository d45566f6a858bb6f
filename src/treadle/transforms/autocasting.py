"""`autocast`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.dtypes import DType, bfloat16, is_narrow
from treadle.ir.errors import DTypeError
from treadle.ir.scope import current, entered, here
from treadle.ops.advice import explained
from treadle.ops.arguments import DTypeLike, as_dtype
from treadle.ops.precision import autocast_scope
from treadle.transforms.transformed import Transformed


@explained
def autocast(dtype: DTypeLike = bfloat16, *, enabled: bool = True) -> _Autocast:
    """Mixed precision: products, convolutions and attention round their operands to bfloat16 or float16, and give it.

    Use it as a context or a decorator. It holds in this thread alone, and leaves float64, complex and integer products
    as they are. With None or `enabled=False`, it switches off a block around it.
    """
    if isinstance(dtype, str) and dtype.startswith(("cpu", "cuda", "gpu")):
        raise TypeError(f"autocast holds on every device, and takes a dtype, as in td.autocast(td.bfloat16).{here()}")
    if dtype is None or not enabled:
        return _Autocast(None)
    if not is_narrow(dtype := as_dtype(dtype)):
        raise DTypeError(f"autocast needs bfloat16 or float16, or None to switch it off, but got {dtype}.{here()}")
    return _Autocast(dtype)


class _Autocast:
    """It has no state of its own, so that threads and nested blocks may share it."""

    def __init__(self, dtype: DType | None) -> None:
        self._dtype = dtype

    def __enter__(self) -> None:
        current.set(autocast_scope(self._dtype))

    def __exit__(self, *_: object) -> None:
        if block := current.get().autocast:
            current.set(block.outer)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _WithAutocast(function, self._dtype)


class _WithAutocast(Transformed):
    __slots__ = ("_dtype",)

    def __init__(self, function: Callable[..., Any], dtype: DType | None) -> None:
        super().__init__("autocast", function)
        self._dtype = dtype

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dtype = None if self._dtype is None else as_dtype(self._dtype)  # a copied dtype is not the canonical object
        with entered(autocast_scope(dtype)):
            return self._function(*args, **kwargs)
