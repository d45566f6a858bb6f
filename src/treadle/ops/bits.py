"""Reading the same bytes as another dtype. They are in little-endian order."""

from __future__ import annotations

from functools import reduce

from treadle.core.array import Array, Operand, wrap
from treadle.core.convert import as_node, stack_nodes
from treadle.ir import dtypes
from treadle.ir.dtypes import UNSIGNED, DType, bfloat16, bool_, float16, float32, int32, uint16, uint32
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Symbolic
from treadle.ops.arguments import ArrayLike, DTypeLike, as_dtype, sizes_of
from treadle.primitives import elementwise
from treadle.primitives.arithmetic import abs_, mul, sub
from treadle.primitives.complex import complex_, imag, real
from treadle.primitives.elementwise import add, cast, select
from treadle.primitives.logic import and_, lt, or_, shift_left, shift_right
from treadle.primitives.views import iota, reshape, slice_

__all__ = ["bitcast"]

# A float32 has 13 more bits of fraction than a float16, and an exponent that is larger by 127 - 15. For infinities
# and NaN, whose exponent is all ones, it is larger by 255 - 31.
_EXTRA_BITS = 13
_FINITE_OFFSET, _INFINITE_OFFSET = (127 - 15) << 10, (255 - 31) << 10
_HALF_SIGN, _HALF_INFINITY, _HALF_LEAST_NORMAL, _HALF_LEAST = 0x8000, 0x7C00, 0x0400, 2.0**-24


def bitcast(x: ArrayLike, /, dtype: DTypeLike) -> Array:
    """The bits of each element as another dtype, as in JAX's `bitcast_convert_type`.

    A narrower dtype adds a last axis for the pieces of an element, and a wider one takes that axis away.
    """
    node, dtype = as_node(x), as_dtype(dtype)
    if (pieces := dtype.itemsize // node.dtype.itemsize) <= 1:
        node = reshape(node, (*node.shape, 1))
    elif sizes_of(node)[-1:] != (pieces,):
        raise ShapeError(
            f"bitcast needs a last axis of {pieces} to read {node.dtype} as {dtype}, but got the shape {node.shape}. "
            f"To shorten that axis instead, use x.view(dtype).{here()}"
        )
    node = _reinterpreted(node, dtype)
    return wrap(reshape(node, node.shape[:-1]) if pieces else node)


def view(self: Operand, /, dtype: DTypeLike, *sizes: int) -> Array:
    """The same bytes as another dtype, as a new array. If that has another width, the last axis changes its size."""
    if sizes or isinstance(dtype, int | tuple | list | Symbolic):
        raise DTypeError(f"As in NumPy, view needs a dtype, but got a shape. Use x.reshape(shape).{here()}")
    node, dtype = as_node(self), as_dtype(dtype)
    if dtype.itemsize == node.dtype.itemsize:
        return bitcast(wrap(node), dtype)
    pieces = max(dtype.itemsize // node.dtype.itemsize, 1)
    if not node.shape or sizes_of(node)[-1] % pieces:
        needed = f"a last axis that is a multiple of {pieces}" if pieces > 1 else "an axis"
        raise ShapeError(
            f"view needs {needed} to read {node.dtype} as {dtype}, but got the shape {node.shape}.{here()}"
        )
    return wrap(_reinterpreted(node, dtype))


def _reinterpreted(x: Node, dtype: DType) -> Node:
    """The bytes of the last axis as `dtype`. Between complex numbers and their parts, derivatives pass through."""
    if x.dtype is dtype:
        return x
    if dtypes.is_complex(x.dtype):
        return _reinterpreted(_merged(stack_nodes([real(x), imag(x)], len(x.shape))), dtype)
    if dtypes.is_complex(dtype):
        return complex_(*_dealt(_reinterpreted(x, dtypes.real_dtype(dtype)), 2))
    return _from_bits(_regrouped(_bits(x), UNSIGNED[dtype.itemsize]), dtype)


def _merged(x: Node) -> Node:
    """The last two axes as one."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _dealt(x: Node, count: int) -> list[Node]:
    """`x[..., n::count]` for each `n`."""
    groups = reshape(x, (*x.shape[:-1], x.shape[-1] // count, count))
    return [reshape(slice_.along(groups, len(x.shape), n, 1), groups.shape[:-1]) for n in range(count)]


def _regrouped(bits: Node, dtype: DType) -> Node:
    """Split or join unsigned integers along the last axis, to give those of another width."""
    old, new = 8 * bits.dtype.itemsize, 8 * dtype.itemsize
    if new < old:
        shifts = cast.to(mul(iota(old // new), new), bits.dtype)
        return _merged(cast.to(shift_right(reshape(bits, (*bits.shape, 1)), shifts), dtype))
    if new > old:
        pieces = _dealt(bits, new // old)
        return reduce(or_, [shift_left(cast.to(piece, dtype), n * old) for n, piece in enumerate(pieces)])
    return bits


def _bits(x: Node) -> Node:
    """The bits as unsigned integers. A narrow float is a float32 in a register, so its bits are found from those."""
    if not dtypes.is_narrow(x.dtype):
        return (cast if x.dtype is bool_ else elementwise.bitcast).to(x, UNSIGNED[x.dtype.itemsize])
    single = cast.to(x, float32)
    top = shift_right(elementwise.bitcast.to(single, uint32), 16)
    if x.dtype is bfloat16:
        return cast.to(top, uint16)
    size = abs_(single)
    shifted = shift_right(elementwise.bitcast.to(size, int32), _EXTRA_BITS)
    normal = select(lt(size, 2.0**16), sub(shifted, _FINITE_OFFSET), sub(shifted, _INFINITE_OFFSET))
    subnormal = cast.to(mul(size, 1 / _HALF_LEAST), int32)
    magnitude = select(lt(size, _HALF_LEAST_NORMAL * _HALF_LEAST), subnormal, normal)
    return or_(cast.to(magnitude, uint16), cast.to(and_(top, _HALF_SIGN), uint16))


def _from_bits(bits: Node, dtype: DType) -> Node:
    """The inverse of `_bits`."""
    if not dtypes.is_narrow(dtype):
        return (cast if dtype is bool_ else elementwise.bitcast).to(bits, dtype)
    bits = cast.to(bits, uint32)
    single = shift_left(bits, 16)
    if dtype is float16:
        size = and_(bits, _HALF_SIGN - 1)
        normal = select(lt(size, _HALF_INFINITY), add(size, _FINITE_OFFSET), add(size, _INFINITE_OFFSET))
        subnormal = elementwise.bitcast.to(mul(cast.to(size, float32), _HALF_LEAST), uint32)
        magnitude = select(lt(size, _HALF_LEAST_NORMAL), subnormal, shift_left(normal, _EXTRA_BITS))
        single = or_(magnitude, and_(single, _HALF_SIGN << 16))
    return cast.to(elementwise.bitcast.to(single, float32), dtype)
