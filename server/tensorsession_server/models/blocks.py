"""Shared memory for the tensors that pass between the server and a tenant's workers.

The server owns every block, so a worker's end loses none. An output stays in its block for as long as it is kept, and
a later call reads it there. New pages are several times slower than used ones, so a freed block is kept for a moment.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import resource
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic

from tensorsession._protocol import finalizers
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.memory import owner_of
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.worker import memory, wire

_SPARE_SECONDS = 0.5
# Each block has a mapping, of which Linux allows a process 65,530, and a descriptor.
_MOST_BLOCKS = 16_000
_SPARES_TRIED = 32

_numbers = itertools.count(1)
_live: set[int] = set()


class Block:
    def __init__(self, size: int) -> None:
        self.number = next(_numbers)
        self.size = size
        self.used = 0  # how far it has been written
        self.freed = 0.0
        # For each worker that has mapped it, what has that let go.
        self.unmappers: set[Callable[[Block], None]] = set()
        self.descriptor = memory.new_file()
        try:
            os.ftruncate(self.descriptor, size)
            self.address = memory.map_shared(self.descriptor, size, writable=True)
        except OSError:
            os.close(self.descriptor)
            raise
        _live.add(self.number)
        finalizers.finalize(self, _destroy, self.number, self.descriptor, self.address, size)

    def unmap_in_workers(self) -> None:
        while self.unmappers:
            self.unmappers.pop()(self)


def _destroy(number: int, descriptor: int, address: int, size: int) -> None:
    _live.discard(number)
    memory.unmap(address, size)
    os.close(descriptor)


class Lease:
    """A block in use. It goes back to its pool once this has been dropped, and with it every array that views it."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def array(self, dtype: str, shape: tuple[int, ...], *, writable: bool = False) -> Array:
        array: Array = wire.view(self, self.block.address, dtype, shape, writable=writable)
        return array


def place_of(array: Array) -> tuple[Block, int] | None:
    """The block in which a worker can read `array` as it lies, and its offset there."""
    base: object = array.base
    if type(base) is Lease:  # it is the whole of an output
        return base.block, 0
    owner = owner_of(array)
    if type(owner) is not Lease or not (array.flags.c_contiguous and array.flags.aligned):
        return None
    return owner.block, array.__array_interface__["data"][0] - owner.block.address


@functools.cache
def _most_blocks() -> int:
    return min(_MOST_BLOCKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


def are_scarce() -> bool:
    """Whether outputs should be copied out of their blocks, and not kept in them."""
    return len(_live) > _most_blocks()


def _capacity(size: int) -> int:
    """Pages cost nothing until they are written, so state that grows at each step fits the blocks of the last."""
    return 1 << (size - 1).bit_length()


class BlockPool:
    """It charges the tenant for the spare blocks. Whoever has a lease accounts for that one."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._leased: dict[weakref.ref[Lease], Block] = {}
        self._ended: deque[weakref.ref[Lease]] = deque()  # a lease may end on any thread
        self._spares: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._timer: asyncio.TimerHandle | None = None

    def lease(self, size: int) -> Lease:
        self._collect()
        block = self._take_spare(size) or Block(_capacity(size))
        block.used = max(block.used, size)
        lease = Lease(block)
        self._leased[weakref.ref(lease, self._ended.append)] = block
        if self._timer is None:
            self._account.root.relievers[self._relieve] = None
            self._timer = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._tend)
        return lease

    def drop_spares(self, older_than: float = 0) -> None:
        self._collect()
        latest = monotonic() - older_than
        for capacity, spares in list(self._spares.items()):
            while spares and spares[0].freed <= latest:
                self._account.refund(spares[0].used)
                spares.popleft().unmap_in_workers()
            if not spares:
                del self._spares[capacity]

    def _take_spare(self, size: int) -> Block | None:
        """One that holds at most an eighth more memory than is needed, since only the tensor will be counted."""
        spares = self._spares[_capacity(size)]
        for place in range(-1, -1 - min(len(spares), _SPARES_TRIED), -1):
            if (block := spares[place]).used <= size + size // 8:
                del spares[place]
                self._account.refund(block.used)
                return block
        return None

    def _collect(self) -> None:
        while self._ended:
            block = self._leased.pop(self._ended.popleft())
            if block.used <= self._account.available() and not are_scarce():
                self._account.charge(block.used, force=True)
                block.freed = monotonic()
                self._spares[block.size].append(block)
            else:
                block.unmap_in_workers()

    def _relieve(self, short: Account) -> bool:
        if self._account.is_under(short):
            self.drop_spares()
        return False

    def _tend(self) -> None:
        self.drop_spares(_SPARE_SECONDS)
        if self._leased or self._spares:
            self._timer = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._tend)
        else:
            self._timer = None
            del self._account.root.relievers[self._relieve]
