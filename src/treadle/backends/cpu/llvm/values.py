"""Typed values in generated code, whose operators emit LLVM instructions.

A value is a scalar or a vector, and a scalar is broadcast when it meets a vector. A vector may be wider than a
register: LLVM splits it, which is how loops here are unrolled. Narrow floats exist only in memory, and are float32 in
registers. Arithmetic on known sizes is done at once, since LLVM's middle end does not run.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treadle.backends.number_formats import bfloat16_bits, from_bfloat16_bits, rounded_to_odd
from treadle.ir.dtypes import (
    KIND,
    UNSIGNED,
    DType,
    Number,
    accumulator,
    bfloat16,
    bool_,
    complex_dtype,
    float16,
    float32,
    float64,
    int32,
    int64,
    is_complex,
    is_narrow,
    real_dtype,
    uint8,
    uint16,
)
from treadle.ir.loops.scalar import Scalar

if TYPE_CHECKING:
    from treadle.backends.cpu.llvm.builder import Function
    from treadle.backends.cpu.llvm.pointers import Pointer

_FLOAT_TYPES = {float16: "half", float32: "float", float64: "double"}

#: For each operation, the instruction on floats, signed integers, unsigned integers and booleans.
_BINARY = {
    "add": ("fadd", "add", "add", "or"),
    "sub": ("fsub", "sub", "sub", ""),
    "mul": ("fmul", "mul", "mul", "and"),
    "div": ("fdiv", "sdiv", "udiv", ""),
    "rem": ("", "srem", "urem", ""),
    "shl": ("", "shl", "shl", ""),
    "shr": ("", "ashr", "lshr", ""),
    **{name: ("", name, name, name) for name in ("and", "or", "xor")},
}
_COMPARISONS = {
    "eq": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
    **{c: (f"fcmp o{c}", f"icmp s{c}", f"icmp u{c}", f"icmp u{c}") for c in ("lt", "le", "gt", "ge")},
}
_INTRINSICS = {"abs": "fabs"} | {
    name: name for name in ("fma", "fmuladd", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}
#: The operations on known sizes that Python does as LLVM would.
_FOLDED = {"and": operator.and_} | {name: getattr(operator, name) for name in ("add", "sub", "mul", *_COMPARISONS)}


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    element = _FLOAT_TYPES.get(dtype) or ("i1" if dtype is bool_ else f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def intrinsic_suffix(dtype: DType, lanes: int) -> str:
    """The type as it is spelled in an intrinsic's name."""
    element = f"{'f' if dtype in _FLOAT_TYPES else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


