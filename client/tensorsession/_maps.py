"""`ts.StagingMap`."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tensorsession import _items
from tensorsession._client import Client
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import INT32_MAX, byte_count, duration, integer, text
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._results import Batch, MapClearResult, MapStats, VersionedItem, from_fields, map_stats
from tensorsession._shared import Shared, stated_in
from tensorsession._taken import AsyncTakenBatch, AsyncTakenItems, TakenBatch, TakenItems
from tensorsession._takes import Prefetcher, Take, lent, lent_on_loop
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import DeadlineExceeded, InvalidArgument, OutOfRange, Unimplemented

R = TypeVar("R", bound=m.MapPopMany)


class StagingMapBase(Shared):
    _ref: m.MapRef

    def _call(self, request: m.OnMap, timeout: float | None = None) -> Op[Any]:
        client = self._client
        if not client.is_open:  # it was unpickled
            yield from client.open(or_start_one=bool(self._ref.shared_name))
        # Only the session's shard knows its handles.
        if client.router is None or not self._ref.shared_name or _has_handles(request):
            return (yield Call(client.endpoint, request, client.session_id, timeout))
        return (yield from client.router.call(request, timeout))

    def _asking(self, kind: type[R], count: int, min_count: int | None = None, linger: float | None = None) -> R:
        count = integer(count, "count", 1, INT32_MAX)
        least = int(linger is not None) if min_count is None else integer(min_count, "min_count", 1, count)
        if linger is not None and (linger := duration(linger, "linger")) is None:
            linger = m.LONGEST_SECONDS
        return kind(self._ref, count, least, True, MAX_MESSAGE_BYTES, linger)

    def _asking_batch(self, kind: type[R], count: int, min_count: int | None, linger: float | None, pad: object) -> R:
        request = self._asking(kind, count, min_count, linger)
        request.as_stack, request.pad = True, _items.pad_to_send(pad)
        return request

    def _take(
        self,
        read: Callable[[Take, m.Taken, bool], Any],
        request: m.MapTake,
        timeout: float | None,
        give_back_after: float | None,
        consumer_group: str | None,
        fields: Iterable[str] | None,
        group_by: str | None = None,
        group_size: int | None = None,
    ) -> Take:
        request.give_back_after = duration(give_back_after, "give_back_after")
        if consumer_group is not None:
            request.consumer_group = text(consumer_group, "consumer_group")
        if fields is not None and not (paths := _items.names_to_send(fields, "fields")):
            raise InvalidArgument("fields is empty; name at least one, or pass None for all")
        request.fields = () if fields is None else paths
        if group_by is not None or group_size is not None:
            request.group_by = text(group_by, "group_by")
            request.group_size = size = integer(group_size, "group_size", 1, INT32_MAX)
            request.min_count += -request.min_count % size
        taking = self._call(request, duration(timeout))
        return Take(self._client, request, taking, lambda take, response: read(take, response, self._python_types))

    def _prefetcher(
        self, prefetch: int, timeout: float | None, consumer_group: str | None, fields: Iterable[str] | None
    ) -> Prefetcher:
        wanted = consumer_group, None if fields is None else _items.names_to_send(fields, "fields")

        def take(left: float | None) -> Take:
            return self._take(TakenItems, self._asking(m.MapTake, prefetch, 1), left, None, *wanted)

        return Prefetcher(self._client, take, timeout)

    def _pickled(self, *, with_token: bool) -> tuple[Any, ...]:
        is_async = isinstance(self, AsyncStagingMap)
        return _unpickle, (is_async, *self._address(with_token=with_token), stated_in(self._ref), self._python_types)

    def __repr__(self) -> str:
        name = repr(self._ref.shared_name) if self._ref.shared_name else "private"
        stated = [f", {key}={value!r}" for key, value in stated_in(self._ref).items() if key != "shared_name"]
        return f"<ts.StagingMap {name}{''.join(stated)} on {self._client.target}>"


def _unpickle(
    is_async: bool, target: str, settings: dict[str, Any], ref: dict[str, Any], python_types: bool = False
) -> StagingMapBase:
    """Pickles name this function and its arguments, so neither may change. The map's first call connects."""
    kind = AsyncStagingMap if is_async else StagingMap
    return kind(Shared._client_at(target, settings), m.MapRef(**ref), python_types)


