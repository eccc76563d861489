"""`ts.StagingMap`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import asdict

from tensorsession import _items
from tensorsession._client import Attached, Client, Options, client_for
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import INT32_MAX, byte_count, duration, integer, text
from tensorsession._protocol.credentials import Tls
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._results import MapClearResult, MapStats, VersionedItem, from_fields
from tensorsession._takes import Prefetcher, Take
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import InvalidArgument, Unimplemented


class StagingMapBase(Attached):
    def __init__(self, client: Client, ref: m.MapRef) -> None:
        super().__init__(client)
        self._ref = ref
        _teach_multiprocessing()

    def _call(self, request: m.OnMap, timeout: float | None = None) -> Op[Any]:
        client = self._client
        if not client.is_open:  # it was unpickled
            yield from client.open(or_start_one=bool(self._ref.shared_name))
        # Only the session's shard knows its handles.
        if client.router is None or not self._ref.shared_name or _has_handles(request):
            return (yield Call(client.endpoint, request, client.session_id, timeout))
        return (yield from client.router.call(request, timeout))

    def _take(self, count: int, timeout: float | None, give_back_after: float | None, min_count: int = 0) -> Take:
        request = m.MapTake(self._ref, integer(count, "count", 1, INT32_MAX), min_count, True, MAX_MESSAGE_BYTES)
        request.give_back_after = duration(give_back_after, "give_back_after")
        return Take(self._client, request, self._call(request, duration(timeout)))

    def _pickled(self, *, with_token: bool) -> tuple[Any, ...]:
        client, options = self._client, self._client.options
        tls, reconnect_timeout = options.credentials.tls, duration(options.reconnect_timeout)
        settings: dict[str, Any] = {
            "session_id": client.session_id,
            "transport": options.transport,
            "reconnect_timeout": reconnect_timeout,
        }
        settings |= {"token": options.credentials.token if with_token else None, "tls": tls and dataclasses.asdict(tls)}
        return _unpickle, (isinstance(self, AsyncStagingMap), client.target, settings, _stated(self._ref))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may end up in a file, so it has no token, unless multiprocessing makes it for another process."""
        return self._pickled(with_token=False)

    def __repr__(self) -> str:
        name = repr(self._ref.shared_name) if self._ref.shared_name else "private"
        stated = [f", {key}={value!r}" for key, value in _stated(self._ref).items() if key != "shared_name"]
        return f"<ts.StagingMap {name}{''.join(stated)} on {self._client.target}>"


@functools.cache
def _teach_multiprocessing() -> None:
    with contextlib.suppress(ImportError):  # some platforms have none
        from multiprocessing.reduction import ForkingPickler

        for kind in (StagingMap, AsyncStagingMap):
            ForkingPickler.register(kind, lambda staging: staging._pickled(with_token=True))


def _stated(ref: m.MapRef) -> dict[str, Any]:
    unstated = asdict(m.MapRef())
    return {name: value for name, value in asdict(ref).items() if value != unstated[name]}


def _unpickle(is_async: bool, target: str, settings: dict[str, Any], ref: dict[str, Any]) -> StagingMapBase:
    """Pickles name this function and its arguments, so neither may change. The map's first call connects."""
    settings = settings | {"tls": Tls(**settings["tls"]) if settings["tls"] else False}
    options = Options.of(target, **settings)
    return (AsyncStagingMap if is_async else StagingMap)(client_for(options), m.MapRef(**ref))


