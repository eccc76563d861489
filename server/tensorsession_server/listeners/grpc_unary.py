"""Unary gRPC calls.

Each is registered as a stream, which is the same on the wire. So the request is read only once its sender is known and
is dropped once it is decoded, and the reply counts toward the memory limit until it is written.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from tensorsession._protocol import protobuf
from tensorsession._protocol.messages import Envelope, OnMap, OnReplay, OnTensorArray
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES, Method
from tensorsession._protocol.stream import serialized
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.decoding import decoded
from tensorsession_server.dispatch.dispatcher import Dispatcher
from tensorsession_server.kernels import work
from tensorsession_server.listeners.status import Context, abort
from tensorsession_server.sessions.replies import MANY_PARTS, Reply
from tensorsession_server.sessions.tenant import Tenant

# gRPC tells a request's size only once it is all here, so few are read at a time. A slow one loses its place.
_READERS, _READ_SECONDS = 4, 0.25
_SMALL_REPLY_BYTES = 64 * 1024
# How far one reply's copies may pass the memory limit, so that a full server can still be read.
_SPARE_BYTES = 64 * 1024**2


class Encoding(NamedTuple):
    """From a request's message to its envelope and what the handler takes, and from what that gives to a message."""

    request_type: Any
    envelope: Callable[[Any], Envelope]
    request: Callable[[Any, protobuf.Source], Any]
    response: Callable[[Any, int], Any]


def encoding_of(method: Method) -> Encoding:
    binding = protobuf.BINDINGS[method]

    def response(value: Any, epoch: int) -> Any:
        protobuf.write(value, proto := binding.response(epoch=epoch))
        return proto

    return Encoding(
        binding.request,
        lambda proto: protobuf.read_envelope(method, proto),
        lambda proto, source: protobuf.read(method.request, proto, source),
        response,
    )


class UnaryListener:
    """`admit` gives the tenant and the credential of a call's sender, or raises."""

    def __init__(self, dispatcher: Dispatcher, admit: Callable[[Context], tuple[Tenant, bytes]], epoch: int) -> None:
        self._dispatcher = dispatcher
        self._admit = admit
        self._epoch = epoch
        self._readers = asyncio.Semaphore(_READERS)
        self._writes: dict[Tenant, set[asyncio.Event]] = {}

    def handler(self, method: Method, encoding: Encoding) -> grpc.RpcMethodHandler[Any, Any]:
        async def answer(_: object, context: Context) -> None:
            try:
                tenant, credential = self._admit(context)
                reply = await self._call(tenant, credential, method, encoding, context)
                async with self._room_for(tenant, reply):
                    message = await self._encode(tenant, encoding, reply)
                    del reply
                    await context.write(message)
            except Error as error:
                await abort(context, error, self._epoch)

        return grpc.stream_stream_rpc_method_handler(answer)

    async def _call(
        self, tenant: Tenant, credential: bytes, method: Method, encoding: Encoding, context: Context
    ) -> Reply:
        outcome: asyncio.Future[Reply | Error] = asyncio.Future()

        def respond(_: Call, result: Reply | Error) -> None:
            if not outcome.cancelled():
                outcome.set_result(result)

        call = Call(
            tenant, None, method, *await _decode(_parse(await self._read(context), encoding), encoding, tenant), respond
        )
        call.credential = credential
        self._dispatcher.dispatch(call)
        try:
            result = await outcome
        finally:
            call.leave()
        if isinstance(result, Error):
            raise type(result)(result.message, result.reason)
        return result

    async def _encode(self, tenant: Tenant, encoding: Encoding, reply: Reply) -> bytes:
        def encode() -> bytes:
            return serialized(encoding.response(reply.response, self._epoch))

        return await work.off_loop(tenant.account, encode) if reply.parts > MANY_PARTS else encode()

    async def _read(self, context: Context) -> Any:
        await self._readers.acquire()
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                self._readers.release()

        timer = asyncio.get_running_loop().call_later(_READ_SECONDS, release)
        try:
            return await context.read()
        finally:
            timer.cancel()
            release()

    @contextlib.asynccontextmanager
    async def _room_for(self, tenant: Tenant, reply: Reply) -> AsyncIterator[None]:
        """A reply that does not fit waits for those ahead of it. Alone it goes if it has items, which would be lost."""
        account, size, tensors, has_items = tenant.account, reply.nbytes, reply.tensors, _gives_up_state(reply.method)
        del reply
        check_reply_size(size)
        if size < _SMALL_REPLY_BYTES:
            yield
            return
        if size > account.tightest_limit:
            raise account.refusal(size)
        ahead, written = self._writes.setdefault(tenant, set()), asyncio.Event()
        copies = 2 * size  # ours, and gRPC's
        account.pin(tensors)
        try:
            while ahead and account.available() < copies:
                await next(iter(ahead)).wait()
            if not has_items and copies > account.available() + _SPARE_BYTES:
                raise _no_room_for(size, account.refusal(copies))
            ahead.add(written)
            account.charge(copies, force=True)
            try:
                yield
            finally:
                account.refund(copies)
                ahead.discard(written)
                written.set()
        finally:
            account.unpin(tensors)


def check_reply_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        advice = "is more than one message can hold; fetch slices, or use the Stream call"
        raise ResourceExhausted(f"a reply of {format_bytes(size)} {advice}", "MESSAGE_LIMIT")


def _gives_up_state(method: Method) -> bool:
    return method.changes_state and (issubclass(method.request, OnMap | OnReplay | OnTensorArray))


def _no_room_for(size: int, refusal: Error) -> Error:
    cause = f"a unary reply of {format_bytes(size)} is copied twice on its way, unlike one on the Stream call"
    return ResourceExhausted(f"{cause}: {refusal.message}", refusal.reason)


def _parse(data: Any, encoding: Encoding) -> Any:
    try:
        return encoding.request_type.FromString(data)
    except (DecodeError, TypeError):
        raise InvalidArgument(
            f"the request is not a valid {encoding.request_type.__name__}: it is cut short, nests over 100 deep, or "
            "has text that is not UTF-8"
        ) from None


async def _decode(proto: Any, encoding: Encoding, tenant: Tenant) -> tuple[Envelope, Any]:
    envelope = encoding.envelope(proto)
    try:
        return envelope, await decoded(
            tenant, envelope.session_id, lambda admit: encoding.request(proto, protobuf.Source(admit=admit))
        )
    except Error as error:
        return envelope, error
    except MemoryError:
        raise ResourceExhausted("the server's machine is out of memory; lower --max-memory", "MEMORY_LIMIT") from None
