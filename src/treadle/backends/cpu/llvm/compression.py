"""Moving the lanes of a vector that a mask picks to one end, with no branch."""

from __future__ import annotations

from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.values import Value, intrinsic_suffix
from treadle.ir.dtypes import int32, uint8


def count_set(mask: Value) -> Value:
    """How many lanes of a mask are set, as an int64."""
    bits = mask.bits()
    return Value(mask.function, mask.function.external("llvm.ctpop.i64", bits.type, [bits]), bits.dtype)


def moved_back(vector: Value, mask: Value) -> Value:
    """The lanes that are not in the mask, in their order, and then those that are, in any order.

    AVX-512 has an instruction for it. Narrower vectors are permuted, by a table that has a row for each mask.
    """
    nbytes = vector.lanes * vector.dtype.itemsize
    if nbytes >= 64:
        chosen = _compressed(vector, mask, vector)
        return _compressed(vector, ~mask, chosen.shuffle(chosen, range(vector.lanes)[::-1]))
    units = vector.regrouped(int32 if nbytes == 32 else uint8)  # what `vpermd` moves, or `pshufb` and `tbl`
    row = _permutations(vector, units.lanes) + mask.bits() * units.lanes
    return _permuted(units, row.load(units.lanes).cast(units.dtype)).regrouped(vector.dtype)


def _compressed(vector: Value, mask: Value, rest: Value) -> Value:
    name = f"llvm.experimental.vector.compress.{intrinsic_suffix(vector.dtype, vector.lanes)}"
    compressed = vector.function.external(name, vector.type, [vector, mask, rest])
    return Value(vector.function, compressed, vector.dtype, vector.lanes)


def _permutations(vector: Value, units: int) -> Pointer:
    """For each mask, where each of the vector's `units` equal pieces comes from."""
    lanes, declarations = vector.lanes, vector.function.module.declarations
    name, width = f"@permutations{lanes}x{units}", units // lanes
    if name not in declarations:
        orders = (sorted(range(lanes), key=lambda lane: mask >> lane & 1) for mask in range(1 << lanes))
        table = [f"i8 {lane * width + unit}" for order in orders for lane in order for unit in range(width)]
        declarations[name] = f"{name} = private constant [{len(table)} x i8] [{', '.join(table)}], align 64"
    return Pointer(vector.function, name, uint8)


def _permuted(vector: Value, sources: Value) -> Value:
    """A shuffle by computed lanes. LLVM has no such instruction, but it knows this pattern for one."""
    result = vector
    for lane in range(vector.lanes):
        result = result.emit(f"insertelement {result}, {vector.lane(sources.lane(lane))}, i64 {lane}")
    return result
