"""Comparisons, and operations on bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import KIND, UNSIGNED, bool_
from treadle.ir.loops.scalar import Scalar
from treadle.primitives.elementwise import Elementwise


def _comparison(name: str, numpy: Callable[..., Any], kinds: str = "biuf") -> Elementwise:
    return Elementwise(name, numpy, lambda x, y: x.apply(name, y), None, None, kinds=kinds, result=bool_)


def _bitwise(name: str, numpy: Callable[..., Any]) -> Elementwise:
    return Elementwise(name, numpy, lambda x, y: x.apply(name, y), None, None, kinds="biu")


def _fits(count: Scalar) -> Scalar:
    """Whether a shift is by less than the width. A longer or a negative one shifts everything out."""
    return count.bitcast(UNSIGNED[count.dtype.itemsize]) < 8 * count.dtype.itemsize


def _shift_left(x: Scalar, count: Scalar) -> Scalar:
    return _fits(count).select(x << _fits(count).select(count, 0), 0)


def _shift_right(x: Scalar, count: Scalar) -> Scalar:
    shifted = x >> _fits(count).select(count, 8 * x.dtype.itemsize - 1)
    return shifted if KIND[x.dtype] == "i" else _fits(count).select(shifted, 0)


eq = _comparison("eq", np.equal, "biufc")
ne = _comparison("ne", np.not_equal, "biufc")
lt = _comparison("lt", np.less)
le = _comparison("le", np.less_equal)
gt = _comparison("gt", np.greater)
ge = _comparison("ge", np.greater_equal)

and_ = _bitwise("and", np.bitwise_and)
or_ = _bitwise("or", np.bitwise_or)
xor = _bitwise("xor", np.bitwise_xor)
not_ = Elementwise("not", np.invert, lambda x: ~x, None, kinds="biu")
shift_left = Elementwise("shift_left", np.left_shift, _shift_left, None, None, kinds="iu", neutral=0)
shift_right = Elementwise("shift_right", np.right_shift, _shift_right, None, None, kinds="iu", neutral=0)
