"""The arithmetic of each microkernel. Its operands are *words*: as many elements as fit one lane of its accumulator."""

from __future__ import annotations

from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value
from treadle.compiler.routines.microkernels import Microkernel
from treadle.ir.dtypes import DType, bfloat16, float32, is_float, uint16, uint32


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
    # LLVM knows this for pmaddwd, or vpdpwssd.
    x, y = (words.regrouped(kernel.operand).cast(total.dtype) for words in (a, b))
    products = x * y
    even, odd = (products.shuffle(products, range(first, products.lanes, 2)) for first in (0, 1))
    return total + (even + odd)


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