def _has_handles(request: m.OnMap) -> bool:
    items = (
        [request.item] if isinstance(request, m.MapPut) else request.items if isinstance(request, m.MapPutMany) else ()
    )
    return any(isinstance(tensor, m.Reference) for item in items for tensor in item.fields.tensors)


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
    ref = m.MapRef(
        text(shared_name, "shared_name"),
        text(container, "container"),
        None if capacity is None else integer(capacity, "capacity", 0),
        None if memory_limit is None else byte_count(memory_limit, "memory_limit"),
        None if ordered is None else bool(ordered),
        None if durable is None else bool(durable),
        None if partitioned is None else bool(partitioned),
    )
    if client.router is not None and ref.shared_name:
        yield from client.router.open(ref)
    else:
        yield client.call(m.GetMapStats(ref))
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
    request = m.MapPut(self._ref, _items.item_to_send(key, item), bool(replace))
    if fields is not None:
        if isinstance(fields, str):
            raise InvalidArgument(f"fields must be a list of names, not the string {fields!r}")
        request.all_fields = tuple([text(name, "each of fields") for name in fields])
    return (yield from self._call(request, duration(timeout))).key  # type: ignore[no-any-return]


def put_many(
    self: StagingMapBase,
    items: Iterable[tuple[int | None, object]] | Mapping[int, object],
    *,
    timeout: float | None = None,
    replace: bool = False,
) -> Op[list[int]]:
    """Stages (key, item) pairs in one call, all or none, and returns their keys. `replace` is as in `put`."""
    pairs = list(items.items() if isinstance(items, Mapping) else items)
    request = m.MapPutMany(self._ref, *_items.items_to_send(pairs), bool(replace))
    return list((yield from self._call(request, duration(timeout))).keys)


