"""The operations of a staging map."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tensorsession._arguments import INT32_MAX, byte_count, duration, integer, set_duration, text
from tensorsession._cluster import takes
from tensorsession._cluster.messages import has_handles
from tensorsession._codec import Payloads
from tensorsession._operations import map_items
from tensorsession._operations.client import Attached, Client
from tensorsession._operations.drivers import Op
from tensorsession._results import MapClearResult, MapStats, VersionedItem, from_fields
from tensorsession._transport.calls import Call
from tensorsession._transport.link import Answer
from tensorsession._wire.methods import MAX_MESSAGE_BYTES
from tensorsession.errors import Error, InvalidArgument, Unimplemented
from tensorsession.v1 import staging_map_pb2 as pb


class StagingMapBase(Attached):
    def __init__(self, client: Client, ref: pb.MapRef) -> None:
        super().__init__(client)
        self._ref = ref
        self._outlines: dict[Any, Any] = {}  # of its express calls
        self._router = client.router if ref.shared_name else None
        self._express_ref: pb.MapRef | None = ref  # None for a map that is on many shards
        if self._router is not None:
            self._connection, self._express_ref = self._router.direct(ref) or (client.connection, None)

    def _call(self, request: Any, payloads: Payloads | None = None, timeout: float | None = None) -> Op[Answer]:
        if self._router is None or has_handles(request):  # only the session's shard knows its handles
            call = Call(request, payloads, timeout)
            call.connection = self._client.connection
            return (yield call)  # type: ignore[no-any-return]
        return (yield from self._router.call(request, payloads or (), timeout))

    def _request(self, kind: Any) -> Any:
        request = kind()
        request.map.CopyFrom(self._ref)
        return request

    def _consuming(self, kind: Any) -> Any:
        request = self._request(kind)
        if self._connection.transport == "unary":
            request.max_reply_bytes = MAX_MESSAGE_BYTES
        return request

    def __repr__(self) -> str:
        name = repr(self._ref.shared_name) if self._ref.shared_name else "private"
        stated = [f", {field.name}={value!r}" for field, value in self._ref.ListFields() if field.number > 2]
        return f"<ts.StagingMap {name}{''.join(stated)} on {self._client.target}>"


M = TypeVar("M", bound=StagingMapBase)


def open_map(
    kind: type[M],
    client: Client,
    shared_name: str,
    container: str,
    capacity: int | None,
    memory_limit: int | str | None,
    ordered: bool | None,
    durable: bool | None,
    partitioned: bool | None,
) -> Op[M]:
    ref = pb.MapRef(
        session_id=client.session_id,
        shared_name=text(shared_name, "shared_name"),
        container=text(container, "container"),
        capacity=None if capacity is None else integer(capacity, "capacity", 0),
        memory_limit=None if memory_limit is None else byte_count(memory_limit, "memory_limit"),
    )
    if ordered is not None:
        ref.ordered = bool(ordered)
    if durable is not None:
        ref.durable = bool(durable)
    if partitioned is not None:
        ref.partitioned = bool(partitioned)
    if client.router is not None and ref.shared_name:
        yield from client.router.open(ref)
    else:
        yield Call(pb.MapStatsRequest(map=ref))
    return kind(client, ref)


def put(
    self: StagingMapBase,
    key: int | None,
    item: object,
    *,
    timeout: float | None = None,
    fields: Iterable[str] | None = None,
    replace: bool = False,
) -> Op[int]:
    """Stages an item, waiting while the map is full, and returns its key. With the key None, the server chooses one.

    An item is an array, a tuple of them, or a dict of them, which may nest; a `Handle` may stand for any array. To
    put a dict in parts, give each part the same key, and in `fields` the names of all of the whole item's fields.

    With `replace`, the item takes the place of whatever has its key, in one step, and needs room only for what it adds.
    """
    request, payloads = self._request(pb.MapPutRequest), self._client.new_payloads()
    if replace:
        request.replace = True
    map_items.write_item(key, item, request.item, payloads)
    if fields is not None:
        if isinstance(fields, str):
            raise InvalidArgument(f"fields must be a list of names, not the string {fields!r}")
        request.all_fields.extend([text(name, "each of fields") for name in fields])
    return (yield from self._call(request, payloads, duration(timeout))).message.key  # type: ignore[no-any-return]


def put_many(
    self: StagingMapBase,
    items: Iterable[tuple[int | None, object]] | Mapping[int, object],
    *,
    timeout: float | None = None,
    replace: bool = False,
) -> Op[list[int]]:
    """Stages (key, item) pairs in one call, all or none, and returns their keys. `replace` is as in `put`."""
    request, payloads = self._request(pb.MapPutManyRequest), self._client.new_payloads()
    request.replace = bool(replace)
    map_items.write_items(list(items.items() if isinstance(items, Mapping) else items), request, payloads)
    return list((yield from self._call(request, payloads, duration(timeout))).message.keys)


def peek(self: StagingMapBase, key: int, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for the item with this key, and returns (key, item). The item stays in the map."""
    request = self._request(pb.MapPeekRequest)
    request.key = integer(key, "key")
    answer = yield from self._call(request, None, duration(timeout))
    return map_items.read_item(answer.message.item, answer)


