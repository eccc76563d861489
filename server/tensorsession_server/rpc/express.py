"""Serves express calls, which `tensorsession._wire.express` describes.

Nothing here decides what a call may do: it asks the state, and declines whatever does not succeed at once.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from tensorsession._dtypes import Array
from tensorsession._wire import express
from tensorsession._wire.express import REPLY, REQUEST, TAG, Buffer, padded_length
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1.staging_map_pb2 import ITEM_FORM_TUPLE, MapItem
from tensorsession.v1.stream_pb2 import StreamRequest
from tensorsession_server import jobs
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.handlers import maps
from tensorsession_server.rpc.handlers.map_codec import layout_of
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.tenant import Tenant
from tensorsession_server.state.map_items import Item, Layout

# The key, the outline and the tensors of a reply.
_Served: TypeAlias = tuple[int, bytes, Sequence[Array]]
# Sends a message that is in parts, and returns it whole.
Send: TypeAlias = Callable[[list[Buffer]], bytes]

_REQUEST_BYTES, _REPLY_BYTES = REQUEST.size, REPLY.size
_MAX_REQUEST_BYTES = _REQUEST_BYTES + express.MAX_OUTLINE_BYTES + express.MAX_BYTES


@functools.lru_cache(express.MAX_OUTLINES)
def _outline(layout: Layout, *tensors: Any) -> bytes:
    item = MapItem(form=layout.form)
    for name, (dtype, shape) in zip(layout.names, tensors, strict=True):
        express.describe(dtype, shape, item.fields.add(name=name).tensor)
    return express.outline_of(item)


def _with_tensors(key: int, layout: Layout, tensors: Sequence[Array]) -> _Served | None:
    size, kinds = 0, []
    for tensor in tensors:
        dtype = tensor.dtype
        size += express.MAX_BYTES + 1 if dtype.hasobject else tensor.nbytes
        kinds.append((dtype, tensor.shape))
    if size > express.MAX_BYTES or not len(layout.names) == len(kinds) <= express.MAX_OUTLINE_BYTES // 8:
        return None
    outline = _outline(layout, *kinds)
    return (key, outline, tensors) if len(outline) <= express.MAX_OUTLINE_BYTES else None


def _reply(call: int, key: int, outline: bytes, tensors: Sequence[Array]) -> list[Buffer]:
    parts: list[Buffer] = [b"", outline]
    size = _REPLY_BYTES + len(outline)
    for tensor in tensors:
        parts.append(express.bytes_of(tensor))
        size += tensor.nbytes
    parts[0] = REPLY.pack(TAG, padded_length(size), True, len(outline), call, key)
    return parts


class _Outlined:
    """What an outline asks for, worked out once."""

    name: str

    def __init__(self, tenant: Tenant, session_id: str, tensors: Sequence[Any]) -> None:
        self._tenant = tenant
        self._session_id = session_id
        self.specs = express.specs_of(field.tensor for field in tensors)
        if any(len(shape) > tenant.limits.max_rank for _, shape, _ in self.specs):
            raise InvalidArgument("rank")

    def serve(self, key: int | None, tensors: list[Array]) -> _Served | None:
        raise NotImplementedError

    def finish(self) -> None:
        """What is left of a served call, and cannot change its reply."""


class _OnMap(_Outlined):
    def __init__(self, tenant: Tenant, ref: Any, tensors: Sequence[Any] = ()) -> None:
        super().__init__(tenant, ref.session_id, tensors)
        self._ref = ref
        self._staging = maps.open_ref(Call(tenant), ref)

    def _map(self) -> Any:
        if self._session_id:
            self._tenant.session(self._session_id)
        if self._staging.deleted:
            self._staging = maps.open_ref(Call(self._tenant), self._ref)
        return self._staging


class _Put(_OnMap):
    name = "MapPut"

    def __init__(self, tenant: Tenant, request: Any) -> None:
        self._layout = layout_of(request.item.form, tuple(field.name for field in request.item.fields))
        super().__init__(tenant, request.map, request.item.fields)
        self._size = sum(size for _, _, size in self.specs)
        self._replace = request.replace

    def serve(self, key: int | None, tensors: list[Array]) -> _Served | None:
        if self._replace and key is None:
            return None
        item = Item(key, self._layout, dict(enumerate(tensors)), self._size)
        return (item.key, b"", ()) if self._map().put_now(item, self._replace) else None


class _Pop(_OnMap):
    name = "MapPop"
    _claimed: list[Item]  # from `serve` to `finish`

    def serve(self, key: int | None, tensors: list[Array]) -> _Served | None:
        staging = self._map()
        item = staging.claim_now(key)
        if item is None:
            return None
        served = _with_tensors(item.key, item.layout, [*item.fields.values()])
        if served:
            self._claimed = [item]
        else:
            staging.give_back((item,))
        return served

    def finish(self) -> None:
        self._staging.commit((self._claimed.pop(),))


class _Run(_Outlined):
    name = "Run"

    def __init__(self, tenant: Tenant, request: Any) -> None:
        super().__init__(tenant, request.session_id, request.feeds)
        self._feeds = [feed.name for feed in request.feeds]
        self._fetches = tuple(request.fetches)
        self._layout = Layout(ITEM_FORM_TUPLE, ("",) * len(self._fetches))
        # A run that would wait is dropped half way, so it must have no effects.
        stateful = tenant.session(self._session_id).runner.check(self._feeds, self._fetches, ())
        self._eligible = not stateful and len(set(self._feeds)) == len(self._feeds)

    def serve(self, key: int | None, tensors: list[Array]) -> _Served | None:
        if not self._eligible:
            return None
        feeds = dict(zip(self._feeds, tensors, strict=True))
        run = self._tenant.session(self._session_id).runner.run(feeds, self._fetches, cast_feeds=True)
        try:
            job = jobs.Job(run, run.send(None))
        except StopIteration as finished:
            return _with_tensors(0, self._layout, finished.value.outputs)
        job.add_done_callback(lambda done: done.cancelled() or done.exception())
        job.cancel()
        return None


class ExpressCalls:
    """Those of one connection."""

    def __init__(self, tenant: Tenant, send: Send) -> None:
        self._tenant = tenant
        self._send = send
        self._outlines: dict[bytes, _Outlined] = {}

    def answer(self, message: Buffer) -> tuple[int, Error] | None:
        """Sends the reply, or returns the id and error of a retry whose first attempt may have been served."""
        if not _REQUEST_BYTES <= len(message) <= _MAX_REQUEST_BYTES:
            raise InvalidArgument("the field `express` is private to the Python client")
        _, _, has_key, outline_bytes, call, key, client, sequence, retry_of_epoch = REQUEST.unpack_from(message)
        tenant, caller, started = self._tenant, None, time.perf_counter()
        if sequence:
            if retry_of_epoch and retry_of_epoch != tenant.epoch:
                return call, dispatch.server_restarted()
            try:
                caller = tenant.replies.find(client.decode("latin-1"), sequence, retry_of_epoch)
            except Error as error:
                return call, error
            if earlier := caller.calls.get(sequence):
                if not isinstance(earlier, Reply) or earlier.method != "express":
                    return call, InvalidArgument("call_id is in use")
                self._send([earlier.body])
                return None
        served = None
        if dispatch.express_observers is not None:
            start = _REQUEST_BYTES + outline_bytes
            outline = bytes(message[_REQUEST_BYTES:start])
            try:
                outlined = self._outlines.get(outline) or self._learn(outline)
                tensors = express.read_tensors(outlined.specs, message, start, writable=False)
                served = outlined.serve(key if has_key else None, tensors)
            except (Error, DecodeError, MemoryError):
                pass
        if served is None:  # the ordinary call that follows does the acknowledging
            self._send([REPLY.pack(TAG, padded_length(_REPLY_BYTES), False, 0, call, 0)])
            return None
        # The client reads the reply while the books are brought up to date. No other call runs before they are.
        try:
            reply = self._send(_reply(call, *served))
        finally:
            outlined.finish()
        if caller is not None:
            tenant.replies.drop_below(caller, sequence)
            tenant.replies.keep(caller, sequence, Reply(reply, None, "express"))
        for observe in dispatch.express_observers or ():
            observe(outlined.name, tenant, started)
        return None

    def _learn(self, outline: bytes) -> _Outlined:
        request = express.read_outline(StreamRequest, outline)
        outlined: _Outlined
        if len(outline) > express.MAX_OUTLINE_BYTES:
            raise InvalidArgument("outline")
        if request.HasField("map_put"):
            outlined = _Put(self._tenant, request.map_put)
        elif request.HasField("map_pop"):
            outlined = _Pop(self._tenant, request.map_pop.map)
        else:
            outlined = _Run(self._tenant, request.run)
        if len(self._outlines) >= express.MAX_OUTLINES:
            self._outlines.clear()
        self._outlines[outline] = outlined
        return outlined
