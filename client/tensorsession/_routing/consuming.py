"""Pops and takes of any key, from a partitioned map.

A consumer never waits while it holds items, so two cannot starve each other. It tries one shard, and if that has too
few it watches for one that has enough. Failing that, it counts what all have, and either claims that or watches until
the count may be enough.
"""

from __future__ import annotations

import contextlib
import random
from typing import Any

import numpy as np
from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.methods import put_back
from tensorsession._protocol.placement import NO_PARTITION
from tensorsession._protocol.stacks import join, stacks_of
from tensorsession._protocol.text import quote
from tensorsession._routing import takes
from tensorsession._routing.partitions import Partitions, ShardDown, routed
from tensorsession._routing.shards import Deadline
from tensorsession._routing.watching import Watches
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Op, Together
from tensorsession.errors import DeadlineExceeded, Error, FailedPrecondition, OutOfRange, ResourceExhausted, Unavailable
from tensorsession.v1 import cluster_pb2
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_PARTITION

_CLOSED = cluster_pb2.PARTITION_PHASE_CLOSED, cluster_pb2.PARTITION_PHASE_DRAINED


class Consumer:
    def __init__(self, partitions: Partitions, watches: Watches, request: Any) -> None:
        self._watches = watches
        self._partitions = partitions
        self._shards = partitions.shards
        self._request = request
        if isinstance(request, m.MapTake) and (request.consumer_group or request.fields or request.group_by):
            raise FailedPrecondition(
                f"consumer_group, fields and group_by need a map that is on one shard, but map "
                f"{quote(partitions.ref.shared_name)} is partitioned",
                "NOT_ON_ONE_SHARD",
            )
        batch = isinstance(request, m.MapPopMany)
        self._most: int = request.count if batch else 1
        self._least: int = (request.min_count if batch else 0) or self._most
        self._linger: float = (request.linger if batch else 0) or 0
        self._label = f"map {quote(partitions.ref.shared_name)}"
        # Why each shard that has stayed down for all of the reconnect_timeout could not be reached.
        self._lost: dict[int, Error] = {}

    def consume(self) -> Op[Any]:
        request = replace(self._request, min_count=0) if self._linger else self._request
        if response := (yield from self._from_one_shard(request)):
            return response
        shard, late = None, False
        while True:
            if shard is not None and (response := (yield from self._claim(shard, request))):
                return response
            states = yield from self._survey()
            if self._linger:
                states = yield from self._lingered(states)
            sizes = {shard: state.size for shard, state in states.items() if state.size}
            closed = len(states) == self._partitions.count and all(state.phase in _CLOSED for state in states.values())
            least = 1 if closed else self._least
            if sum(sizes.values()) < least:
                self._refuse_if_unsatisfiable(states, closed)
                shard = yield from self._watch(states, least - sum(sizes.values()), self._partitions.deadline)
                continue
            if late:  # others get there first each time
                raise self._timed_out()
            late = self._partitions.deadline.left() == 0
            enough = [shard for shard, size in sizes.items() if size >= (self._most if self._linger else self._least)]
            shard = random.choice(enough) if enough else None
            if not enough and (response := (yield from self._gather(sizes, least))):
                return response

    def _from_one_shard(self, request: Any) -> Op[Any]:
        """Its cost does not grow with the number of shards. None if it takes a count of them all to go on."""
        watches, deadline = self._watches, self._partitions.deadline
        enough = self._most if self._linger else self._least
        shard = watches.shard_with(enough)
        if shard is None and not watches.idle:
            shard = self._partitions.next_up("pop")
        while True:
            if shard is not None and (response := (yield from self._claim(shard, request))):
                return response
            if deadline.left() == 0:
                return None
            yield from self._watch({}, self._least, deadline)
            if (shard := watches.shard_with(enough)) is None:
                return None

    def _lingered(self, states: dict[int, m.PartitionState]) -> Op[dict[int, m.PartitionState]]:
        """Once there are enough, waits a moment for more."""
        left = self._partitions.deadline.left()
        moment = Deadline(self._linger if left is None else min(left, self._linger))
        while self._least <= (size := sum(state.size for state in states.values())) < self._most:
            if not moment.left() or any(state.phase for state in states.values()):
                break
            yield from self._watch(states, self._most - size, moment)
            states = yield from self._survey()
        return states

    def _claim(self, shard: int, request: Any) -> Op[Any]:
        """A partition answers at once."""
        response = None
        try:
            response = yield from self._partitions.send(shard, request, movable=True)
        except (ShardDown, DeadlineExceeded) as error:
            if error.reason == "SERVER_SILENT":
                raise
        self._watches.note_claim(shard, response and (response.count if isinstance(response, m.Items) else 1))
        return response

    def _survey(self) -> Op[dict[int, m.PartitionState]]:
        """Of the shards that are up."""
        up = filter(self._shards.is_up, range(self._partitions.count))
        looks = {shard: self._partitions.send(shard, m.MapWatch(self._partitions.ref), waits=False) for shard in up}
        return self._states((yield Together(looks)))

    def _watch(self, states: dict[int, m.PartitionState], lacking: int, deadline: Deadline) -> Op[int | None]:
        """Returns after a change, with a shard that has enough alone, if one has. One with no state counts as empty."""
        count, empty = self._partitions.count, m.PartitionState()
        growth = -(-lacking // count)  # if the sum grows by `lacking`, some shard grows by this
        wants = [(state.size + growth, state.phase) for shard in range(count) for state in [states.get(shard, empty)]]
        outcomes = yield self._watches.wait(wants, deadline.left())
        self._lost.update({shard: error for shard, error in outcomes.items() if isinstance(error, Unavailable)})
        fired = self._states(outcomes, watched=True)
        return next((shard for shard, state in fired.items() if state.size >= self._least), None)

    def _states(
        self, outcomes: dict[int, m.PartitionState | Error], *, watched: bool = False
    ) -> dict[int, m.PartitionState]:
        states = {}
        for shard, outcome in outcomes.items():
            if isinstance(outcome, m.PartitionState):
                states[shard] = outcome
                self._lost.pop(shard, None)
            elif not isinstance(outcome, Unavailable | DeadlineExceeded) and not (
                outcome.reason == NO_PARTITION and watched  # which the next survey makes
            ):
                raise outcome
        return states

    def _refuse_if_unsatisfiable(self, states: dict[int, m.PartitionState], closed: bool) -> None:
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
            raise self._timed_out(self._partitions.count - len(states))

    def _timed_out(self, down: int = 0) -> Error:
        wanted = "no item" if self._least == 1 else f"fewer than {self._least} items"
        message = f"{self._label} had {wanted} to give within the timeout of {self._partitions.deadline.timeout:.3g} s"
        return DeadlineExceeded(message + (f"; {down} of its shards did not answer" if down else ""))

    def _gather(self, sizes: dict[int, int], least: int) -> Op[m.Items | None]:
        """Takes from several shards, and gives it all back if others were quicker and that is too few."""
        request, count, size = self._request, 0, 0
        as_stack = isinstance(request, m.MapPopMany) and request.as_stack
        taken: list[m.Taken] = []
        for shard in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if count < self._most:
                part = m.MapTake(request.map, self._most - count, 1, as_stack)
                part.max_reply_bytes = request.max_reply_bytes and max(1, request.max_reply_bytes - size)
                part.give_back_after = request.give_back_after if isinstance(request, m.MapTake) else None
                try:
                    response = yield from self._claim(shard, part)
                except Error:  # after which the call may be routed anew
                    yield from takes.give_back(self._shards, ",".join(each.take_id for each in taken))
                    raise
                if response:
                    taken.append(response)
                    count, size = count + response.count, size + m.tensor_bytes(response)
        name = ",".join(response.take_id for response in taken)
        if count < least:
            yield from takes.give_back(self._shards, name)
            return None
        try:
            whole = self._joined(taken)
        except Error:
            yield from takes.give_back(self._shards, name)
            raise
        if isinstance(request, m.MapTake):
            attempts = [each.attempts or np.ones(each.count, np.int64).tobytes() for each in taken]
            return m.Taken(whole.items, whole.stack, name, b"".join(attempts) * any(each.attempts for each in taken))
        committed = []
        for response, lent in zip(taken, takes.parts_of(name), strict=True):
            commit = Call(self._shards.endpoint(lent.shard), m.MapCommit(lent.take_id))
            commit.undone_by = put_back(routed(request, MAP_ROUTE_PARTITION, self._partitions.placement), response)
            with contextlib.suppress(Error):  # a short batch, and not the loss of what is committed already
                yield commit
                committed.append(response)
        return whole if len(committed) == len(taken) else self._joined(committed) if committed else None

    def _joined(self, responses: list[m.Taken]) -> m.Items:
        if isinstance(self._request, m.MapPopMany) and self._request.as_stack:
            stacks = [stack for response in responses for stack in stacks_of(response)]
            pad: Any = self._request.pad
            return m.Items([], join(stacks, pad).message())
        return m.Items([item for response in responses for item in response.items])