class Value(Scalar):
    #: If it was widened from a narrow float, that dtype and those bits, so that it need not be rounded to be stored.
    widened_from: tuple[DType, Value] | None = None
    #: Its value, if it is a literal int64 or boolean.
    known: int | None = None

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.function = function
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = llvm_type(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @staticmethod
    def of(function: Function, value: Number, dtype: DType) -> Value:
        dtype = accumulator(dtype)
        if is_complex(dtype):
            return Pair(*(Value.of(function, part, real_dtype(dtype)) for part in (value.real, value.imag)))
        value = value.real
        if KIND[dtype] == "f":
            text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            text = str(bool(value)).lower() if dtype is bool_ else str((int(value) + half) % (2 * half) - half)
        literal = Value(function, text, dtype)
        literal.known = int(bool(value)) if dtype is bool_ else int(text) if dtype is int64 else None
        return literal

    @staticmethod
    def lane_numbers(function: Function, lanes: int, dtype: DType = int64) -> Value:
        numbers = ", ".join(f"{llvm_type(dtype)} {lane}" for lane in range(lanes))
        return Value(function, f"<{numbers}>" if lanes > 1 else "0", dtype, lanes)

    @property
    def parts(self) -> tuple[Value, ...]:
        """The registers that it takes."""
        return (self,)

    @staticmethod
    def of_parts(*parts: Value) -> Value:
        return Pair(*parts) if len(parts) == 2 else parts[0]

    def literal(self, value: Number, dtype: DType | None = None) -> Value:
        return Value.of(self.function, value, self.dtype if dtype is None else dtype)

    def coerce(self, other: Value | Number) -> Value:
        return other if isinstance(other, Value) else self.literal(other)

    def emit(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        """Emit an instruction. Its result has this value's dtype and lanes, unless others are given."""
        dtype = self.dtype if dtype is None else dtype
        return Value(self.function, self.function.compute(instruction), dtype, lanes or self.lanes)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes met {lanes}"
        if not self.name.startswith("%"):
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        first = self.emit(f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i64 0", lanes=lanes)
        return first.emit(f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer")

    def apply(self, op: str, *others: Value | Number) -> Value:
        operands = [self, *map(self.coerce, others)]
        assert all(x.dtype is self.dtype for x in operands), f"{op} of {[x.dtype for x in operands]}"
        if op in _FOLDED and self.dtype is int64 and self.known is not None and operands[1].known is not None:
            return self.literal(_FOLDED[op](self.known, operands[1].known), bool_ if op in _COMPARISONS else int64)
        lanes = max(x.lanes for x in operands)
        x, *rest = operands = [x.spread(lanes) for x in operands]
        if op == "complex":
            return Pair(*operands)
        if isinstance(x, Pair):
            return x.function.module.library.complex[op](*operands)
        kind = "fiub".index(KIND[self.dtype])
        if op in _BINARY:
            return x.emit(f"{_BINARY[op][kind]} {x}, {rest[0].name}")
        if op in _COMPARISONS:
            return x.emit(f"{_COMPARISONS[op][kind]} {x}, {rest[0].name}", bool_)
        if op == "neg":
            return x.emit(f"fneg {x}") if KIND[x.dtype] == "f" else 0 - x
        if op == "abs" and KIND[x.dtype] != "f":
            return (x < 0).select(-x, x) if KIND[x.dtype] == "i" else x
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{intrinsic_suffix(x.dtype, lanes)}"
            return Value(x.function, x.function.external(name, x.type, operands), x.dtype, lanes)
        return x.function.module.library.real[op](*operands)

    def select(self, if_true: Value | Number, if_false: Value | Number) -> Value:
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        choices = [typed.coerce(if_true), typed.coerce(if_false)]
        lanes = max(self.lanes, *(choice.lanes for choice in choices))
        if self.known is not None:
            return choices[not self.known].spread(lanes)
        pairs = zip(*(choice.spread(lanes).parts for choice in choices))
        return Value.of_parts(*(x.emit(f"select {self.spread(lanes)}, {x}, {y}") for x, y in pairs))

    def branch(self, then: Callable[[], Sequence[Value]], otherwise: Sequence[Value]) -> Sequence[Value]:
        return self.function.branch_lanes(self, then, otherwise)

    def iterate(self, step: Callable[..., Sequence[Value]], state: Sequence[Value], limit: int) -> Sequence[Value]:
        return self.function.iterate_lanes(self, step, state, limit)

    def _convert(self, instruction: str, dtype: DType) -> Value:
        return self.emit(f"{instruction} {self} to {llvm_type(dtype, self.lanes)}", dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self._convert("bitcast", dtype)

    def regrouped(self, dtype: DType) -> Value:
        """The same bits as a vector of another dtype, which may have another number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self if dtype is self.dtype else self.emit(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def cast(self, dtype: DType) -> Value:
        if is_narrow(dtype):
            return self.to_memory(dtype).from_memory(dtype)
        if dtype is self.dtype:
            return self
        source, target, growth = KIND[self.dtype], KIND[dtype], dtype.itemsize - self.dtype.itemsize
        if target == "b":
            return self.ne(0)
        if target == "c":
            real, *imag = (part.cast(real_dtype(dtype)) for part in self.parts)
            return Pair(real, imag[0] if imag else real.literal(0))
        if source == target == "f":
            return self._convert("fpext" if growth > 0 else "fptrunc", dtype)
        if target == "f":
            return self._convert("sitofp" if source == "i" else "uitofp", dtype)
        if source == "f":
            types = f"{intrinsic_suffix(dtype, self.lanes)}.{intrinsic_suffix(self.dtype, self.lanes)}"
            name = f"llvm.fpto{'s' if target == 'i' else 'u'}i.sat.{types}"
            converted = self.function.external(name, llvm_type(dtype, self.lanes), [self])
            return Value(self.function, converted, dtype, self.lanes)
        if growth > 0 or source == "b":
            return self._convert("sext" if source == "i" else "zext", dtype)
        return self._convert("trunc" if growth else "bitcast", dtype)

    def to_memory(self, dtype: DType) -> Value:
        """The bits that an array of `dtype` holds for this value."""
        if self.widened_from and self.widened_from[0] is dtype:
            return self.widened_from[1]
        if dtype is float16:
            return rounded_to_odd(self)._convert("fptrunc", float16).bitcast(uint16)
        if dtype is bfloat16:
            return bfloat16_bits(self)
        return self.cast(uint8) if dtype is bool_ else self

    def from_memory(self, dtype: DType) -> Value:
        if not is_narrow(dtype):
            return self.ne(0) if dtype is bool_ else self
        wide = self.bitcast(float16)._convert("fpext", float32) if dtype is float16 else from_bfloat16_bits(self)
        wide.widened_from = dtype, self
        return wide

    def from_word(self, dtype: DType) -> Value:
        """The element whose bits are the lowest of this int64."""
        bits = self.cast(UNSIGNED[dtype.itemsize])
        return bits.from_memory(dtype) if is_narrow(dtype) or dtype is bool_ else bits.bitcast(dtype)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """A vector of the chosen `lanes`, which index this vector concatenated with `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        choice = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.emit(f"shufflevector {self}, {other}, <{len(lanes)} x i32> <{choice}>", lanes=len(lanes))

    def halves(self) -> tuple[Value, Value]:
        half = self.lanes // 2
        return self.shuffle(self, range(half)), self.shuffle(self, range(half, self.lanes))

    def folded(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """The lanes combined, half with half, until this many are left."""
        return self if self.lanes == lanes else combine(*self.halves()).folded(combine, lanes)

    def lane(self, position: Value | int) -> Value:
        if self.lanes == 1:
            return self
        return self.emit(f"extractelement {self}, {self.function.word(position)}", lanes=1)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        bits = self.function.compute(f"bitcast {self} to i{self.lanes}")
        return self.emit(f"icmp ne i{self.lanes} {bits}, 0", lanes=1)

    def bits(self) -> Value:
        """The lanes of a mask as the bits of an int64, the first lowest."""
        packed = self.function.compute(f"bitcast {self} to i{self.lanes}")
        return self.emit(f"zext i{self.lanes} {packed} to i64", int64, 1)

    def trailing_zeros(self) -> Value:
        """The number of the lowest bit that is set, in a scalar that is not zero."""
        name = f"llvm.cttz.{intrinsic_suffix(self.dtype, 1)}"
        return Value(self.function, self.function.external(name, self.type, [self, "i1 true"]), self.dtype)

    def first_lanes(self, lanes: int) -> Value:
        """A mask of `lanes` lanes, of which the first `self` are set. That int64 may be negative, or exceed `lanes`."""
        return Prefix(self.at_most(lanes).at_least(0), lanes)

    def is_within(self, extent: Value) -> Value:
        """Whether this integer is in `range(extent)`, by one comparison."""
        return self.emit(f"icmp ult {self}, {extent.name}", bool_)

    def pointer(self, dtype: DType) -> Pointer:
        return self.function.pointer_at(self, dtype)


class Prefix(Value):
    """A mask of which the first `count` lanes are set, and no others."""

    def __init__(self, count: Value, lanes: int) -> None:
        mask = Value.lane_numbers(count.function, lanes, int32) < count.function.hidden(count).cast(int32)
        super().__init__(mask.function, mask.name, bool_, lanes)
        self.count = count


def both(mask: Value | None, guard: Value | None) -> Value | None:
    """The lanes that a mask and a guard leave, either of which may be absent. A prefix stays one if it can."""
    if mask is None or guard is None:
        return guard if mask is None else mask
    if isinstance(mask, Prefix) and isinstance(guard, Prefix):
        return Prefix(mask.count.at_most(guard.count), mask.lanes)
    return (
        Prefix(guard.select(mask.count, 0), mask.lanes)
        if isinstance(mask, Prefix) and guard.lanes == 1
        else mask & guard
    )


class Pair(Value):
    """A complex value, whose real and imaginary parts have a register each."""

    def __init__(self, real: Value, imag: Value) -> None:
        self.function, self.dtype, self.lanes = real.function, complex_dtype(real.dtype), max(real.lanes, imag.lanes)
        self.real, self.imag = real.spread(self.lanes), imag.spread(self.lanes)

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.real, self.imag

    def spread(self, lanes: int) -> Value:
        return Pair(self.real.spread(lanes), self.imag)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        return Pair(*(own.shuffle(theirs, lanes) for own, theirs in zip(self.parts, other.parts)))
