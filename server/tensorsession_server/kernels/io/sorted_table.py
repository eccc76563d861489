"""LevelDB's table format, in which a checkpoint keeps its index: blocks of sorted keys, a list of them, a footer."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Mapping

from tensorsession._protocol.strings import read_varint, varint
from tensorsession_server.kernels.io.checksums import checksum
from tensorsession_server.kernels.strings.texts import Meter

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_BLOCK_BYTES = 256 * 1024
_KEYS_PER_RESTART = 16
_PLAIN, _SNAPPY = 0, 1
# What Python spends on an entry, once it is parsed.
_ENTRY_OVERHEAD = 400


def encode(entries: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()

    def add_block(pairs: Iterable[tuple[bytes, bytes]], keys_per_restart: int) -> bytes:
        block = _encode_block(pairs, keys_per_restart)
        place = varint(len(table)) + varint(len(block))
        block += bytes([_PLAIN])
        table.extend(block + checksum(block))
        return place

    blocks = [(group[-1][0], add_block(group, _KEYS_PER_RESTART)) for group in _in_groups(sorted(entries.items()))]
    places = add_block([], 1) + add_block(blocks, 1)  # the first is for filters, of which there are none
    return bytes(table) + places.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _in_groups(pairs: list[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    start = size = 0
    for end, (key, value) in enumerate(pairs, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or end == len(pairs):
            yield pairs[start:end]
            start, size = end, 0


def _encode_block(pairs: Iterable[tuple[bytes, bytes]], keys_per_restart: int) -> bytes:
    """A key leaves out what it shares with the one before, except at a restart, where a search can begin."""
    block, restarts, previous = bytearray(), [0], b""
    for count, (key, value) in enumerate(pairs):
        if count and not count % keys_per_restart:
            restarts.append(len(block))
            previous = b""
        shared = len(os.path.commonprefix([previous, key]))  # noqa: RUF071  (these are no paths)
        block += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        previous = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def decode(table: bytes) -> dict[bytes, bytes]:
    """Raises ValueError, which says how the table is damaged."""
    if len(table) < _FOOTER_BYTES or not table.endswith(_MAGIC):
        raise ValueError("it is cut short, or is another kind of file")
    meter, entries, end = Meter(), dict[bytes, bytes](), 0
    try:
        footer = table[-_FOOTER_BYTES:]
        _, _, after_filters = _place(footer, 0)
        start, size, _ = _place(footer, after_filters)
        for _, place in _pairs(_block(table, start, size, meter), meter):
            start, size, _ = _place(place, 0)
            if start < end:
                raise ValueError("its blocks overlap")
            end = start + size
            entries.update(_pairs(_block(table, start, size, meter), meter))
    except IndexError:
        raise ValueError("a length in it is out of range") from None
    return entries


def _place(data: bytes, position: int) -> tuple[int, int, int]:
    """A block's start and size, and the position after them."""
    start, position = read_varint(data, position)
    return start, *read_varint(data, position)


def _block(table: bytes, start: int, size: int, meter: Meter) -> bytes:
    end = start + size + 1
    if table[end : start + size + _TRAILER_BYTES] != checksum(table[start:end]):
        raise ValueError("a block's checksum is wrong")
    kind, block = table[end - 1], table[start : end - 1]
    if kind not in (_PLAIN, _SNAPPY):
        raise ValueError(f"a block has the unknown compression {kind}")
    return _decompressed(block, meter) if kind == _SNAPPY else block


def _pairs(block: bytes, meter: Meter) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    position, key = 0, b""
    while position != end:
        shared, position = read_varint(block, position)
        rest, position = read_varint(block, position)
        size, position = read_varint(block, position)
        value_start = position + rest
        if shared > len(key) or value_start + size > end:
            raise IndexError
        meter.add(shared + rest + size + _ENTRY_OVERHEAD)
        key, position = key[:shared] + block[position:value_start], value_start + size
        yield key, block[value_start:position]


def _decompressed(block: bytes, meter: Meter) -> bytes:
    """Snappy, which some releases of TensorFlow used here: runs of literal bytes, and copies of earlier output."""
    size, position = read_varint(block, 0)
    if size > 32 * len(block):  # three bytes can stand for 64, and no more
        raise IndexError
    meter.add(size)
    output = bytearray()
    while position < len(block) and len(output) <= size:
        kind, count = block[position] & 3, block[position] >> 2
        width = (max(0, count - 59), 1, 2, 4)[kind]
        operand = int.from_bytes(block[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            count = 1 + (operand if width else count)
            output += block[position : position + count]
            position += count
            continue
        count, distance = (4 + (count & 7), count >> 3 << 8 | operand) if kind == 1 else (count + 1, operand)
        if not 0 < distance <= len(output):
            raise IndexError
        start = len(output) - distance
        output += (output[start : start + count] * -(-count // distance))[:count]  # a copy may run into itself
    if len(output) != size:
        raise IndexError
    return bytes(output)
