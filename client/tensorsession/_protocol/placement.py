"""Which shard has what. Stored data lies where this module puts it, so its results may never change."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array

DEFAULT_CONTAINER = "localhost"
# The reasons with which a shard, having done nothing, says that the map is not as its caller took it to be.
PARTITIONED = "MAP_PARTITIONED"
NO_PARTITION = "NO_PARTITION"
REROUTE = "REPLAY_PARTITIONED"
RESIZING = "CLUSTER_RESIZING"
# Above these bits, a replay buffer's key has the number of its partition.
REPLAY_KEY_BITS = 48

_64_BITS = 2**64 - 1
_LEAST_SLOTS = 16_384


ONE_SHARD = 'to keep maps on one shard, give them the same container in braces, such as container="{rollouts}"'


def is_colocated(container: str) -> bool:
    """Whether all of the container's maps are on one shard, as those of "{rollouts}" are."""
    return container.startswith("{") and container.endswith("}")


class Placement:
    """Names and keys hash to slots, and `sizes`, each number of shards that a cluster has had, says whose each is.

    The slots divide up the first shards, so a cluster that was never resized needs no table.
    """

    def __init__(self, *sizes: int) -> None:
        self.sizes = sizes
        self.count = sizes[-1]
        self.resizes = len(sizes) - 1
        self._first = sizes[0]
        self._slots_each = -(-_LEAST_SLOTS // self._first)

    @functools.cached_property
    def slots(self) -> Array:
        """The shard of each."""
        slots = np.tile(np.arange(self._first), self._slots_each)
        for count in self.sizes[1:]:
            _rebalance(slots, count)
        return slots

    def shard_of_map(self, container: str, name: str) -> int:
        """The map's owner: it has the whole map, or else the partition by which others learn that there are more."""
        return self._shard_of(*_hashes(container, name))

    def shard_of_key(self, key: int) -> int:
        """Each block of keys has one on each first shard, turned by a hash so that keys in strides spread too."""
        turn = _turn(key // self._first)
        return self._shard_of(key + turn, turn >> 32)

    def shards_of_keys(self, keys: Array) -> Array:
        first, turns = self._first, _turn((keys // self._first).view(np.uint64))
        shards: Array = (keys % first + (turns % first).astype(np.int64)) % first
        if self.resizes:
            shards = self.slots[((turns >> 32) % self._slots_each).astype(np.int64) * first + shards]
        return shards

    def first_keys(self, least: int, shard: int, wanted: int) -> Array:
        """The least keys from `least` on that the shard has."""
        count = self.count
        if not self.resizes:
            blocks = np.arange(wanted + 1, dtype=np.int64) + least // count
            keys: Array = blocks * count + (shard - (_turn(blocks.view(np.uint64)) % count).astype(np.int64)) % count
            return keys[keys >= least][:wanted]
        assert shard < count
        found = []
        while wanted:
            keys = np.arange(min((wanted + 64) * count, 1 << 18), dtype=np.int64) + least
            found.append(keys[self.shards_of_keys(keys) == shard][:wanted])
            least, wanted = least + len(keys), wanted - len(found[-1])
        return np.concatenate(found)

    def partition_on(self, shard: int, container: str, name: str) -> int:
        """The number that a replay buffer's partition has there, whatever the size of the cluster."""
        return shard if shard >= self._first else (shard - _hashes(container, name)[0]) % self._first

    def shards_of_partitions(self, numbers: Any, container: str, name: str) -> Any:
        """Of a number or an array. One that has gone stands for another, which knows none of its keys."""
        first = self._first
        return np.where(numbers < first, (numbers + _hashes(container, name)[0] % first) % first, numbers) % self.count

    def _shard_of(self, hashed: int, rehashed: int) -> int:
        shard = int(hashed % self._first)
        return int(self.slots[rehashed % self._slots_each * self._first + shard]) if self.resizes else shard


def _rebalance(slots: Array, count: int) -> None:
    """Gives each shard an equal share. Only a shard that has more than that gives any up."""
    shares = len(slots) // count + (np.arange(count) < len(slots) % count)
    held = np.bincount(slots, minlength=count)
    spare = [np.flatnonzero(slots == shard)[shares[shard] if shard < count else 0 :] for shard in range(len(held))]
    slots[np.concatenate(spare)] = np.repeat(np.arange(count), np.maximum(shares - held[:count], 0))


@functools.lru_cache(maxsize=1024)
def _hashes(container: str, name: str) -> tuple[int, int]:
    hashed = container if is_colocated(container) else f"{container or DEFAULT_CONTAINER}\0{name}"
    digest = hashlib.sha256(hashed.encode()).digest()
    return int.from_bytes(digest[:8], "big"), int.from_bytes(digest[8:16], "big")


def session_prefix(shard: int) -> str:
    return f"{shard}."


def shard_of_session(session_id: str, count: int) -> int | None:
    """None if no shard of the cluster can have made this id."""
    number, dot, _ = session_id[:8].partition(".")
    return int(number) if dot and number.isdecimal() and int(number) < count else None


def _turn(block: Any) -> Any:
    """The finalizer of SplitMix64."""
    mixed = block & _64_BITS
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _64_BITS
    return mixed ^ mixed >> 31
