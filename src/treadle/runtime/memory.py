"""A pooled allocator of 64-byte aligned blocks on every device, with exact counters.

A block returns to the pool when its last reference goes. No Python code runs at that moment, because
an interrupt that landed in a finaliser would be swallowed. A weak reference only notes the fact, and
the allocator catches up before it does or says anything.

A signal handler may allocate too, and may run after any call or as a loop goes round. So neither comes between a
test of the pool, the change to it and the change to its counter.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle.compiler.memory.arena import ALIGNMENT
from treadle.ir.graph.node import NDArray
from treadle.runtime import guard_pages
from treadle.runtime.platform.host import process_limits
from treadle.runtime.platform.resources import usable_memory

#: Memory and its aligned address.
_Chunk = tuple[Any, int]


class Space(Protocol):
    """The memory of a device other than the host. Copies are over when they return."""

    memory_bytes: int

    def reserve(self, nbytes: int) -> Any:
        """Memory that lasts while the result is held, or `MemoryError`."""

    def upload(self, memory: Any, source: NDArray) -> None: ...

    def download(self, target: NDArray, memory: Any) -> None: ...


class Block:
    """Memory that stays valid while this object lives. Only a `pooled` block is ever overwritten.

    In a `space`, the owner is what that reserved, and there is no address.
    """

    __slots__ = ("__weakref__", "address", "nbytes", "owner", "pooled", "space")

    def __init__(self, owner: Any, address: int, nbytes: int, pooled: bool, space: Space | None = None) -> None:
        self.space = space
        self.owner = owner
        self.address = address
        self.nbytes = nbytes
        self.pooled = pooled


class _Lease(weakref.ref[Block]):
    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__  # by identity, which still works once its block has gone


#: The bytes asked for, the size class and space, and the memory unless it is to be freed with its block.
_Terms = tuple[int, tuple[int, Space | None], _Chunk | None]


def address_of(array: NDArray) -> int:
    """The address of an array's data. `array.ctypes` would import a module, which a finaliser at exit cannot."""
    return array.__array_interface__["data"][0]


