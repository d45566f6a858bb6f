"""Values as signed integer keys that sort as the values should."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from treadle.backends.cpu.llvm.builder import Variable
from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.backends.cpu.routines.sorting.runs import Run
from treadle.ir.dtypes import KIND, DType


class Order(NamedTuple):
    """How the bits of values are to be compared. These are sizes, so one code serves every dtype of a width."""

    is_float: Value
    is_unsigned: Value
    descending: Value

    @staticmethod
    def flags(dtype: DType, descending: bool) -> list[int]:
        return [int(KIND[dtype] == "f"), int(KIND[dtype] == "u"), int(descending)]


class Coding:
    """From vectors of bits to keys, and back. Both zeros have the key of 0.0, and every NaN that of the usual one."""

    def __init__(self, order: Order, dtype: DType, lanes: int) -> None:
        floats, unsigned, descending = (-flag.cast(dtype) for flag in order)
        self._sign, self._lanes = int(np.iinfo(dtype).min), lanes
        infinity, self._nan = map(int, np.array([np.inf, np.nan], f"f{dtype.itemsize}").view(dtype))
        largest = order.is_float.ne(0).select(floats.literal(infinity), ~self._sign)
        flip = (unsigned & self._sign) ^ descending
        masks = floats, ~(floats & self._sign), largest, flip
        self._floats, self._magnitude, self._largest, self._flip = (mask.spread(lanes) for mask in masks)
        self.is_identity, self.zero_key, self.nan_key = (floats | flip).eq(0), flip, flip ^ self._nan

    def keys(self, bits: Value) -> Value:
        magnitude, negative = bits & self._magnitude, self._negative(bits)
        return (magnitude > self._largest).select(self._nan, (magnitude ^ negative) - negative) ^ self._flip

    def bits(self, keys: Value) -> Value:
        signed = keys ^ self._flip
        negative = self._negative(signed)
        return ((signed ^ negative) - negative) | (negative & self._sign)

    def encode(self, values: Pointer, target: Pointer, size: Value) -> Value:
        """Store the keys of some values. The result is whether any is lossy: -0.0, or an unusual NaN."""
        lost = Variable(self._flip.literal(0).spread(self._lanes))

        def convert(bits: Value) -> Value:
            keys = self.keys(bits)
            signed = keys ^ self._flip
            lost.set(lost.get() | (signed < 0).select(0, signed ^ bits))  # only a negative key differs by design
            return keys

        Run(values, size, self._lanes).copy(target, convert)
        return lost.get().ne(0).any()

    def _negative(self, bits: Value) -> Value:
        return -(bits < 0).cast(bits.dtype) & self._floats
