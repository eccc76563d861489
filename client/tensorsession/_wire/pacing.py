"""Paces a stream's transfers while small calls are being made beside them, with no I/O.

gRPC lets several MiB queue on a stream, and a call waits behind them all; a transfer at full speed also keeps every
core busy. So the server may turn pacing on. Each end then reports what it has read, and sends a chunk only when the
other has caught up.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorsession._dtypes import Array
from tensorsession._wire.methods import chunk_message
from tensorsession._wire.transfer import Outbox, slabs
from tensorsession.v1.stream_pb2 import Pace

_CHUNK_BYTES = 512 * 1024  # larger ones move no faster
_PACED_CHUNK_BYTES = 256 * 1024
# An end reports when it has read this much more. The protocol fixes it: no sender may wait with less unread.
_REPORT_BYTES = 128 * 1024
# A distant end may have what this rate sends in a round trip unread, so that distance does not throttle it.
_BYTES_PER_SECOND = 128 * 1024**2


class Pacer:
    """One end of a stream, which sends messages of the type `kind`. Every message passes `pop` or `note_read`."""

    def __init__(self, outbox: Outbox[bytes], kind: Any) -> None:
        self.on = False
        self.sent_bytes = self.read_bytes = 0
        self._outbox = outbox
        self._kind = kind
        self._reported = 0
        self._confirmed = 0  # what the other end has read
        self._round_trip = 0.0  # the least yet, once there is one
        self._timed: tuple[int, float] | None = None  # a chunk on its way: where it ends, and when it left

    def chunks(self, call: int, payloads: Sequence[Array]) -> Iterator[bytes]:
        left = sum([payload.nbytes for payload in payloads])
        for payload in payloads:
            for slab in slabs(payload, _CHUNK_BYTES):
                size = _PACED_CHUNK_BYTES if self.on else _CHUNK_BYTES
                for start in range(0, len(slab), size):
                    data = slab[start : start + size]
                    left -= len(data)
                    if not left:  # it ends now, as the other end may stop reporting once it has this
                        self._outbox.drop(call)
                    yield chunk_message(call, data)

    @property
    def ready(self) -> bool:
        """Whether anything may be sent now."""
        if self._outbox.messages or not self.on:
            return bool(self._outbox)
        window = max(_REPORT_BYTES, self._round_trip * _BYTES_PER_SECOND)
        return bool(self._outbox) and self.sent_bytes - self._confirmed < window

    def pop(self) -> bytes | None:
        if not self.ready or (message := self._outbox.pop()) is None:
            return None
        self.sent_bytes += len(message)
        if self.on and self._timed is None and len(message) >= _REPORT_BYTES:
            self._timed = self.sent_bytes, time.monotonic()
        return message

    def note_read(self, size: int) -> None:
        self.read_bytes += size
        if self.on and self.read_bytes - self._reported >= _REPORT_BYTES:
            self.report()

    def report(self) -> None:
        self._reported = self.read_bytes
        self._outbox.add_message(self._kind(pace=Pace(on=self.on, read_bytes=self.read_bytes)).SerializeToString())

    def confirm(self, read_bytes: int) -> None:
        """Takes the other end's report."""
        self._confirmed = read_bytes
        if self._timed is not None and read_bytes >= self._timed[0]:
            elapsed, self._timed = time.monotonic() - self._timed[1], None
            self._round_trip = min(self._round_trip or elapsed, elapsed)
