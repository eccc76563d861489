"""Which shard has what. Stored data lies where these functions put it, so their results may never change."""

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
# Above these bits, a replay buffer's key says how many shards after the owner its partition is.
REPLAY_KEY_BITS = 48

_64_BITS = 2**64 - 1


ONE_SHARD = 'to keep maps on one shard, give them the same container in braces, such as container="{rollouts}"'


def is_colocated(container: str) -> bool:
    """Whether all of the container's maps are on one shard, as those of "{rollouts}" are."""
    return container.startswith("{") and container.endswith("}")


@functools.lru_cache(maxsize=1024)
def shard_of_map(container: str, name: str, count: int) -> int:
    """The map's owner: it has the whole map, or else the partition by which others learn that there are more."""
    hashed = container if is_colocated(container) else f"{container or DEFAULT_CONTAINER}\0{name}"
    digest = hashlib.sha256(hashed.encode()).digest()
    return int.from_bytes(digest[:8], "big") % count


def shard_of_key(key: int, count: int) -> int:
    """Each block of `count` keys has one on each shard, turned by a hash so that keys in strides spread too."""
    return int(key + _turn(key // count)) % count


def first_key_of_shard(least: int, shard: int, count: int) -> int:
    """The least key from `least` on that the shard has."""
    block = least // count
    keys = (each * count + (shard - _turn(each)) % count for each in (block, block + 1))
    return next(int(key) for key in keys if key >= least)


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


def shards_of_keys(keys: Array, count: int) -> Array:
    """`shard_of_key` for each."""
    turns: Any = _turn((keys // count).view(np.uint64))
    return (keys % count + (turns % count).astype(np.int64)) % count  # type: ignore[no-any-return]


def first_keys_of_shard(least: int, shard: int, count: int, wanted: int) -> Array:
    """`first_key_of_shard`, and those that follow it."""
    blocks = np.arange(wanted + 1, dtype=np.int64) + least // count
    turns: Any = _turn(blocks.view(np.uint64))
    keys = blocks * count + (shard - (turns % count).astype(np.int64)) % count
    return keys[keys >= least][:wanted]  # type: ignore[no-any-return]
