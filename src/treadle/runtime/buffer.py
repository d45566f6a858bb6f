"""The data of an evaluated array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.dtypes import DType, uint8
from treadle.ir.graph.node import NDArray
from treadle.ir.shapes.sizes import Shape
from treadle.runtime.memory import Block, Space, address_of, allocator
from treadle.runtime.references import other_holders
from treadle.runtime.state import runtime

if TYPE_CHECKING:
    from treadle.runtime.job import Job


class Buffer:
    """A contiguous value. Until it has been awaited, it is output number `slot` of `job`.

    Whoever may yet read the value holds the Buffer, and running work holds only its Block. So a Buffer with a single
    reference is one whose memory can be donated.
    """

    __slots__ = ("_token", "block", "job", "mirror", "packed", "slot")

    def __init__(self, block: Block, job: Job | None = None, slot: int = 0) -> None:
        self.block = block
        self.job = job
        self.slot = slot
        #: A copy on the other device, if one was worth keeping.
        self.mirror: Buffer | None = None
        #: The latest prologue to have read it, and the result.
        self.packed: tuple[object, Buffer] | None = None
        self._token: object = None  # held by each view, so that they can be counted

    def result_of(self, prologue: object) -> Buffer | None:
        """What a prologue made of this value, if that has been kept."""
        packed = self.packed
        return packed[1] if packed and packed[0] is prologue else None

    @classmethod
    def copy_of(cls, array: NDArray, dtype: DType, space: Space | None = None) -> Buffer:
        block = allocator.allocate(array.size * dtype.itemsize, space)
        if space is None:
            np.copyto(as_numpy(block, array.shape, dtype), array, casting="unsafe")
        else:
            space.upload(block.owner, np.asarray(array, dtype, order="C").reshape(-1).view(uint8))
        return cls(block)

    def copied_to(self, space: Space | None) -> Buffer:
        """The same value, or the same failure, on the other device. The caller has awaited it."""
        source, target = self.block, allocator.allocate(self.block.nbytes, space)
        if source.space is not None:
            source.space.download(as_numpy(target, (source.nbytes,), uint8), source.owner)
        elif space is not None:
            space.upload(target.owner, as_numpy(source, (source.nbytes,), uint8))
        return Buffer(target, self.job, self.slot)

    @classmethod
    def around(cls, array: NDArray) -> Buffer:
        """A buffer that reads a contiguous array, and never changes it."""
        return cls(Block(array, address_of(array), array.nbytes, False))

    def view(self, shape: Shape, dtype: DType) -> NDArray:
        """A read-only view, which keeps the value from being overwritten. The caller has awaited it."""
        if self.block.space is not None:
            return self.copied_to(None).view(shape, dtype)
        if self._token is None:
            self._token = object()
        return _expose((self, self._token), self.block.address, shape, dtype, writable=False)

    @property
    def view_count(self) -> int:
        """How many of the references to this buffer are those of its views."""
        return 0 if self._token is None else other_holders(self, "_token")

    def share(self) -> None:
        """Note that another library has the memory. It is then never donated, even by its last holder."""
        self.block.pooled, self.mirror, self.packed = False, None, None
        runtime.shared_blocks.add(self.block)


def as_numpy(block: Block, shape: Shape, dtype: DType, offset: int = 0) -> NDArray:
    return _expose(block, block.address + offset, shape, dtype, writable=True)


class _Exposed:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _expose(owner: object, address: int, shape: Shape, dtype: DType, *, writable: bool) -> NDArray:
    interface = {"data": (address, not writable), "shape": shape, "typestr": dtype.str, "version": 3}
    array = np.asarray(_Exposed(owner, interface))
    return array if array.dtype is dtype else array.view(dtype)