def _has_handles(request: m.OnMap) -> bool:
    return any(isinstance(tensor, m.Reference) for fields in m.fields_in(request) for tensor in fields.tensors)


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
    spill: bool | None,
    python_types: bool,
    consumer_groups: Iterable[str] | None,
    max_attempts: int | None,
    dead_letter: str | None,
    expire_after: float | None,
) -> Op[M]:
    ref = m.MapRef(
        text(shared_name, "shared_name"),
        text(container, "container"),
        None if capacity is None else integer(capacity, "capacity", 0),
        None if memory_limit is None else byte_count(memory_limit, "memory_limit"),
        None if ordered is None else bool(ordered),
        None if durable is None else bool(durable),
        None if partitioned is None else bool(partitioned),
        spill=None if spill is None else bool(spill),
        consumer_groups=() if consumer_groups is None else _items.names_to_send(consumer_groups, "consumer_groups"),
        max_attempts=None if max_attempts is None else integer(max_attempts, "max_attempts", 1, INT32_MAX),
        dead_letter=None if dead_letter is None else text(dead_letter, "dead_letter"),
        expire_after=duration(expire_after, "expire_after"),
    )
    if client.router is not None and ref.shared_name:
        yield from client.router.open(ref)
    else:
        yield client.call(m.GetMapStats(ref))
    return kind(client, ref, bool(python_types))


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

    An item is an array, or any nest of dicts, tuples, lists and records with arrays, numbers, text and None in it. A
    `Handle` may stand for any array. To put a dict in parts, give each part the same key, and in `fields` the paths
    of all of the whole item's fields.

    With `replace`, the item takes the place of whatever has its key, in one step, and needs room only for what it adds.
    """
    request = m.MapPut(self._ref, _items.item_to_send(key, item), bool(replace))
    if fields is not None:
        request.all_fields = _items.names_to_send(fields, "fields")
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
    return m.int64s((yield from self._call(request, duration(timeout))).keys).tolist()  # type: ignore[no-any-return]


def put_batch(
    self: StagingMapBase, data: object, keys: Iterable[int] | None = None, *, timeout: float | None = None
) -> Op[Array]:
    """Stages an item for each row of `data`, all or none, and returns their keys.

    `data` is like one item, with a first axis of the same length in each field. With no `keys`, the server chooses.
    """
    request = m.MapPutMany(self._ref, [], _items.batch_to_send(data, keys))
    return m.int64s((yield from self._call(request, duration(timeout))).keys).copy()


def peek(self: StagingMapBase, key: int, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for the item with this key, and returns (key, item). The item stays in the map."""
    response = yield from self._call(m.MapPeek(self._ref, integer(key, "key")), duration(timeout))
    return _items.pair_from(response.item, self._python_types)


def peek_many(self: StagingMapBase, keys: Iterable[int], *, timeout: float | None = None) -> Op[list[tuple[int, Any]]]:
    """Waits until each of these keys has an item, and returns their (key, item) pairs. The items stay in the map."""
    request = m.MapPeekMany(self._ref, _items.keys_to_send(keys), True)
    return _items.pairs_from((yield from self._call(request, duration(timeout))), self._python_types)


def keys(self: StagingMapBase) -> Op[list[int]]:
    """Those of the items that a pop could have now, in the map's order."""
    return m.int64s((yield from self._call(m.MapKeys(self._ref))).keys).tolist()  # type: ignore[no-any-return]


def contains(self: StagingMapBase, key: int) -> Op[bool]:
    """Whether a pop could have the item with this key now. An item that is taken, or lacks fields, does not count."""
    return bool((yield from self._call(m.MapKeys(self._ref, _items.keys_to_send([integer(key, "key")])))).keys)


