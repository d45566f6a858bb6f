"""Where the windows of a convolution or of a pooling lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from treadle import nn
from treadle.importers.common import Unsupported
from treadle.importers.onnx.rules.registry import Form


class Window:
    """The attributes that these ops share, with an item for each spatial axis."""

    def __init__(
        self,
        *,
        kernel_shape: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""] = "NOTSET",
    ) -> None:
        self.kernel, self.rank, self.auto_pad = tuple(kernel_shape), len(kernel_shape), auto_pad or "NOTSET"
        self.strides, self.dilations = tuple(strides or [1] * self.rank), tuple(dilations or [1] * self.rank)
        #: The distance from a window's first element to past its last.
        self.spans = [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations)]
        self.pads = list(zip(pads, pads[self.rank :])) if pads and auto_pad != "VALID" else [(0, 0)] * self.rank

    @classmethod
    def of(cls, kernel: Sequence[int], options: dict[str, Any]) -> Window:
        """The window of an op whose operands give the kernel's shape."""
        return cls(**dict[str, Any](options, kernel_shape=[int(size) for size in kernel]))

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def halves(self, total: int) -> tuple[int, int]:
        """Padding, shared between the two ends of an axis."""
        return (total // 2, total - total // 2) if self.auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)

    def padding(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """`(before, after)` for axes of these sizes. Of a dynamic size, it fixes only the remainder by the stride."""
        if not self.is_same:
            return self.pads
        lasts = (
            next(n for n in range(1, step + 1) if (size - n) % step == 0) for size, step in zip(sizes, self.strides)
        )
        return [self.halves(max(span - last, 0)) for span, last in zip(self.spans, lasts)]

    def function(self, name: str) -> Callable[..., Any]:
        """The function in `nn` for this many axes, such as `conv2d` for "conv"."""
        if not 1 <= self.rank <= 3:
            raise Unsupported(f"Treadle's {name} works over 1 to 3 axes, and not {self.rank}.")
        return getattr(nn, f"{name}{self.rank}d")


def too_many_axes(form: Form) -> str | None:
    rank = max(len(form.attributes.get("kernel_shape", ())), *((rank or 0) - 2 for rank in form.ranks))
    return f"{rank} spatial axes" if rank > 3 else None
