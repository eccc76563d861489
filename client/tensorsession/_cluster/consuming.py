"""Pops and takes of any key, from a partitioned map.

A consumer never waits while it holds items, so two cannot starve each other. It tries one shard. If that has too few,
it counts what all have, and either claims that or watches them all until the count may be enough.
"""

from __future__ import annotations

import contextlib
import random
from typing import Any

from tensorsession._cluster import takes
from tensorsession._cluster.messages import move_item
from tensorsession._cluster.partitions import Partitions, ShardDown
from tensorsession._codec import Payloads
from tensorsession._operations.drivers import Op
from tensorsession._text import quote
from tensorsession._transport.link import Answer
from tensorsession.errors import DeadlineExceeded, Error, OutOfRange, ResourceExhausted, Unavailable
from tensorsession.v1 import cluster_pb2
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession.v1.cluster_pb2 import MapWatchRequest, MapWatchResponse

_CLOSED = cluster_pb2.PARTITION_PHASE_CLOSED, cluster_pb2.PARTITION_PHASE_DRAINED


class Consumer:
    def __init__(self, partitions: Partitions, request: Any) -> None:
        self._partitions = partitions
        self._shards = partitions.shards
        self._request = request
        self._most: int = getattr(request, "count", 1)
        self._least: int = getattr(request, "min_count", 0) or self._most
        self._label = f"map {quote(partitions.ref.shared_name)}"
        # Why each shard that has stayed down for all of the reconnect_timeout could not be reached.
        self._lost: dict[int, Error] = {}

    def consume(self) -> Op[Answer]:
        shard, late = self._partitions.next_up("pop"), False
        while True:
            if shard is not None and (answer := (yield from self._claim(shard, self._request))):
                return answer
            states = yield from self._survey()
            sizes = {shard: state.size for shard, state in states.items() if state.size}
            closed = len(states) == self._shards.count and all(state.phase in _CLOSED for state in states.values())
            least = 1 if closed else self._least
            if sum(sizes.values()) < least:
                self._check_hope(states, closed)
                shard = yield from self._watch(states, least - sum(sizes.values()))
                continue
            if late:  # others get there first each time
                raise self._timed_out()
            late = self._partitions.deadline.left() == 0
            enough = [shard for shard, size in sizes.items() if size >= self._least]
            shard = random.choice(enough) if enough else None
            if not enough and (answer := (yield from self._gather(sizes, least))):
                return answer

    def _claim(self, shard: int, request: Any) -> Op[Answer | None]:
        """A partition answers at once."""
        try:
            return (yield from self._partitions.send(shard, request, movable=True))
        except (ShardDown, DeadlineExceeded) as error:
            if error.reason == "SERVER_SILENT":
                raise
            return None

    def _survey(self) -> Op[dict[int, MapWatchResponse]]:
        """Of the shards that are up."""
        up = filter(self._shards.is_up, range(self._shards.count))
        looks = {shard: self._partitions.send(shard, self._watch_request(0), waits=False) for shard in up}
        return self._states((yield from self._shards.together(looks)))

    def _watch(self, states: dict[int, MapWatchResponse], lacking: int) -> Op[int | None]:
        """Returns after a change, with a shard that has enough alone, if one has."""
        growth = -(-lacking // self._shards.count)  # if the sum grows by `lacking`, some shard grows by this
        watches = {}
        for shard in range(self._shards.count):
            state = states.get(shard) or MapWatchResponse()
            watches[shard] = self._partitions.send(shard, self._watch_request(state.size + growth, state.phase))
        outcomes = yield from self._shards.together(watches, first_only=True)
        self._lost.update({shard: error for shard, error in outcomes.items() if isinstance(error, Unavailable)})
        return next((shard for shard, state in self._states(outcomes).items() if state.size >= self._least), None)

    def _watch_request(self, size: int, phase: Any = None) -> MapWatchRequest:
        return MapWatchRequest(map=self._partitions.ref, size=size, phase=phase)

    def _states(self, outcomes: dict[int, Answer | Error]) -> dict[int, MapWatchResponse]:
        states = {}
        for shard, outcome in outcomes.items():
            if isinstance(outcome, Answer):
                states[shard] = outcome.message
                self._lost.pop(shard, None)
            elif not isinstance(outcome, Unavailable | DeadlineExceeded):
                raise outcome
        return states

    def _check_hope(self, states: dict[int, MapWatchResponse], closed: bool) -> None:
        phases = {state.phase for state in states.values()}
        if phases <= {cluster_pb2.PARTITION_PHASE_DRAINED} and closed:
            raise OutOfRange(f"{self._label} is closed and empty", "MAP_CLOSED")
        if phases <= set(_CLOSED) and self._lost:  # all that can still come is on a shard that is gone
            raise next(iter(self._lost.values()))
        if cluster_pb2.PARTITION_PHASE_JAMMED in phases:
            raise ResourceExhausted(
                f"{self._label} cannot gather {self._least} items: one of its partitions is full with fewer; ask for "
                "fewer, or use a map with higher limits",
                "MAP_LIMIT",
            )
        if self._partitions.deadline.left() == 0:
            raise self._timed_out(self._shards.count - len(states))

    def _timed_out(self, down: int = 0) -> Error:
        wanted = "no item" if self._least == 1 else f"fewer than {self._least} items"
        message = f"{self._label} had {wanted} to give within the timeout of {self._partitions.deadline.timeout:.3g} s"
        return DeadlineExceeded(message + (f"; {down} of its shards did not answer" if down else ""))

    def _gather(self, sizes: dict[int, int], least: int) -> Op[Answer | None]:
        """Takes from several shards, and gives it all back if others were quicker and that is too few."""
        request, taken, count, size = self._request, [], 0, 0
        try:
            for shard in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if count < self._most:
                    part = pb.MapTakeRequest(map=request.map, count=self._most - count, min_count=1)
                    part.max_reply_bytes = request.max_reply_bytes and max(1, request.max_reply_bytes - size)
                    if isinstance(request, pb.MapTakeRequest) and request.HasField("give_back_after"):
                        part.give_back_after.CopyFrom(request.give_back_after)
                    if answer := (yield from self._claim(shard, part)):
                        taken.append(answer)
                        count, size = count + len(answer.message.items), size + answer.message.ByteSize()
            if count < least:
                return None
            if isinstance(request, pb.MapTakeRequest):
                response = pb.MapTakeResponse(take_id=",".join(answer.message.take_id for answer in taken))
                kept, taken = taken, []
                return _joined(response, kept)
            kept = []
            while taken:
                answer = taken.pop(0)
                with contextlib.suppress(Error):  # a short batch, and not the loss of what is committed already
                    yield from takes.commit(self._shards, answer.message.take_id)
                    kept.append(answer)
            return _joined(pb.MapPopManyResponse(), kept) if kept else None
        finally:
            for answer in taken:
                takes.abandon(self._shards, answer.message.take_id)


def _joined(response: Any, answers: list[Answer]) -> Answer:
    payloads = Payloads()
    for answer in answers:
        for item in answer.message.items:
            move_item(item, answer.payloads, response.items, payloads)
    return Answer(response, payloads)