def peek_newer(self: StagingMapBase, key: int, version: int = 0, *, timeout: float | None = None) -> Op[VersionedItem]:
    """Waits until the item with this key is newer than `version`, and returns it with its own. It stays in the map.

    Pass the version of the last result; 0 accepts any. A closed map that has nothing newer raises `OutOfRange`.
    """
    request = m.MapPeek(self._ref, integer(key, "key"), integer(version, "version", 0))
    response = yield from self._call(request, duration(timeout))
    if not response.version:
        raise Unimplemented(f"the server at {self._client.target} is of a release with no versions; upgrade it")
    key, item = _items.pair_from(response.item, self._python_types)
    return VersionedItem(key=key, item=item, version=response.version)


def pop(self: StagingMapBase, key: int | None = None, *, timeout: float | None = None) -> Op[tuple[int, Any]]:
    """Waits for an item, removes it, and returns (key, item).

    With no key, that is the oldest item, or in an ordered map the least key. A closed map that has none to give raises
    `OutOfRange`. An item is lost if this process dies with it: `take` gives it back.
    """
    request = m.MapPop(self._ref, None if key is None else integer(key, "key"), MAX_MESSAGE_BYTES)
    return _items.pair_from((yield from self._call(request, duration(timeout))).item, self._python_types)


def pop_many(self: StagingMapBase, count: int, *, timeout: float | None = None) -> Op[list[tuple[int, Any]]]:
    """Waits for `count` items, and removes them all at once. The last batch of a closed map may be short."""
    response = yield from self._call(self._asking(m.MapPopMany, count), duration(timeout))
    return _items.pairs_from(response, self._python_types)


def pop_batch(
    self: StagingMapBase,
    count: int,
    *,
    min_count: int | None = None,
    linger: float | None = None,
    pad: object = None,
    timeout: float | None = None,
) -> Op[Batch]:
    """Waits for `count` items, removes them, and returns them as columns. The last batch of a closed map may be short.

    min_count: this many are enough. By default that is `count`, or 1 if there is a `linger`.
    linger: once there are enough, waits up to this many seconds more for `count`.
    pad: fills each field whose first axis varies up to the longest. Without it such items raise `InvalidArgument`,
    and stay in the map.
    """
    request = self._asking_batch(m.MapPopMany, count, min_count, linger, pad)
    return _items.batch_from((yield from self._call(request, duration(timeout))), self._python_types)


def drop_below(self: StagingMapBase, field: str, value: float) -> Op[int]:
    """Drops every item, even a taken one, in which this field is a number less than `value`, and returns how many."""
    request = m.MapDropBelow(self._ref, text(field, "field"), as_array(value))
    return (yield from self._call(request)).dropped_items  # type: ignore[no-any-return]


def stats(self: StagingMapBase) -> Op[MapStats]:
    """Its settings, what it holds, and who waits."""
    return map_stats((yield from self._call(m.GetMapStats(self._ref))).stats)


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
    put_batch = blocking(put_batch)
    peek = blocking(peek)
    peek_many = blocking(peek_many)
    peek_newer = blocking(peek_newer)
    pop = blocking(pop)
    pop_many = blocking(pop_many)
    pop_batch = blocking(pop_batch)
    keys = blocking(keys)
    contains = blocking(contains)
    size = blocking(size)
    incomplete_size = blocking(incomplete_size)
    stats = blocking(stats)
    drop_below = blocking(drop_below)
    clear = blocking(clear)
    close = blocking(close)
    delete = blocking(delete)

    def take(
        self,
        count: int = 1,
        *,
        timeout: float | None = None,
        give_back_after: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
    ) -> contextlib.AbstractContextManager[TakenItems]:
        """Waits for `count` items, and gives a `with` block their (key, item) pairs.

        They are removed when the block completes. They go back to their places if it raises, if this process or its
        connection dies, or if it takes over `give_back_after` seconds; in the last two cases, its end raises `Aborted`.

        consumer_group: which of the map's consumer groups takes them.
        fields: waits for items that have these paths, and gets those alone.
        group_by, group_size: gets only whole groups of so many items that have the same value in this field.
        """
        wanted = timeout, give_back_after, consumer_group, fields, group_by, group_size
        return lent(lambda: self._take(TakenItems, self._asking(m.MapTake, count), *wanted))

    def take_batch(
        self,
        count: int,
        *,
        min_count: int | None = None,
        linger: float | None = None,
        pad: object = None,
        timeout: float | None = None,
        give_back_after: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
    ) -> contextlib.AbstractContextManager[TakenBatch]:
        """As `take`, but the block gets the items as columns, as from `pop_batch`."""
        asked = count, min_count, linger, pad
        wanted = timeout, give_back_after, consumer_group, fields, group_by, group_size
        return lent(lambda: self._take(TakenBatch, self._asking_batch(m.MapTake, *asked), *wanted))

    def items(
        self,
        *,
        prefetch: int = 16,
        timeout: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
    ) -> Generator[tuple[int, Any], None, None]:
        """Removes and yields (key, item) pairs as they come, until the map is closed and empty.

        It fetches up to `prefetch` at a time, and the next batch while this one is used. When the loop ends early,
        what was not yielded goes back. `timeout` bounds each wait. `consumer_group` and `fields` are as for `take`.
        """
        prefetcher = self._prefetcher(prefetch, timeout, consumer_group, fields)
        try:
            while Execution(self._pending).block(prefetcher.advance()):
                yield from prefetcher.hand_out()
        finally:
            prefetcher.finish()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.items()

    def __contains__(self, key: int) -> bool:
        return self.contains(key)

    def __getitem__(self, key: int) -> Any:
        """The item, which stays in the map. It does not wait. With `keys`, this is what `dict(map)` calls."""
        try:
            return self.peek(key, timeout=0)[1]
        except (DeadlineExceeded, OutOfRange) as error:
            if error.reason == "SERVER_SILENT":
                raise
            raise KeyError(key) from None


