"""Takes from other shards. They belong to a connection, as the session is elsewhere, and go back when it ends."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorsession._arguments import set_duration
from tensorsession._cluster.shards import Shards
from tensorsession._operations.drivers import Op
from tensorsession._transport.link import Answer
from tensorsession.errors import Aborted, Error, InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb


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


def count_items(response: Any) -> int:
    return len(response.items) + len(response.stack.keys) if isinstance(response, pb.MapTakeResponse) else 1


def tracked(shards: Shards, shard: int, request: Any, send: Callable[[], Op[Answer]]) -> Op[Answer]:
    """`send` makes the call. If that is a take, or a graph's unstage, the answer's `take_id` is as from `name_of`."""
    if isinstance(request, pb.MapTakeRequest):
        request.client = ""
        set_duration(request.stream_lease, shards.lease)
    elif not getattr(request, "action", "").startswith("Unstage"):
        return (yield from send())
    take_id = request.take_id = secrets.token_hex(8)
    shards.lenders.add(shard)
    try:
        answer = yield from send()
    except Error:
        raise
    except BaseException:  # given up on, though the items may be on their way
        shards.tell(shard, pb.MapGiveBackRequest(take_id=take_id))
        raise
    answer.message.take_id = name_of([Part(shard, take_id, count_items(answer.message))])
    return answer


def commit(shards: Shards, name: str, count: int | None = None) -> Op[None]:
    """Commits all that it can, as what is left would be worked on twice."""
    parts = parts_of(name)
    left = total = sum(part.size for part in parts)
    if count is not None:
        if count > total:
            raise InvalidArgument(f"count is {count}, but the take has {total} items")
        left = count
    failures, committed = [], 0
    try:
        while parts:
            part = parts.pop(0)
            size = min(left, part.size)
            left -= size
            try:
                yield from shards.call(part.shard, pb.MapCommitRequest(take_id=part.take_id, count=size))
                committed += size
            except Error as error:
                failures.append(error)
    finally:
        abandon(shards, name_of(parts))
    if failures and committed:
        raise Aborted(
            f"{committed} of the {total} taken items were committed, and those of another shard were not, or not "
            f"surely: {failures[0].message}",
            "TAKE_PARTLY_ENDED",
        )
    if failures:
        raise next((each for each in failures if not isinstance(each, Aborted)), failures[0])


def give_back(shards: Shards, name: str) -> Op[None]:
    """Errors do not matter: with no connection, the shard has given them back itself."""
    requests = {part.shard: pb.MapGiveBackRequest(take_id=part.take_id) for part in parts_of(name)}
    yield from shards.together({shard: shards.ask(shard, request) for shard, request in requests.items()})


def abandon(shards: Shards, name: str) -> None:
    """As `give_back`, without waiting."""
    for part in parts_of(name):
        shards.tell(part.shard, pb.MapGiveBackRequest(take_id=part.take_id))
