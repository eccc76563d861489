"""TensorFlow's hashes of strings, bit for bit."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TypeAlias

import farmhash
import numpy as np
import siphash24

from tensorsession._protocol.dtypes import STRING
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_min_rank
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, STRINGS, scalar_text, texts_of
from tensorsession_server.kernels.work import reserve_bytes

Hash: TypeAlias = Callable[[bytes], int]

_MULTIPLIER = 0xC6A4A7935BD1E995
_MASK = 2**64 - 1

fingerprint: Hash = farmhash.Fingerprint64


def murmur(text: bytes) -> int:
    """MurmurHash64A with TensorFlow's seed."""
    whole = len(text) & ~7
    state = 0xDECAFCAFFE ^ (len(text) * _MULTIPLIER & _MASK)
    for (word,) in struct.iter_unpack("<Q", text[:whole]):
        word = word * _MULTIPLIER & _MASK
        state = (state ^ (word ^ word >> 47) * _MULTIPLIER) * _MULTIPLIER & _MASK
    if whole < len(text):
        state = (state ^ int.from_bytes(text[whole:], "little")) * _MULTIPLIER & _MASK
    state = (state ^ state >> 47) * _MULTIPLIER & _MASK
    return state ^ state >> 47


def keyed_hash(key: tuple[int, ...]) -> Hash:
    if len(key) != 2:
        raise InvalidArgument(f"the key of a strong hash is two integers, not {len(key)}")
    packed = struct.pack("<qq", *key)
    return lambda text: int.from_bytes(siphash24.siphash24(text, key=packed).digest(), "little")


def hashes_of(function: Hash, strings: AnyArray) -> AnyArray:
    return np.fromiter(map(function, texts_of(strings)), np.uint64, strings.size).reshape(strings.shape)


def combined(first: AnyArray, second: AnyArray) -> AnyArray:
    """One fingerprint for each pair of fingerprints, all uint64."""
    multiplier = np.uint64(_MULTIPLIER)

    def mixed(words: AnyArray) -> AnyArray:
        result: AnyArray = words ^ words >> 47
        return result

    state = (first ^ multiplier ^ mixed(second * multiplier) * multiplier) * multiplier
    return mixed(mixed(state) * multiplier)


def _buckets(function: Hash, strings: AnyArray, num_buckets: int) -> AnyArray:
    if num_buckets < 1:
        raise InvalidArgument(f"num_buckets must be 1 or more, but is {num_buckets}")
    return (hashes_of(function, strings) % np.uint64(num_buckets)).astype(np.int64)


@kernel("StringToHashBucket", dtypes=STRINGS)
def hash_bucket(string_tensor: Array, *, num_buckets: int) -> AnyArray:
    return _buckets(murmur, string_tensor, num_buckets)


@kernel("StringToHashBucketFast", dtypes=STRINGS)
def hash_bucket_fast(input: Array, *, num_buckets: int) -> AnyArray:
    return _buckets(fingerprint, input, num_buckets)


@kernel("StringToHashBucketStrong", dtypes=STRINGS)
def hash_bucket_strong(input: Array, *, num_buckets: int, key: tuple[int, ...]) -> AnyArray:
    return _buckets(keyed_hash(key), input, num_buckets)


@kernel("Fingerprint", dtypes=PLAIN)
def fingerprint_rows(data: Array, method: AnyArray) -> AnyArray:
    if scalar_text(method, "method") != b"farmhash64":
        raise InvalidArgument(f"method must be 'farmhash64', not {quote(method.item())}")
    require_min_rank(data, 1, "data")
    reserve_bytes(len(data) * STRING_OVERHEAD)
    words = hashes_of(fingerprint, data) if data.dtype == STRING else data
    if data.dtype != STRING or data.size != len(data):
        words = np.fromiter((fingerprint(words[row, ...].tobytes()) for row in range(len(data))), np.uint64)
    return words.astype("<u8").reshape(-1, 1).view(np.uint8)
