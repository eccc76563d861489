"""Takes from other shards. They belong to a connection, as the session is elsewhere, and go back when it ends."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import RESIZING
from tensorsession._routing.shards import Shards
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Op, Together
from tensorsession.errors import Aborted, Error, InvalidArgument

_SHARD_LEFT = "the taken items went back to the map before this commit, as their shard left the cluster"


class Part(NamedTuple):
    """What one shard has lent."""

    shard: int
    take_id: str
    size: int


def name_of(parts: Iterable[Part]) -> str:
    """The id of a whole take, which says all that is needed to end it."""
    return ",".join(":".join(map(str, part)) for part in parts)


def parts_of(name: str) -> list[Part]:
    fields = [part.split(":") for part in name.split(",") if ":" in part]
    return [Part(int(shard), take_id, int(size)) for shard, take_id, size in fields]


def perform(shards: Shards, shard: int, call: Call) -> Op[Any]:
    """If the call is a take, or a graph's unstage, the response's `take_id` is as from `name_of`."""
    request = call.request
    if isinstance(request, m.MapTake):
        call.request = replace(request, take_id=secrets.token_hex(8), client="", stream_lease=shards.lease)
    elif isinstance(request, m.MapOp) and request.action.startswith("Unstage"):
        call.request = replace(request, take_id=secrets.token_hex(8))
    else:
        return (yield call)
    shards.lenders.add(shard)
    response = yield call
    response.take_id = name_of([Part(shard, call.request.take_id, response.count if type(response) is m.Taken else 1)])
    return response


def send(
    shards: Shards, request: m.MapCommit | m.MapGiveBack | m.MapRenewTake, timeout: float | None = None
) -> Op[None]:
    """To each shard that has lent a part of the take, whose `take_id` is as from `name_of`."""
    parts = parts_of(request.take_id)
    if isinstance(request, m.MapCommit):
        yield from _commit(shards, parts, request, timeout)
    elif isinstance(request, m.MapGiveBack):  # errors do not matter: with no connection, a shard gives back by itself
        yield Together({part.shard: shards.ask(part.shard, replace(request, take_id=part.take_id)) for part in parts})
    else:
        for part in parts:
            yield from shards.call(part.shard, replace(request, take_id=part.take_id))


def _commit(shards: Shards, parts: list[Part], request: m.MapCommit, timeout: float | None) -> Op[None]:
    """Commits all that it can, as what is left would be worked on twice."""
    count = request.count
    left = total = sum(part.size for part in parts)
    if count is not None:
        if count > total:
            raise InvalidArgument(f"count is {count}, but the take has {total} items")
        left = count
    failures, committed = [], 0
    for part in parts:
        size = min(left, part.size)
        left -= size
        try:
            yield from shards.call(part.shard, replace(request, take_id=part.take_id, count=size), timeout)
            committed += size
        except Error as error:
            left_cluster = error.reason == RESIZING
            failures.append(Aborted(_SHARD_LEFT, "TAKE_ENDED") if left_cluster else error)
    if failures and committed:
        raise Aborted(
            f"{committed} of the {total} taken items were committed, and those of another shard were not, or not "
            f"surely: {failures[0].message}",
            "TAKE_PARTLY_ENDED",
        )
    if failures:
        raise next((each for each in failures if not isinstance(each, Aborted)), failures[0])


def give_back(shards: Shards, name: str) -> Op[None]:
    """Items that were not worked on."""
    return send(shards, m.MapGiveBack(name, unused=True))
