"""A call in progress."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from google.protobuf.message import EncodeError

from tensorsession._codec import varint
from tensorsession._dtypes import Array
from tensorsession._transport.call_ids import Slot
from tensorsession._transport.link import Answer, Link
from tensorsession._wire import express
from tensorsession._wire.methods import METHODS_BY_REQUEST, field_tag
from tensorsession.errors import Error, ResourceExhausted
from tensorsession.v1.session_pb2 import RunRequest

if TYPE_CHECKING:
    from tensorsession._transport.connection import Connection

_TIMEOUT_TAG = field_tag(RunRequest.TIMEOUT_FIELD_NUMBER)  # the same in every request that has one
_ENVELOPE_BYTES = 256


class Call:
    """A request, and what becomes of it."""

    # What is the same for most calls is here, and not set for each.
    payloads: Sequence[Array] = ()
    timeout: float | None = None
    # Gets the response if the call succeeds after its caller has given up.
    orphaned: Callable[[Any], None] | None = None
    # Whether it waits for a server that cannot be reached.
    persistent = True
    # Whether another shard would do, so that it waits for one that cannot be reached only if that may have got it.
    movable = False
    # Where it goes, if not to the server of its session.
    connection: Connection | None = None
    outcome: Answer | Error | None = None
    callback: Callable[[Answer | Error], None] | None = None
    wake: queue.SimpleQueue[None] | None = None
    slot: Slot | None = None
    link: Link | None = None
    id = first_epoch = size = 0
    abandoned = withdrawn = False

    def __init__(
        self,
        request: Any,
        payloads: Sequence[Array] | None = None,
        timeout: float | None = None,
        *,
        orphaned: Callable[[Any], None] | None = None,
        persistent: bool = True,
    ) -> None:
        self.method = METHODS_BY_REQUEST[type(request)]
        try:
            self.body: bytes = request.SerializeToString()
        except EncodeError:
            raise ResourceExhausted(
                "the request is over 2 GiB, the most that a message holds", "MESSAGE_LIMIT"
            ) from None
        self.payloads = payloads or ()
        self.size = len(self.body) + _ENVELOPE_BYTES + 10 * len(self.payloads)
        self.changes_state = self.method.takes_call_id
        self.timeout = timeout
        self.orphaned = orphaned
        self.persistent = persistent
        self.started = time.monotonic()

    def encoded(self) -> Any:
        """The request for this attempt. Fields appended to a serialized message are part of it."""
        parts = [self.body]
        if self.timeout is not None:
            left = self.timeout if self.link is None else max(0.0, self.started + self.timeout - time.monotonic())
            duration = b"\x08" + varint(int(left)) + b"\x10" + varint(int(left % 1 * 1e9))
            parts += _TIMEOUT_TAG, varint(len(duration)), duration
        if self.slot is not None:
            parts.append(self.slot.encoded(self.first_epoch))
        return b"".join(parts)

    def send(self, link: Link, request: Any, may_block: bool) -> None:
        link.send(self.id, self.method, request, self.payloads, may_block=may_block)


class ExpressCall(Call):
    """Its answer's `message` is the reply's bytes."""

    def __init__(
        self, outline: bytes, key: int | None, tensors: list[express.Buffer], timeout: float | None, changes_state: bool
    ) -> None:
        self._outline = outline
        self._key = key
        self._tensors = tensors
        self.timeout = timeout  # it never waits in the server, but may for a lost one
        self.changes_state = changes_state
        self.started = time.monotonic()

    def encoded(self) -> list[express.Buffer]:
        outline, key, slot = self._outline, self._key, self.slot
        length = express.padded_length(express.REQUEST.size + len(outline) + sum(map(len, self._tensors)))
        call_id = (b"", 0, 0) if slot is None else (slot.name.encode(), slot.sequence, self.first_epoch)
        start = express.REQUEST.pack(express.TAG, length, key is not None, len(outline), self.id, key or 0, *call_id)
        return [start, outline, *self._tensors]

    def send(self, link: Link, request: Any, may_block: bool) -> None:
        link.send_message(request, may_block=may_block)