def peek_newer(self: StagingMapBase, key: int, version: int = 0, *, timeout: float | None = None) -> Op[VersionedItem]:
    """Waits until the item with this key is newer than `version`, and returns it with its own. It stays in the map.

    Pass the version of the last result; 0 accepts any. A closed map that has nothing newer raises `OutOfRange`.
    """
    request = self._request(pb.MapPeekRequest)
    request.key, request.newer_than = integer(key, "key"), integer(version, "version", 0)
    answer = yield from self._call(request, None, duration(timeout))
    if not answer.message.version:
        raise Unimplemented(f"the server at {self._client.target} is of a release with no versions; upgrade it")
    key, item = map_items.read_item(answer.message.item, answer)
    return VersionedItem(key=key, item=item, version=answer.message.version)


def pop(self: StagingMapBase, key: int | None = None, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for an item, removes it, and returns (key, item).

    With no key, that is the oldest item, or in an ordered map the least key. A closed map that has none to give raises
    `OutOfRange`. An item is lost if this process dies with it: `take` gives it back.
    """
    request = self._consuming(pb.MapPopRequest)
    if key is not None:
        request.key = integer(key, "key")
    answer = yield from self._call(request, None, duration(timeout))
    return map_items.read_item(answer.message.item, answer)


def _batch_request(self: StagingMapBase, kind: Any, count: int) -> Any:
    request = self._consuming(kind)
    request.count, request.accept_stack = integer(count, "count", 1, INT32_MAX), True
    return request


def pop_many(self: StagingMapBase, count: int, *, timeout: float | None = None) -> Op[list[tuple[int, Any]]]:
    """Waits for `count` items, and removes them all at once. The last batch of a closed map may be short."""
    return map_items.read_items(
        (yield from self._call(_batch_request(self, pb.MapPopManyRequest, count), None, duration(timeout)))
    )


class Taken(NamedTuple):
    name: str
    items: list[tuple[int, Any]]


def take(
    self: StagingMapBase, count: int, timeout: float | None, give_back_after: float | None, min_count: int = 0
) -> Op[Taken]:
    request = _batch_request(self, pb.MapTakeRequest, count)
    request.min_count, request.take_id, request.client = min_count, secrets.token_hex(8), self._connection.client
    set_duration(request.give_back_after, duration(give_back_after, "give_back_after"))
    name = request.take_id
    try:
        answer = yield from self._call(request, None, duration(timeout))
        name = answer.message.take_id
        return Taken(name, map_items.read_items(answer))
    except Error:
        raise
    except BaseException:  # given up on, though the items may be on their way
        self._client.keeper.defer(give_back(self, name))
        raise


def commit(self: StagingMapBase, take_id: str, count: int | None = None) -> Op[None]:
    if self._router is not None:
        yield from takes.commit(self._router.shards, take_id, count)
    else:
        yield Call(pb.MapCommitRequest(session_id=self._client.session_id, take_id=take_id, count=count))


def give_back(self: StagingMapBase, take_id: str) -> Op[None]:
    if self._router is not None:
        return (yield from takes.give_back(self._router.shards, take_id))
    with contextlib.suppress(Error):  # with no session or no connection, the server has given them back itself
        yield Call(pb.MapGiveBackRequest(session_id=self._client.session_id, take_id=take_id), persistent=False)


def stats(self: StagingMapBase) -> Op[MapStats]:
    """Its settings, what it holds, and who waits."""
    return from_fields(MapStats, (yield from self._call(self._request(pb.MapStatsRequest))).message.stats)  # type: ignore[no-any-return]


def size(self: StagingMapBase) -> Op[int]:
    """How many items a pop could have now."""
    return (yield from stats(self)).size


def incomplete_size(self: StagingMapBase) -> Op[int]:
    """How many items lack some of their fields."""
    return (yield from stats(self)).incomplete_size


def clear(self: StagingMapBase) -> Op[MapClearResult]:
    """Empties it, as `Session.map_clear` does."""
    return from_fields(MapClearResult, (yield from self._call(self._request(pb.MapClearRequest))).message)  # type: ignore[no-any-return]


def close(self: StagingMapBase) -> Op[None]:
    """Refuses all puts from now on, for every client. Consumers get what is left, then `OutOfRange`."""
    yield from self._call(self._request(pb.MapCloseRequest))


def delete(self: StagingMapBase) -> Op[None]:
    """Removes the map, with its items and settings. Its blocked calls get `Aborted`; a later call makes it anew."""
    yield from self._call(self._request(pb.MapDeleteRequest))