def peek(self: StagingMapBase, key: int, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for the item with this key, and returns (key, item). The item stays in the map."""
    return _items.pair_from((yield from self._call(m.MapPeek(self._ref, integer(key, "key")), duration(timeout))).item)


def peek_newer(self: StagingMapBase, key: int, version: int = 0, *, timeout: float | None = None) -> Op[VersionedItem]:
    """Waits until the item with this key is newer than `version`, and returns it with its own. It stays in the map.

    Pass the version of the last result; 0 accepts any. A closed map that has nothing newer raises `OutOfRange`.
    """
    request = m.MapPeek(self._ref, integer(key, "key"), integer(version, "version", 0))
    response = yield from self._call(request, duration(timeout))
    if not response.version:
        raise Unimplemented(f"the server at {self._client.target} is of a release with no versions; upgrade it")
    key, item = _items.pair_from(response.item)
    return VersionedItem(key=key, item=item, version=response.version)


def pop(self: StagingMapBase, key: int | None = None, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for an item, removes it, and returns (key, item).

    With no key, that is the oldest item, or in an ordered map the least key. A closed map that has none to give raises
    `OutOfRange`. An item is lost if this process dies with it: `take` gives it back.
    """
    request = m.MapPop(self._ref, None if key is None else integer(key, "key"), MAX_MESSAGE_BYTES)
    return _items.pair_from((yield from self._call(request, duration(timeout))).item)


def pop_many(self: StagingMapBase, count: int, *, timeout: float | None = None) -> Op[list[tuple[int, Any]]]:
    """Waits for `count` items, and removes them all at once. The last batch of a closed map may be short."""
    request = m.MapPopMany(self._ref, integer(count, "count", 1, INT32_MAX), 0, True, MAX_MESSAGE_BYTES)
    return _items.pairs_from((yield from self._call(request, duration(timeout))))


def stats(self: StagingMapBase) -> Op[MapStats]:
    """Its settings, what it holds, and who waits."""
    return from_fields(MapStats, (yield from self._call(m.GetMapStats(self._ref))).stats)  # type: ignore[no-any-return]


def size(self: StagingMapBase) -> Op[int]:
    """How many items a pop could have now."""
    return (yield from stats(self)).size


def incomplete_size(self: StagingMapBase) -> Op[int]:
    """How many items lack some of their fields."""
    return (yield from stats(self)).incomplete_size


def clear(self: StagingMapBase) -> Op[MapClearResult]:
    """Empties it, as `Session.map_clear` does."""
    return from_fields(MapClearResult, (yield from self._call(m.MapClear(self._ref))))  # type: ignore[no-any-return]


def close(self: StagingMapBase) -> Op[None]:
    """Refuses all puts from now on, for every client. Consumers get what is left, then `OutOfRange`."""
    yield from self._call(m.MapClose(self._ref))


def delete(self: StagingMapBase) -> Op[None]:
    """Removes the map, with its items and settings. Its blocked calls get `Aborted`; a later call makes it anew."""
    yield from self._call(m.MapDelete(self._ref))


class StagingMap(StagingMapBase):
    """Items by int64 key, which producers put and consumers pop. From `Session.staging_map`."""

    put = blocking(put)
    put_many = blocking(put_many)
    peek = blocking(peek)
    peek_newer = blocking(peek_newer)
    pop = blocking(pop)
    pop_many = blocking(pop_many)
    size = blocking(size)
    incomplete_size = blocking(incomplete_size)
    stats = blocking(stats)
    clear = blocking(clear)
    close = blocking(close)
    delete = blocking(delete)

    @contextlib.contextmanager
    def take(
        self, count: int = 1, *, timeout: float | None = None, give_back_after: float | None = None
    ) -> Iterator[list[tuple[int, Any]]]:
        """Waits for `count` items, and gives a `with` block their (key, item) pairs.

        They are removed when the block completes. They go back to their places if it raises, if this process or its
        connection dies, or if it takes over `give_back_after` seconds; in the last two cases, its end raises `Aborted`.
        """
        take = self._take(count, timeout, give_back_after)
        try:
            yield Execution(self._pending).block(take.begin())
            Execution(self._pending).block(take.commit())
        finally:
            take.finish()

    def items(self, *, prefetch: int = 16, timeout: float | None = None) -> Generator[tuple[int, Any], None, None]:
        """Removes and yields (key, item) pairs as they come, until the map is closed and empty.

        It fetches up to `prefetch` at a time, and the next batch while this one is used. When the loop ends early,
        what was not yielded goes back. `timeout` bounds each wait.
        """
        prefetcher = Prefetcher(self._client, lambda seconds: self._take(prefetch, seconds, None, 1), timeout)
        try:
            while Execution(self._pending).block(prefetcher.advance()):
                yield from prefetcher.hand_out()
        finally:
            prefetcher.finish()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.items()


class AsyncStagingMap(StagingMapBase):
    """As `tensorsession.StagingMap`."""

    put = awaitable(put)
    put_many = awaitable(put_many)
    peek = awaitable(peek)
    peek_newer = awaitable(peek_newer)
    pop = awaitable(pop)
    pop_many = awaitable(pop_many)
    size = awaitable(size)
    incomplete_size = awaitable(incomplete_size)
    stats = awaitable(stats)
    clear = awaitable(clear)
    close = awaitable(close)
    delete = awaitable(delete)

    @contextlib.asynccontextmanager
    async def take(
        self, count: int = 1, *, timeout: float | None = None, give_back_after: float | None = None
    ) -> AsyncIterator[list[tuple[int, Any]]]:
        """As `tensorsession.StagingMap.take`, for `async with`."""
        take = self._take(count, timeout, give_back_after)
        try:
            yield await Execution(self._pending).run(take.begin())
            await Execution(self._pending).run(take.commit())
        finally:
            await take.finish_on_loop()

    async def items(self, *, prefetch: int = 16, timeout: float | None = None) -> AsyncGenerator[tuple[int, Any], None]:
        """As `tensorsession.StagingMap.items`. In `contextlib.aclosing`, a `break` gives the rest back at once."""
        prefetcher = Prefetcher(self._client, lambda seconds: self._take(prefetch, seconds, None, 1), timeout)
        try:
            while await Execution(self._pending).run(prefetcher.advance()):
                for pair in prefetcher.hand_out():
                    yield pair
        finally:
            await prefetcher.finish_on_loop()

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self.items()
