"""The arithmetic of each microkernel. Its operands are *words*: as many elements as fit one lane of its accumulator."""

from __future__ import annotations

import operator
from functools import reduce

from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value, llvm_type
from treadle.compiler.routines.microkernels import Microkernel
from treadle.ir.dtypes import DType, bfloat16, float32, int16, int32, is_float, uint8, uint16, uint32


def word_dtype(kernel: Microkernel) -> DType:
    return kernel.operand if kernel.depth == 1 else uint32


def load_elements(kernel: Microkernel, source: Pointer, count: int, mask: Value | None = None) -> Value:
    """Elements of any dtype as the microkernel's operands. Those of bfloat16 pairs stay bits."""
    if kernel.operand is bfloat16:
        return source.of(uint16).load(count, mask)
    return source.load(count, mask).cast(kernel.operand)


def load_words(kernel: Microkernel, source: Pointer, lanes: int, valid: Value | None = None) -> Value:
    """A vector of words from consecutive elements, of which only the first `valid` are read."""
    count = lanes * kernel.depth
    elements = load_elements(kernel, source, count, None if valid is None else valid.first_lanes(count))
    return elements.regrouped(word_dtype(kernel))


def multiply_add(kernel: Microkernel, a: Value, b: Value, total: Value) -> Value:
    """`total` plus, in each lane, the dot product of two words."""
    if kernel.depth == 1:
        return a.apply("fmuladd", b, total) if is_float(total.dtype) else a * b + total
    if kernel.operand is bfloat16:
        return _bfloat16_dot(a, b, total)
    if kernel.operand is int16:
        return total + _pair_products(a.regrouped(int16), b.regrouped(int16))
    x, y, bits = a.regrouped(kernel.operand), b.regrouped(kernel.right), 32 * a.lanes
    if x.dtype is uint8:  # x86 takes the unsigned bytes first
        x, y = y, x
    if not _has(a, kernel.feature):
        return total + _neighbours_added(x.cast(total.dtype) * y.cast(total.dtype), kernel.depth)
    if kernel.feature == "pmaddubsw":  # which would saturate, if `b` had more than 7 bits
        name = "llvm.x86.avx512.pmaddubs.w.512" if bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
        return total + _intrinsic(name, int16, y, x)
    name = f"llvm.x86.avx512.vpdpbusd.{bits}" if kernel.feature == "vnni" else "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return _intrinsic(name, int32, total, y, x)


def widened_sums(sums: Value) -> Value:
    """One sum for each word, where a microkernel keeps two of 16 bits."""
    return sums if sums.dtype is not int16 else _pair_products(sums, sums.literal(1).spread(sums.lanes))


def _pair_products(x: Value, y: Value) -> Value:
    if _has(x, "pmaddubsw"):
        return _intrinsic("llvm.x86.avx512.pmaddw.d.512" if x.lanes == 32 else "llvm.x86.avx2.pmadd.wd", int32, x, y)
    return _neighbours_added(x.cast(int32) * y.cast(int32), 2)


def _has(vector: Value, feature: str | None) -> bool:
    """Whether the processor has these instructions for such a vector. A test's machine may not be the host."""
    module = vector.function.module
    return feature in module.dot_products and vector.lanes * vector.dtype.itemsize == module.vector_bytes


def _intrinsic(name: str, dtype: DType, *operands: Value) -> Value:
    f, lanes = operands[0].function, operands[0].function.module.vector_bytes // dtype.itemsize
    return Value(f, f.external(name, llvm_type(dtype, lanes), operands), dtype, lanes)


def _neighbours_added(vector: Value, count: int) -> Value:
    return reduce(operator.add, (vector.shuffle(vector, range(first, vector.lanes, count)) for first in range(count)))


def _bfloat16_dot(a: Value, b: Value, total: Value) -> Value:
    f, lanes = total.function, total.lanes
    if "bf16" not in f.module.dot_products:  # a machine other than the host
        for x, y in (a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16):
            total = x.bitcast(float32).apply("fmuladd", y.bitcast(float32), total)
        return total
    pairs = f"<{2 * lanes} x bfloat>"
    operands = [f"{pairs} {f.compute(f'bitcast {words} to {pairs}')}" for words in (a, b)]
    name = f.external(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", total.type, [total, *operands])
    return Value(f, name, float32, lanes)
