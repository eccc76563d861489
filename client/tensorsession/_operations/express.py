"""Tries a blocking put, pop or run in the short form of `_wire/express.py`. Each gives None to have it sent in full."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsession._dtypes import TO_WIRE, Array
from tensorsession._graph.value import Value
from tensorsession._operations import map_items
from tensorsession._operations.client import Attached
from tensorsession._operations.run import name_values
from tensorsession._operations.staging_map import StagingMapBase
from tensorsession._results import RunResult
from tensorsession._transport.calls import ExpressCall
from tensorsession._transport.connection import Connection
from tensorsession._wire import express
from tensorsession.errors import InvalidArgument
from tensorsession.v1.staging_map_pb2 import ITEM_FORM_ARRAY, MapItem
from tensorsession.v1.stream_pb2 import StreamRequest

_LONGEST_REST = 256


class Outline:
    """One that the server declines rests for ever more calls, so that a call which mostly waits is not sent twice."""

    __slots__ = ("_last_rest", "_rest", "data")

    def __init__(self, request: StreamRequest | None) -> None:
        self.data = b"" if request is None else express.outline_of(request)
        if len(self.data) > express.MAX_OUTLINE_BYTES:
            self.data = b""
        self._rest = self._last_rest = 0

    def call(
        self,
        connection: Connection,
        key: int | None,
        arrays: Sequence[Array],
        timeout: float | None,
        *,
        changes_state: bool = True,
    ) -> tuple[int, Any] | None:
        """The key and item of the reply."""
        if self._rest > 0 or not self.data:
            self._rest -= 1
            return None
        buffers = [*map(express.bytes_of, arrays)]
        reply = connection.call(ExpressCall(self.data, key, buffers, timeout, changes_state)).message
        _, _, served, outline_bytes, _, key = express.REPLY.unpack_from(reply)
        if not served:
            self._rest = self._last_rest = min(2 * self._last_rest + 1, _LONGEST_REST)
            return None
        self._last_rest = 0
        if not outline_bytes:
            return key, None
        start = express.REPLY.size + outline_bytes
        form, names, specs = _read_outline(bytes(reply[express.REPLY.size : start]))
        tensors = express.read_tensors(specs, reply, start, writable=True)
        return key, map_items.assemble(form, names, tensors)


@functools.lru_cache(express.MAX_OUTLINES)
def _read_outline(outline: bytes) -> tuple[Any, list[str], list[express.Spec]]:
    item = express.read_outline(MapItem, outline)
    return item.form, [field.name for field in item.fields], express.specs_of(field.tensor for field in item.fields)


def _outline(known: dict[Any, Any], signature: Any, build: Callable[[], StreamRequest | None]) -> Outline | None:
    """A call gets an outline the second time that it is seen."""
    if signature in known:
        known[signature] = outline = Outline(build())
        return outline
    if len(known) >= express.MAX_OUTLINES:
        known.clear()
    known[signature] = None
    return None


def _plain(key: object, timeout: Any) -> bool:
    """Whether these need no check or conversion, which is left to the ordinary call."""
    return (key is None or (type(key) is int and -(2**63) <= key < 2**63)) and (
        timeout is None or (type(timeout) in (int, float) and timeout >= 0)
    )


def _describe_all(names: Sequence[str], arrays: Sequence[Array], fields: Any) -> bool:
    if sum(array.nbytes for array in arrays) > express.MAX_BYTES:
        return False
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.hasobject or array.dtype not in TO_WIRE:
            return False
        express.describe(array.dtype, array.shape, fields.add(name=name).tensor)
    return True


def _arrays(values: Sequence[Any]) -> list[Any] | None:
    arrays = [value for value in values if type(value) is np.ndarray or isinstance(value, np.generic)]
    return arrays if len(arrays) == len(values) else None


def put(
    self: StagingMapBase, key: Any, item: Any, *, timeout: Any = None, fields: Any = None, replace: Any = False
) -> int | None:
    if not self._connection.express or fields is not None or not _plain(key, timeout):
        return None
    arrays: Any
    if type(item) is np.ndarray:
        form, names, arrays, signature = ITEM_FORM_ARRAY, ("",), (item,), (item.dtype, item.shape)
    else:
        form, names, values = map_items.flatten(item)  # type: ignore[assignment]
        if (arrays := _arrays([np.asarray(each) if type(each) in (float, bool) else each for each in values])) is None:
            return None
        signature = (form, names, *[(array.dtype, array.shape) for array in arrays])  # type: ignore[assignment]
    if replace:
        signature = ("replace", signature)

    def build() -> StreamRequest | None:
        if self._express_ref is None:
            return None
        request = StreamRequest()
        request.map_put.map.CopyFrom(self._express_ref)
        request.map_put.replace = bool(replace)
        request.map_put.item.form = form
        return request if _describe_all(names, arrays, request.map_put.item.fields) else None

    outline = self._outlines.get(signature) or _outline(self._outlines, signature, build)
    reply = outline and outline.call(self._connection, key, arrays, timeout)
    return reply[0] if reply else None


def pop(self: StagingMapBase, key: Any = None, *, timeout: Any = None) -> tuple[int, Any] | None:
    if not self._connection.express or not _plain(key, timeout):
        return None
    outline = self._outlines.get("pop") or _outline(
        self._outlines, "pop", lambda: StreamRequest(map_pop={"map": self._express_ref}) if self._express_ref else None
    )
    return outline.call(self._connection, key, (), timeout) if outline else None


def run(
    self: Attached, fetches: Any, feeds: Any = None, *, targets: Any = (), trace: Any = False, timeout: Any = None
) -> RunResult | None:
    client = self._client
    if not self._connection.express or trace or type(targets) is not tuple or targets or not _plain(None, timeout):
        return None
    feeds = {} if feeds is None else feeds
    if type(fetches) not in (list, tuple) or type(feeds) is not dict or (arrays := _arrays([*feeds.values()])) is None:
        return None
    places = (*fetches, *feeds)
    if not fetches or not {*map(type, places)} <= {str, Value}:
        return None
    # By identity, so that no expression is kept alive here, with the handles in it.
    signature = (
        *[place if type(place) is str else place._serial for place in places],
        *[(array.dtype, array.shape) for array in arrays],
    )

    def build() -> StreamRequest | None:
        try:
            _, lowered, names, fed = name_values(client, fetches, feeds)
        except InvalidArgument:
            return None
        if (lowered and lowered.hidden_feeds) or not all(name for name, _, _ in fed):
            return None
        for (_, place, _), array in zip(fed, arrays, strict=True):
            if isinstance(place, Value) and place._node.op != "Placeholder" and place.dtype != array.dtype:
                return None  # the server knows only a placeholder's dtype, so this feed is cast here
        request = StreamRequest(run={"session_id": client.session_id, "fetches": names})
        return request if _describe_all([name or "" for name, _, _ in fed], arrays, request.run.feeds) else None

    known = client.sent_nodes.outlines
    outline = known.get(signature) or _outline(known, signature, build)
    reply = outline and outline.call(self._connection, None, arrays, timeout, changes_state=False)
    return RunResult(outputs=list(reply[1]), metadata=b"") if reply else None
