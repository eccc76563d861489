"""The endpoints of a cluster's shards, each made when it is first needed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import random
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import RESIZING, Placement
from tensorsession._transport.call import Call
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.drivers import Execution, OnLoop, Op, Together
from tensorsession._transport.endpoint import Endpoint
from tensorsession.errors import DeadlineExceeded, Error

T = TypeVar("T")

_RESIZE_POLL_SECONDS = 0.05


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._started = time.monotonic()

    def left(self) -> float | None:
        return None if self.timeout is None else max(0.0, self._started + self.timeout - time.monotonic())


class Shards:
    def __init__(self, dialer: Dialer, reconnect_timeout: float | None) -> None:
        assert dialer.directory is not None
        # If the caller has a session: its lease, by which it must renew the `lenders` to keep what it has taken.
        self.lease: float | None = None
        self.lenders: set[int] = set()
        # By partitioned map: the shard that is to get its next put with no key, and how many more may follow.
        self.stays: dict[m.MapRef, tuple[int, int]] = {}
        self._directory = dialer.directory
        self._dialer = dialer
        self._reconnect_timeout = reconnect_timeout
        self._endpoints: dict[int, Endpoint] = {}
        self._closed = False
        self._probed: set[int] = set()
        self._turns: dict[object, itertools.count[int]] = {}

    @property
    def placement(self) -> Placement:
        """A call states the one that it was routed by, and a shard that has another refuses it."""
        return self._directory.placement

    @property
    def count(self) -> int:
        return self._directory.placement.count

    def outlast_resize(self, routed_by: Placement, deadline: Deadline, refusal: Error) -> Op[None]:
        """Returns when a call that was refused as `RESIZING` may be tried again."""
        if self.placement is routed_by and (shard := self.next_up("placement")) is not None:
            with contextlib.suppress(Error):
                self._directory.learn((yield from self.ask(shard, m.GetServerInfo())).cluster)
        if self.placement is routed_by:
            if deadline.left() == 0:
                raise DeadlineExceeded(refusal.message, RESIZING)
            yield OnLoop(functools.partial(asyncio.sleep, _RESIZE_POLL_SECONDS))

    def endpoint(self, shard: int) -> Endpoint:
        if shard not in self._endpoints:
            made = Endpoint(self._dialer.to_shard(self._directory, shard), self._reconnect_timeout)
            self._endpoints.setdefault(shard, made).closed |= self._closed
        return self._endpoints[shard]

    def owner_of(self, container: str, name: str) -> int:
        """The shard that has this map or buffer, unless it is partitioned."""
        return self.placement.shard_of_map(container, name)

    def call(self, shard: int, request: m.Message, timeout: float | None = None, session_id: str = "") -> Op[Any]:
        return (yield Call(self.endpoint(shard), request, session_id, timeout))

    def ask(self, shard: int, request: m.Message, session_id: str = "") -> Op[Any]:
        """A call that does not wait for a shard that is down."""
        call = Call(self.endpoint(shard), request, session_id)
        call.persistent = False
        return (yield call)

    def tell(self, shard: int, request: m.Message, session_id: str = "") -> None:
        """As `ask`, for a caller that cannot wait."""
        Execution().start(self.ask(shard, request, session_id))

    def ask_others(self, shard: int, request: m.Message) -> Together:
        others = range(len(self._directory.addresses))
        return Together({other: self.ask(other, request) for other in others if other != shard})

    def is_up(self, shard: int) -> bool:
        """As far as is known. One that is down is dialed in the background until it is back."""
        endpoint = self.endpoint(shard)
        if endpoint.unreachable and shard not in self._probed:
            self._probed.add(shard)
            Execution().start(self.call(shard, m.GetServerInfo())).when_done(lambda _: self._probed.discard(shard))
        return not endpoint.unreachable

    def next_up(self, purpose: object) -> int | None:
        """Each shard in turn. Each purpose has turns of its own, or two that alternate would each miss half of them."""
        if purpose not in self._turns:
            if len(self._turns) >= 10_000:
                self._turns.clear()
                self.stays.clear()
            self._turns[purpose] = itertools.count(random.randrange(self.count))
        count = self.count
        turns = itertools.islice(self._turns.get(purpose) or itertools.count(), count)
        return next((turn % count for turn in turns if self.is_up(turn % count)), None)

    def renew(self) -> None:
        for shard in filter(self._directory.has, list(self.lenders)):
            self.tell(shard, m.RenewSession())

    def close(self) -> None:
        self._closed = True
        for endpoint in list(self._endpoints.values()):
            endpoint.close()

    def after_fork(self) -> None:
        self.lenders, self._probed = set(), set()


def answered(outcomes: Mapping[int, T | Error]) -> list[T]:
    return [outcome for outcome in outcomes.values() if not isinstance(outcome, Error)]


def all_answered(outcomes: Mapping[int, T | Error]) -> list[T]:
    """Raises the first error among them."""
    for outcome in outcomes.values():
        if isinstance(outcome, Error):
            raise outcome
    return answered(outcomes)
