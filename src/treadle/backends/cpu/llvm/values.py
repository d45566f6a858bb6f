"""Typed values and pointers in generated code, whose operators emit LLVM instructions.

A value is a scalar or a vector, and a scalar is broadcast when it meets a vector. A vector may be wider than a
register: LLVM splits it, which is how loops here are unrolled. Narrow floats exist only in memory, and are float32 in
registers.
"""

from __future__ import annotations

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

#: The size of a cache line, which is what a prefetch brings.
LINE_BYTES = 64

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


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    element = _FLOAT_TYPES.get(dtype) or ("i1" if dtype is bool_ else f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(dtype: DType, lanes: int) -> str:
    """The type as it is spelled in an intrinsic's name."""
    element = f"{'f' if dtype in _FLOAT_TYPES else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


class Value(Scalar):
    #: If it was widened from a narrow float, that dtype and those bits, so that it need not be rounded to be stored.
    widened_from: tuple[DType, Value] | None = None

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
        return Value(function, text, dtype)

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
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(x.dtype, lanes)}"
            return Value(x.function, x.function.external(name, x.type, operands), x.dtype, lanes)
        return x.function.module.library.real[op](*operands)

    def select(self, if_true: Value | Number, if_false: Value | Number) -> Value:
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        choices = [typed.coerce(if_true), typed.coerce(if_false)]
        lanes = max(self.lanes, *(choice.lanes for choice in choices))
        pairs = zip(*(choice.spread(lanes).parts for choice in choices))
        return Value.of_parts(*(x.emit(f"select {self.spread(lanes)}, {x}, {y}") for x, y in pairs))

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
            types = f"{_suffix(dtype, self.lanes)}.{_suffix(self.dtype, self.lanes)}"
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

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined into one, half with half."""
        return self if self.lanes == 1 else combine(*self.halves()).folded(combine)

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
        name = f"llvm.cttz.{_suffix(self.dtype, 1)}"
        return Value(self.function, self.function.external(name, self.type, [self, "i1 true"]), self.dtype)

    def first_lanes(self, lanes: int) -> Value:
        """A mask of `lanes` lanes, of which the first `self` are set. That int64 may be negative, or exceed `lanes`."""
        return Value.lane_numbers(self.function, lanes, int32) < self.at_most(lanes).at_least(0).cast(int32)

    def is_within(self, extent: Value) -> Value:
        """Whether this integer is in `range(extent)`, by one comparison."""
        return self.emit(f"icmp ult {self}, {extent.name}", bool_)

    def pointer(self, dtype: DType) -> Pointer:
        return Pointer(self.function, self.function.compute(f"inttoptr {self} to ptr"), dtype)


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


class Pointer:
    """The address of an element, or a vector of such addresses."""

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.function = function
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = "ptr" if lanes == 1 else f"<{lanes} x ptr>"
        self._held = uint16 if is_narrow(dtype) else uint8 if dtype is bool_ else dtype

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, elements: Value | int) -> Pointer:
        offset = self.function.word(elements)
        name = self.function.compute(f"getelementptr [{self.dtype.itemsize} x i8], {self}, {offset}")
        return Pointer(self.function, name, self.dtype, max(self.lanes, offset.lanes))

    def __getitem__(self, position: Value | int) -> Value:
        return (self + position).load()

    def __setitem__(self, position: Value | int, value: Value | Number) -> None:
        (self + position).store(value if isinstance(value, Value) else self.function.constant(value, self.dtype))

    def of(self, dtype: DType) -> Pointer:
        """The same address, as that of another dtype."""
        return Pointer(self.function, self.name, dtype, self.lanes)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.function, self.function.compute(f"select {condition}, {self}, {otherwise}"), self.dtype)

    def address(self) -> Value:
        return Value(self.function, self.function.compute(f"ptrtoint {self} to i64"), int64)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Load consecutive elements, or gather one from each address. Masked-off lanes are zero, and access nothing."""
        function, held, lanes = self.function, self._held, max(lanes, self.lanes)
        if is_complex(held):
            if self.lanes > 1 or lanes == 1:
                return Pair(*((self._of_parts() + part).load(lanes, mask) for part in (0, 1)))
            both = self._of_parts().load(2 * lanes, _for_both_parts(mask, lanes))
            return Pair(*(both.shuffle(both, range(part, 2 * lanes, 2)) for part in (0, 1)))
        type_, zero = llvm_type(held, lanes), function.constant(0, held).spread(lanes)
        if mask is None and self.lanes == 1:
            name = function.compute(f"load {type_}, {self}, align {held.itemsize}")
        elif mask is not None and mask.lanes == self.lanes == 1:
            place = self.where(mask, function.zeros(held, lanes))
            name = function.compute(f"load {type_}, {place}, align {held.itemsize}")
        else:
            name = function.external(self._masked("load", "gather", lanes), type_, [*self._with(mask, lanes), zero])
        return Value(function, name, held, lanes).from_memory(self.dtype)

    def load_every(self, stride: int, lanes: int, mask: Value | None = None) -> Value:
        """Elements that are a small stride apart, from the few vectors that cover them and no more."""
        wanted = [lane * stride for lane in range(lanes)]
        starts = sorted({min(start, max(wanted) + 1 - lanes) for start in range(min(wanted), max(wanted) + 1, lanes)})
        value, never = None, self.function.constant(False, bool_).spread(lanes)
        for start in starts:
            owners = [wanted.index(at) if at in wanted else lanes for at in range(start, start + lanes)]
            piece = (self + start).load(lanes, mask if mask is None or mask.lanes == 1 else mask.shuffle(never, owners))
            chosen = [lanes + at - start if start <= at < start + lanes else lane for lane, at in enumerate(wanted)]
            value = (piece if value is None else value).shuffle(piece, chosen)
        assert value is not None
        return value

    def store(self, value: Value, mask: Value | None = None) -> None:
        """Store consecutive elements, or scatter one to each address. Where addresses repeat, the last lane wins."""
        if isinstance(value, Pair):
            if self.lanes > 1 or value.lanes == 1:
                for position, part in enumerate(value.parts):
                    (self._of_parts() + position).store(part, mask)
            else:
                self._of_parts().store(zipped(value.parts), _for_both_parts(mask, value.lanes))
            return
        bits = value.to_memory(self.dtype).spread(max(value.lanes, self.lanes))
        if mask is None and self.lanes == 1:
            self.function.do(f"store {bits}, {self}, align {self._held.itemsize}")
        else:
            arguments = [bits, *self._with(mask, bits.lanes)]
            self.function.external(self._masked("store", "scatter", bits.lanes), "void", arguments)

    def _of_parts(self) -> Pointer:
        return self.of(real_dtype(self.dtype))

    def _masked(self, consecutive: str, scattered: str, lanes: int) -> str:
        kind, addresses = (consecutive, "p0") if self.lanes == 1 else (scattered, f"v{lanes}p0")
        return f"llvm.masked.{kind}.{_suffix(self._held, lanes)}.{addresses}"

    def _with(self, mask: Value | None, lanes: int) -> list[Value | Pointer]:
        return [self, (self.function.constant(True, bool_) if mask is None else mask).spread(lanes)]

    def prefetch(self, *, for_writing: bool = False, level: int = 1) -> None:
        """Ask for this address's line in the cache of this level."""
        hints = [f"i32 {int(for_writing)}", f"i32 {4 - level}", "i32 1"]
        self.function.external("llvm.prefetch.p0", "void", [self, *hints])

    def atomic_load(self) -> Value:
        return Value(self.function, self.function.compute(f"load atomic i64, {self} seq_cst, align 8"), int64)

    def atomic_store(self, value: Value | int) -> None:
        self.function.do(f"store atomic {self.function.word(value)}, {self} seq_cst, align 8")

    def atomic(self, operation: str, value: Value | int) -> Value:
        """Apply "add" or "xchg", and give the old value."""
        operand = self.function.word(value)
        return operand.emit(f"atomicrmw {operation} {self}, {operand} seq_cst")


