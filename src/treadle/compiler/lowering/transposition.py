"""Making the reads of a nest consecutive along the loop that a backend will turn into vectors."""

from __future__ import annotations

from dataclasses import replace

from treadle.compiler.stages.stage import Access, Index, Instruction, Nest, Tensor
from treadle.ir.dtypes import is_complex
from treadle.ir.shapes.sizes import hint, product, strides_of

#: Strides that a few loads and shuffles serve.
NEAR_STRIDES = (-1, 2, 3, 4)
#: What is read this many times over is worth a copy in a better order.
_REUSE = 8
#: The elements between which a transposed copy pays even for one reading, as it stays in cache.
_WORTH_TURNING = range(1 << 12, 1 << 20)
_MIN_TILE = 8


def touched(nest: Nest, at: Index) -> int:
    return hint(product(extent for extent, stride in zip(nest.extents, at.strides) if stride != 0))


def is_reused(nest: Nest, position: int) -> bool:
    """Whether an access reads each element many times, and could read a copy instead."""
    return _is_plain(nest, position) and _REUSE * touched(nest, nest.accesses[position].at) <= hint(
        product(nest.extents)
    )


def _is_plain(nest: Nest, position: int) -> bool:
    is_guarded = any(step.kind == "load" and step.detail == position and step.operands for step in nest.body)
    return not (is_guarded or nest.accesses[position].at.loaded)


def _scattered(nest: Nest, axis: int) -> list[int]:
    """The reads whose elements are apart along an axis."""
    return [n for n, (_, at) in enumerate(nest.accesses) if n and at.strides[axis] not in (0, 1)]


def with_consecutive_reads(nest: Nest) -> list[Nest]:
    """The nest, after any that copy its operands into its own order."""
    axis = nest.vector_axis
    if axis is None or hint(nest.extents[axis]) < _MIN_TILE:
        return [nest]
    copies = []
    if not (tiled := _in_tiles(nest)):
        for position in _scattered(nest, axis):
            at = nest.accesses[position].at
            is_turned = 1 in at.strides and touched(nest, at) in _WORTH_TURNING and at.strides[axis] not in NEAR_STRIDES
            if is_reused(nest, position) or (
                is_turned and _is_plain(nest, position) and _in_tiles(_copy(nest, position)[0])
            ):
                copy, access = _copy(nest, position)
                copies.append(_in_tiles(copy) or copy)
                nest.accesses = (*nest.accesses[:position], access, *nest.accesses[position + 1 :])
    return [*copies, tiled or nest]


def _copy(nest: Nest, position: int) -> tuple[Nest, Access]:
    """A nest that copies what an access reads, with the vector axis last, and the access to that copy."""
    source, at = nest.accesses[position]
    axes = sorted((axis for axis, stride in enumerate(at.strides) if stride != 0), key=lambda a: a == nest.vector_axis)
    extents = tuple([nest.extents[axis] for axis in axes])
    target, strides = Tensor(source.dtype, product(extents)), dict(zip(axes, strides_of(extents)))
    accesses = (
        Access(target, Index(strides_of(extents))),
        Access(source, Index(tuple(at.strides[a] for a in axes), at.offset)),
    )
    copy = Nest(nest.nodes[:1], extents, accesses, (Instruction("load", source.dtype, (), 1),), 0, is_preparing=True)
    return copy, Access(target, Index(tuple([strides.get(axis, 0) for axis in range(len(nest.extents))])))


def _in_tiles(nest: Nest) -> Nest | None:
    """If it reads along one loop and writes along another: with its loops in the order of the reads, and tiled."""
    written, dtype = len(nest.extents) - 1, nest.target.dtype
    is_map = not (nest.combine or nest.reduced or nest.collides or nest.can_fail) and nest.guard is None
    apart = [n for n in _scattered(nest, written) if not is_reused(nest, n)] if is_map else []
    if not apart or dtype.itemsize < 4 or is_complex(dtype) or nest.accesses[0].at.strides[written] != 1:
        return None
    strides = nest.accesses[apart[0]].at.strides
    read = strides.index(1) if 1 in strides else written
    if _scattered(nest, read) or hint(nest.extents[read]) < _MIN_TILE or any(at.loaded for _, at in nest.accesses):
        return None
    outer = sorted(set(range(written)) - {read}, key=lambda axis: (-abs(hint(strides[axis])), axis))
    order = (*outer, written, read)
    tiled = nest.with_indices(lambda at: at._replace(strides=tuple([at.strides[axis] for axis in order])))
    return replace(tiled, extents=tuple([nest.extents[axis] for axis in order]), is_tiled=True)
