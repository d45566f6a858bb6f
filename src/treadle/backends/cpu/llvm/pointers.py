"""Typed addresses in generated code, and the loads and stores through them.

The last vector of a row is ragged, and its mask is a `Prefix`. Only AVX-512 has quick masked accesses for every dtype.
AVX masks no element under 4 bytes, and a masked store takes a dozen cycles on AMD's processors. There the prefix is
moved in pieces, one for each bit of its length: 7 elements as 4, 2 and 1. NEON and SSE mask nothing, and LLVM would
branch for each lane. So there, any other mask is first tested for being full, as that of a padded array mostly is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.backends.cpu.llvm.shuffles import joined, zipped, zipped_by_blocks
from treadle.backends.cpu.llvm.values import Pair, Prefix, Value, intrinsic_suffix, llvm_type
from treadle.ir.dtypes import DType, Number, bool_, int64, is_complex, is_narrow, real_dtype, uint8, uint16

if TYPE_CHECKING:
    from treadle.backends.cpu.llvm.builder import Function

#: The size of a cache line, which is what a prefetch brings.
LINE_BYTES = 64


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
        if condition.known is not None:
            return self if condition.known else otherwise.of(self.dtype)
        return Pointer(self.function, self.function.compute(f"select {condition}, {self}, {otherwise}"), self.dtype)

    def lane(self, position: int) -> Pointer:
        """One of a vector of addresses."""
        name = self.function.compute(f"extractelement {self}, i64 {position}") if self.lanes > 1 else self.name
        return Pointer(self.function, name, self.dtype)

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
        if isinstance(mask, Prefix) and self._moves_in_pieces(mask, is_store=False):
            name = self.of(held)._load_pieces(mask).name
        elif mask is None and self.lanes == 1:
            name = function.compute(f"load {type_}, {self}, align {held.itemsize}")
        elif mask is not None and mask.lanes == self.lanes == 1:
            place = self.where(mask, function.zeros(held, lanes))
            name = function.compute(f"load {type_}, {place}, align {held.itemsize}")
        else:

            def masked() -> Value:
                operands = [*self._with(mask, lanes), zero]
                return Value(
                    function, function.external(self._masked("load", "gather", lanes), type_, operands), held, lanes
                )

            name = function.chosen(self._is_full(mask), lambda: self.of(held).load(lanes), masked).name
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
            elif mask is None and value.lanes.bit_count() == 1:
                for half, vector in enumerate(zipped_by_blocks(*value.parts)):
                    (self._of_parts() + half * value.lanes).store(vector)
            else:
                self._of_parts().store(zipped(value.parts), _for_both_parts(mask, value.lanes))
            return
        bits = value.to_memory(self.dtype).spread(max(value.lanes, self.lanes))
        if isinstance(mask, Prefix) and self._moves_in_pieces(mask, is_store=True):
            self.of(bits.dtype)._store_pieces(bits, mask.count)
        elif mask is None and self.lanes == 1:
            self.function.do(f"store {bits}, {self}, align {self._held.itemsize}")
        else:
            arguments = [bits, *self._with(mask, bits.lanes)]
            self.function.either(
                self._is_full(mask),
                lambda: self.of(bits.dtype).store(bits),
                lambda: self.function.external(self._masked("store", "scatter", bits.lanes), "void", arguments),
            )

    def _is_full(self, mask: Value | None) -> Value:
        """Whether to ignore a mask. It is known to be false where masks are quick."""
        if mask is None or self.lanes > 1 or self.function.module.vector_bytes > 16:
            return self.function.constant(False, bool_)
        return ~(~mask).any()

    def _moves_in_pieces(self, mask: Prefix, *, is_store: bool) -> bool:
        vector_bytes, is_power_of_two = self.function.module.vector_bytes, mask.lanes.bit_count() == 1
        is_open_load = not is_store and mask.count.known is None
        is_quick = vector_bytes >= 64 or (vector_bytes == 32 and self._held.itemsize >= 4 and is_open_load)
        return self.lanes == 1 and is_power_of_two and not is_quick

    def _load_pieces(self, mask: Prefix) -> Value:
        """From the shortest piece, which is the last, to the longest. Each goes in front of those so far."""
        function, count, zero = self.function, mask.count, self.function.constant(0, self.dtype)

        def pieces() -> Value:
            rest = zero
            while (width := rest.lanes) < mask.lanes:
                is_there = (count & width).ne(0)
                piece = (self + (count & -2 * width)).load(width, is_there)
                rest = joined(is_there.select(piece, rest), is_there.select(rest, zero))
            return rest

        return function.chosen(count.eq(mask.lanes), lambda: self.load(mask.lanes), pieces)

    def _store_pieces(self, bits: Value, count: Value) -> None:
        def pieces() -> None:
            rest = bits
            while rest.lanes > 1:
                low, high = rest.halves()
                with self.function.when(is_there := (count & low.lanes).ne(0)):
                    (self + (count & -rest.lanes)).store(low)
                rest = is_there.select(high, low)

        self.function.either(count.eq(bits.lanes), lambda: self.store(bits), pieces)

    def _of_parts(self) -> Pointer:
        return self.of(real_dtype(self.dtype))

    def _masked(self, consecutive: str, scattered: str, lanes: int) -> str:
        kind, addresses = (consecutive, "p0") if self.lanes == 1 else (scattered, f"v{lanes}p0")
        return f"llvm.masked.{kind}.{intrinsic_suffix(self._held, lanes)}.{addresses}"

    def _with(self, mask: Value | None, lanes: int) -> list[Value | Pointer]:
        return [self, (self.function.constant(True, bool_) if mask is None else mask).spread(lanes)]

    def prefetch(self, count: int = 1, *, for_writing: bool = False, level: int = 1) -> None:
        """Ask for the lines of this many elements in the cache of this level. A line that they only enter is left."""
        hints = [f"i32 {int(for_writing)}", f"i32 {4 - level}", "i32 1"]
        for offset in range(0, count, LINE_BYTES // self.dtype.itemsize):
            self.function.external("llvm.prefetch.p0", "void", [self + offset if offset else self, *hints])

    def atomic_load(self) -> Value:
        return Value(self.function, self.function.compute(f"load atomic i64, {self} seq_cst, align 8"), int64)

    def atomic_store(self, value: Value | int) -> None:
        self.function.do(f"store atomic {self.function.word(value)}, {self} seq_cst, align 8")

    def atomic(self, operation: str, value: Value | int) -> Value:
        """Apply "add" or "xchg", and give the old value."""
        operand = self.function.word(value)
        return operand.emit(f"atomicrmw {operation} {self}, {operand} seq_cst")


def _for_both_parts(mask: Value | None, lanes: int) -> Value | None:
    if isinstance(mask, Prefix):
        return Prefix(mask.count * 2, 2 * lanes)
    return None if mask is None else zipped([mask.spread(lanes)] * 2)