def zipped(vectors: Sequence[Value]) -> Value:
    """One or two vectors as one, with the lanes of each in turn."""
    first, last, count = vectors[0], vectors[-1], len(vectors)
    lanes = [lane // count + lane % count * first.lanes for lane in range(count * first.lanes)]
    return first.shuffle(last, lanes) if count > 1 else first


def _for_both_parts(mask: Value | None, lanes: int) -> Value | None:
    return None if mask is None else zipped([mask.spread(lanes)] * 2)


def interleaved(vectors: Sequence[Value]) -> list[Value]:
    """Interleave the vectors into as many others: the first lane of each, then the second lane of each, and so on."""
    count, lanes, mixed = len(vectors), vectors[0].lanes, []
    for start in range(0, count * lanes, lanes):
        sources = [divmod(position, count) for position in range(start, start + lanes)]
        vector = vectors[0].shuffle(vectors[1], [lane + lanes * (part == 1) for lane, part in sources])
        for number in range(2, count):
            chosen = [lanes + lane if part == number else own for own, (lane, part) in enumerate(sources)]
            vector = vector.shuffle(vectors[number], chosen)
        mixed.append(vector)
    return mixed


def transposed(lines: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping the off-diagonal blocks of each size in turn."""
    count, lines = len(lines), list(lines)
    for distance in (1 << bit for bit in range(count.bit_length() - 1)):
        upper = [j + count - distance if j & distance else j for j in range(count)]
        lower = [j + count if j & distance else j + distance for j in range(count)]
        for i in (i for i in range(count) if not i & distance):
            first, second = lines[i], lines[i + distance]
            lines[i], lines[i + distance] = first.shuffle(second, upper), first.shuffle(second, lower)
    return lines
