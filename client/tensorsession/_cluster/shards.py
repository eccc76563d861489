"""Connections to the shards of a cluster, each made when it is first needed."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from tensorsession._dtypes import Array
from tensorsession._operations.drivers import Op, submit
from tensorsession._transport.calls import Call
from tensorsession._transport.connection import Connection
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.link import Answer
from tensorsession.errors import Error
from tensorsession.v1.session_pb2 import GetServerInfoRequest, RenewSessionRequest

T = TypeVar("T")


class Shards:
    def __init__(self, dialer: Dialer, reconnect_timeout: float) -> None:
        assert dialer.directory is not None
        self.count = dialer.directory.count
        # If the caller has a session: its lease, by which it must renew the `lenders` to keep what it has taken.
        self.lease: float | None = None
        self.lenders: set[int] = set()
        self._directory = dialer.directory
        self._dialer = dialer
        self._reconnect_timeout = reconnect_timeout
        self._connections: dict[int, Connection] = {}
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._probed: set[int] = set()
        self._turns: dict[object, itertools.count[int]] = {}

    def connection(self, shard: int) -> Connection:
        if shard not in self._connections:
            with self._lock:
                if shard not in self._connections:
                    dialer = self._dialer.to_shard(self._directory, shard)
                    made = self._connections[shard] = Connection(dialer, None, self._reconnect_timeout)
                    if self._closed:
                        made.close()
        return self._connections[shard]

    def prepare(self, shard: int, request: Any, payloads: Sequence[Array] = (), timeout: float | None = None) -> Call:
        call = Call(request, payloads, timeout if hasattr(request, "timeout") else None)
        call.connection = self.connection(shard)
        return call

    def call(
        self, shard: int, request: Any, payloads: Sequence[Array] = (), timeout: float | None = None
    ) -> Op[Answer]:
        return (yield self.prepare(shard, request, payloads, timeout))  # type: ignore[no-any-return]

    def ask(self, shard: int, request: Any) -> Op[Answer]:
        """A call that does not wait for a shard that is down."""
        call = self.prepare(shard, request)
        call.persistent = False
        return (yield call)  # type: ignore[no-any-return]

    def tell(self, shard: int, request: Any) -> None:
        """As `ask`, for a caller that cannot wait. It goes out after the calls that were made before it."""
        submit(self.connection(shard), self.ask(shard, request))

    def ask_others(self, shard: int, request: Any) -> Op[dict[int, Answer | Error]]:
        return self.together({other: self.ask(other, request) for other in range(self.count) if other != shard})

    def is_up(self, shard: int) -> bool:
        """As far as is known. One that is down is dialed in the background until it is back."""
        connection = self.connection(shard)
        if connection.unreachable and shard not in self._probed:
            self._probed.add(shard)
            probe = submit(connection, self.call(shard, GetServerInfoRequest()))
            probe.add_done_callback(lambda _: self._probed.discard(shard))
        return not connection.unreachable

    def next_up(self, purpose: object) -> int | None:
        """Each shard in turn. Each purpose has turns of its own, or two that alternate would each miss half of them."""
        if purpose not in self._turns:
            if len(self._turns) >= 10_000:
                self._turns.clear()
            self._turns[purpose] = itertools.count(random.randrange(self.count))
        turns = itertools.islice(self._turns.get(purpose) or itertools.count(), self.count)
        return next((turn % self.count for turn in turns if self.is_up(turn % self.count)), None)

    def together(self, operations: Mapping[int, Op[T]], *, first_only: bool = False) -> Op[dict[int, T | Error]]:
        """Runs an operation for each shard, and gives their outcomes. `first_only` cancels the rest once one ends."""
        futures = {shard: submit(self.connection(shard), operation) for shard, operation in operations.items()}
        ended: Future[None] = Future()
        counter = itertools.count(1)

        def note(_: object) -> None:
            if first_only or next(counter) == len(futures):
                with contextlib.suppress(InvalidStateError):
                    ended.set_result(None)

        try:
            for future in futures.values():
                future.add_done_callback(note)
            if futures:
                yield ended
            return {shard: _outcome(future) for shard, future in futures.items() if future.done()}
        finally:
            for future in futures.values():
                future.cancel()

    def acknowledge(self) -> None:
        """Lets the shards drop the replies that they keep for calls which have ended."""
        for shard, connection in list(self._connections.items()):
            if acknowledged := connection.slots.acknowledgements():
                self.tell(shard, RenewSessionRequest(acknowledged=acknowledged))

    def renew(self) -> None:
        for shard in list(self.lenders):
            self.tell(shard, RenewSessionRequest())

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for connection in list(self._connections.values()):
            connection.close()

    def after_fork(self) -> None:
        self._reset()
        for connection in self._connections.values():
            connection.after_fork()


def _outcome(future: Future[T]) -> T | Error:
    error = future.exception()
    return error if isinstance(error, Error) else future.result()


def all_answered(outcomes: Mapping[int, T | Error]) -> list[T]:
    """Raises the first error among them."""
    for outcome in outcomes.values():
        if isinstance(outcome, Error):
            raise outcome
    return list(outcomes.values())  # type: ignore[arg-type]