class AsyncStagingMap(StagingMapBase):
    """As `tensorsession.StagingMap`."""

    put = awaitable(put)
    put_many = awaitable(put_many)
    put_batch = awaitable(put_batch)
    peek = awaitable(peek)
    peek_many = awaitable(peek_many)
    peek_newer = awaitable(peek_newer)
    pop = awaitable(pop)
    pop_many = awaitable(pop_many)
    pop_batch = awaitable(pop_batch)
    keys = awaitable(keys)
    contains = awaitable(contains)
    size = awaitable(size)
    incomplete_size = awaitable(incomplete_size)
    stats = awaitable(stats)
    drop_below = awaitable(drop_below)
    clear = awaitable(clear)
    close = awaitable(close)
    delete = awaitable(delete)

    def take(
        self,
        count: int = 1,
        *,
        timeout: float | None = None,
        give_back_after: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
    ) -> contextlib.AbstractAsyncContextManager[AsyncTakenItems]:
        """As `tensorsession.StagingMap.take`, for `async with`."""
        wanted = timeout, give_back_after, consumer_group, fields, group_by, group_size
        return lent_on_loop(lambda: self._take(AsyncTakenItems, self._asking(m.MapTake, count), *wanted))

    def take_batch(
        self,
        count: int,
        *,
        min_count: int | None = None,
        linger: float | None = None,
        pad: object = None,
        timeout: float | None = None,
        give_back_after: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
    ) -> contextlib.AbstractAsyncContextManager[AsyncTakenBatch]:
        """As `tensorsession.StagingMap.take_batch`, for `async with`."""
        asked = count, min_count, linger, pad
        wanted = timeout, give_back_after, consumer_group, fields, group_by, group_size
        return lent_on_loop(lambda: self._take(AsyncTakenBatch, self._asking_batch(m.MapTake, *asked), *wanted))

    async def items(
        self,
        *,
        prefetch: int = 16,
        timeout: float | None = None,
        consumer_group: str | None = None,
        fields: Iterable[str] | None = None,
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """As `tensorsession.StagingMap.items`. In `contextlib.aclosing`, a `break` gives the rest back at once."""
        prefetcher = self._prefetcher(prefetch, timeout, consumer_group, fields)
        try:
            while await Execution(self._pending).run(prefetcher.advance()):
                for pair in prefetcher.hand_out():
                    yield pair
        finally:
            await prefetcher.finish_on_loop()

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self.items()

    def __contains__(self, key: int) -> bool:
        raise TypeError("`in` cannot be awaited; use `await staging_map.contains(key)`")
