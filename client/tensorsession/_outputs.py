"""What the block of a take has asked to happen with its commit."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from tensorsession import _items
from tensorsession._client import Client
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import duration
from tensorsession._protocol.placement import ONE_SHARD
from tensorsession._protocol.text import quote
from tensorsession._shared import Shared
from tensorsession.errors import Aborted, FailedPrecondition, InvalidArgument

T = TypeVar("T", bound=m.MapItem | m.MapItemStack)

_LONGEST_ERROR = 4096


def error_text(error: object) -> str:
    words = f"{type(error).__name__}: {error}".removesuffix(": ") if isinstance(error, BaseException) else str(error)
    return words[:_LONGEST_ERROR].encode(errors="backslashreplace").decode()


class Outputs:
    def __init__(self, client: Client, request: m.MapTake, keys: Iterable[Any]) -> None:
        self.closed = False
        self.timeout: float | None = None
        self._client = client
        self._request = request
        self._keys = keys
        self._taken: set[int] | None = None
        self._puts: list[m.MapOutput] = []
        self._added: list[m.MapItem | m.MapItemStack] = []
        self._failed: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self._puts or self._added or self._failed)

    def put(
        self, staging: object, key: int | None, item: object, fields: Any, replace: bool, timeout: float | None
    ) -> None:
        ref, all_fields = self._ref_of(staging), () if fields is None else _items.names_to_send(fields, "fields")
        self._put(
            m.MapOutput(ref, [self._own(_items.item_to_send(key, item))], None, bool(replace), all_fields), timeout
        )

    def put_batch(self, staging: object, data: object, keys: Iterable[int] | None, timeout: float | None) -> None:
        ref = self._ref_of(staging)
        if (stack := _items.batch_to_send(data, keys)) is not None:
            self._put(m.MapOutput(ref, [], self._own(stack)), timeout)

    def add_fields(self, given: m.MapItem | m.MapItemStack | None) -> None:
        self._require_open()
        if not self._request.consumer_group:
            raise InvalidArgument(
                "add_fields is for other consumer groups to read, and this take names none, so its commit removes the "
                "items; open the map with consumer_groups, or put the result into another map",
                "CONSUMER_GROUP",
            )
        if given is not None:
            self._require_taken([given.key] if isinstance(given, m.MapItem) else m.int64s(given.keys).tolist())
            self._added.append(self._own(given))

    def give_back(self, keys: list[int], error: object) -> None:
        self._require_open()
        self._require_taken(keys)
        self._failed.update(dict.fromkeys(keys, "" if error is None else error_text(error)))

    def commit(self, take_id: str, count: int) -> m.MapCommit:
        outputs: list[m.MapOutput] = []
        for (ref, single, replace, fields), run in groupby(self._puts, _kind):
            if not single:
                outputs += run
                continue
            items = [item for each in run for item in each.items]
            outputs.append(m.MapOutput(ref, *((items, None) if fields else _items.stacked(items)), replace, fields))
        singles: dict[bytes, list[m.MapItem]] = {}
        for item in self._added:
            if isinstance(item, m.MapItem):
                singles.setdefault(item.layout, []).append(item)
        added = [m.MapAddition([], each) for each in self._added if isinstance(each, m.MapItemStack)]
        added += [m.MapAddition(*_items.stacked(items)) for items in singles.values()]
        failed = np.array(list(self._failed), np.int64).tobytes()
        return m.MapCommit(take_id, count, outputs, added, failed, list(self._failed.values()))

    def close(self) -> None:
        self.closed, self._puts, self._added, self._failed = True, [], [], {}

    def _put(self, output: m.MapOutput, timeout: float | None) -> None:
        self.timeout = min([each for each in (self.timeout, duration(timeout)) if each is not None], default=None)
        self._puts.append(output)

    def _require_open(self) -> None:
        if self.closed:
            raise Aborted("this take has ended; make its calls inside its `with` block", "TAKE_ENDED")

    def _require_taken(self, keys: list[Any]) -> None:
        self._taken = self._taken or set(map(int, self._keys))
        for key in keys:
            if key not in self._taken:
                raise InvalidArgument(f"key {key} is not among the taken items")

    def _ref_of(self, staging: object) -> m.MapRef:
        self._require_open()
        if not (isinstance(staging, Shared) and isinstance(ref := staging._ref, m.MapRef)):
            raise InvalidArgument(f"outputs go into a staging map, which comes first, not a {type(staging).__name__}")
        mine, theirs, source = self._client, staging._client, self._request.map
        tokens = {theirs.options.credentials.token or mine.options.credentials.token, mine.options.credentials.token}
        if (
            theirs.target != mine.target
            or len(tokens) > 1
            or not (ref.shared_name or theirs.session_id == mine.session_id)
        ):
            raise InvalidArgument(f"{staging!r} is not of the take's server or session; open both maps by one session")
        if mine.router is not None and source.shared_name:
            owner_of = mine.router.shards.owner_of
            apart = owner_of(ref.container, ref.shared_name) != owner_of(source.container, source.shared_name)
            if apart or ref.partitioned or source.partitioned or not ref.shared_name:
                raise FailedPrecondition(
                    f"maps {quote(source.shared_name)} and {quote(ref.shared_name)} are not whole on one shard, so "
                    f"they cannot be in one commit; {ONE_SHARD}",
                    "NOT_ON_ONE_SHARD",
                )
        return ref

    def _own(self, given: T) -> T:
        """The caller may change its arrays before the block ends."""
        if given.fields is not None:
            tensors = given.fields.tensors
            routed = self._client.router is not None and self._request.map.shared_name
            if routed and any(isinstance(each, m.Reference) for each in tensors):
                raise InvalidArgument("in a cluster, a handle cannot be among a take's outputs; use its array")
            given.fields = m.Fields([each if isinstance(each, m.Reference) else each.copy() for each in tensors])
        return given


def _kind(output: m.MapOutput) -> tuple[m.MapRef, bool, bool, tuple[str, ...]]:
    return output.map, output.stack is None, output.replace, output.all_fields
