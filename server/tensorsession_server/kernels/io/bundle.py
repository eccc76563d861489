"""TensorFlow's checkpoint format: PREFIX.index, which says where in the data files each tensor's bytes lie.

All of this blocks, and reserves what it allocates, so it is for the pool.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import FROM_WIRE, STRING, TO_WIRE, Array, DType, dtype_name
from tensorsession._protocol.strings import read_varint, varint
from tensorsession._protocol.tensors import decode_shape, encode_shape
from tensorsession._protocol.text import quote
from tensorsession.errors import (
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unimplemented,
)
from tensorsession.v1.checkpoint_pb2 import CheckpointEntry, CheckpointHeader
from tensorsession.v1.graph_pb2 import VersionDef
from tensorsession_server.kernels.io import checksums, sorted_table
from tensorsession_server.kernels.io.files import Files, draft_name, file_errors, shown
from tensorsession_server.kernels.io.tensor_slices import TensorSlice
from tensorsession_server.kernels.registry import PLAIN
from tensorsession_server.kernels.strings.texts import Meter

M = TypeVar("M", CheckpointEntry, CheckpointHeader)

_VERSION = 1
# A checksum holds the GIL, so it is taken over this much at a time.
_PIECE_BYTES = 4 * 1024 * 1024
_BYTES_PER_STRING = 100
_SPARE_COUNT = 90_000
# A checkpoint is several files, so whoever reads or replaces one holds the lock of its name.
_LOCKS = [threading.Lock() for _ in range(256)]


class Saved(NamedTuple):
    name: bytes
    tensor: Array
    # Where it lies in a partitioned variable.
    place: TensorSlice | None


def _lock_of(files: Files, prefix: bytes) -> threading.Lock:
    return _LOCKS[hash(files.real_path(_index_path(prefix))) % len(_LOCKS)]


def _index_path(prefix: bytes) -> bytes:
    return prefix + b".index"


def _data_path(prefix: bytes, shard: int, count: int) -> bytes:
    return b"%s.data-%05d-of-%05d" % (prefix, shard, count)


def _write_index(files: Files, prefix: bytes, entries: dict[bytes, CheckpointEntry], shards: int) -> None:
    header = CheckpointHeader(num_shards=shards, version=VersionDef(producer=_VERSION))
    encoded = {key: entry.SerializeToString() for key, entry in entries.items()}
    with files.create(_index_path(prefix)) as index:
        index.write(sorted_table.encode({b"": header.SerializeToString(), **encoded}))


def _install(files: Files, prefix: bytes, entries: dict[bytes, CheckpointEntry], shards: Sequence[bytes]) -> None:
    """Makes a checkpoint of data files that are whole and synced. At each moment `prefix` is the old one or the new.

    The new files need the names of the old, which cannot all change at once with the index. But those names hold the
    index's count of shards, so an index with another count, and second names for the new files, stand in meanwhile.
    """
    count = len(shards)
    spares = [count + _SPARE_COUNT, count + _SPARE_COUNT + 1]  # a crash may have left one of them in use

    def discard(spare: int) -> None:
        for shard in range(count):
            files.discard(_data_path(prefix, shard, spare))

    with _lock_of(files, prefix):
        # There may be no old checkpoint worth keeping, and some disks have no hard links.
        with contextlib.suppress(NotFound, DataLoss, Unimplemented, PermissionDenied, FailedPrecondition):
            spare = spares[Reader(files, prefix).shard_count == spares[0]]
            discard(spare)
            try:
                for shard, path in enumerate(shards):
                    files.link(path, _data_path(prefix, shard, spare))
                _write_index(files, prefix, entries, spare)
            except ResourceExhausted:
                discard(spare)
                raise
        for shard, path in enumerate(shards):
            files.rename(path, _data_path(prefix, shard, count))
        _write_index(files, prefix, entries, count)
        for spare in spares:
            discard(spare)


def _add_entry(entries: dict[bytes, CheckpointEntry], key: bytes, entry: CheckpointEntry) -> None:
    """Only a partitioned tensor may come again, with more slices."""
    known = entries.setdefault(key, entry)
    if known is not entry:
        if not (known.slices and entry.slices):
            raise InvalidArgument(f"a checkpoint cannot hold {quote(key)} twice; give each tensor a name of its own")
        if (known.dtype, known.shape) != (entry.dtype, entry.shape):
            raise InvalidArgument(f"the slices of {quote(key)} must agree on its dtype and its full shape")
        known.slices.extend(entry.slices)


def _entry_for(dtype: DType, shape: tuple[int, ...]) -> CheckpointEntry:
    entry = CheckpointEntry(dtype=TO_WIRE[dtype])
    encode_shape(shape, entry.shape)
    return entry


def write(files: Files, prefix: bytes, tensors: Iterable[Saved]) -> None:
    entries: dict[bytes, CheckpointEntry] = {}
    meter, draft = Meter(), os.path.join(os.path.dirname(prefix), draft_name().encode())
    files.real_path(_index_path(prefix))  # so that a refusal names the client's path
    with files.create(draft) as data:
        for key, tensor, place in tensors:
            if place is not None and place.shape != place.full_shape:
                whole = _entry_for(tensor.dtype, place.full_shape)
                whole.slices.append(place.proto())
                _add_entry(entries, key, whole)
                key = place.key(key)
            entry = _entry_for(tensor.dtype, tensor.shape)
            _add_entry(entries, key, entry)
            entry.offset = data.tell()
            crc = _write_strings(data, tensor, meter) if tensor.dtype == STRING else _write_numbers(data, tensor)
            entry.size, entry.crc32c = data.tell() - entry.offset, checksums.masked(crc)
    try:
        _install(files, prefix, entries, [draft])
    finally:
        files.discard(draft)


def _write_numbers(file: BinaryIO, tensor: Array) -> int:
    flat = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat  # whose slices are copies
    crc, step = 0, _PIECE_BYTES // tensor.itemsize
    for start in range(0, tensor.size, step):
        piece = flat[start : start + step].view(np.uint8)
        file.write(piece.data)
        crc = checksums.extended(crc, piece)
    return crc


def _write_strings(file: BinaryIO, tensor: Array, meter: Meter) -> int:
    """The lengths as varints, a checksum of those as uint32, and then the bytes."""
    meter.add(4 * tensor.size)
    lengths = np.fromiter((len(text) for text in tensor.flat), "<u4", tensor.size)
    for length in lengths:
        file.write(varint(int(length)))
    crc = checksums.extended(0, lengths.view(np.uint8))
    file.write(of_lengths := checksums.masked(crc).to_bytes(4, "little"))
    crc = checksums.extended(crc, of_lengths)
    for text in tensor.flat:
        file.write(text)
        crc = checksums.extended(crc, text)
    return crc


def merge(files: Files, prefixes: Sequence[bytes], destination: bytes) -> None:
    """Makes one checkpoint of several, whose data files it moves."""
    places = [files.real_path(_index_path(prefix)) for prefix in (*prefixes, destination)]
    if len(set(places)) < len(places):
        raise InvalidArgument("the checkpoints to merge must differ from each other, and from the destination")
    entries: dict[bytes, CheckpointEntry] = {}
    shards: list[bytes] = []
    for prefix in prefixes:
        part = Reader(files, prefix)
        for key, entry in part.entries():
            entry.shard_id += 0 if entry.slices else len(shards)
            _add_entry(entries, key, entry)
        for shard in range(part.shard_count):
            shards.append(_data_path(prefix, shard, part.shard_count))
            files.open(shards[-1]).close()  # so that a missing one is found before any has moved
    _install(files, destination, entries, shards)
    for prefix in prefixes:
        files.discard(_index_path(prefix))


def exists(files: Files, prefix: bytes) -> bool:
    return files.exists(_index_path(prefix))


@contextlib.contextmanager
def reading(files: Files, prefix: bytes) -> Iterator[Reader]:
    """The server does not replace the checkpoint meanwhile."""
    with _lock_of(files, prefix):
        yield Reader(files, prefix)


class Reader:
    def __init__(self, files: Files, prefix: bytes) -> None:
        self._files = files
        self._prefix = prefix
        self._meter = Meter()
        # The stored tensor that a slice was last cut from, which the next slice usually needs too.
        self._source: tuple[bytes, Array] | None = None
        self._source_bytes = 0
        try:
            self._index = sorted_table.decode(files.read(_index_path(prefix)))
        except NotFound:
            raise self._missing() from None
        except ValueError as error:
            raise self._damaged(f"its index cannot be read, since {error}") from None
        if b"" not in self._index:
            raise self._damaged("its index has no header")
        header = self._parsed(CheckpointHeader, self._index.pop(b""))
        if header.endianness or header.version.min_consumer > _VERSION:
            raise Unimplemented(f"checkpoint {shown(prefix)} is big-endian, or in a later format than the server reads")
        self.shard_count = header.num_shards

    def _missing(self) -> NotFound:
        if self._files.exists(self._prefix) and not os.path.isdir(self._files.real_path(self._prefix)):
            return NotFound(
                f"{shown(self._prefix)} is a file, and not a checkpoint's prefix; leave off '.index' or '.data-...', "
                "or, if it is in TensorFlow's old V1 format, save it again with TensorFlow"
            )
        return NotFound(f"there is no checkpoint {shown(self._prefix)}: its .index file is missing")

    def _damaged(self, how: str) -> DataLoss:
        return DataLoss(f"checkpoint {shown(self._prefix)} is damaged: {how}; restore from another one")

    def _parsed(self, kind: type[M], encoded: bytes) -> M:
        try:
            return kind.FromString(encoded)
        except DecodeError:
            raise self._damaged("an entry of its index does not parse") from None

    def entries(self) -> Iterator[tuple[bytes, CheckpointEntry]]:
        return ((key, self._entry(key)) for key in self._index)

    def _entry(self, key: bytes) -> CheckpointEntry:
        entry = self._parsed(CheckpointEntry, self._index[key])
        if not 0 <= entry.shard_id < self.shard_count or min(entry.offset, entry.size) < 0:
            raise self._damaged(f"its index puts {quote(key)} outside its files")
        return entry

    def _shape(self, entry: CheckpointEntry) -> tuple[int, ...]:
        try:
            return decode_shape(entry.shape)
        except InvalidArgument as error:
            raise self._damaged(error.message) from None

    def read(self, name: bytes, dtype: DType, wanted: TensorSlice | None = None) -> Array:
        """The tensor, or a slice of it, however it was partitioned when it was saved."""
        if name not in self._index:
            raise NotFound(f"key {quote(name)} not found in checkpoint {shown(self._prefix)}")
        entry = self._entry(name)
        stored, shape = FROM_WIRE.get(entry.dtype), self._shape(entry)
        if stored is None or stored != dtype or dtype not in PLAIN:
            found = "of a type that the server lacks" if stored is None or stored not in PLAIN else dtype_name(stored)
            raise InvalidArgument(f"{quote(name)} in the checkpoint is {found}, and {dtype_name(dtype)} was asked for")
        wanted = wanted or TensorSlice.whole(shape)
        if wanted.full_shape != shape:
            raise InvalidArgument(f"{quote(name)} in the checkpoint has shape {shape}, and not {wanted.full_shape}")
        places = [TensorSlice.from_proto(shape, each) for each in entry.slices]
        if not all(place.fits for place in places):
            raise self._damaged(f"a slice of {quote(name)} lies outside it")
        pieces = {place.key(name): place for place in places} or {name: TensorSlice.whole(shape)}
        for key, place in pieces.items():
            if place.shape == wanted.shape and place.part_in(wanted) == tuple(slice(0, size) for size in place.shape):
                entry = self._checked(key, dtype, place.shape)
                self._meter.add(_bytes_to_read(entry, place.shape))
                return self._stored(key, entry, dtype, place.shape)
        return self._assembled(name, dtype, wanted, pieces)

    def _assembled(self, name: bytes, dtype: DType, wanted: TensorSlice, pieces: dict[bytes, TensorSlice]) -> Array:
        needed = {key: place for key, place in pieces.items() if place.part_in(wanted) is not None}
        entries = {key: self._checked(key, dtype, place.shape) for key, place in needed.items()}
        lacking = InvalidArgument(f"the checkpoint lacks some of the slices of {quote(name)} that are asked for")
        if sum(math.prod(place.shape) for place in needed.values()) < math.prod(wanted.shape):
            raise lacking
        self._meter.add(math.prod(wanted.shape) * (dtype.itemsize + 1))
        result, filled = np.empty(wanted.shape, dtype), np.zeros(wanted.shape, bool)
        for key, place in needed.items():
            if self._source is None or self._source[0] != key:
                self._source = None
                size = _bytes_to_read(entries[key], place.shape)
                self._meter.add(size if dtype == STRING else max(0, size - self._source_bytes))  # strings live on
                self._source_bytes = max(size, self._source_bytes)
                self._source = key, self._stored(key, entries[key], dtype, place.shape)
            result[wanted.part_in(place)] = self._source[1][place.part_in(wanted)]
            filled[wanted.part_in(place)] = True
        if not filled.all():
            raise lacking
        return result

    def _checked(self, key: bytes, dtype: DType, shape: tuple[int, ...]) -> CheckpointEntry:
        """The entry of a stored tensor, once it is known that its file has room for it."""
        entry = self._entry(key) if key in self._index else None
        if entry is None or (entry.dtype, self._shape(entry)) != (TO_WIRE[dtype], shape):
            raise self._damaged(f"its index has no fitting entry for {quote(key)}")
        count = math.prod(shape)
        if entry.size < count + 4 if dtype == STRING else entry.size != count * dtype.itemsize:
            raise self._damaged(f"{quote(key)} has {entry.size} bytes, which does not suit its shape {shape}")
        with self._data(entry) as file:
            if entry.offset + entry.size > os.fstat(file.fileno()).st_size:
                raise self._damaged(f"its data ends before {quote(key)} does")
        return entry

    @contextlib.contextmanager
    def _data(self, entry: CheckpointEntry) -> Iterator[BinaryIO]:
        path = _data_path(self._prefix, entry.shard_id, self.shard_count)
        with self._files.open(path) as file, file_errors("read", path):
            yield file

    def _stored(self, key: bytes, entry: CheckpointEntry, dtype: DType, shape: tuple[int, ...]) -> Array:
        tensor = np.empty(shape, dtype)
        with self._data(entry) as file:
            file.seek(entry.offset)
            flat = tensor.reshape(-1)
            crc = _read_strings(file.read(entry.size), flat) if dtype == STRING else _read_numbers(file, flat)
        if crc is None or checksums.masked(crc) != entry.crc32c:
            raise self._damaged(f"the checksum of {quote(key)} is wrong")
        return tensor


def _bytes_to_read(entry: CheckpointEntry, shape: tuple[int, ...]) -> int:
    return 2 * entry.size + _BYTES_PER_STRING * math.prod(shape) if entry.dtype == TO_WIRE[STRING] else entry.size


def _read_numbers(file: BinaryIO, flat: Array) -> int | None:
    """Fills `flat`. Gives the checksum, or None if the bytes do not add up."""
    content, crc = flat.view(np.uint8), 0
    for start in range(0, len(content), _PIECE_BYTES):
        piece = content[start : start + _PIECE_BYTES]
        if file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
            return None
        crc = checksums.extended(crc, piece)
    return crc


def _read_strings(content: bytes, flat: Array) -> int | None:
    lengths, position = np.empty(len(flat), "<u4"), 0
    try:
        for place in range(len(flat)):
            lengths[place], position = read_varint(content, position)
    except (IndexError, OverflowError):
        return None
    crc = checksums.extended(checksums.extended(0, lengths.view(np.uint8)), content[position : position + 4])
    position += 4
    for place, length in enumerate(map(int, lengths)):
        flat[place] = text = content[position : position + length]
        crc, position = checksums.extended(crc, text), position + length
    return crc if position == len(content) else None
