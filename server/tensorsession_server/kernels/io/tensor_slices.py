"""The blocks in which a partitioned variable is saved, as ops and checkpoints spell them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tensorsession._protocol.tensors import MAX_RANK
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.checkpoint_pb2 import CheckpointSlice

_WHOLE_AXIS = (0, -1)
_EXTENT = rb"(?:-|\d{1,18},\d{1,18})"
_SPEC = re.compile(rb"((?:\d{1,18} +){1,%d})(%s(?::%s)*)" % (MAX_RANK, _EXTENT, _EXTENT))


@dataclass(frozen=True)
class TensorSlice:
    full_shape: tuple[int, ...]
    # A start and a length for each axis. Keys tell a whole axis from one whose length is spelled out.
    extents: tuple[tuple[int, int], ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> TensorSlice:
        return TensorSlice(shape, (_WHOLE_AXIS,) * len(shape))

    @staticmethod
    def parse(spec: bytes) -> TensorSlice:
        """Reads the full shape and then the extents: b"10 4 5,3:-" is rows 5 to 7 of a 10 by 4 matrix."""
        if match := _SPEC.fullmatch(spec):
            pairs = (text.partition(b",") for text in match[2].split(b":"))
            extents = tuple((int(start), int(length)) if length else _WHOLE_AXIS for start, _, length in pairs)
            found = TensorSlice(tuple(map(int, match[1].split())), extents)
            if found.fits:
                return found
        raise InvalidArgument(f"{quote(spec)} must be a shape and then a slice within it, as in '10 4 5,3:-'")

    @staticmethod
    def from_proto(full_shape: tuple[int, ...], proto: CheckpointSlice) -> TensorSlice:
        extents = ((each.start, each.length) if each.HasField("length") else _WHOLE_AXIS for each in proto.extent)
        return TensorSlice(full_shape, tuple(extents))

    def proto(self) -> CheckpointSlice:
        extent = CheckpointSlice.Extent
        return CheckpointSlice(
            extent=[extent() if each == _WHOLE_AXIS else extent(start=each[0], length=each[1]) for each in self.extents]
        )

    @property
    def fits(self) -> bool:
        return len(self.extents) == len(self.full_shape) and all(
            0 <= start <= stop <= size for (start, stop), size in zip(self._bounds, self.full_shape, strict=True)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self._bounds)

    @property
    def _bounds(self) -> list[tuple[int, int]]:
        pairs = zip(self.extents, self.full_shape, strict=True)
        return [(0, size) if extent == _WHOLE_AXIS else (extent[0], sum(extent)) for extent, size in pairs]

    def part_in(self, other: TensorSlice) -> tuple[slice, ...] | None:
        """The index, in this block, of the elements that `other` has too. None if there are none."""
        index = tuple(
            slice(max(start, other_start) - start, min(stop, other_stop) - start)
            for (start, stop), (other_start, other_stop) in zip(self._bounds, other._bounds, strict=True)
        )
        return index if all(each.start < each.stop for each in index) else None

    def key(self, name: bytes) -> bytes:
        """Its key in the index, in an encoding whose bytes sort as its parts do."""
        escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
        rank = bytes([1, len(self.extents)]) if self.extents else b"\0"
        numbers = (_ordered(number) for extent in self.extents for number in extent)
        return b"\0" + escaped + b"\0\1" + rank + b"".join(numbers)


def _ordered(number: int) -> bytes:
    """Two's complement in the fewest bytes, with one leading bit flipped for each of them."""
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % (1 << 8 * size)) ^ (((1 << size) - 1) << 7 * size)).to_bytes(size, "big")
