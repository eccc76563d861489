"""Finds a replay buffer in a cluster: whole on its owner, or in partitions, from which a sample is drawn in shares."""

from __future__ import annotations

import contextlib
import math
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import METHOD_OF, Route
from tensorsession._protocol.placement import REPLAY_KEY_BITS, REROUTE, RESIZING, Placement
from tensorsession._protocol.stacks import Stack, join
from tensorsession._protocol.text import format_count, quote
from tensorsession._routing.batches import add_up
from tensorsession._routing.shards import Deadline, Shards, all_answered
from tensorsession._transport.drivers import Op, Together
from tensorsession.errors import DeadlineExceeded, Error, InvalidArgument, OutOfRange
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_NEW_PARTITION, MAP_ROUTE_PARTITION, MAP_ROUTE_WHOLE

R = TypeVar("R", bound=m.OnReplay)

_REMEMBERED_BUFFERS = 10_000


def _routed(request: R, ref: m.ReplayRef, route: int, placement: Placement) -> R:
    return replace(request, buffer=replace(ref, route=route, resizes=placement.resizes))


class ReplayRouter:
    """Its calls name no session, which is on one shard alone."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        # By the reference that callers give. A shard says when one is out of date.
        self._partitioned: dict[m.ReplayRef, _Partitions] = {}

    def call(self, request: m.OnReplay, timeout: float | None) -> Op[Any]:
        deadline = Deadline(timeout)
        while True:
            placement = self._shards.placement
            try:
                return (yield from self._call(request, placement, deadline))
            except Error as error:
                if error.reason != RESIZING:
                    raise
                yield from self._shards.outlast_resize(placement, deadline, error)

    def _call(self, request: m.OnReplay, placement: Placement, deadline: Deadline) -> Op[Any]:
        ref, shards = request.buffer, self._shards
        owner = placement.shard_of_map(ref.container, ref.name)
        if METHOD_OF[type(request)].route is Route.EMPTY:
            self._partitioned.pop(ref, None)
            total = yield from shards.call(owner, request := _routed(request, ref, MAP_ROUTE_PARTITION, placement))
            others = (yield shards.ask_others(owner, request)).values()
            if refusals := [each for each in others if isinstance(each, Error) and each.reason == RESIZING]:
                raise refusals[0]
            add_up(total, [each for each in others if not isinstance(each, Error)])
            return total
        while True:
            try:
                if (partitions := self._partitioned.get(ref)) is not None and partitions.placement is placement:
                    return (yield from partitions.call(request, deadline))
                whole = _routed(request, ref, MAP_ROUTE_WHOLE, placement)
                return (yield from shards.call(owner, whole, deadline.left()))
            except Error as error:
                if error.reason != REROUTE:
                    raise
            if len(self._partitioned) >= _REMEMBERED_BUFFERS:
                self._partitioned.clear()
            self._partitioned.pop(ref, None)
            asking = _routed(m.GetReplayStats(ref), ref, MAP_ROUTE_NEW_PARTITION, placement)
            if (settings := (yield from shards.call(owner, asking)).stats.buffer).partitioned:
                self._partitioned[ref] = _Partitions(shards, settings, placement)


class _Partitions:
    """Each call carries all the settings, so that a shard can make its partition. The owner keeps the rate limit."""

    def __init__(self, shards: Shards, ref: m.ReplayRef, placement: Placement) -> None:
        self.placement = placement
        self._shards = shards
        self._ref = ref
        self._owner = placement.shard_of_map(ref.container, ref.name)
        self._label = f"replay buffer {quote(ref.name)}"
        self._random = np.random.default_rng(ref.seed)
        # With a seed, the same calls must place their items alike.
        self._turn = self._owner if ref.seed is not None else int(self._random.integers(placement.count))

    def call(self, request: m.OnReplay, deadline: Deadline) -> Op[Any]:
        if isinstance(request, m.ReplayAdd):
            columns = request.stack.fields.tensors if request.stack else []
            rows = columns[0].shape[0] if columns and columns[0].shape else 0
            return self._paced(rows, 0, self._send(self._shard_for(request), request), deadline)
        if isinstance(request, m.ReplaySample):
            return self._paced(0, request.count, self._sample(request, deadline), deadline)
        return self._set_priorities(request) if isinstance(request, m.ReplaySetPriorities) else self._to_all(request)

    def _send(self, shard: int, request: m.OnReplay, timeout: float | None = None) -> Op[Any]:
        return self._shards.call(shard, _routed(request, self._ref, MAP_ROUTE_PARTITION, self.placement), timeout)

    def _together(self, requests: dict[int, Any]) -> Op[list[Any]]:
        if len(requests) == 1:
            return [(yield from self._send(*requests.popitem()))]
        return all_answered((yield Together({shard: self._send(shard, each) for shard, each in requests.items()})))

    def _to_all(self, request: m.OnReplay) -> Op[Any]:
        total, *others = yield from self._together(dict.fromkeys(range(self.placement.count), request))
        add_up(total, others)
        return total

    def _paced(self, inserts: int, draws: int, operation: Op[Any], deadline: Deadline) -> Op[Any]:
        if not self._ref.samples_per_insert:
            return (yield from operation)
        yield from self._send(self._owner, m.ReplayPace(self._ref, inserts, draws), deadline.left())
        try:
            return (yield from operation)
        except Error:
            with contextlib.suppress(Error):
                yield from self._send(self._owner, m.ReplayPace(self._ref, -inserts, -draws))
            raise

    def _shards_of(self, keys: Any) -> Any:
        return self.placement.shards_of_partitions(keys >> REPLAY_KEY_BITS, self._ref.container, self._ref.name)

    def _shard_for(self, request: m.ReplayAdd) -> int:
        """An episode stays on one shard."""
        if request.after_key is not None:
            return int(self._shards_of(request.after_key))
        for _ in range(self.placement.count):
            self._turn = (self._turn + 1) % self.placement.count
            if self._shards.is_up(self._turn):
                break
        return self._turn

    def _set_priorities(self, request: m.ReplaySetPriorities) -> Op[m.Done]:
        keys, priorities = m.int64s(request.keys), m.doubles(request.priorities)
        if len(keys) != len(priorities) or not ((priorities >= 0) & (priorities < math.inf)).all():
            return (yield from self._send(self._owner, request))  # type: ignore[no-any-return]  # which refuses it whole
        shards = self._shards_of(keys)
        own = {shard: shards == shard for shard in np.unique(shards).tolist()}
        yield from self._together(
            {
                shard: replace(request, keys=keys[its].tobytes(), priorities=priorities[its].tobytes())
                for shard, its in own.items()
            }
        )
        return m.Done()

    def _sample(self, request: m.ReplaySample, deadline: Deadline) -> Op[m.Sampled]:
        if not request.count or request.window == 0:
            return (yield from self._send(self._owner, request))  # type: ignore[no-any-return]  # which refuses it
        self._refuse_if_never(request)
        parts: list[tuple[m.Sampled, float, float]] = []
        left = request.count
        while left:
            try:
                weights = yield from self._weights(request, left, deadline, first=not parts)
            except Error as error:
                if parts and (isinstance(error, DeadlineExceeded | OutOfRange) or self._must_keep(error)):
                    break  # other samplers retired the rest, and these draws must not be lost
                raise
            shares, chances, least, shuffle_pass = self._shares(weights, left)
            asked = {
                shard: replace(request, count=int(share), shuffle_pass=shuffle_pass)
                for shard, share in enumerate(shares)
                if share
            }
            outcomes = yield Together({shard: self._send(shard, each) for shard, each in asked.items()})
            for shard, response in outcomes.items():
                if not isinstance(response, Error) and response.stack is not None:
                    parts.append((response, chances[shard], least))
                    left -= len(response.stack.keys) // 8
            if errors := [each for each in outcomes.values() if isinstance(each, Error)]:
                if parts and self._must_keep(errors[0]):
                    break
                raise errors[0]
        return self._joined(parts, 1.0 if request.beta is None else request.beta)

    def _must_keep(self, error: Error) -> bool:
        """Whether the draws so far have used items up, and would be lost if the call began again after a resize."""
        return error.reason == RESIZING and bool(self._ref.max_times_sampled)

    def _refuse_if_never(self, request: m.ReplaySample) -> None:
        ref, most = self._ref, (self._ref.capacity or math.inf) * self.placement.count
        too_many = ref.max_times_sampled and request.count > most * ref.max_times_sampled
        if too_many or (ref.min_size or 1) > most or (request.window or 1) > (ref.capacity or math.inf):
            raise InvalidArgument(
                f"{self._label} has capacity={ref.capacity} on each shard, too little for its min_size, this window or "
                "this many draws, so the call would wait for ever; ask for less, or use a larger buffer",
                "REPLAY_DEADLOCK",
            )

    def _weights(self, request: m.ReplaySample, draws: int, deadline: Deadline, *, first: bool) -> Op[list[m.Weight]]:
        """Once the shards have enough."""
        asking, shards = m.ReplayWeigh(self._ref, request.window or 1), range(self.placement.count)
        while True:
            weights: list[m.Weight] = yield from self._together(dict.fromkeys(shards, asking))
            size, least = sum([weight.size for weight in weights]), max(1, self._ref.min_size or 1)
            closed, left = all(weight.closed for weight in weights), sum([weight.draws_left for weight in weights])
            if (size >= least or not first) and left >= (1 if closed else draws):
                return weights
            lack = (
                f"it has {format_count(size, 'item')}, and min_size is {least:,}"
                if size < least
                else f"it has {left:,} such draws left"
            )
            if closed:
                raise OutOfRange(f"{self._label} is closed, and {lack}", "REPLAY_CLOSED")
            if deadline.left() == 0:
                raise DeadlineExceeded(
                    f"{self._label} gave no sample within the timeout of {deadline.timeout:.3g} s: {lack}"
                )
            watches = {
                shard: self._send(shard, replace(asking, seen_revision=weights[shard].revision), deadline.left())
                for shard in shards
            }
            for outcome in (yield Together(watches, first_only=True)).values():
                if isinstance(outcome, Error) and not isinstance(outcome, DeadlineExceeded):
                    raise outcome

    def _shares(self, weights: list[m.Weight], draws: int) -> tuple[Array, Array, float, int]:
        """The draws of each shard, the chance that a draw is its, any item's least chance, and the shuffle's pass."""
        choices, masses = np.array([each.choices for each in weights]), np.array([each.mass for each in weights])
        chances, least = choices / choices.sum(), 1 / choices.sum()
        if masses.any():
            chances = masses / masses.sum()
            least = min([each.least_mass for each in weights if each.mass]) / masses.sum()
        if self._ref.sampler != "shuffle":
            return (
                np.minimum(self._random.multinomial(draws, chances), [each.draws_left for each in weights]),
                chances,
                least,
                0,
            )
        number = max([each.shuffle_pass for each in weights])
        undrawn = np.array([each.undrawn if each.shuffle_pass == number else each.choices for each in weights])
        if not undrawn.any():
            number, undrawn = number + 1, choices
        return self._random.multivariate_hypergeometric(undrawn, min(draws, undrawn.sum())), chances, least, number

    def _joined(self, parts: list[tuple[m.Sampled, float, float]], beta: float) -> m.Sampled:
        probabilities = np.concatenate([m.doubles(part.probabilities) * chance for part, chance, _ in parts])
        leasts = np.repeat([least for _, _, least in parts], [len(part.probabilities) // 8 for part, _, _ in parts])
        times = m.int64s(b"".join([part.times_sampled for part, _, _ in parts]))
        stack = join([Stack.of(part.stack) for part, _, _ in parts if part.stack], None)
        # Any part of a batch should be as fair a sample as the whole, and a shuffle's passes stay in order.
        order = np.arange(len(times)) if self._ref.sampler == "shuffle" else self._random.permutation(len(times))
        weights = np.minimum(1, leasts / probabilities) ** beta
        numbers = (each[order].tobytes() for each in (probabilities, weights, times))
        return m.Sampled(stack.select(order).message(), *numbers, float(leasts[0]))  # type: ignore[call-arg, arg-type]
