"""The call ids that make a retry safe."""

from __future__ import annotations

import secrets

from tensorsession._codec import varint
from tensorsession._wire.methods import field_tag
from tensorsession.v1.call_pb2 import CallId
from tensorsession.v1.session_pb2 import RunRequest

_CALL_ID_TAG = field_tag(RunRequest.CALL_ID_FIELD_NUMBER)  # the same in every request


class Slot:
    """A `CallId.client` with one call at a time, each of which acknowledges the one before.

    With one sequence for all calls, a single blocked call would hold back the acknowledgement of every later one.
    """

    __slots__ = ("_prefix", "acknowledged", "name", "sequence")

    def __init__(self) -> None:
        self.name = secrets.token_urlsafe(12)
        self.sequence = self.acknowledged = 0
        self._prefix = CallId(client=self.name).SerializeToString()

    def encoded(self, retry_of_epoch: int) -> bytes:
        """The `call_id` field, to append to a serialized request."""
        number = varint(self.sequence)
        fields = b"".join((self._prefix, b"\x10", number, b"\x18", number))
        if retry_of_epoch:
            fields += b"\x20" + varint(retry_of_epoch)
        return _CALL_ID_TAG + varint(len(fields)) + fields


class Slots:
    def __init__(self) -> None:
        self._free: list[Slot] = []

    def acquire(self) -> Slot:
        try:
            slot = self._free.pop()
        except IndexError:
            slot = Slot()
        slot.sequence += 1
        return slot

    def release(self, slot: Slot) -> None:
        self._free.append(slot)

    def acknowledgements(self) -> list[CallId]:
        """For the idle slots whose last replies the server still keeps."""
        # Read before the second look, so that a slot acquired meanwhile is not acknowledged past its new call.
        sequences = {slot: slot.sequence for slot in list(self._free) if slot.acknowledged < slot.sequence}
        done = []
        for slot in sequences.keys() & set(self._free):
            slot.acknowledged = sequences[slot]
            done.append(CallId(client=slot.name, acknowledged_below=slot.acknowledged + 1))
        return done
