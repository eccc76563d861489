"""A gRPC stream that the calling threads drive themselves.

grpcio's public stream sends on one thread and receives on another, and the hops between them cost as much as the rest
of a small call. Its private layer has calls with no threads, which this uses, but only in the releases that it has been
tested with. In any other, `StreamLink` carries the stream.
"""

from __future__ import annotations

import importlib
import threading
from typing import Any

import grpc

from tensorsession._transport.grpc_links import Metadata, StreamLink
from tensorsession._wire.methods import SERVICE

_OLDEST, _NEWEST = (1, 76), (1, 86)
AVAILABLE = _OLDEST <= tuple(map(int, grpc.__version__.split(".")[:2])) <= _NEWEST
_SENT, _RECEIVED, _OTHER = "sent", "received", "other"
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class _Ended(grpc.RpcError):
    """The end of the stream, as grpcio's public layer would raise it."""

    def __init__(self, status: Any) -> None:
        self._status = status

    def code(self) -> grpc.StatusCode:
        return _STATUS_CODES[self._status.code()] if self._status.code() else grpc.StatusCode.UNAVAILABLE

    def details(self) -> Any:
        return self._status.details()

    def trailing_metadata(self) -> Any:
        return self._status.trailing_metadata()


class DirectStreamLink(StreamLink):
    def _open(self, metadata: Metadata) -> None:
        cygrpc = self._core = importlib.import_module("grpc._cython.cygrpc")
        self._core_channel = self._channel._channel  # type: ignore[attr-defined]
        self._status = cygrpc.ReceiveStatusOnClientOperation(0)
        batches = (
            ((cygrpc.SendInitialMetadataOperation(metadata, 0), self._status), _OTHER),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), _OTHER),
        )
        flags, method = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS, f"/{SERVICE}/Stream".encode()
        self._call = self._core_channel.segregated_call(flags, method, None, None, metadata, None, batches)
        self._receiving = threading.Lock()
        self._sending = self._ended = False
        # Asking for an event when none is due would crash the process. None: Ctrl-C has made the count unsure.
        self._due: int | None = len(batches)
        self._wake()

    def _is_open(self) -> bool:
        # Nobody reads an idle stream, but the channel knows when its connection has gone.
        try:
            return bool(self._core_channel.check_connectivity_state(False) == self._core.ConnectivityState.ready)
        except ValueError:
            return False

    def _wake(self) -> None:
        with self._queueing:
            if not self._sending and (message := self._next_request()) is not None:
                self._sending = True
                self._start(self._core.SendMessageOperation(message, 0), _SENT)

    def _start(self, operation: Any, tag: str) -> None:
        with self._queueing:
            if self._due and not self._ended and self._call.operate((operation,), tag):
                self._due += 1

    def _next_message(self) -> bytes:
        with self._receiving:
            try:
                self._start(self._core.ReceiveMessageOperation(0), _RECEIVED)
                while self._due:
                    event = self._next_event()
                    if event.tag is _RECEIVED and (message := event.batch_operations[0].message()) is not None:
                        return message  # type: ignore[no-any-return]
                    if event.tag is _SENT and event.success:
                        self._sending = False
                        self._wake()
                    elif event.tag is not _OTHER:
                        self._ended = True
            except BaseException:
                self._due = None
                raise
        raise StopIteration if self._due is None else _Ended(self._status)

    def _next_event(self) -> Any:
        event = self._call.next_event()
        with self._queueing:
            assert self._due
            self._due -= 1
        return event

    def _end(self) -> None:
        self._ended = True
        self._call.cancel(self._core.StatusCode.cancelled, "the client closed the stream")
        with self._receiving:  # gRPC frees the call only when its last event has been read
            while self._due:
                self._next_event()