@lru_cache(4096)
def _capacity(nbytes: int) -> int:
    """Round up to a size class. There are eight to each doubling, so at most an eighth is wasted."""
    step = ALIGNMENT if nbytes < 1024 else 1 << (nbytes.bit_length() - 4)
    return max(-(-nbytes // step), 1) * step


class _Share(NamedTuple):
    """A device's part of the default limits."""

    limit: int
    cache_limit: int


class Allocator:
    """A limit that the user has set covers the devices together. Otherwise each has its own, by its own memory."""

    _most_renewed = 1 << 16

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.active = 0  # bytes asked for by the blocks in use
        self.remote = 0  # how many of those bytes are on other devices
        self.peak = 0
        self.cached = 0
        self.remote_cached = 0
        self.physical = usable_memory()
        self._defaults = _Share(self.physical * 4 // 5, self.physical // 16)
        self._shares: dict[Space | None, _Share] = {None: self._defaults}
        self.limit, self.cache_limit = self._defaults
        self._pool: defaultdict[tuple[int, Space | None], list[_Chunk]] = defaultdict(list)
        self._leases: dict[_Lease, _Terms] = {}
        self._ended: deque[_Lease] = deque()
        self._note_end: Any = self._ended.append

    def admit(self, space: Space) -> None:
        """Raise the default limits by a device's share. Its cache is larger, since freeing there waits for all work."""
        with self.lock:
            self._shares[space] = _Share(space.memory_bytes * 4 // 5, space.memory_bytes // 2)
            old, new = self._defaults, _Share(*map(sum, zip(*self._shares.values())))
            self.limit = new.limit if self.limit == old.limit else self.limit
            self.cache_limit = new.cache_limit if self.cache_limit == old.cache_limit else self.cache_limit
            self._defaults = new

    def headroom(self, space: Space | None) -> int:
        """How many more bytes may be active in this space, within the memory limit."""
        if self.limit != self._defaults.limit:
            return self.limit - self.active
        return self._shares[space].limit - (self.remote if space else self.active - self.remote)

    def allocate(self, nbytes: int, space: Space | None = None) -> Block:
        with self.lock:
            if ended := self._ended:
                # In a loop, the block that went first is as a rule like this one, and takes over its terms as they are.
                size, kind, chunk = terms = self._leases[old := ended[0]]
                if size == nbytes and nbytes <= self._most_renewed and chunk and kind[1] is space:
                    block = Block(chunk[0], chunk[1], nbytes, True, space)
                    lease = _Lease(block, self._note_end)
                    if ended and ended[0] is old:  # still, whatever a signal handler has done
                        del ended[0], self._leases[old]
                        self._leases[lease] = terms
                        return block
                    del lease
                self._take_back()
            capacity = _capacity(nbytes)
            kind = capacity, space
            spare = self._pool.get(kind)
            if spare:
                chunk = spare[-1]
                del spare[-1]
                self.cached -= capacity
                if space is not None:
                    self.remote_cached -= capacity
            else:
                chunk = self._fresh(nbytes, capacity) if space is None else self._fresh_in(space, capacity)
            block = Block(chunk[0], chunk[1], nbytes, True, space)
            terms = (nbytes, kind, chunk if capacity <= self.cache_limit else None)
            self._leases[_Lease(block, self._note_end)] = terms
            self.active += nbytes
            if space is not None:
                self.remote += nbytes
            if self.active > self.peak:
                self.peak = self.active
        return block

    def require(self, nbytes: int, beside: int = 0) -> None:
        """Raise if the request exceeds physical memory. The system would grant it, and kill the process on its use."""
        if nbytes + beside > self.physical:
            raise self._exhausted(nbytes)

    def _exhausted(self, nbytes: int) -> MemoryError:
        return MemoryError(
            f"Cannot allocate {nbytes:,} bytes: arrays already take {self.collect().active:,} of {self.physical:,}."
        )

    def _fresh(self, nbytes: int, capacity: int) -> _Chunk:
        self.require(nbytes, beside=self.active - self.remote)
        self._trim_to_limits(None, capacity)
        for _ in range(2):
            with contextlib.suppress(MemoryError):
                memory = np.empty(capacity + ALIGNMENT, np.uint8)
                return memory, -(-address_of(memory) // ALIGNMENT) * ALIGNMENT
            self.trim(0)
        raise self._refused(nbytes)

    def _refused(self, nbytes: int) -> MemoryError:
        """The error for a request that physical memory could have met."""
        return MemoryError(
            f"Cannot allocate {nbytes:,} bytes: the system refused them, with arrays taking {self.collect().active:,}. "
            f"{process_limits() or 'Other programs may have the rest of its memory.'}"
        )

    def _fresh_in(self, space: Space, capacity: int) -> _Chunk:
        self._trim_to_limits(space, capacity)
        with contextlib.suppress(MemoryError):
            return space.reserve(capacity), 0
        self.trim(0)
        return space.reserve(capacity), 0

    def collect(self) -> Allocator:
        """Take back the blocks that have gone, after which the counters are exact."""
        with self.lock:
            self._take_back()
        return self

    def _take_back(self) -> None:
        ended = self._ended
        while True:
            if not ended:  # not the loop's condition, since a handler may run between that and the body
                break
            lease = ended[0]
            nbytes, kind, chunk = self._leases[lease]
            del ended[0], self._leases[lease]
            self.active -= nbytes
            if kind[1] is not None:
                self.remote -= nbytes
            if chunk is not None:
                self._pool[kind] += [chunk]
                self.cached += kind[0]
                if kind[1] is not None:
                    self.remote_cached += kind[0]
        if self.cached > self.cache_limit or self.active + self.cached > self.limit or len(self._shares) > 1:
            self._trim_to_limits()

    def _trim_to_limits(self, wanting: Space | None = None, needed: int = 0) -> None:
        """Free the cached memory that the limits leave no room for, once a space has taken `needed` more bytes."""
        for space, share in list(self._shares.items()):
            room = self.headroom(space) - needed * (space is wanting)
            most = min(room, share.cache_limit) if self.cache_limit == self._defaults.cache_limit else room
            self.trim(most + (self.cached - self.remote_cached if space else self.remote_cached), [space])
        self.trim(min(self.cache_limit, self.limit - self.active - needed))

    def trim(self, most: int, spaces: Container[Space | None] | None = None) -> None:
        """Free cached memory, from the oldest size class on, until no more than `most` is left in all."""
        with self.lock:
            for kind in list(self._pool) if self.cached > most else ():
                if spaces is not None and kind[1] not in spaces:
                    continue
                spare = self._pool[kind]
                while True:
                    if not spare or self.cached <= most:
                        break
                    del spare[-1]
                    self.cached -= kind[0]
                    if kind[1] is not None:
                        self.remote_cached -= kind[0]
                if not spare and kind in self._pool and self._pool[kind] is spare:
                    del self._pool[kind]


class GuardingAllocator(Allocator):
    """A debugging allocator: each host block lies against a guard page, and is unmapped once it is freed."""

    _most_renewed = -1

    def __init__(self, side: str) -> None:
        super().__init__()
        self._side = side

    def _fresh(self, nbytes: int, capacity: int) -> _Chunk:
        self.require(nbytes, beside=self.active - self.remote)
        return guard_pages.guarded(nbytes, self._side)

    def _take_back(self) -> None:
        super()._take_back()
        self.trim(0)


allocator = GuardingAllocator(side) if (side := guard_pages.chosen_side()) else Allocator()
